"""Sends bulk data as uploaded pieces, so that neither side holds more than a few at a time."""

import collections
import time
import uuid
import zlib

from ..connection import Connection
from ..lifecycle import Pending
from ..protocol.limits import KiB, MiB
from ..telemetry import logger
from ..values import batches

PIECE = 4 * MiB
LARGEST_INLINE = 64 * KiB
_PIECE_OF_A_VALUE = 1536 * KiB  # many calls may be sending at once, and each holds a few pieces
_UPLOADS_AT_ONCE = 3
_QUIET_SECONDS = 30  # an upload that takes longer is worth a warning


def inline_or_upload(
    value: batches.Writer, connection: Connection, room: int = LARGEST_INLINE
) -> tuple[bytes, list[str]]:
    """A small value's bytes, for a message with this much `room`, or else the names of its uploaded pieces.

    The other of the two is empty. It raises `OSError` if the guest's disk is full.
    """
    if value.size <= min(room, LARGEST_INLINE):
        return b"".join(value.chunks()), []
    upload = ChunkedUpload(connection, "data", connection.deadline(), _PIECE_OF_A_VALUE)
    for chunk in value.chunks():
        upload.write(chunk)
    return b"", upload.finish()


class ChunkedUpload:
    """A file to write to. Compression runs on the writer's thread while earlier pieces are on their way.

    It raises `OSError` if the guest's disk is full.
    """

    def __init__(self, connection: Connection, what: str, until: float, piece: int = PIECE) -> None:
        self._piece = piece
        self._connection = connection
        self._what = what
        self._until = until
        self._buffer = bytearray()
        self._written = 0
        self._names: list[str] = []
        self._uploads: collections.deque[Pending[bytes | OSError]] = collections.deque()
        self._speak_at = time.monotonic() + _QUIET_SECONDS
        self._span = connection.tracer.span("upload", what=what)

    def tell(self) -> int:
        return self._written

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            part = rest[: self._piece - len(self._buffer)]
            self._buffer += part
            self._written += len(part)
            rest = rest[len(part) :]
            if len(self._buffer) == self._piece:
                self._send()

    def flush(self) -> list[str]:
        """The names of the pieces that have not been discarded, once all are on the guest's disk."""
        if self._buffer:
            self._send()
        self._wait_until_only(0)
        return self._names

    def finish(self) -> list[str]:
        names = self.flush()
        self._span.end(bytes=self._written)
        return names

    def discard(self) -> None:
        """Delete from the guest's disk what has been sent so far."""
        while self._uploads:
            self._connection.finishes_by(self._uploads.popleft(), self._until)
        self._connection.discard(self._names)
        self._names = []

    def _send(self) -> None:
        name, data, self._buffer = uuid.uuid4().hex, bytes(self._buffer), bytearray()
        sandbox = self._connection.sandbox
        assert sandbox
        if not (sandbox.is_local or getattr(sandbox, "is_nearby", False)) and _compression_pays(data):
            name, data = f"{name}.z", zlib.compress(data, 3)
        self._wait_until_only(_UPLOADS_AT_ONCE - 1)
        self._uploads.append(self._connection.upload(name, data, self._until))
        self._names.append(name)

    def _wait_until_only(self, remaining: int) -> None:
        try:
            while len(self._uploads) > remaining:
                self._wait_for_oldest()
        except BaseException as error:
            self._span.end(error, bytes=self._written)
            raise

    def _wait_for_oldest(self) -> None:
        self._connection.finishes_by(self._uploads[0], min(self._speak_at, self._until))
        if time.monotonic() >= self._speak_at:
            logger.warning("Uploading %s to the sandbox: %.1f MiB so far", self._what, self._written / MiB)
            self._speak_at = time.monotonic() + _QUIET_SECONDS
        reply = self._connection.wait(self._uploads.popleft(), self._until, f"upload {self._what}")
        if isinstance(reply, OSError):
            self.discard()
            raise reply


def _compression_pays(data: bytes) -> bool:
    middle = len(data) // 2
    sample = data[middle : middle + 32 * KiB]
    return len(zlib.compress(sample, 1)) < 0.9 * len(sample)
