"""Turns running out of memory into a `MemoryError` that can be handled.

Theory of operation. On most machines nothing refuses an allocation: the kernel kills a process once it is too late.
So the relay watches how much room is left while a step runs, and has the worker raise `MemoryError` a little before the
end. Where allocations are refused, Python may be unable to build even the error's traceback. So the worker holds a
reserve while model code runs, and lets go of it first.
"""

import contextlib
import math
import mmap
import os
import resource
import signal
import time

from ..protocol.limits import MiB

LOW_MEMORY = signal.SIGUSR2
_MARGIN = 64 * MiB
_NO_ROOM = 4 * MiB
_FASTEST_GROWTH = 4096 * MiB  # a second
_SHORTEST_WAIT = 0.01
_RESERVE = 32 * MiB
# For each version of cgroups: its controller's name, where it is mounted, its limit and what cannot be reclaimed.
_CGROUPS = (
    ("", "/sys/fs/cgroup", "memory.max", ("anon", "shmem")),
    ("memory", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
)

inherited = 0
"""What the warm parent's libraries had mapped in a local guest. Its limit was raised by as much."""


class Gauge:
    """Reads whichever limits this guest can see: the machine's, its cgroups' and a process's own."""

    def __init__(self) -> None:
        machine = 1024 * _number(_text("/proc/meminfo"), "MemTotal:", math.inf)
        soft_limit = resource.getrlimit(resource.RLIMIT_DATA)[0]
        self._per_process = math.inf if soft_limit == resource.RLIM_INFINITY else soft_limit
        self._cgroups = [cgroup for cgroup in _limited_cgroups() if cgroup[0] < machine]
        self.limit = min(machine, self._per_process - inherited, *(limit for limit, _, _ in self._cgroups))

    @property
    def known_limit(self) -> int | None:
        return int(self.limit) if self.limit < math.inf else None

    @property
    def limit_in_words(self) -> str:
        return f", of which the sandbox has {self.limit // MiB:.0f} MiB" if self.limit < math.inf else ""

    def room(self, pid: int) -> float:
        rooms = [1024 * _number(_text("/proc/meminfo"), "MemAvailable:", math.inf)]
        for limit, statistics, held in self._cgroups:
            text = _text(statistics)
            rooms.append(limit - sum(_number(text, f"{name} ", 0) for name in held))
        if self._per_process < math.inf:
            rooms.append(self._per_process - 1024 * _number(_text(f"/proc/{pid}/status"), "VmData:", 0))
        return min(rooms)


def _limited_cgroups() -> list[tuple[int, str, tuple[str, ...]]]:
    """This process's cgroup and those above it: each one's limit, its file of statistics, and which of them count."""
    paths = dict(line.split(":", 2)[1:] for line in _text("/proc/self/cgroup").splitlines())
    found = []
    for controller, top, limit_file, held in _CGROUPS:
        parts = paths.get(controller, "").rstrip("/").split("/")
        for depth in range(1, len(parts) + 1):
            directory = top + "/".join(parts[:depth])
            if (limit := _text(f"{directory}/{limit_file}").strip()).isdigit():
                found.append((int(limit), f"{directory}/memory.stat", held))
    return found  # type: ignore[return-value]


def _number(text: str, label: str, otherwise: float) -> float:
    """The one after `label`, which begins a line."""
    words = f"\n{text}".partition(f"\n{label}")[2].split(maxsplit=1)
    return int(words[0]) if words and words[0].isdigit() else otherwise


def _text(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall().decode(errors="replace")
    except OSError:
        return ""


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
        """Reserve at most half of the free memory."""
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
