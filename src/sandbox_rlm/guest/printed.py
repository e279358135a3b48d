"""What model code prints, as the relay collects it: clipped for the step's result, and in batches for `on_output`."""

import codecs
import math
import time

from ..protocol.clip import Clip
from ..protocol.limits import MAX_PRINTED, KiB
from .redraws import Redraws

_BATCH_SECONDS = 0.05


class Printed:
    def __init__(self) -> None:
        self._redraws = Redraws()  # before the clip, or a progress bar would push the rest out
        self._kept = Clip()
        self._batch: Clip | None = None
        self._batch_at = 0.0
        self._streamed = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def __bool__(self) -> bool:
        return bool(self._kept or self._redraws)

    def begin_step(self, stream: bool) -> None:
        self._batch, self._streamed = Clip() if stream else None, 0
        self._decoder.reset()

    def write(self, data: bytes) -> None:
        if not data:
            return
        self._kept.write(self._redraws.write(data))
        if self._batch is not None:
            self._batch.write(data)

    def seconds_to_next_batch(self) -> float:
        return self._batch_at - time.monotonic() if self._batch else math.inf

    def take_batch(self) -> str:
        """After the first MiB the batches shrink, so an endless print becomes a trickle."""
        if not self._batch:
            return ""
        data = self._batch.take()
        self._streamed += len(data)
        self._batch_at = time.monotonic() + _BATCH_SECONDS
        if self._streamed > MAX_PRINTED:
            self._batch = Clip(4 * KiB)
        return self._decoder.decode(data)

    def end_step(self, last_text: str = "") -> str:
        """All that was printed since the last step ended, and then `last_text`."""
        self._batch = None
        if not (self or last_text):
            return ""
        self._kept.write(self._redraws.take_open_line())
        if last_text:
            self._kept.end_line()
            self._kept.write(last_text.encode(errors="replace"))
        return self._kept.take().decode(errors="replace")
