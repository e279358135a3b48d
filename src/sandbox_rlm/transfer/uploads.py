"""Sends bulk data around the channel: as uploaded pieces, so that neither side holds more than a few at a time."""

import collections
import time
import uuid
import zlib
from collections.abc import Sequence

from ..connection import Connection, Pending
from ..log import logger
from ..protocol.limits import KiB, MiB
from ..protocol.messages import NO_BODY

PIECE = 4 * MiB
_LARGEST_INLINE = 64 * KiB
_UPLOADS_AT_ONCE = 3
_QUIET_SECONDS = 2


def wrap(chunks: Sequence[bytes], connection: Connection) -> tuple[bytes, list[str]]:
    """A message's body and pieces: the data itself if it is small, or else the names it was uploaded under."""
    if sum(map(len, chunks)) <= _LARGEST_INLINE:
        return b"".join(chunks), []
    upload = ChunkedUpload(connection, "data", connection.deadline())
    for chunk in chunks:
        upload.write(chunk)
    return NO_BODY, upload.finish()


class ChunkedUpload:
    """A file to write to. Compression runs on the writer's thread while earlier pieces are on their way."""

    def __init__(self, connection: Connection, what: str, until: float) -> None:
        self._connection = connection
        self._what = what
        self._until = until
        self._buffer = bytearray()
        self._written = 0
        self._names: list[str] = []
        self._uploads: collections.deque[Pending[None]] = collections.deque()
        self._speak_at = time.monotonic() + _QUIET_SECONDS

    def tell(self) -> int:
        return self._written

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            part = rest[: PIECE - len(self._buffer)]
            self._buffer += part
            self._written += len(part)
            rest = rest[len(part) :]
            if len(self._buffer) == PIECE:
                self._send()

    def finish(self) -> list[str]:
        if self._buffer:
            self._send()
        self._wait_until_only(0)
        return self._names

    def _send(self) -> None:
        name, data, self._buffer = uuid.uuid4().hex, bytes(self._buffer), bytearray()
        assert self._connection.sandbox
        if not self._connection.sandbox.is_local and _compression_pays(data):
            name, data = f"{name}.z", zlib.compress(data, 3)
        self._wait_until_only(_UPLOADS_AT_ONCE - 1)
        self._uploads.append(self._connection.upload(name, data, self._until))
        self._names.append(name)

    def _wait_until_only(self, remaining: int) -> None:
        while len(self._uploads) > remaining:
            self._connection.finishes_by(self._uploads[0], min(self._speak_at, self._until))
            if time.monotonic() >= self._speak_at:
                logger.warning("Uploading %s to the sandbox: %.1f MiB so far", self._what, self._written / MiB)
                self._speak_at = time.monotonic() + 5 * _QUIET_SECONDS
            self._connection.wait(self._uploads.popleft(), self._until, f"upload {self._what}")


def _compression_pays(data: bytes) -> bool:
    middle = len(data) // 2
    sample = data[middle : middle + 32 * KiB]
    return len(zlib.compress(sample, 1)) < 0.9 * len(sample)
