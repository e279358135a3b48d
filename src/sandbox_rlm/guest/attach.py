"""Joins one connection to a relay that outlives it.

A provider may kill a command when its connection drops. So the command does little: it finds the relay, or
starts one in a session of its own, lends it its stdin and stdout through a unix socket, and waits to be dismissed.
"""

import contextlib
import fcntl
import os
import socket
import sys
from collections.abc import Iterator

_SOCKET = "relay.socket"


def attach(directory: str, attempt: int, ready: bytes) -> None:
    """`ready` is used only if a relay has to be started."""
    with open(os.path.join(directory, "relay.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # two attempts can overlap
        if not (relay := _connect(directory)):
            _start_relay(directory, lock.fileno(), ready)
            relay = _connect(directory) or sys.exit("The relay did not start.")
    socket.send_fds(relay, [b"%d" % attempt], [0, 1])
    relay.recv(1)


def _connect(directory: str) -> socket.socket | None:
    with socket.socket(socket.AF_UNIX) as relay, _inside(directory):
        return relay.dup() if relay.connect_ex(_SOCKET) == 0 else None


def _start_relay(directory: str, lock: int, ready: bytes) -> None:
    from .relay import relay

    with socket.socket(socket.AF_UNIX) as listener:
        with _inside(directory):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(_SOCKET)
            listener.bind(_SOCKET)
        listener.listen()
        if os.fork() == 0:
            try:
                os.setsid()
                os.close(lock)
                nothing = os.open(os.devnull, os.O_RDWR)
                for standard in (0, 1, 2):
                    os.dup2(nothing, standard)
                relay.serve(directory, ready, listener)
            finally:
                os._exit(1)


@contextlib.contextmanager
def _inside(directory: str) -> Iterator[None]:
    """A socket's path is limited to about 100 bytes, so it is given relative to its directory."""
    before = os.getcwd()
    os.chdir(directory)
    try:
        yield
    finally:
        os.chdir(before)
