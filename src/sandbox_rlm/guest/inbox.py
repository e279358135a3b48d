"""Reads what the host uploaded in pieces. A piece whose name ends in `.z` is compressed."""

import contextlib
import gc
import io
import os
import zlib
from collections.abc import Iterator
from typing import IO, Any

from ..values import batches, codec

_MANY_OBJECTS = 20_000


class Inbox:
    def __init__(self, directory: str) -> None:
        self.directory = directory

    def value(self, body: bytes, pieces: list[str]) -> Any:
        """The value in an answer from the host. Its pieces are deleted."""
        if not pieces:
            return batches.Reader(self.open(codec.loads(body))).read()
        try:
            with self.open(pieces) as file, collector_paused():
                return batches.Reader(file).read()
        finally:
            self.discard(pieces)

    def open(self, source: bytes | list[str]) -> IO[bytes]:
        """Bytes that came in a message, or pieces, as one file. The pieces stay."""
        return io.BytesIO(source) if isinstance(source, bytes) else io.BufferedReader(_Chain(map(self._read, source)))

    def unpack(self, pieces: list[str], target: str) -> None:
        """Extract a tar archive, holding one piece of it at a time. The pieces stay."""
        import tarfile

        with tarfile.open(fileobj=self.open(pieces), mode="r|*") as archive:
            archive.extraction_filter = lambda member, _: member  # the host wrote it
            archive.extractall(target)

    def write(self, piece: str, data: bytes) -> None:
        os.makedirs(self.directory, exist_ok=True)
        with open(os.path.join(self.directory, piece), "wb") as file:
            file.write(data)

    def discard(self, pieces: list[str]) -> None:
        for piece in pieces:
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(self.directory, piece))

    def _read(self, piece: str) -> bytes:
        with open(os.path.join(self.directory, piece), "rb") as file:
            data = file.read()
        return zlib.decompress(data) if piece.endswith(".z") else data


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """While building a large value, the cycle collector takes half of the time and can find nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > _MANY_OBJECTS:  # move them to the oldest generation, unvisited
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


class _Chain(io.RawIOBase):
    """Chunks of bytes as one file. It holds one chunk at a time."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._current = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (count := self._current.readinto(buffer)):
            self._current = io.BytesIO(next(self._chunks, b""))
            count = self._current.readinto(buffer)
        return count
