"""Keeps the head and the tail of output that may have no end."""

from .limits import MAX_PRINTED


class Clip:
    def __init__(self, limit: int = MAX_PRINTED) -> None:
        self._half = limit // 2
        self._head = bytearray()
        self._tail = bytearray()
        self._dropped = 0

    def __bool__(self) -> bool:
        return bool(self._head)

    def write(self, data: bytes) -> None:
        room = self._half - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        if (excess := len(self._tail) - self._half) > 0:
            del self._tail[:excess]
            self._dropped += excess

    def end_line(self) -> None:
        if self and not (self._tail or self._head).endswith(b"\n"):
            self.write(b"\n")

    def take(self) -> bytes:
        """What was kept, with a notice in place of what was not. The clip starts again."""
        notice = f"\n[... output truncated: {self._dropped:,} bytes omitted ...]\n" if self._dropped else ""
        kept = b"".join([self._head, notice.encode(), self._tail])
        self._head, self._tail, self._dropped = bytearray(), bytearray(), 0
        return kept
