"""A timer can outlast the step that set it, and its handler may raise. So that is in place only during model code."""

import signal
from typing import Any

_TIMER_SIGNALS = (signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF)


class Alarms:
    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}

    def mute(self) -> None:
        for number in _TIMER_SIGNALS:
            if callable(handler := signal.getsignal(number)) and handler is not _do_nothing:
                self._handlers[number] = handler
                signal.signal(number, _do_nothing)

    def unmute(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())


def _do_nothing(*_: object) -> None:
    """Unlike SIG_IGN, this is not handed down to child processes."""
