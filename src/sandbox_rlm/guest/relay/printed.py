"""What model code prints, as the relay collects it: clipped for the step's result, and in batches for `on_output`."""

import codecs
import math
import re
import time

from ...protocol.clip import Clip
from ...protocol.limits import MAX_PRINTED, KiB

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


# Progress bars draw a line again and again, after a carriage return. Only what a terminal would show is kept.


_REDRAW = re.compile(rb"\r[^\r\n]")
_LONGEST_DRAWING = 4 * KiB  # a line with a longer one is data, and is left as it is


class Redraws:
    def __init__(self) -> None:
        self._open_line = b""
        self._is_in_data = False

    def __bool__(self) -> bool:
        return bool(self._open_line)

    def write(self, data: bytes) -> bytes:
        """Gives the text that nothing can draw over any more."""
        passed = b""
        if self._is_in_data:
            passed, newline, data = data.partition(b"\n")
            passed, self._is_in_data = passed + newline, not newline
        ended, newline, line = (self._open_line + data).rpartition(b"\n")
        if _REDRAW.search(ended):
            ended = b"\n".join(map(_as_shown, ended.split(b"\n")))
        # The last drawing may be only half there, so it stays apart.
        last_return = max(line.rstrip(b"\r").rfind(b"\r"), 0)
        earlier, last = _as_shown(line[:last_return]).rstrip(b"\r"), line[last_return:]
        if max(len(earlier), len(last)) > _LONGEST_DRAWING:
            self._open_line, self._is_in_data = b"", True
            return passed + ended + newline + line
        self._open_line = earlier + last
        return passed + ended + newline

    def take_open_line(self) -> bytes:
        line, self._open_line, self._is_in_data = self._open_line, b"", False
        return _as_shown(line)


def _as_shown(line: bytes) -> bytes:
    """Carriage returns at the end draw nothing, so they stay: they may be half of a CRLF."""
    drawings = line.rstrip(b"\r")
    if max(map(len, drawings.split(b"\r"))) > _LONGEST_DRAWING:
        return line
    shown = ""
    for drawing in drawings.decode(errors="surrogateescape").split("\r"):
        # With an escape code, columns cannot be counted, and the code most likely clears the line.
        is_whole = "\x1b" in drawing or (drawing and "\x1b" in shown)
        shown = drawing if is_whole else drawing + shown[len(drawing) :]
    return shown.encode(errors="surrogateescape") + line[len(drawings) :]
