"""Cuts a byte stream into lines."""

from .limits import MiB


class ProtocolError(Exception):
    """The other side sent something that it never should."""

    def explanation(self) -> str:
        return f"The guest broke the protocol: it sent {self}."


class LineBuffer:
    """Takes chunks that were cut anywhere and gives whole lines. No byte is scanned twice."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._partial = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        *lines, rest = chunk.split(b"\n")
        if lines and self._partial:
            self._partial += lines[0]
            lines[0], self._partial = bytes(self._partial), bytearray()
        self._partial += rest
        if max(len(self._partial), *map(len, lines), 0) > self._limit:
            self._partial = bytearray()
            raise ProtocolError(f"a line of more than {self._limit // MiB} MiB")
        return lines
