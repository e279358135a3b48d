"""Which system calls a local guest on Linux loses: the ways out that Landlock does not see."""

import errno
import os
from _socket import AF_INET, AF_INET6, AF_UNIX, SOCK_SEQPACKET, SOCK_STREAM

from sandbox_rlm.guest.seccomp import ABSENT, DENY, NEW_LISTENER, PRETEND, Rule, always, equals, only

_SOCKET_TYPE = 0xF
_CLONE_NEWUSER = 0x10000000
_IOCTL_GROUP, _TERMINAL_IOCTLS, _SOCKET_IOCTLS = 0xFF00, 0x5400, 0x8900
_F_SETSIG = 10


def basic(network: bool) -> list[Rule]:
    families = (AF_INET, AF_INET6) if network else ()
    # A datagram pair could be pointed at any unix socket on the machine; these two stay connected to each other.
    pairs = [[equals(0, AF_UNIX), (1, _SOCKET_TYPE, kind)] for kind in (SOCK_STREAM, SOCK_SEQPACKET)]
    return [
        *only("socket", *[[equals(0, family)] for family in families]),
        *only("socketpair", *pairs),
        *only("clone", [(0, _CLONE_NEWUSER, 0)]),
        *always(DENY, "unshare setns ptrace process_vm_readv process_vm_writev bpf perf_event_open userfaultfd"),
        *always(DENY, "add_key request_key keyctl syslog inotify_add_watch fanotify_init mq_open mq_unlink"),
        *always(DENY, "shmget shmat shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl"),
        # A filter cannot read the arguments of the first two, and the others hold memory that nothing counts.
        # Callers fall back on older calls.
        *always(ABSENT, "clone3 openat2 memfd_create memfd_secret"),
        # This could take the whole disk between two of the supervisor's looks. The C library falls back on writing.
        *always(PRETEND | errno.EOPNOTSUPP, "fallocate"),
        # Archivers that run as root expect to be able to give files away.
        *always(PRETEND, "chown fchown lchown fchownat"),
    ]


def in_place_of_namespaces() -> list[Rule]:
    """Stop changes to the metadata of outside files, and to the limits and priorities of outside processes."""
    own_process = [equals(0, 0)]
    rules = [
        # `file_calls` answers chmod and utimensat. A second listener could let them through once the first has gone.
        ("seccomp", DENY, [(1, NEW_LISTENER, NEW_LISTENER)]),
        *always(DENY, "utime utimes futimesat"),
        # As on a file system without extended attributes, which programs expect to meet.
        *always(PRETEND | errno.ENOTSUP, "setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr"),
        *only(
            "ioctl",
            [(1, _IOCTL_GROUP, _TERMINAL_IOCTLS)],
            [(1, _IOCTL_GROUP, _SOCKET_IOCTLS)],
            otherwise=PRETEND | errno.ENOTTY,
        ),
        *only("setpriority", [equals(0, os.PRIO_PROCESS), equals(1, 0)]),
        *always(DENY, "ioprio_set"),
    ]
    for name in ("prlimit64", "sched_setaffinity", "sched_setattr", "sched_setparam", "sched_setscheduler"):
        rules += only(name, own_process)
    return rules


def against_truncation() -> list[Rule]:
    """Old Landlock lets a file be emptied by any route that does not open it for writing."""
    rules = always(DENY, "truncate")
    for name, flags in (("open", 1), ("openat", 2)):
        for mode in (os.O_RDONLY, os.O_ACCMODE):
            rules.append((name, DENY, [(flags, os.O_ACCMODE | os.O_TRUNC, mode | os.O_TRUNC)]))
    return rules


def against_killing(first_process: int) -> list[Rule]:
    """The sandbox ends with its first process, so `pkill -9 python` in a step must miss that one."""
    return [("kill", DENY, [equals(0, target)]) for target in (first_process, -first_process, -1)]


def against_signals(outsiders: list[int]) -> list[Rule]:
    """A filter cannot tell the guest's processes from others, but it can shield a few, and stop a broadcast."""
    rules = [*always(ABSENT, "pidfd_send_signal"), ("fcntl", DENY, [equals(1, _F_SETSIG)])]
    for target in (-1, *[-os.getpgid(pid) for pid in outsiders]):
        rules.append(("kill", DENY, [equals(0, target)]))
    for name in ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo"):
        rules += [(name, DENY, [equals(0, pid)]) for pid in outsiders]
    return rules
