"""The supervisor's means on Linux: confining the guest, and finding its processes.

Theory of operation. Three layers confine the guest. Landlock limits files, and seccomp closes the ways out that
Landlock does not see. Both are required. Namespaces come on top where the kernel grants them. Without them the filter
is stricter, and the keeper carries out a few calls for the guest (see `file_calls`).

The supervisor adopts orphans, so the guest's processes are exactly its descendants, whatever sessions they start.
"""

import os
import resource

from sandbox_rlm.backends.local import landlock, namespaces, scratch, syscalls
from sandbox_rlm.backends.local.file_calls import FileCallProxy
from sandbox_rlm.backends.local.plan import Plan, kill
from sandbox_rlm.backends.local.proof import prove
from sandbox_rlm.guest import seccomp

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SIGKILL = 9


def adopt_orphans() -> None:
    """Keep a process that forks twice among our descendants."""
    if os.path.realpath("/proc/self") != f"/proc/{os.getpid()}":
        raise OSError("/proc is missing or belongs to another container, so the guest's processes could not be found")
    seccomp.call("prctl", _PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    seccomp.call("prctl", _PR_SET_PDEATHSIG, _SIGKILL)


class Confinement:
    """The guest calls `enter`. Where there is a keeper, that makes it before forking the guest, and calls `attend`."""

    def __init__(self, plan: Plan, outsiders: list[int], isolated: bool) -> None:
        self._plan, self._outsiders, self._isolated = plan, outsiders, isolated
        self._writable = scratch.guest_directory(plan.root)
        self._proxy = None if isolated else FileCallProxy(plan.root)
        self._readable = [*plan.readable, *(path for _, path, _, _ in plan.mounts)]
        if not isolated:
            adopt_orphans()  # The proxy reads its callers' memory, which many kernels let only an ancestor do.
            landlock.pin([self._writable, *self._readable])

    def attend(self) -> None:
        if self._proxy:
            self._proxy.start()

    def enter(self, port: int) -> None:
        """Confine this process, and replace it with the plan's command."""
        plan = self._plan
        die_with_parent()
        os.setsid()  # Out of its parent's group, which the guest could otherwise signal or keep alive.
        _volunteer_for_oom_killer()
        version = landlock.version()
        seccomp.forgo_new_privileges()
        landlock.restrict(version, *self._grants())
        seccomp.drop_capabilities()
        if self._proxy:
            self._proxy.divert()
        seccomp.install(self._rules(version), newer_calls=seccomp.ABSENT)
        # Unlike RLIMIT_AS, this ignores address space that is only reserved, of which threads take a great deal.
        ceiling = resource.getrlimit(resource.RLIMIT_DATA)[1]
        limit = plan.memory + plan.start.inherited
        limit = limit if ceiling == resource.RLIM_INFINITY else min(limit, ceiling)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        prove(plan.root, port, plan.network, plan.command[0])
        plan.start.execute(plan.command, namespaces.with_fixed_paths(plan) if self._isolated else plan.env)

    def _grants(self) -> tuple[list[str], list[str]]:
        """The readable paths and the writable ones."""
        if not self._isolated:
            return self._readable, [self._writable]
        # Once the host's /proc is covered, the new root holds nothing that the guest may not read.
        readable = ["/"] if namespaces.mount_proc() else self._readable
        return readable, [self._writable, *scratch.TEMPORARY, *namespaces.OWN_DEVICES]

    def _rules(self, landlock_version: int) -> list[seccomp.Rule]:
        rules = syscalls.basic(self._plan.network) + syscalls.against_killing(os.getpid())
        if not self._isolated:
            rules += syscalls.in_place_of_namespaces()
            if landlock_version < landlock.COVERS_TRUNCATION:
                rules += syscalls.against_truncation()
            if landlock_version < landlock.COVERS_SIGNALS:
                rules += syscalls.against_signals(self._outsiders)
        return rules


def kill_all(plan: Plan, child: int) -> None:
    """Kill until no child is left. Orphans become our children, so that means no descendant is.

    Only macOS needs the arguments.
    """
    try:
        while True:
            kill(_descendants())
            os.wait()
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    except ChildProcessError:
        pass


def guest_processes(plan: Plan, keeper: int | None) -> list[int]:
    return [pid for pid in _descendants() if pid != keeper]


def is_over_memory(plan: Plan, pids: list[int]) -> bool:
    """Whether the processes together hold too much. One that only allocates gets its MemoryError first."""
    allowed = plan.memory + plan.memory // 4
    resident = {pid: _bytes(f"/proc/{pid}/status", (b"RssAnon:", b"RssShmem:")) for pid in pids}
    if sum(resident.values()) <= allowed:
        return False
    # That counted the pages of a forked process twice. The exact figure is slower to get, and a process can hide it.
    shares = (_bytes(f"/proc/{pid}/smaps_rollup", (b"Pss_Anon:", b"Pss_Shmem:")) for pid in resident)
    return sum(share or rough for share, rough in zip(shares, resident.values(), strict=True)) > allowed


def unnamed_bytes(plan: Plan, pids: list[int]) -> int:
    """The size of the deleted files that the processes hold open on the scratch directory's disk."""
    device, sizes = os.stat(plan.root).st_dev, {}
    for path in [path for pid in pids for path in _entries(f"/proc/{pid}/fd")]:
        try:
            status = os.stat(path)
        except OSError:
            continue
        if status.st_dev == device and not status.st_nlink:
            sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def _volunteer_for_oom_killer() -> None:
    try:
        with open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
            file.write(b"1000")
    except OSError:
        pass


def _descendants() -> list[int]:
    me = os.getpid()
    # Some kernels are built without the lists of children, which leaves asking every process for its parent.
    by_parent = None if os.path.exists(f"/proc/{me}/task/{me}/children") else _children_by_parent()
    found = [me]
    for pid in found:
        found += _children(pid) if by_parent is None else by_parent.pop(pid, [])
    return found[1:]


def _children(pid: int) -> list[int]:
    return [int(child) for thread in _entries(f"/proc/{pid}/task") for child in _read(f"{thread}/children").split()]


def _children_by_parent() -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        children.setdefault(_parent(int(name)), []).append(int(name))
    return children


def _parent(pid: int) -> int:
    after_name = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    return int(after_name[1]) if after_name else 0


def _bytes(path: str, fields: tuple[bytes, ...]) -> int:
    return sum(int(line.split()[1]) << 10 for line in _read(path).split(b"\n") if line.startswith(fields))


def _entries(directory: str) -> list[str]:
    """The paths in a directory under /proc, or none if its process has gone."""
    try:
        return [f"{directory}/{name}" for name in os.listdir(directory)]
    except OSError:
        return []


def _read(path: str) -> bytes:
    """A file under /proc, or nothing if its process has gone."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""
