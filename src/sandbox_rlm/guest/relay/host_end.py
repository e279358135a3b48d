"""The relay's end of the stream to the host, and the descriptors that carry it for now."""

import os
import time
from typing import TYPE_CHECKING

from ...protocol.limits import HEARTBEAT_SECONDS, KiB, MiB
from ...protocol.stream import ProtocolError, Stream

if TYPE_CHECKING:
    from socket import socket

_MAX_BACKLOG = 8 * MiB
_READ_SIZE = 64 * KiB  # a much larger buffer would be mapped afresh for each read


class HostEnd:
    """A `listener` takes connections from guest/attach.py. Without one, stdin and stdout are the only connection."""

    def __init__(self, ready: bytes, listener: "socket | None") -> None:
        self.is_gone_for_good = False
        self._ready = ready
        self._listener = listener
        self._stream = Stream()
        self._reads = self._writes = self._attacher = -1
        self._attempt = 0
        self._unwritten = memoryview(b"")
        self._heartbeat_at = 0.0
        if listener is None:
            self._attach(0, 1)

    @property
    def is_behind(self) -> bool:
        """Whether to send it nothing more for now, which bounds what is kept for replay."""
        return self._stream.backlog > _MAX_BACKLOG

    def readers(self) -> list[int]:
        listening = self._listener.fileno() if self._listener else -1
        return [fd for fd in (self._reads, self._attacher, listening) if fd >= 0]

    def writers(self) -> list[int]:
        return [self._writes] if self._unwritten else []

    def send(self, line: bytes) -> None:
        self._stream.send(line)

    def receive(self, readable: list[int]) -> list[bytes]:
        if self._listener and self._listener.fileno() in readable:
            self._accept(self._listener)
        elif self._reads in readable:
            try:
                if data := os.read(self._reads, _READ_SIZE):
                    return self._stream.receive(data)
            except BlockingIOError:
                return []
            except (OSError, ProtocolError):
                pass  # the next connection starts from a whole frame
            self._detach()
        elif self._attacher in readable:
            self._detach()
        return []

    def flush(self) -> float:
        """Write what can be written, and say how long it is until the next heartbeat."""
        now = time.monotonic()
        if now >= self._heartbeat_at:
            self._stream.send_heartbeat()
            self._heartbeat_at = now + HEARTBEAT_SECONDS
        try:
            while self._writes >= 0 and (self._unwritten or self._stream.has_data_to_write):
                self._unwritten = self._unwritten or memoryview(self._stream.data_to_write())
                self._unwritten = self._unwritten[os.write(self._writes, self._unwritten) :]
        except BlockingIOError:
            pass
        except OSError:
            self._detach()
        return self._heartbeat_at - now

    def _accept(self, listener: "socket") -> None:
        from socket import recv_fds

        with listener.accept()[0] as attacher:
            attacher.settimeout(HEARTBEAT_SECONDS)
            try:
                attempt, lent, _, _ = recv_fds(attacher, 32, 2)
            except OSError:
                return
            self.is_gone_for_good = attempt == b"quit"  # from connection/seal.py
            if len(lent) == 2 and attempt.isdigit() and int(attempt) > self._attempt:
                self._detach()
                self._attempt, self._attacher = int(attempt), attacher.detach()
                self._attach(*lent)
            else:
                for fd in lent:
                    os.close(fd)

    def _attach(self, reads: int, writes: int) -> None:
        self._reads, self._writes = reads, writes
        for fd in (reads, writes):
            os.set_blocking(fd, False)
        self._unwritten = memoryview(self._ready)
        self._stream.reconnect()

    def _detach(self) -> None:
        for fd in (self._reads, self._writes, self._attacher):
            if fd >= 0:
                os.close(fd)
        self._reads = self._writes = self._attacher = -1
        self._unwritten = memoryview(b"")
        self.is_gone_for_good = self._listener is None
