"""Changing files' modes and times for a Linux guest that has no namespaces.

Landlock does not cover these calls, and a filter cannot tell scratch from the rest of the disk. So the kernel hands
each call to a thread of the keeper. That opens the file, checks where the open file lies, and changes it through the
descriptor. The guest's own call never goes ahead, so it gains nothing by swapping a path or a link meanwhile.
"""

import _socket
import _thread
import ctypes
import errno
import os
import struct

from sandbox_rlm.guest import seccomp

_CALLS = "chmod fchmod fchmodat fchmodat2 utimensat"
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_REQUEST = struct.Struct("QIIiIQ6Q")  # id, thread, flags, call, architecture, instruction, arguments
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH = -100, 0x100, 0x1000
_LONGEST_PATH, _SIZE_OF_TIMES = 4096, 32


class MetadataProxy:
    """Made before the guest is forked. The guest then calls `divert`, and the keeper `start`."""

    def __init__(self, writable: str) -> None:
        self._writable = writable
        self._keeper_end, self._guest_end = _socket.socketpair()

    def divert(self) -> None:
        try:
            listener = seccomp.listen(_CALLS)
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
                code = self._perform(thread, seccomp.name_of(number), arguments)
                seccomp.call("ioctl", listener, _SEND, struct.pack("QqiI", key, 0, -code, 0))
            except (FileNotFoundError, InterruptedError):
                pass  # The caller was interrupted or killed.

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
    path = os.fsdecode(_read(thread, address, _LONGEST_PATH).partition(b"\0")[0]) if address else ""
    if not path:
        means_descriptor = flags & _AT_EMPTY_PATH or (not address and directory != _AT_FDCWD)
        return os.open(start if means_descriptor else "", os.O_PATH)
    if path.startswith("/proc/self/"):  # The C library's way to name a file that it has open.
        path = path.replace("self", str(thread), 1)
    return os.open(os.path.join(start, path), os.O_PATH | (os.O_NOFOLLOW if flags & _AT_SYMLINK_NOFOLLOW else 0))


def _read(thread: int, address: int, size: int) -> bytes:
    memory = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
    try:
        return os.pread(memory, size, address)
    finally:
        os.close(memory)
