"""An imitation of macOS on Linux, for the launcher's branches that no Linux run reaches.

It is as awkward as macOS where the launcher could trip: a child inherits no kqueue, orphans are not adopted, and
`(deny default)` does not hide other processes. Run as a script, it stands in for `sandbox-exec`. It says nothing about
whether the real one accepts the profile.
"""

import contextlib
import ctypes
import errno
import os
import re
import resource
import select
import struct
import sys
import types
import zlib

# Inherited by every descendant and readable from outside, as membership of a sandbox is.
_MARK = resource.RLIMIT_RTTIME
_PIDFD_OPEN = 434  # conda's Python has no os.pidfd_open
# Run first in the sandbox. It answers only kern.procargs2 about the parent, with this error or none.
_SYSCTL = """
import ctypes, os, types
def sysctl(name, length, *_):
    assert name[:length] == [1, 49, os.getppid()]
    ctypes.set_errno({error})
    return -bool({error})
ctypes.CDLL = lambda *_, **__: types.SimpleNamespace(sysctl=sysctl)
"""


def imitate(sandbox_exec):
    """Call this in the launcher, before it imports the supervisor."""
    sys.platform = "darwin"
    select.kqueue, select.kevent = _Kqueue, lambda pid, *_: pid
    select.KQ_FILTER_PROC = select.KQ_EV_ADD = select.KQ_NOTE_EXIT = 0
    os.register_at_fork(after_in_child=_close_kqueues)
    os.scandir, os.lchflags = _scandir_with_flags, lambda path, _: os.lstat(path)

    from sandbox_rlm.backends.local import macos

    macos.ctypes = types.SimpleNamespace(**{**vars(ctypes), "c_int": _IntType()})
    macos._SANDBOX_EXEC = sandbox_exec
    macos._libc = types.SimpleNamespace(
        sandbox_check=_sandbox_check, proc_listallpids=_list_pids, proc_pid_rusage=_usage
    )


def imitate_in_guest(monkeypatch):
    """What `writers` meets under Python 3.12: no waitid, leases only for Apple's own programs, and libproc."""

    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    libc = types.SimpleNamespace(proc_listchildpids=_list_children, proc_listpidspath=_list_holders)
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.delattr(os, "waitid")
    monkeypatch.setattr("fcntl.fcntl", refuse)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: libc)


class _IntType:
    def in_dll(self, library, name):
        return ctypes.c_int({"SANDBOX_CHECK_NO_REPORT": 0x40000000}[name])

    def __mul__(self, length):
        return ctypes.c_int * length


class _Kqueue:
    def control(self, events, _):
        self._descriptor = ctypes.CDLL(None).syscall(_PIDFD_OPEN, events[0], 0)

    def fileno(self):
        return self._descriptor

    def close(self):
        os.close(self._descriptor)


def _close_kqueues():
    for name in os.listdir("/proc/self/fd"):
        if "pidfd" in os.path.realpath(f"/proc/self/fd/{name}"):
            os.close(int(name))


def _scandir_with_flags(directory, scandir=os.scandir):
    """Only deleting, which goes by descriptors, reads the flags."""
    if not isinstance(directory, int):
        return scandir(directory)
    flagged = types.SimpleNamespace(st_flags=2)
    return [types.SimpleNamespace(name=e.name, is_dir=e.is_dir, stat=lambda **_: flagged) for e in scandir(directory)]


def _mark_of(plan):
    return 2**40 + zlib.crc32(plan)


def _sandbox_check(pid, operation, flags, path=b""):
    try:
        mark = resource.prlimit(pid, _MARK)[0]
    except OSError:
        return -1
    return int(mark not in (resource.RLIM_INFINITY, _mark_of(path)))


def _all_pids():
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _fill(pids, size, found):
    found = found[: size // 4]
    pids[: len(found)] = found
    return len(found)


def _list_pids(pids, size):
    return _fill(pids, size, _all_pids())


def _list_children(parent, pids, size):
    def is_child(pid):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/status") as file:
            return f"\nPPid:\t{parent}\n" in file.read()

    return _fill(pids, size, list(filter(is_child, _all_pids())))


def _list_holders(kind, _, path, flags, pids, size):
    """Unlike the other two, it gives a number of bytes, and -1 for an error."""

    def is_holder(pid):
        with contextlib.suppress(OSError):
            directory = b"/proc/%d/fd/" % pid
            return any(os.path.realpath(directory + name) == path for name in os.listdir(directory))

    assert (kind, flags) == (1, 0)
    return 4 * _fill(pids, size, list(filter(is_holder, _all_pids()))) if os.path.exists(path) else -1


def _usage(pid, flavour, usage):
    try:
        with open(f"/proc/{pid}/statm") as file:
            resident = int(file.read().split()[1]) * resource.getpagesize()
    except OSError:
        return -1
    # struct rusage_info_v0: a uuid, seven counters, the footprint, two times
    usage.raw = struct.pack("16x56xQ16x", resident)
    return 0


def _hides_environments(profile):
    """Either operation is enough to read one, and process-info is allowed unless it is denied by name."""
    _, denial, rest = profile.rpartition("(deny process-info*)")
    openings = ("(allow process-info*)", "(allow process-info-pidinfo)", "(target others)")
    sysctl_prefixes = re.findall(r'\(sysctl-name-prefix "(.*?)"', profile)
    by_sysctl = "(allow sysctl-read)" in profile or "kern.procargs2".startswith(tuple(sysctl_prefixes))
    return bool(denial) and not by_sysctl and not any(opening in rest for opening in openings)


def _readable(profile, parameters):
    """Landlock has no denials, so this grants what lies beside each. Unlike on macOS, its folder cannot be listed."""
    denied = [parameters[name] for name in re.findall(r'\(deny file-read\* .*\(param "(\w+)"\)', profile)]
    pending, readable = list(parameters.values()), []
    for path in pending:
        if any(each.startswith(f"{path}/") for each in denied):
            pending += [entry.path for entry in os.scandir(path) if not entry.is_symlink()]
        elif path not in denied:
            readable.append(path)
    return readable


def _sandbox_exec(arguments):
    source, flag, profile, *rest = arguments
    parameters = {}
    while rest[0] == "-D":
        name, _, parameters[name] = rest[1].partition("=")
        del rest[:2]
    assert flag == "-p" and set(re.findall(r'\(param "(\w+)"\)', profile)) == set(parameters)

    for name in ("", ".guest", ".backends", ".backends.local"):
        package = sys.modules[f"sandbox_rlm{name}"] = types.ModuleType(f"sandbox_rlm{name}")
        package.__path__ = [source + name.replace(".", "/")]
    from sandbox_rlm.backends.local import landlock, syscalls
    from sandbox_rlm.guest import seccomp

    resource.setrlimit(_MARK, (_mark_of(os.fsencode(parameters["PLAN"])),) * 2)
    seccomp.forgo_new_privileges()
    landlock.restrict(landlock.version(), _readable(profile, parameters), [parameters["WRITABLE"]])
    seccomp.install(syscalls.basic("network-outbound" in profile))
    code = rest.index("-c") + 1
    rest[code] = _SYSCTL.format(error=errno.EPERM if _hides_environments(profile) else 0) + rest[code]
    os.execv(rest[0], rest)


if __name__ == "__main__":
    _sandbox_exec(sys.argv[1:])
