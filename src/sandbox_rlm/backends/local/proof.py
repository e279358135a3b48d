"""The check that stands between confinement and the guest's first instruction.

Theory of operation. A kernel can accept a rule and not enforce it. So the supervisor sets out decoys that any
unconfined process could reach, and the confined one tries each. Only if all are forbidden does it become the guest.

On macOS this file's text is run inside `sandbox-exec`, so it imports nothing of ours.
"""

import _socket
import errno
import marshal
import os
import sys

REFUSED = 125
ALTERNATIVES = 'Use a container with backend="docker", or a cloud sandbox with backend="e2b" or backend="superserve".'
_CTL_KERN, _KERN_PROCARGS2 = 1, 49


def refusal(reason: object) -> str:
    return (
        f"The local backend cannot confine Python on this machine: {reason}. "
        f"It never runs code unconfined. {ALTERNATIVES}"
    )


class Decoys:
    """A file and two listeners that an unconfined process can reach. Made in the current directory."""

    def __init__(self) -> None:
        os.close(os.open("canary", os.O_WRONLY | os.O_CREAT, 0o600))
        self._unix = _socket.socket(_socket.AF_UNIX)
        self._unix.bind("listener")  # Relative, because a socket's path is limited to about 100 bytes.
        self._unix.listen()
        self._tcp = _socket.socket(_socket.AF_INET)
        self._tcp.bind(("127.0.0.1", 0))
        self._tcp.listen()
        self.port: int = self._tcp.getsockname()[1]


def prove(root: str, port: int, network: bool, python: str) -> None:
    """Start in the directory of the decoys, which has no path in a guest's own root. End in the working directory."""
    os.stat("canary")
    for verb, flags in (("read", os.O_RDONLY), ("write", os.O_WRONLY)):
        try:
            os.open("canary", flags)
        except OSError:
            continue
        raise OSError(f"a confined process could still {verb} a file outside its sandbox")
    if _connects(_socket.AF_UNIX, "listener"):
        raise OSError("a confined process could still reach a unix socket")
    if not network and _connects(_socket.AF_INET, ("127.0.0.1", port)):
        raise OSError("a confined process could still reach the network")
    work = f"{root}/guest/work"
    _check_granted(work, "TMPDIR")
    _check_granted(python, "this Python")
    # A virtual environment's Python is a link, which may lead to another file system.
    if os.path.exists(settings := f"{os.path.dirname(os.path.dirname(python))}/pyvenv.cfg"):
        _check_granted(settings, "this Python")
    os.chdir(work)


def _check_granted(path: str, what: str) -> None:
    try:
        os.close(os.open(path, os.O_RDONLY))
    except OSError as error:
        if sys.platform == "linux" and os.access(path, os.R_OK):  # This sees the file's mode, but not Landlock.
            raise OSError(
                f"Landlock's grants do not hold on the file system of {path}, as happens on WSL 2's /mnt/c and on "
                f"Docker Desktop's bind mounts; move {what} to a Linux file system"
            ) from error
        raise OSError(f"a process without special privileges cannot read {path}; move {what} or open it up") from error


def _check_hidden(mount: str, path: str, hidden: tuple[str, ...]) -> None:
    """For macOS, where a rule of the profile is all that hides a part of a mount."""
    for name in hidden:
        try:
            os.open(f"{path}/{name}", os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            continue
        raise OSError(f"a confined process could still read {name!r} in mounts[{mount!r}]")


def _check_environment_hidden(pid: int) -> None:
    """For macOS, where a sysctl gives out any process's environment. Only being forbidden to call it counts."""
    import ctypes

    name = (ctypes.c_int * 3)(_CTL_KERN, _KERN_PROCARGS2, pid)
    answer = ctypes.create_string_buffer(2**16)
    size = ctypes.c_size_t(len(answer))
    sysctl = ctypes.CDLL(None, use_errno=True).sysctl
    failed = sysctl(name, len(name), answer, ctypes.byref(size), None, ctypes.c_size_t(0))
    if not failed or ctypes.get_errno() != errno.EPERM:
        raise OSError("a confined process was not forbidden to read the environment of other processes")


def _connects(family: int, address: str | tuple[str, int]) -> bool:
    """Only being forbidden counts as a no; any other failure proves nothing, and is raised."""
    try:
        _socket.socket(family).connect(address)
    except PermissionError:
        return False
    return True


if __name__ == "__main__":
    try:
        with open(f"{sys.argv[1]}/plan", "rb") as file:
            plan = marshal.loads(file.read())
        os.chdir(plan["root"])
        for mount, path, _, hidden in plan["mounts"]:
            _check_hidden(mount, path, hidden)
        prove(plan["root"], int(sys.argv[2]), plan["network"], plan["command"][0])
        _check_environment_hidden(os.getppid())  # the keeper, which is outside the sandbox as the host is
        os.execve(plan["command"][0], plan["command"], plan["env"])
    except (OSError, ValueError) as error:
        print(refusal(error), file=sys.stderr)
        sys.exit(REFUSED)
