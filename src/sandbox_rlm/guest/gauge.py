"""How much memory the guest has, and how much is left."""

import math
import resource

from ..protocol.limits import MiB

# For each version of cgroups: its controller's name, where it is mounted, its limit and what cannot be reclaimed.
_CGROUPS = (
    ("", "/sys/fs/cgroup", "memory.max", ("anon", "shmem")),
    ("memory", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
)


class Gauge:
    """Reads whichever limits this guest can see: the machine's, its cgroups' and a process's own."""

    def __init__(self) -> None:
        machine = 1024 * _numbers("/proc/meminfo").get("MemTotal:", math.inf)
        soft_limit = resource.getrlimit(resource.RLIMIT_DATA)[0]
        self._per_process = math.inf if soft_limit == resource.RLIM_INFINITY else soft_limit
        self._cgroups = [cgroup for cgroup in _limited_cgroups() if cgroup[0] < machine]
        self.limit = min(machine, self._per_process, *(limit for limit, _, _ in self._cgroups))

    @property
    def known_limit(self) -> int | None:
        return int(self.limit) if self.limit < math.inf else None

    @property
    def limit_in_words(self) -> str:
        return f", of which the sandbox has {self.limit // MiB:.0f} MiB" if self.limit < math.inf else ""

    def room(self, pid: int) -> float:
        rooms = [1024 * _numbers("/proc/meminfo").get("MemAvailable:", math.inf)]
        for limit, statistics, held in self._cgroups:
            numbers = _numbers(statistics)
            rooms.append(limit - sum(numbers.get(name, 0) for name in held))
        if self._per_process < math.inf:
            rooms.append(self._per_process - 1024 * _numbers(f"/proc/{pid}/status").get("VmData:", 0))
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


def _numbers(path: str) -> dict[str, float]:
    rows = map(str.split, _text(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _text(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall().decode(errors="replace")
    except OSError:
        return ""
