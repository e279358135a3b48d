"""System-call filters for 64-bit Linux on x86-64 and arm64.

The local launcher loads this file at every start and cloud guests load it under another package name, so it imports
little, and nothing of ours.
"""

import ctypes
import errno
import os
import struct
import sys

# (argument index, mask, value): holds when the argument's low 32 bits, masked, equal the value.
Condition = tuple[int, int, int]
# (system call, verdict, conditions). The first rule whose conditions all hold decides; with none, the call goes ahead.
Rule = tuple[str, int, list[Condition]]

ALLOW = 0x7FFF0000
PRETEND = 0x00050000  # "Fail" with errno 0: the call does nothing and reports success.
DENY = PRETEND | errno.EPERM
ABSENT = PRETEND | errno.ENOSYS
ASK_LISTENER = 0x7FC00000
NEW_LISTENER = 8

_MACHINES = ("x86_64", "aarch64")
_AUDIT_ARCHES = (0xC000003E, 0xC00000B7)
_NUMBERS: dict[str, tuple[int | None, int | None]] = {
    "add_key": (248, 217),
    "bpf": (321, 280),
    "capset": (126, 91),
    "chmod": (90, None),
    "chown": (92, None),
    "clone": (56, 220),
    "clone3": (435, 435),
    "fallocate": (285, 47),
    "fanotify_init": (300, 262),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "fchown": (93, 55),
    "fchownat": (260, 54),
    "fcntl": (72, 25),
    "fremovexattr": (199, 16),
    "fsetxattr": (190, 7),
    "futimesat": (261, None),
    "inotify_add_watch": (254, 27),
    "io_uring_enter": (426, 426),
    "io_uring_register": (427, 427),
    "io_uring_setup": (425, 425),
    "ioctl": (16, 29),
    "ioprio_set": (251, 30),
    "keyctl": (250, 219),
    "kill": (62, 129),
    "landlock_add_rule": (445, 445),
    "landlock_create_ruleset": (444, 444),
    "landlock_restrict_self": (446, 446),
    "lchown": (94, None),
    "link": (86, None),
    "linkat": (265, 37),
    "lremovexattr": (198, 15),
    "lsetxattr": (189, 6),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "mount": (165, 40),
    "mount_setattr": (442, 442),
    "mq_open": (240, 180),
    "mq_unlink": (241, 181),
    "msgctl": (71, 187),
    "msgget": (68, 186),
    "msgrcv": (70, 188),
    "msgsnd": (69, 189),
    "open": (2, None),
    "openat": (257, 56),
    "openat2": (437, 437),
    "perf_event_open": (298, 241),
    "pidfd_open": (434, 434),
    "pidfd_send_signal": (424, 424),
    "prctl": (157, 167),
    "prlimit64": (302, 261),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "ptrace": (101, 117),
    "removexattr": (197, 14),
    "request_key": (249, 218),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
    "sched_setaffinity": (203, 122),
    "sched_setattr": (314, 274),
    "sched_setparam": (142, 118),
    "sched_setscheduler": (144, 119),
    "seccomp": (317, 277),
    "semctl": (66, 191),
    "semget": (64, 190),
    "semop": (65, 193),
    "semtimedop": (220, 192),
    "setns": (308, 268),
    "setpriority": (141, 140),
    "setxattr": (188, 5),
    "shmat": (30, 196),
    "shmctl": (31, 195),
    "shmget": (29, 194),
    "socket": (41, 198),
    "socketpair": (53, 199),
    "syslog": (103, 116),
    "tgkill": (234, 131),
    "tkill": (200, 130),
    "truncate": (76, 45),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "unshare": (272, 97),
    "userfaultfd": (323, 282),
    "utime": (132, None),
    "utimensat": (280, 88),
    "utimes": (235, None),
}
_NEWEST_KNOWN = 452
_FIRST_X32 = 0x40000000

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER_OFFSET, _ARCH_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16
_WORD = 0xFFFFFFFF
_PR_SET_NO_NEW_PRIVS = 38
_SET_MODE_FILTER = _ALL_THREADS = 1
_WAIT_KILLABLE = 32
_CAPABILITY_VERSION_3 = 0x20080522

_libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None


def call(name: str, *arguments: int | bytes | None) -> int:
    """Make a system call that `os` lacks. Arguments left out are zero."""
    number = _NUMBERS[name][_machine()]
    assert _libc is not None
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *arguments)]
    result: int = _libc.syscall(*words, *[None] * (6 - len(arguments)))
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")
    return result


