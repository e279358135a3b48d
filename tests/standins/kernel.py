"""Makes a guest's surroundings more like a provider's VM. Each part needs something of Linux, and is off by default.

A part is a prefix to the guest's command. It changes only that process and what it starts.
"""

import contextlib
import sys
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")

# Only the devices that programs expect, so there is no /dev/shm. Home has the same path in every sandbox.
OWN_MOUNTS = """
root=$1; shift
mkdir -p "$root/dev" && mkdir -p -m 755 "$root/var/tmp" "$root/var/tmp/home" || exit
for name in null zero random urandom; do
    touch "$root/dev/$name" && mount --bind "/dev/$name" "$root/dev/$name" || exit
done
mount --rbind "$root/dev" /dev && mount --bind "$root/var/tmp" /var/tmp || exit
mount --bind "$root/home" /var/tmp/home && cd /var/tmp/home && export HOME="$PWD" && unset TMPDIR OLDPWD && exec "$@"
"""

# A filter that answers as a kernel built without filters does.
NO_SECCOMP = """
import ctypes, errno, os, struct, sys
prctl, seccomp = {"x86_64": (157, 317), "aarch64": (167, 277)}[os.uname().machine]
LOAD, JUMP_IF_EQUAL, RETURN, ALLOW, FAIL = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000
SET_SECCOMP, SET_NO_NEW_PRIVS, MODE_FILTER = 22, 38, 2
steps = [
    (LOAD, 0, 0, 0),  # the call's number
    (JUMP_IF_EQUAL, 3, 0, seccomp),
    (JUMP_IF_EQUAL, 0, 3, prctl),
    (LOAD, 0, 0, 16),  # its first argument
    (JUMP_IF_EQUAL, 0, 1, SET_SECCOMP),
    (RETURN, 0, 0, FAIL | errno.EINVAL),
    (RETURN, 0, 0, ALLOW),
]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
program = struct.pack("HP", len(steps), ctypes.addressof(code))
libc = ctypes.CDLL(None)
assert libc.prctl(SET_NO_NEW_PRIVS, 1, 0, 0, 0) == libc.prctl(SET_SECCOMP, MODE_FILTER, program, 0, 0) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""


def with_own_mounts(root):
    return ["unshare", "--map-root-user", "--mount", "/bin/sh", "-c", OWN_MOUNTS, "sh", str(root)]


def without_seccomp():
    return [sys.executable, "-ISc", NO_SECCOMP]


class MemoryCgroup:
    """A child of this process's own. Past its limit the kernel kills, and no allocation fails."""

    def __init__(self, name, megabytes):
        lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
        current = {controllers: path.lstrip("/") for _, controllers, path in lines}
        if "memory" in current:
            self._path = CGROUPS / "memory" / current["memory"] / name
            limit, swap = "memory.limit_in_bytes", "memory.swappiness"
        else:
            self._path = CGROUPS / current.get("", "") / name
            limit, swap = "memory.max", "memory.swap.max"
        self._path.mkdir()
        try:
            self._set(limit, megabytes * 2**20)
            with contextlib.suppress(FileNotFoundError):  # A kernel without swap has no such setting.
                self._set(swap, 0)
        except OSError:
            self.remove()
            raise

    def _set(self, name, value):
        with open(self._path / name, "r+") as setting:
            setting.write(str(value))

    def prefix(self):
        return ["/bin/sh", "-c", 'echo $$ > "$0" && exec "$@"', str(self._path / "cgroup.procs")]

    def remove(self):
        """Raises `OSError` while a process is still in it."""
        self._path.rmdir()
