"""The optional layer on Linux: the guest's own root directory, process ids and network, where the kernel grants them.

Programs forgive a missing file but not an unreadable one, so the new root holds only what the guest may use. Each
thing keeps the path it has on the host, but for the sandbox's own directories, whose names are random. Those are under
`scratch.FIXED_ROOT`, and the host's paths for them still lead there. What a mount must hide is covered with
an empty file or directory.
"""

import os
import struct

from sandbox_rlm.backends.local import scratch
from sandbox_rlm.backends.local.plan import Plan
from sandbox_rlm.guest.seccomp import call

OWN_DEVICES = ("/dev/shm", "/dev/pts", "/dev/tty")

_NEW_MOUNTS, _NEW_USERS, _NEW_PIDS, _NEW_NETWORK = 0x20000, 0x10000000, 0x20000000, 0x40000000
_SIGCHLD = 17
_READ_ONLY, _NO_SETUID, _NO_DEVICES, _NO_EXEC = 1, 2, 4, 8
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_AT_FDCWD, _AT_RECURSIVE = -100, 0x8000
# The host's /proc stays only where `mount_proc` cannot cover it: programs find themselves by /proc/self/exe.
_FROM_THE_HOST = ("/proc", "/dev/null", "/dev/zero", "/dev/full", "/dev/tty")
_LAYERS = f"{scratch.FIXED_ROOT}/layers"
_DEVICE_LINKS = {
    "/dev/ptmx": "pts/ptmx",
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "fd/0",
    "/dev/stdout": "fd/1",
    "/dev/stderr": "fd/2",
}


def fork() -> int:
    """As `os.fork`, but the child is process 1 of new namespaces for users and process ids. It then calls `enter`.

    `unshare` would apply only to a further child, and a fork takes milliseconds. This skips the handlers that the C
    library and Python run at a fork, so it is only for a process with one thread.
    """
    return call("clone", _NEW_USERS | _NEW_PIDS | _SIGCHLD)


def enter(plan: Plan, user: int, group: int) -> None:
    """Move to the new root, except for the working directory. `user` and `group` are the ids from before `fork`."""
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        with open(f"/proc/self/{name}", "wb", buffering=0) as file:
            file.write(text.encode())
    call("unshare", _NEW_MOUNTS | (0 if plan.network else _NEW_NETWORK))
    _change_mounts("/", _AT_RECURSIVE, add=_READ_ONLY, propagation=_PRIVATE)  # What is bound from here is read-only.
    new_root = scratch.mount_point(plan.root)
    _fill(new_root, plan)
    _change_mounts(new_root, 0, add=_READ_ONLY)
    # Containers often forbid pivot_root. The guest has no capability to undo this, and Landlock covers the outside.
    os.chroot(new_root)


def with_fixed_paths(plan: Plan) -> dict[str, str]:
    """The guest's environment in the new root. guest/worker/layers.py reads the variable that this adds."""
    real, fixed = scratch.guest_directory(plan.root), scratch.guest_directory(scratch.FIXED_ROOT)
    return {name: value.replace(real, fixed) for name, value in plan.env.items()} | {"SANDBOX_RLM_LAYERS": _LAYERS}


def mount_proc() -> bool:
    """Replace /proc with one that shows only the sandbox. Containers that mask parts of theirs forbid it."""
    try:
        call("mount", b"proc", b"/proc", b"proc", _READ_ONLY | _NO_SETUID | _NO_DEVICES | _NO_EXEC)
        call("mount", b"/dev/null", b"/proc/cmdline", None, _BIND)  # Some virtual machines get secrets this way.
    except OSError:
        return False
    return True


def _fill(new_root: str, plan: Plan) -> None:
    _mount_new(b"tmpfs", new_root, _NO_DEVICES, b"mode=755")
    _mount_new(b"tmpfs", f"{new_root}/dev/shm", _NO_DEVICES, b"size=%d" % plan.memory)
    _mount_new(b"devpts", f"{new_root}/dev/pts", _NO_EXEC, b"newinstance,ptmxmode=666,mode=600,max=256")
    # These come first because the scratch directory, and perhaps a virtual environment, lie under them.
    for path in scratch.TEMPORARY:
        _bind_writable(scratch.private_directory(plan.root, path), new_root + path)
    # The links are in a directory that cannot be listed, so that `rm -rf /tmp/*` leaves them.
    _mount_new(b"tmpfs", new_root + plan.root, _NO_DEVICES, b"mode=111")
    for name in ("guest", "mounts"):
        os.symlink(f"{scratch.FIXED_ROOT}/{name}", f"{new_root}{plan.root}/{name}")
    os.mkdir(new_root + scratch.FIXED_ROOT, 0o111)
    _bind_writable(scratch.guest_directory(plan.root), new_root + scratch.guest_directory(scratch.FIXED_ROOT))
    _bind(plan.layers, new_root + _LAYERS)
    for path in (*_FROM_THE_HOST, *plan.readable):
        # What is there already came with a directory above it.
        if os.access(path, os.F_OK) and not os.access(new_root + path, os.F_OK):
            _bind(path, new_root + path)
    for _, on_host, source, hidden in plan.mounts:
        path = scratch.FIXED_ROOT + on_host.removeprefix(plan.root)
        _bind(source, new_root + path)
        for name in hidden:
            _cover(f"{new_root}{path}/{name}", blanks=f"{new_root}{plan.root}/blanks")
        _change_mounts(new_root + path, _AT_RECURSIVE, add=_READ_ONLY | _NO_SETUID | _NO_DEVICES)
    _change_mounts(new_root + plan.root, 0, add=_READ_ONLY)
    for path, target in (plan.links | _DEVICE_LINKS).items():
        if not os.path.lexists(new_root + path):
            _make_parents(new_root + path)
            os.symlink(target, new_root + path)


def _mount_new(kind: bytes, target: str, flags: int, options: bytes) -> None:
    os.makedirs(target, exist_ok=True)
    call("mount", kind, os.fsencode(target), kind, _NO_SETUID | flags, options)


def _bind(source: str, target: str) -> None:
    """This runs a hundred times at each start, once for each program in the environment's bin among others."""
    make = os.mkdir if os.access(f"{source}/", os.F_OK) else os.mknod
    try:
        make(target)
    except FileExistsError:
        pass
    except FileNotFoundError:
        _make_parents(target)
        make(target)
    call("mount", os.fsencode(source), os.fsencode(target), None, _BIND | _RECURSIVE)


def _cover(path: str, blanks: str) -> None:
    if not os.path.exists(blanks):
        os.makedirs(f"{blanks}/directory")
        os.mknod(f"{blanks}/file")
    if os.path.lexists(path):  # It may have been deleted since the host looked.
        blank = f"{blanks}/directory" if os.path.isdir(path) else f"{blanks}/file"
        call("mount", os.fsencode(blank), os.fsencode(path), None, _BIND)


def _bind_writable(source: str, target: str) -> None:
    _bind(source, target)
    _change_mounts(target, 0, remove=_READ_ONLY)


def _make_parents(path: str) -> None:
    if not os.access(parent := os.path.dirname(path), os.F_OK):
        os.makedirs(parent)


def _change_mounts(path: str, flags: int, add: int = 0, remove: int = 0, propagation: int = 0) -> None:
    change = struct.pack("4Q", add, remove, propagation, 0)
    call("mount_setattr", _AT_FDCWD, os.fsencode(path), flags, change, len(change))
