"""watchdog SECONDS PROOF: process 1 of a container, which ends with its stdin or its lease.

It first prints three words: which bytecode this Python runs, whether the host's file PROOF is missing, denied or
usable, and what `standard_library` gives. Each request then gets a line, which is empty or says what failed:

    lease SECONDS
    file SIZE PATH_IN_HEX, and then SIZE bytes
"""

import _signal as signal  # type: ignore[import-not-found]  # `signal` takes longer to import
import posix
import sys


def renew(seconds: str) -> None:
    signal.alarm(min(int(seconds), 2**31 - 1))


def look_at(path: str) -> str:
    try:
        posix.stat(path)
    except OSError as error:
        return "missing" if isinstance(error, FileNotFoundError) else "denied"
    return "usable" if posix.access(path, posix.R_OK | posix.X_OK) else "denied"  # as on a noexec file system


def standard_library() -> str:
    """A stamp of its sources, unless it is compiled. Nothing imports `this`, so that has bytecode only if all has."""
    folder = sys.modules["encodings"].__path__[0].rpartition("/")[0]
    if posix.access(f"{folder}/__pycache__/this.{sys.implementation.cache_tag}.pyc", posix.R_OK):
        return "compiled"
    try:
        return f"{sys.hexversion}-{posix.stat(f'{folder}/this.py').st_mtime}"
    except OSError:
        return "compiled"  # it has no sources


def write(size: str, path_in_hex: str) -> None:
    import os

    path, data = bytes.fromhex(path_in_hex), sys.stdin.buffer.read(int(size))
    os.umask(0o002)  # the guest is in the same group
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "xb") as file:  # the guest has a say in the path, so never one that exists, such as /proc/1/mem
        file.write(data)


signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # reaps orphans
signal.signal(signal.SIGALRM, lambda *_: sys.exit("Its lease ran out."))
renew(sys.argv[1])
print(
    sys.modules["_frozen_importlib_external"].MAGIC_NUMBER.hex(), look_at(sys.argv[2]), standard_library(), flush=True
)
for line in sys.stdin.buffer:
    request, *arguments = line.decode().split()
    failure = ""
    try:
        renew(*arguments) if request == "lease" else write(*arguments)
    except (OSError, ValueError) as error:
        failure = getattr(error, "strerror", None) or "Invalid path"
    print(failure, flush=True)
