"""The supervisor's means on macOS: `sandbox-exec`, and finding the processes it confines. Not yet run on a Mac."""

import ctypes
import os
import struct
import sys

from sandbox_rlm.backends.local import proof, scratch
from sandbox_rlm.backends.local.plan import Plan, kill

_SANDBOX_EXEC = "/usr/bin/sandbox-exec"
# `(deny default)` leaves out the three denials that follow it. Fcntls 80 and 110, F_MAKECOMPRESSED and
# F_TRANSFEREXTENTS, change a file through a descriptor that is open only for reading. Fcntl 42, F_PREALLOCATE, could
# take the whole disk at once.
# kern.procargs2 gives away the environment of the user's other processes if either process-info or sysctl-read allows
# it, which is why the sysctls are listed. `writers` needs the list of process ids.
# Java asks for its processor by writing one. The shared memory is that of multiprocessing, PyTorch and OpenMP.
# matplotlib does without system_profiler, but fails to import if that runs and cannot list the fonts.
# macOS gives the pty extension only for terminals that the sandbox itself opened.
_PROFILE = """
(version 1)
(deny default)
(deny process-info*)
(deny system-fcntl (fcntl-command 42 80 110))
(deny mach-lookup (xpc-service-name-prefix ""))
(allow process-fork process-exec file-read-metadata ipc-posix-sem)
(deny process-exec (literal "/usr/sbin/system_profiler"))
(allow signal (target same-sandbox))
(allow process-info* (target self))
(allow process-info* (target same-sandbox))
(allow process-info-listpids)
(allow sysctl-read
  (sysctl-name-prefix "hw.") (sysctl-name-prefix "machdep.cpu.") (sysctl-name-prefix "kern.os")
  (sysctl-name-prefix "kern.sysv.") (sysctl-name-prefix "sysctl.proc_")
  (sysctl-name "kern.argmax" "kern.boottime" "kern.hostname" "kern.maxfiles" "kern.maxfilesperproc" "kern.maxproc"
               "kern.ngroups" "kern.secure_kernel" "kern.usrstack64" "kern.version" "vm.loadavg"))
(allow sysctl-write (sysctl-name "kern.grade_cputype"))
(allow ipc-posix-shm
  (ipc-posix-name-prefix "/psm_") (ipc-posix-name-prefix "/torch_") (ipc-posix-name-prefix "/__KMP_REGISTERED_LIB_"))
(allow pseudo-tty)
(allow file-read* file-write* file-ioctl (literal "/dev/ptmx") (literal "/dev/tty"))
(allow file-read* file-write* file-ioctl (require-all (regex #"^/dev/ttys[0-9]+$") (extension "com.apple.sandbox.pty")))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))
(allow file-read* (literal "/") (literal (param "PLAN")))
(allow file-read* file-write-data (literal "/dev/null") (literal "/dev/zero") (subpath "/dev/fd"))
(allow file-read* file-write* file-map-executable (subpath (param "WRITABLE")))
(deny file-write-acl (subpath (param "WRITABLE")))
"""
# Names are resolved by mDNSResponder, so its socket is the one unix socket that can be reached.
_NETWORK = """
(allow network-outbound (remote ip "*:*") (literal "/private/var/run/mDNSResponder"))
(allow network-bind network-inbound (local ip "*:*"))
(allow system-socket (require-all (socket-domain AF_SYSTEM) (socket-protocol 2)))
(allow mach-lookup (global-name "com.apple.SystemConfiguration.DNSConfiguration")
                   (global-name "com.apple.SystemConfiguration.configd") (global-name "com.apple.trustd.agent"))
"""
_FILTER_PATH = 1
_MOST_PROCESSES = 100_000
_USAGE_SIZE, _FOOTPRINT_OFFSET = 96, 72

_libc = ctypes.CDLL(None)


def adopt_orphans() -> None:
    """macOS has no subreapers. `_members` finds orphans by their sandbox instead."""


def die_with_parent() -> None:
    """macOS has no signal for the death of a parent."""


