"""The required layer for files on Linux."""

import errno
import os
import stat
import struct

from sandbox_rlm.guest.seccomp import call

# The versions of Landlock's interface that first have each ability.
_COVERS_MOVES, COVERS_TRUNCATION, COVERS_SIGNALS = 2, 3, 6

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIRECTORY = 1, 2, 4, 8
_MOVE, _TRUNCATE = 1 << 13, 1 << 14
_FIRST_VERSION_RIGHTS = _MOVE - 1
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_SCOPE_ABSTRACT_SOCKETS, _SCOPE_SIGNALS = 1, 2
_ASK_VERSION = _PATH_BENEATH = 1
_GVISOR_BUILD_DATE = "Sun Jan 10 15:06:54 PST 2016"


def version() -> int:
    try:
        return call("landlock_create_ruleset", None, 0, _ASK_VERSION)
    except OSError as error:
        if error.errno is None:  # The processor is one that we have no system-call numbers for.
            raise
        raise OSError(f"Landlock is not available ({error.strerror}): {_why_missing(error)}") from error


def restrict(version: int, readable: list[str], writable: list[str]) -> None:
    handled = _FIRST_VERSION_RIGHTS
    handled |= _MOVE if version >= _COVERS_MOVES else 0
    handled |= _TRUNCATE if version >= COVERS_TRUNCATION else 0
    scopes = _SCOPE_ABSTRACT_SOCKETS | _SCOPE_SIGNALS if version >= COVERS_SIGNALS else 0
    read_write = _READ_FILE | _WRITE_FILE | _TRUNCATE
    grants = dict.fromkeys(readable, _EXECUTE | _READ_FILE | _READ_DIRECTORY)
    grants |= dict.fromkeys(("/dev/null", "/dev/zero", "/dev/full"), read_write)
    grants |= dict.fromkeys(writable, handled)

    attributes = struct.pack("3Q", handled, 0, scopes)
    ruleset = call("landlock_create_ruleset", attributes, len(attributes))
    for path, rights in grants.items():
        _grant(ruleset, path, rights & handled)
    call("landlock_restrict_self", ruleset)
    os.close(ruleset)


def pin(paths: list[str]) -> None:
    """Keep open, for this process's life, the paths that lie on other file systems than the system's own.

    A grant belongs to an inode, and /proc and network file systems make a new one for a path that nobody has open.
    """
    system = os.stat("/").st_dev
    for path in paths:
        if os.access(path, os.F_OK) and os.stat(path).st_dev != system and not path.startswith(("/usr/", "/etc/")):
            os.open(path, os.O_PATH)


def _why_missing(error: OSError) -> str:
    _, _, release, build, _ = os.uname()
    if "gvisor" in release or _GVISOR_BUILD_DATE in build:
        return "this is gVisor, as on Cloud Run and Modal, which does not have it"
    if error.errno == errno.EOPNOTSUPP:
        return "the kernel has it turned off, and needs landlock in its lsm= boot option"
    if error.errno != errno.ENOSYS:
        return "a seccomp profile, probably this container's, forbids its system calls"
    if ".el8" in release or ".el9" in release:
        return f"Red Hat's kernels have it from RHEL 9.6, and this one is {release}"
    if release.endswith("-Microsoft"):
        return "this is WSL 1, and it needs WSL 2"
    if [int(part) for part in release.split(".")[:2] if part.isdigit()] < [5, 13]:
        return f"it needs Linux 5.13 or later, and this is {release}"
    return f"this kernel ({release}) was built without it, or a container's seccomp profile hides it"


def _grant(ruleset: int, path: str, rights: int) -> None:
    try:
        target = os.open(path, os.O_PATH)
    except (FileNotFoundError, PermissionError):
        return
    if not stat.S_ISDIR(os.fstat(target).st_mode):
        rights &= _FILE_RIGHTS
    call("landlock_add_rule", ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, target))
    os.close(target)
