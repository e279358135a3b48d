"""Delivers text to `on_output` on a thread of its own, so a slow or raising callback cannot hold up a step."""

import collections
import contextvars
import threading
from collections.abc import Callable

from ..protocol.clip import Clip
from ..protocol.limits import MAX_PRINTED
from ..telemetry import logger

Callback = Callable[[str], object]

_CATCH_UP_SECONDS = 0.5


class LiveOutput:
    def __init__(self) -> None:
        self._has_warned = False
        self._lock = threading.Lock()  # guards what follows
        self._backlog: collections.deque[tuple[Callback, contextvars.Context, Clip]] = collections.deque()
        self._thread: threading.Thread | None = None

    def write(self, text: str, callback: Callback, context: contextvars.Context) -> None:
        """Text goes to the callback that was set when its step began."""
        with self._lock:
            if not self._backlog or self._backlog[-1][0] != callback:
                self._backlog.append((callback, context.copy(), Clip(4 * MAX_PRINTED)))
            self._backlog[-1][2].write(text.encode(errors="replace"))
            if self._thread is None:
                thread = threading.Thread(target=self._deliver, daemon=True)
                thread.start()
                self._thread = thread

    def catch_up(self) -> None:
        """Give the callback a moment, so that a step's text normally comes before its result."""
        if thread := self._thread:
            thread.join(_CATCH_UP_SECONDS)

    def _deliver(self) -> None:
        while True:
            with self._lock:
                if not self._backlog:
                    self._thread = None
                    return
                callback, context, text = self._backlog.popleft()
            try:
                context.run(callback, text.take().decode(errors="replace"))
            except BaseException:
                if not self._has_warned:
                    logger.warning("on_output raised. The step goes on.", exc_info=True)
                self._has_warned = True
