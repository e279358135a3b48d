"""The optional layer on Linux: the guest's own mounts, process ids and network, where the kernel grants them."""

import os
import struct

from sandbox_rlm.guest.seccomp import call

_NEW_MOUNTS, _NEW_USERS, _NEW_PIDS, _NEW_NETWORK = 0x20000, 0x10000000, 0x20000000, 0x40000000
_READ_ONLY, _NO_SETUID, _NO_DEVICES, _NO_EXEC, _BIND, _PRIVATE = 1, 2, 4, 8, 0x1000, 0x40000
_AT_FDCWD, _AT_RECURSIVE = -100, 0x8000


def enter(writable: str, network: bool, shm_size: int) -> None:
    """Make every mount read-only but `writable` and a new /dev/shm. The next child gets process id 1."""
    user, group = os.geteuid(), os.getegid()
    call("unshare", _NEW_USERS | _NEW_MOUNTS | _NEW_PIDS | (0 if network else _NEW_NETWORK))
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        with open(f"/proc/self/{name}", "wb", buffering=0) as file:
            file.write(text.encode())
    _change_mounts("/", _AT_RECURSIVE, add=_READ_ONLY, propagation=_PRIVATE)
    call("mount", os.fsencode(writable), os.fsencode(writable), None, _BIND)
    _change_mounts(writable, 0, remove=_READ_ONLY)
    if os.path.isdir("/dev/shm"):
        call("mount", b"tmpfs", b"/dev/shm", b"tmpfs", _NO_SETUID | _NO_DEVICES, b"size=%d" % shm_size)


def mount_proc() -> bool:
    """Replace /proc with one that shows only the sandbox. Containers that mask parts of theirs forbid it."""
    try:
        call("mount", b"proc", b"/proc", b"proc", _READ_ONLY | _NO_SETUID | _NO_DEVICES | _NO_EXEC)
        call("mount", b"/dev/null", b"/proc/cmdline", None, _BIND)  # Some virtual machines get secrets this way.
    except OSError:
        return False
    return True


def _change_mounts(path: str, flags: int, add: int = 0, remove: int = 0, propagation: int = 0) -> None:
    change = struct.pack("4Q", add, remove, propagation, 0)
    call("mount_setattr", _AT_FDCWD, os.fsencode(path), flags, change, len(change))
