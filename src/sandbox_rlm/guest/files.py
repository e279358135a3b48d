"""The guest's working directory: files in, files out, and what is in `outputs/`."""

import contextlib
import errno
import itertools
import os
import stat
import time
from collections.abc import Iterator

from ..protocol.limits import MAX_OUTPUT_FILES
from .inbox import Inbox

_CLOCK_TICK_NS = 10_000_000


class Files:
    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._root = os.getcwd()  # code may change directory later
        self._reported: dict[str, list[int]] = {}

    def unpack(self, pieces: list[str]) -> None:
        self._inbox.unpack(pieces, self._root)

    def read(self, spans: list[tuple[str, int, int]]) -> list[bytes]:
        return [self._read_span(*span) for span in spans]

    def outputs_if_changed(self) -> dict[str, list[int]] | None:
        listing = dict(itertools.islice(self._outputs(), MAX_OUTPUT_FILES + 1))
        if listing == self._reported:
            return None
        self._reported = listing
        # File times are coarse. Wait out this tick, so that the next change gets another time.
        newest = max((version for _, version in listing.values()), default=0)
        if abs(time.time_ns() - newest) < 2 * _CLOCK_TICK_NS:
            time.sleep(_CLOCK_TICK_NS / 1e9)
        return listing

    def _outputs(self) -> Iterator[tuple[str, list[int]]]:
        top = os.path.join(self._root, "outputs")
        pending = [] if os.path.islink(top) else [""]
        while pending:
            folder = pending.pop()
            with contextlib.suppress(OSError), os.scandir(os.path.join(top, folder)) as entries:
                for entry in entries:
                    with contextlib.suppress(OSError):  # it went while we looked
                        if entry.is_dir(follow_symlinks=False):
                            pending.append(f"{folder}{entry.name}/")
                        elif entry.is_file() and (not entry.is_symlink() or self._holds(entry.path)):
                            yield folder + entry.name, [entry.stat().st_size, entry.stat().st_ctime_ns]

    def _holds(self, path: str) -> bool:
        return os.path.realpath(path).startswith(os.path.join(self._root, ""))

    def _read_span(self, path: str, offset: int, length: int) -> bytes:
        def without_waiting(path: str, flags: int) -> int:
            return os.open(path, flags | os.O_NONBLOCK)

        with open(os.path.join(self._root, path), "rb", opener=without_waiting) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise OSError(errno.EINVAL, "Not a regular file", path)
            file.seek(offset)
            return file.read(length)
