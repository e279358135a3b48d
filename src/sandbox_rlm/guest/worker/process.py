"""Keeps the worker's process usable, whatever a step has done to its standard streams and its timers."""

import contextlib
import io
import os
import signal
import sys
from typing import Any


class _StaysOpen(io.FileIO):
    """Logging handlers keep the stream they first saw, so closing `sys.stdout` must not close it."""

    def close(self) -> None:
        pass


class Stdio:
    """Points the standard streams at the relay, and puts them back after code that moved them."""

    def __init__(self, prints: int) -> None:
        self._prints = prints
        self._nothing = os.open(os.devnull, os.O_RDONLY)
        self._streams: dict[str, io.TextIOWrapper] = {}
        self._displaced: list[object] = []
        self.restore()

    def restore(self) -> None:
        for fd, name in enumerate(("stdin", "stdout", "stderr")):
            os.dup2(self._prints if fd else self._nothing, fd)
            if getattr(self._streams.get(name), "buffer", None) is None:  # new, or detached
                # Unbuffered, so that prints keep their place among those of subprocesses and C code.
                raw = _StaysOpen(fd, "w" if fd else "r", closefd=False)
                self._streams[name] = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
            for attribute in (name, f"__{name}__"):
                if (current := getattr(sys, attribute, None)) is not self._streams[name]:
                    self._keep_if_it_could_close(current)
                    setattr(sys, attribute, self._streams[name])

    def _keep_if_it_could_close(self, stream: Any) -> None:
        """Once collected, a stream that code opened on a standard descriptor would close it."""
        with contextlib.suppress(Exception):
            if stream.fileno() <= 2:
                self._displaced.append(stream)

    def flush(self) -> None:
        for name in ("stdout", "stderr"):
            try:
                getattr(sys, name).flush()
            except Exception:  # it may be anything by now
                continue


_TIMER_SIGNALS = (signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF)


class Alarms:
    """A timer can outlast the step that set it, and its handler may raise. So handlers work only during model code."""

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