class Confinement:
    def __init__(self, plan: Plan, outsiders: list[int], isolated: bool) -> None:
        self._plan = plan

    def attend(self) -> None:
        """The guest needs nothing from its keeper."""

    def enter(self, port: int) -> None:
        if not os.path.exists(_SANDBOX_EXEC):
            raise OSError(f"{_SANDBOX_EXEC} is missing")
        if _libc.sandbox_check(os.getpid(), None, 0) == 1:
            raise OSError("this program is itself in a macOS sandbox, and one cannot be started inside another")
        with open(proof.__file__, encoding="utf-8") as file:
            check = [sys.executable, "-I", "-S", "-X", "utf8", "-c", file.read(), self._plan.root, str(port)]
        os.chdir("/")  # Python asks for its working directory, which therefore has to be readable.
        os.execve(_SANDBOX_EXEC, [_SANDBOX_EXEC, *profile_arguments(self._plan), *check], {})


def profile_arguments(plan: Plan) -> list[str]:
    """Paths go in as parameters, so that none needs quoting."""
    readable = {f"READABLE_{index}": path for index, path in enumerate(plan.readable)}
    parameters = {"PLAN": f"{plan.root}/plan", "WRITABLE": scratch.guest_directory(plan.root), **readable}
    grants = "".join(f'(allow file-read* file-map-executable (subpath (param "{name}")))\n' for name in readable)
    # The last rule that matches wins, so a mount inside another comes after it.
    for index, (_, _, source, hidden) in enumerate(sorted(plan.mounts, key=lambda mount: mount[2])):
        parameters[f"MOUNT_{index}"] = source
        grants += f'(allow file-read* file-map-executable (subpath (param "MOUNT_{index}")))\n'
        for number, name in enumerate(hidden):
            parameters[f"HIDDEN_{index}_{number}"] = f"{source}/{name}"
            grants += f'(deny file-read* file-map-executable (subpath (param "HIDDEN_{index}_{number}")))\n'
    arguments = ["-p", _PROFILE + grants + (_NETWORK if plan.network else "")]
    for name, path in parameters.items():
        arguments += ["-D", f"{name}={path}"]
    return arguments


def kill_all(plan: Plan, keeper: int) -> None:
    # The keeper's group first, for a guest that has not entered its sandbox yet.
    targets, killed = {keeper, -keeper}, set[int]()
    while targets:
        kill(sorted(targets, reverse=True))
        killed |= targets
        targets = set(_members(plan)) - killed
    os.waitpid(keeper, 0)


def guest_processes(plan: Plan, keeper: int | None) -> list[int]:
    return _members(plan)


def is_over_memory(plan: Plan, pids: list[int]) -> bool:
    """This is the only cap: macOS either ignores RLIMIT_DATA or counts reserved address space against it."""
    total = 0
    for pid in pids:
        usage = ctypes.create_string_buffer(_USAGE_SIZE)
        if _libc.proc_pid_rusage(pid, 0, usage) == 0:
            total += struct.unpack_from("Q", usage, _FOOTPRINT_OFFSET)[0]
    return total > plan.memory


def unnamed_bytes(plan: Plan, pids: list[int]) -> int:
    """Deleted files that are still open are not counted here. The limit on one file's size still holds for each."""
    return 0


def _members(plan: Plan) -> list[int]:
    """Whatever their parent or session, only this sandbox's processes may read its plan but not the file beside it."""
    check = _libc.sandbox_check
    check.argtypes = [ctypes.c_int, ctypes.c_char_p, ctypes.c_int]  # The path is variadic, which matters on arm64.
    flags = _FILTER_PATH | ctypes.c_int.in_dll(_libc, "SANDBOX_CHECK_NO_REPORT").value
    allowed, denied = os.fsencode(f"{plan.root}/plan"), os.fsencode(f"{plan.root}/canary")
    pids = (ctypes.c_int * _MOST_PROCESSES)()
    count = _libc.proc_listallpids(pids, ctypes.sizeof(pids))
    return [
        pid
        for pid in pids[: max(count, 0)]
        if pid > 1
        and check(pid, b"file-read-data", flags, denied) == 1
        and check(pid, b"file-read-data", flags, allowed) == 0
    ]
