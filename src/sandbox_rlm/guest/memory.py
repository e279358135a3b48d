"""Turns running out of memory into a `MemoryError` that can be handled.

Theory of operation. On most machines nothing refuses an allocation: the kernel kills a process once it is too late.
So the relay watches how much room is left while a step runs, and has the worker raise `MemoryError` a little before the
end. Where allocations are refused, Python may be unable to build even the error's traceback. So the worker holds a
reserve while model code runs, and lets go of it first.
"""

import contextlib
import mmap
import os
import signal
import time

from ..protocol.limits import MiB
from .gauge import Gauge

LOW_MEMORY = signal.SIGUSR2
_MARGIN = 64 * MiB
_NO_ROOM = 4 * MiB
_FASTEST_GROWTH = 4096 * MiB  # a second
_SHORTEST_WAIT = 0.01
_RESERVE = 32 * MiB


class Watch:
    """The relay's part, for one worker."""

    def __init__(self, gauge: Gauge, pid: int) -> None:
        self._gauge, self._pid = gauge, pid
        self._warn_below: float | None = None
        self._look_at = 0.0
        self._full_since: float | None = None

    def begin_step(self) -> None:
        self._look_at = time.monotonic() + _SHORTEST_WAIT
        self._warn_below = self._full_since = None

    def seconds_to_next_look(self) -> float:
        return self._look_at - time.monotonic()

    def look(self, is_running: bool) -> bool:
        """Warn the worker if it is due. False if it has had no room for a second, and so is not going to recover."""
        now, room = time.monotonic(), self._gauge.room(self._pid)
        self._look_at = now + min(max(room / _FASTEST_GROWTH, _SHORTEST_WAIT), 1)
        if is_running:
            is_low = self._warn_below is not None and room < self._warn_below
            if is_low:
                os.kill(self._pid, LOW_MEMORY)
            if is_low or self._warn_below is None:
                # Code that starts with little room may use half of it, if only to delete what takes up the rest.
                self._warn_below = min(_MARGIN, self._gauge.limit / 4, room / 2)
        self._full_since = (self._full_since or now) if room < _NO_ROOM else None
        return self._full_since is None or now < self._full_since + 1


class Reserve:
    """The worker's part. The pages are never touched, so they count only against a limit that refuses."""

    def __init__(self, gauge: Gauge) -> None:
        self._size = int(min(_RESERVE, gauge.limit / 8))
        self._pages: mmap.mmap | None = None

    def hold(self) -> None:
        """As much as leaves a step as much again."""
        size = self._size
        while self._pages is None and size >= MiB:
            try:
                with mmap.mmap(-1, size, mmap.MAP_PRIVATE):
                    self._pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            except (OSError, MemoryError):
                size //= 2

    def release(self) -> None:
        self._pages = None  # closing it by a call could itself need memory


def volunteer_for_oom_killer() -> None:
    """So that the kernel takes the worker, which can be replaced, before the relay."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
        file.write(b"1000")
