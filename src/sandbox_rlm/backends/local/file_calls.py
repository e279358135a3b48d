"""File calls that the keeper carries out for a Linux guest that has no namespaces.

Modes and times. Landlock does not cover chmod and utime, and a filter cannot tell scratch from the rest of the disk. So
the kernel hands each call to a thread of the keeper. That opens the file, checks where the open file lies, and changes
it through the descriptor. The guest's own call never goes ahead, so it gains nothing by swapping a path or a link.

Semaphores and shared memory. The C library keeps these in /dev/shm, which is the host's, so Landlock denies it. The
kernel hands over the calls that could be the C library's: links, unlinks, and opens with its flags. If the path is in
/dev/shm, the keeper does the same in a directory of this sandbox. Any other call goes ahead and meets Landlock as
usual, so here too a swapped path gains nothing.
"""

import _socket
import _thread
import ctypes
import errno
import os
import struct

from sandbox_rlm.backends.local import scratch
from sandbox_rlm.guest import seccomp

_CALLS = "chmod fchmod fchmodat fchmodat2 utimensat"
_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_GO_AHEAD = 1
_REQUEST = struct.Struct("QIIiIQ6Q")  # id, thread, flags, call, architecture, instruction, arguments
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH = -100, 0x100, 0x1000
_LONGEST_PATH, _SIZE_OF_TIMES = 4096, 32
# For each call that may name files in /dev/shm, the arguments that are paths. An open's flags come next.
_PATHS = {"open": [0], "openat": [1], "link": [0, 1], "linkat": [1, 3], "unlink": [0], "unlinkat": [1]}
_CREATE_NEW = os.O_RDWR | os.O_CREAT | os.O_EXCL

Reply = tuple[int, int, int]  # the result, the negated errno, and flags


class FileCallProxy:
    """Made before the guest is forked. The guest then calls `divert`, and the keeper `start`."""

    def __init__(self, root: str) -> None:
        self._writable = scratch.guest_directory(root)
        self._shared_memory = scratch.private_directory(root, scratch.SHARED_MEMORY)
        self._keeper_end, self._guest_end = _socket.socketpair()

    def divert(self) -> None:
        try:
            listener = seccomp.listen([*seccomp.always(seccomp.ASK_LISTENER, _CALLS), *_shared_memory_rules()])
        except OSError:  # A process can have only one listener, and a container's manager may hold it.
            seccomp.install(seccomp.always(seccomp.DENY, _CALLS))
        else:
            self._guest_end.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", listener))])

    def start(self) -> None:
        self._guest_end.close()
        for _, _, descriptor in self._keeper_end.recvmsg(1, _socket.CMSG_LEN(4))[1]:
            _thread.start_new_thread(self._serve, struct.unpack("i", descriptor))

    def _serve(self, listener: int) -> None:
        seccomp.drop_capabilities()  # So that this thread finds no more than the guest could.
        while True:
            request = ctypes.create_string_buffer(_REQUEST.size)
            try:
                seccomp.call("ioctl", listener, _RECEIVE, ctypes.addressof(request))
                key, thread, _, number, _, _, *arguments = _REQUEST.unpack(request.raw)
                if (name := seccomp.name_of(number)) in _PATHS:
                    reply = self._redirect(listener, key, thread, name, arguments)
                else:
                    reply = 0, -self._perform(thread, name, arguments), 0
                seccomp.call("ioctl", listener, _SEND, struct.pack("QqiI", key, *reply))
            except (FileNotFoundError, InterruptedError):
                pass  # The caller was interrupted or killed.

    def _redirect(self, listener: int, key: int, thread: int, name: str, arguments: list[int]) -> Reply:
        """Carry out a call on /dev/shm in the sandbox's own directory, which only this thread can change."""
        try:
            paths = [os.path.split(_read_path(thread, arguments[index])) for index in _PATHS[name]]
        except (OSError, OverflowError):
            return 0, 0, _GO_AHEAD
        if any(directory != scratch.SHARED_MEMORY or file in ("", ".", "..") for directory, file in paths):
            return 0, 0, _GO_AHEAD
        own = [f"{self._shared_memory}/{file}" for _, file in paths]
        try:
            if name.startswith("open"):
                return _open_for_guest(listener, key, own[0], flags=arguments[_PATHS[name][0] + 1]), 0, 0
            if name.startswith("link"):
                os.link(own[0], own[1])
            else:
                os.unlink(own[0])
        except OSError as error:
            return 0, -(error.errno or errno.EPERM), 0
        return 0, 0, 0

    def _perform(self, thread: int, name: str, arguments: list[int]) -> int:
        """Do what the call asks, and return its errno."""
        directory, path, value, flags = _as_at_call(name, *arguments[:4])
        try:
            target = _open(thread, directory, path, flags)
            try:
                opened = f"/proc/self/fd/{target}"
                if not os.readlink(opened).startswith(f"{self._writable}/"):
                    return errno.EPERM
                if name == "utimensat":
                    times = _read(thread, value, _SIZE_OF_TIMES).ljust(_SIZE_OF_TIMES, b"\xff") if value else None
                    seccomp.call("utimensat", _AT_FDCWD, opened.encode(), times)
                else:
                    os.chmod(opened, value & 0o7777)
            finally:
                os.close(target)
        except OSError as error:
            return error.errno or errno.EPERM
        except OverflowError:
            return errno.EFAULT
        return 0


