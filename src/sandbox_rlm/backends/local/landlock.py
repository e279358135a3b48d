"""The required layer for files on Linux."""

import os
import stat
import struct

from sandbox_rlm.guest.seccomp import call

# The versions of Landlock's interface that first have each ability.
_COVERS_MOVES, COVERS_TRUNCATION, COVERS_SIGNALS = 2, 3, 6

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIRECTORY = 1, 2, 4, 8
_REMOVE_FILE, _MAKE_FILE, _MOVE, _TRUNCATE = 1 << 5, 1 << 8, 1 << 13, 1 << 14
_FIRST_VERSION_RIGHTS = _MOVE - 1
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_SCOPE_ABSTRACT_SOCKETS, _SCOPE_SIGNALS = 1, 2
_ASK_VERSION = _PATH_BENEATH = 1


def version() -> int:
    try:
        return call("landlock_create_ruleset", None, 0, _ASK_VERSION)
    except OSError as error:
        raise OSError(
            f"Landlock is not available ({error.strerror}); it needs Linux 5.13 or later with landlock in the lsm= "
            "boot option, and a container has to allow its system calls"
        ) from error


def restrict(version: int, readable: list[str], writable: str, private_shm: bool) -> None:
    handled = _FIRST_VERSION_RIGHTS
    handled |= _MOVE if version >= _COVERS_MOVES else 0
    handled |= _TRUNCATE if version >= COVERS_TRUNCATION else 0
    scopes = _SCOPE_ABSTRACT_SOCKETS | _SCOPE_SIGNALS if version >= COVERS_SIGNALS else 0
    read_write = _READ_FILE | _WRITE_FILE | _TRUNCATE
    grants = dict.fromkeys(readable, _EXECUTE | _READ_FILE | _READ_DIRECTORY)
    grants |= dict.fromkeys(("/dev/null", "/dev/zero", "/dev/full"), read_write)
    # The locks of multiprocessing live here. When it is the host's, the guest at least cannot list it.
    grants["/dev/shm"] = handled if private_shm else read_write | _MAKE_FILE | _REMOVE_FILE
    grants[writable] = handled

    attributes = struct.pack("3Q", handled, 0, scopes)
    ruleset = call("landlock_create_ruleset", attributes, len(attributes))
    for path, rights in grants.items():
        _grant(ruleset, path, rights & handled)
    call("landlock_restrict_self", ruleset)
    os.close(ruleset)


def _grant(ruleset: int, path: str, rights: int) -> None:
    try:
        target = os.open(path, os.O_PATH)
    except (FileNotFoundError, PermissionError):
        return
    if not stat.S_ISDIR(os.fstat(target).st_mode):
        rights &= _FILE_RIGHTS
    call("landlock_add_rule", ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, target))
    os.close(target)
