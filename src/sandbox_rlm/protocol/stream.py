"""One end of a stream of messages that outlives its connections.

Theory of operation. Each message is cut into numbered frames, one to a line:

    <number> <number of the last frame received><"+" if the message goes on, else "."><text>

A frame is kept until the other end has acknowledged it. On a new connection both ends send again all that they have
kept, and drop what they have already seen, so each message arrives once and in order however the old connection ended.
Frame number 0 only acknowledges, and serves as the heartbeat. Frames are cut between characters, because providers
carry text.
"""

import re
from collections import deque
from itertools import islice

from .limits import MAX_LINE, KiB, MiB

_FRAME_SIZE = 60 * KiB
_ACKNOWLEDGE_AFTER = 256 * KiB
_HEADER = re.compile(rb"(\d{1,15}) (\d{1,15})([+.])")


class Stream:
    def __init__(self) -> None:
        self.backlog = 0  # bytes that the other end has not acknowledged
        self.acknowledged = 0  # the last of our frames that it has
        self.received = 0  # the last of its frames that we have
        self._kept: deque[tuple[bytes, bytes]] = deque()
        self._message: list[bytes] = []
        self._message_size = 0
        self.reconnect()

    def reconnect(self) -> None:
        """Forget the half frame that the last connection left, and send again whatever it may have lost."""
        self._lines = LineBuffer(2 * _FRAME_SIZE)
        self._written = self.acknowledged
        self._unacknowledged_size = 0
        self._owes_acknowledgement = self.received > 0

    def send(self, line: bytes) -> None:
        """Queue a message, as `messages.encode` wrote it."""
        start, end = 0, len(line) - 1
        self.backlog += end
        while end - start > _FRAME_SIZE:
            cut = _start_of_character(line, start + _FRAME_SIZE)
            self._kept.append((b"+", line[start:cut]))
            start = cut
        self._kept.append((b".", line[start:end]))

    def send_heartbeat(self) -> None:
        self._owes_acknowledgement = True

    @property
    def has_data_to_write(self) -> bool:
        return self._owes_acknowledgement or self._written < self.acknowledged + len(self._kept)

    def data_to_write(self, limit: int = MiB) -> bytes:
        """Roughly `limit` bytes at most."""
        frames, size = [], 0
        for mark, text in islice(self._kept, self._written - self.acknowledged, None):
            self._written += 1
            frames.append(b"%d %d%b%b\n" % (self._written, self.received, mark, text))
            size += len(text)
            if size >= limit:
                break
        if not frames and self._owes_acknowledgement:
            frames.append(b"0 %d.\n" % self.received)
        if frames:
            self._owes_acknowledgement, self._unacknowledged_size = False, 0
        return b"".join(frames)

    def receive(self, chunk: bytes) -> list[bytes]:
        """The messages that `chunk` completes, without their line ends."""
        messages = []
        for frame in self._lines.feed(chunk):
            if not (header := _HEADER.match(frame)):
                raise ProtocolError(f"a line that is not a frame: {frame[:80]!r}")
            self._forget_up_to(int(header[2]))
            number = int(header[1])
            if number > self.received + 1:
                raise ProtocolError("frames out of order")
            if number > self.received:
                self._take(frame[header.end() :])
                if header[3] == b".":
                    messages.append(b"".join(self._message))
                    self._message, self._message_size = [], 0
        return messages

    def _take(self, text: bytes) -> None:
        self.received += 1
        if text:
            self._message.append(text)
        self._message_size += len(text)
        if self._message_size > MAX_LINE or len(self._message) > MAX_LINE // KiB:
            raise ProtocolError(f"a line of more than {MAX_LINE // MiB} MiB")
        self._unacknowledged_size += len(text)
        self._owes_acknowledgement |= self._unacknowledged_size > _ACKNOWLEDGE_AFTER

    def _forget_up_to(self, number: int) -> None:
        if number > self.acknowledged + len(self._kept):
            raise ProtocolError("an acknowledgement of frames that were never sent")
        while self.acknowledged < number:
            self.backlog -= len(self._kept.popleft()[1])
            self.acknowledged += 1
        self._written = max(self._written, self.acknowledged)


def _start_of_character(text: bytes, index: int) -> int:
    for start in range(index, index - 4, -1):
        if text[start] & 0xC0 != 0x80:
            return start
    return index


# Cuts a byte stream into lines.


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