def _shared_memory_rules() -> list[seccomp.Rule]:
    """A filter cannot read a path. These flags pick out shm_open and sem_open, and few other opens."""
    ask, by_path = seccomp.ASK_LISTENER, seccomp.equals(0, _AT_FDCWD)
    rules = [*seccomp.always(ask, "link unlink"), ("linkat", ask, [by_path]), ("unlinkat", ask, [by_path])]
    for mask, flags in ((os.O_NOFOLLOW | os.O_DIRECTORY | os.O_PATH, os.O_NOFOLLOW), (_CREATE_NEW, _CREATE_NEW)):
        rules += [("open", ask, [(1, mask, flags)]), ("openat", ask, [by_path, (2, mask, flags)])]
    return rules


def _open_for_guest(listener: int, key: int, path: str, flags: int) -> int:
    """Gives the number that the descriptor has in the process that asked."""
    ours = os.open(path, flags & (os.O_ACCMODE | os.O_CREAT | os.O_EXCL | os.O_TRUNC), 0o600)
    try:
        return seccomp.call(
            "ioctl", listener, _ADD_DESCRIPTOR, struct.pack("Q4I", key, 0, ours, 0, flags & os.O_CLOEXEC)
        )
    finally:
        os.close(ours)


def _as_at_call(name: str, first: int, second: int, third: int, fourth: int) -> tuple[int, int, int, int]:
    """Any of the calls as (directory, address of a path or 0, mode or address of times, flags)."""
    if name == "chmod":
        return _AT_FDCWD, first, second, 0
    descriptor = ctypes.c_int(first).value
    if name == "fchmod":
        return descriptor, 0, second, 0
    return descriptor, second, third, 0 if name == "fchmodat" else fourth


def _open(thread: int, directory: int, address: int, flags: int) -> int:
    """The file that the guest's thread means."""
    start = f"/proc/{thread}/cwd" if directory == _AT_FDCWD else f"/proc/{thread}/fd/{directory}"
    path = _read_path(thread, address) if address else ""
    if not path:
        means_descriptor = flags & _AT_EMPTY_PATH or (not address and directory != _AT_FDCWD)
        return os.open(start if means_descriptor else "", os.O_PATH)
    if path.startswith("/proc/self/"):  # The C library's way to name a file that it has open.
        path = path.replace("self", str(thread), 1)
    return os.open(os.path.join(start, path), os.O_PATH | (os.O_NOFOLLOW if flags & _AT_SYMLINK_NOFOLLOW else 0))


def _read_path(thread: int, address: int) -> str:
    return os.fsdecode(_read(thread, address, _LONGEST_PATH).partition(b"\0")[0])


def _read(thread: int, address: int, size: int) -> bytes:
    memory = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
    try:
        return os.pread(memory, size, address)
    finally:
        os.close(memory)
