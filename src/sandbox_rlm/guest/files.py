"""The guest's working directory: what the host asks to put in it, to list and to read."""

import contextlib
import errno
import os
import signal
import stat
import time
import zlib
from typing import Any

from ..protocol import values
from ..protocol.limits import MAX_OUTPUT_BYTES, MiB
from ..protocol.listing import FILE, FLUSHED, WHOLE, Entry, Listing
from .inbox import Inbox
from .tree import Found, scan

_CLOCK_TICK_SECONDS = 0.01
_WATCH_SECONDS = 0.3


class Files:
    def __init__(self, inbox: Inbox) -> None:
        self.root = os.getcwd()  # code may change directory later
        self._inbox = inbox
        self._flusher: Any = None
        self.operations = {"unpack": self.unpack, "read": self.read, "list": self.listing, "locate": self.locate}
        values.READERS["path"] = self._as_path
        signal.signal(signal.SIGIO, lambda *_: None)  # sent if a file is opened while `writers` has a lease on it

    def unpack(self, pieces: list[str]) -> None:
        self._inbox.unpack(pieces, self.root)

    def read(self, spans: list[tuple[str, int, int]]) -> list[bytes]:
        return [self._read_span(*span) for span in spans]

    def locate(self, path: str) -> tuple[str, str]:
        """A path as code gave it, made absolute and made relative to the working directory."""
        path = os.path.expanduser(path)
        with contextlib.suppress(OSError):  # code has deleted the current directory
            path = os.path.abspath(path) if os.path.lexists(path) else path
        path = os.path.normpath(os.path.join(self.root, path))
        return path, os.path.relpath(path, self.root)

    def listing(self, path: str, thorough: bool) -> Listing:
        """Open files are flushed first. A thorough listing also looks for other writers, and has checksums."""
        from . import writers

        top = os.path.join(self.root, path)
        tree = scan(top)
        self._flusher = self._flusher or writers.Flusher()
        kinds = self._flusher.flush(writers.open_for_writing({each.inode for each in tree.values()}), thorough)
        if kinds:
            tree = scan(top)
        is_busy = thorough and writers.has_background_work()
        # File times are coarse. After this, any further change gets another time.
        newest = max((each.version for each in tree.values()), default=0) / 1e9
        time.sleep(_WATCH_SECONDS if is_busy and newest else _CLOCK_TICK_SECONDS * (time.time() - newest < 1))
        later = scan(top) if thorough else tree
        has_checksums = thorough and sum(each.size for each in later.values()) <= MAX_OUTPUT_BYTES

        def describe(name: str, found: Found) -> Entry:
            if found.kind != FILE:
                return Entry(found.kind)
            kind, version = kinds.get(found.inode, FILE), found.version
            if kind == writers.MAPPED:
                kind, version = FLUSHED, time.time_ns()
            if thorough and kind in WHOLE:
                is_shared = is_busy if kind == FLUSHED else writers.is_open_elsewhere(found.path, is_busy)
                kind = "busy" if is_shared or found != tree.get(name) else kind
            return Entry(kind, found.size, version, _checksum(found) if has_checksums else None)

        return {name: describe(name, found) for name, found in later.items()}

    def _as_path(self, path: str) -> Any:
        from pathlib import Path

        return Path(self.root, path)

    def _read_span(self, path: str, offset: int, length: int) -> bytes:
        def without_waiting(path: str, flags: int) -> int:
            return os.open(path, flags | os.O_NONBLOCK)

        with open(os.path.join(self.root, path), "rb", opener=without_waiting) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise OSError(errno.EINVAL, "Not a regular file", path)
            file.seek(offset)
            return file.read(length)


def _checksum(found: Found) -> int | None:
    checksum = 0
    try:
        with open(found.path, "rb") as file:
            for offset in range(0, found.size, MiB):
                checksum = zlib.crc32(file.read(min(MiB, found.size - offset)), checksum)
    except OSError:  # the host will meet the same error, and report it
        return None
    return checksum