def name_of(number: int) -> str:
    machine = _machine()
    return next(name for name, numbers in _NUMBERS.items() if numbers[machine] == number)


def equals(index: int, value: int) -> Condition:
    return index, _WORD, value & _WORD


def always(verdict: int, names: str) -> list[Rule]:
    """One verdict for each of the space-separated calls."""
    return [(name, verdict, []) for name in names.split()]


def only(name: str, *allowed: list[Condition], otherwise: int = DENY) -> list[Rule]:
    """Let a call through only in the given cases."""
    return [*((name, ALLOW, conditions) for conditions in allowed), (name, otherwise, [])]


def forgo_new_privileges() -> None:
    """Make setuid programs inert, which seccomp and Landlock both ask for."""
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1)


def drop_capabilities() -> None:
    """Take root's powers from this thread."""
    call("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24))


def install(rules: list[Rule], *, newer_calls: int = ALLOW, all_threads: bool = True) -> None:
    """Filter every thread of this process, or only this one, and all its descendants, for good.

    io_uring and foreign ABIs are always denied, because either is a way round any rule. `newer_calls` is the verdict
    on calls that the kernel gained after the table above.
    """
    code = _assemble([*always(DENY, "io_uring_setup io_uring_enter io_uring_register"), *rules], newer_calls)
    if thread := _load(code, _ALL_THREADS if all_threads else 0):
        raise OSError(f"seccomp: thread {thread} has a filter of its own")


def listen(rules: list[Rule]) -> int:
    """Have the calls whose verdict is ASK_LISTENER answered by whoever holds the returned descriptor."""
    code = _assemble(rules, ALLOW)
    try:
        return _load(code, NEW_LISTENER | _WAIT_KILLABLE)  # A signal then cannot repeat a call that was carried out.
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    return _load(code, NEW_LISTENER)  # Linux before 5.19


def shut_sockets() -> None:
    """Make creating any socket but an AF_UNIX one raise PermissionError, here and in all descendants."""
    import _socket

    try:
        unix = [equals(0, _socket.AF_UNIX)]
        install([*only("socket", unix), *only("socketpair", unix)])
    except OSError as error:
        raise OSError(f"Cannot turn the network off with a seccomp filter: {error}") from error
    for family in (_socket.AF_INET, _socket.AF_INET6):
        try:
            _socket.socket(family, _socket.SOCK_DGRAM).close()
        except PermissionError:
            continue
        raise OSError("Cannot turn the network off: the kernel accepted a seccomp filter but does not enforce it")


def _load(code: bytes, flags: int) -> int:
    buffer = ctypes.create_string_buffer(code)
    forgo_new_privileges()
    return call("seccomp", _SET_MODE_FILTER, flags, struct.pack("HP", len(code) // 8, ctypes.addressof(buffer)))


def _machine() -> int:
    if sys.platform != "linux" or sys.maxsize < 2**32 or (machine := os.uname().machine) not in _MACHINES:
        raise OSError("system calls can be filtered only for a 64-bit Python on x86-64 or arm64 Linux")
    return _MACHINES.index(machine)


def _assemble(rules: list[Rule], newer_calls: int) -> bytes:
    """Classic BPF. An instruction is (operation, skip if true, skip if false, operand)."""
    machine = _machine()
    program = [
        (_LOAD, 0, 0, _ARCH_OFFSET),
        (_IF_EQUAL, 0, 2, _AUDIT_ARCHES[machine]),
        (_LOAD, 0, 0, _NUMBER_OFFSET),
        (_IF_AT_LEAST, 0, 1, _FIRST_X32),
        (_RETURN, 0, 0, DENY),
        (_IF_AT_LEAST, 0, 1, _NEWEST_KNOWN + 1),
        (_RETURN, 0, 0, newer_calls),
    ]
    for name, verdict, conditions in rules:
        number = _NUMBERS[name][machine]
        if number is None:
            continue
        body = [(_RETURN, 0, 0, verdict)]
        for index, mask, value in conditions:
            load = (_LOAD, 0, 0, _ARGUMENTS_OFFSET + 8 * index)
            body[:0] = [load, (_AND, 0, 0, mask), (_IF_EQUAL, 0, len(body), value)]
        if conditions:
            body.append((_LOAD, 0, 0, _NUMBER_OFFSET))  # A failed condition lands here; the next rule needs the number.
        program += [(_IF_EQUAL, 0, len(body), number), *body]
    program.append((_RETURN, 0, 0, ALLOW))
    return b"".join([struct.pack("HBBI", *instruction) for instruction in program])
