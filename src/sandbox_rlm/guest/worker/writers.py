"""Finds out whether files that are still open can be made whole, and flushes those that can.

Theory of operation. The descriptor table says cheaply which files this process has open for writing. Only if one of
them matters is the heap searched for the objects behind it. A file is whole after a flush if nothing but Python's own
buffers stands between the code and the disk. A zip, a gzip stream or a workbook has more to write when it is closed.
Such a writer is not known by name, but by its shape: it holds the file object, and has a `close` of its own. A
descriptor with no file object belongs to compiled code, of which the same is assumed.
"""

import contextlib
import fcntl
import gc
import io
import os
import sys
import weakref
from collections.abc import Collection
from typing import Any

from ...protocol.listing import FLUSHED
from .tree import Inode

MAPPED = "mapped"  # whole, but it can change with no sign in its size or times

_LAYERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)  # outermost first
_PASS_STRAIGHT_THROUGH = ("_io", "codecs", "contextlib", "encodings", "logging", "tempfile", "tqdm")
_SQLITE = b"SQLite format 3\0"
_PROC_ALL_PIDS = 1


def open_for_writing(inodes: Collection[Inode]) -> dict[int, Inode]:
    """This process's descriptors that can write to any of these files."""
    try:
        descriptors: Collection[int] = [int(name) for name in os.listdir("/dev/fd")]
    except OSError:
        descriptors = range(1024)
    found = {}
    for descriptor in descriptors:
        with contextlib.suppress(OSError):
            status = os.fstat(descriptor)
            inode = status.st_dev, status.st_ino
            if inode in inodes and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
                found[descriptor] = inode
    return found


def is_open_elsewhere(path: str, is_likely: bool) -> bool:
    """Linux grants a read lease only on a file that nobody has open for writing. Without leases, a search is slow."""
    with contextlib.suppress(OSError, AttributeError), open(path, "rb", buffering=0) as file:
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            return True
        return False
    return is_likely and bool(_processes_holding(os.path.realpath(path)) - {str(os.getpid())})


def _processes_holding(path: str) -> set[str]:
    if sys.platform == "darwin":
        size, pids = _ask_libproc("proc_listpidspath", _PROC_ALL_PIDS, 0, os.fsencode(path), 0)
        return set(map(str, pids[: size // 4]))  # this one counts bytes
    import glob

    holders = set()
    for descriptor in glob.glob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(descriptor) == path:
                holders.add(descriptor.split("/")[2])
    return holders


def has_background_work() -> bool:
    """Whether a thread is in the middle of a step's code, or a child process is running."""
    import threading

    for thread, top in sys._current_frames().items():
        frame: Any = None if thread == threading.main_thread().ident else top
        while frame:
            if frame.f_code.co_filename.startswith("<step "):
                return True
            frame = frame.f_back
    if sys.platform == "darwin":  # it has no os.waitid before Python 3.13
        count, _ = _ask_libproc("proc_listchildpids", os.getpid())
        return count > 0
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return False


def _ask_libproc(function: str, *arguments: int | bytes) -> tuple[int, list[int]]:
    """How much a function that lists processes wrote, and its buffer. Of two ids, one is another process's."""
    import ctypes

    pids = (ctypes.c_int * 2)()
    written = getattr(ctypes.CDLL(None), function)(*arguments, pids, ctypes.sizeof(pids))
    return max(written, 0), list(pids)


class Flusher:
    """It remembers what it found, so a log that stays open does not cost each step a search."""

    def __init__(self) -> None:
        self._descriptors: dict[int, Inode] = {}
        self._kinds: dict[Inode, str] = {}
        self._streams: list[weakref.ref[Any]] = []

    def flush(self, descriptors: dict[int, Inode], thorough: bool) -> dict[Inode, str]:
        """The kind of each file, for a listing."""
        streams: list[Any] = [reference() for reference in self._streams]
        if thorough or descriptors != self._descriptors or any(_descriptor_of(each) is None for each in streams):
            streams = self._search(descriptors) if descriptors else []
        kinds = {inode: self._kinds[inode] for inode in descriptors.values()}
        for stream in streams:
            if (descriptor := _descriptor_of(stream)) in descriptors:
                try:
                    stream.flush()
                except (OSError, ValueError):  # closing it will show the model why
                    kinds[descriptors[descriptor]] = "open"
        return kinds

    def _search(self, descriptors: dict[int, Inode]) -> list[Any]:
        maps, connections = _class("mmap", "mmap"), _class("_sqlite3", "Connection")
        wanted = (*_LAYERS, *maps, *connections)
        things = [thing for thing in gc.get_objects() if issubclass(type(thing), wanted)]
        streams = [each for layer in _LAYERS for each in things if isinstance(each, layer)]
        streams = [each for each in streams if _descriptor_of(each) in descriptors]
        mapped_sizes = {_size_of_map(each) for each in things if isinstance(each, maps)}
        is_committed = not any(_is_in_transaction(each) for each in things if isinstance(each, connections))
        plain, held = {_descriptor_of(each) for each in streams}, _held_by_writers(streams)

        def kind_of(descriptor: int) -> str:
            if descriptor in plain:
                return "open" if descriptor in held else FLUSHED
            with contextlib.suppress(OSError):
                if os.fstat(descriptor).st_size in mapped_sizes:
                    return MAPPED
                header = os.pread(descriptor, 19, 0)
                if header.startswith(_SQLITE) and header[18:] == b"\1" and is_committed:  # 2 is a write-ahead log
                    return FLUSHED
            return "open"

        worst_last = sorted(descriptors, key=lambda each: [FLUSHED, MAPPED, "open"].index(kind_of(each)))
        self._descriptors, self._kinds = descriptors, {descriptors[each]: kind_of(each) for each in worst_last}
        streams = [each for each in streams if _descriptor_of(each) not in held]
        self._streams = [weakref.ref(each) for each in streams]
        return streams


def _held_by_writers(streams: list[Any]) -> set[int | None]:
    """The descriptors of those streams that an object with a `close` of its own has as an attribute."""
    referrers = gc.get_referrers(*streams) if streams else []
    attributes = [each for each in referrers if type(each) is dict]
    held = set()
    for holder in [*referrers, *(gc.get_referrers(*attributes) if attributes else ())]:
        kind = type(holder)
        if not hasattr(kind, "close") or kind.__module__.partition(".")[0] in ("builtins", *_PASS_STRAIGHT_THROUGH):
            continue
        parts = gc.get_referents(holder)
        parts += [value for part in parts if type(part) is dict for value in part.values()]
        if getattr(holder, "closed", False) is not True:
            held |= {_descriptor_of(stream) for stream in streams if any(part is stream for part in parts)}
    return held


def _class(module: str, name: str) -> tuple[type, ...]:
    return (getattr(sys.modules[module], name),) if module in sys.modules else ()


def _descriptor_of(stream: Any) -> int | None:
    try:
        return int(stream.fileno())
    except Exception:  # closed, gone, or in memory
        return None


def _size_of_map(memory_map: Any) -> int | None:
    try:
        return int(memory_map.size())
    except (OSError, ValueError):  # closed, or of no file
        return None


def _is_in_transaction(connection: Any) -> bool:
    try:
        return bool(connection.in_transaction)
    except Exception:  # closed
        return False
