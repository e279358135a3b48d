"""Delivers text to `on_output` on a thread of its own, so a slow or raising callback cannot hold up a step."""

import contextvars
import threading
from collections.abc import Callable

from ..log import logger
from ..protocol.clip import Clip
from ..protocol.limits import MAX_PRINTED

_CATCH_UP_SECONDS = 0.5


class LiveOutput:
    def __init__(self) -> None:
        self._backlog = Clip(4 * MAX_PRINTED)
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._has_warned = False

    def write(self, text: str, callback: Callable[[str], object]) -> None:
        with self._lock:
            self._backlog.write(text.encode(errors="replace"))
            if self._thread is None:
                run = contextvars.copy_context().run
                self._thread = threading.Thread(target=run, args=(self._deliver, callback), daemon=True)
                self._thread.start()

    def catch_up(self) -> None:
        """Give the callback a moment, so that a step's text normally comes before its result."""
        if thread := self._thread:
            thread.join(_CATCH_UP_SECONDS)

    def _deliver(self, callback: Callable[[str], object]) -> None:
        while True:
            with self._lock:
                if not self._backlog:
                    self._thread = None
                    return
                text = self._backlog.take().decode(errors="replace")
            try:
                callback(text)
            except BaseException:
                if not self._has_warned:
                    logger.warning("on_output raised. The step goes on.", exc_info=True)
                self._has_warned = True
