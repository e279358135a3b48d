"""The guest's working directory: what the host asks to put in it, to list and to read."""

import contextlib
import errno
import itertools
import os
import re
import signal
import stat
import time
import zlib
from typing import IO, Any

from ...protocol.limits import MAX_OUTPUT_BYTES, MiB
from ...protocol.listing import FILE, FLUSHED, FOLDER, LINK, WHOLE, Entry, Part
from ...protocol.messages import NO_BODY
from ...values import codec
from ..inbox import Inbox
from .tree import Found, Provided, State, scan

_CLOCK_TICK_SECONDS = 0.01
_WATCH_SECONDS = 0.3
_MOST_FOLDERS_SEARCHED = 2000
_MOST_FOUND = 100


class Files:
    def __init__(self, inbox: Inbox) -> None:
        self.root = os.getcwd()  # code may change directory later
        self._inbox = inbox
        self._flusher: Any = None
        self._lister: Any = None
        self._provided = Provided(inbox.directory)
        self.operations = {
            "room": self.room,
            "stage": self.stage,
            "place": self.place,
            "abandon": self.abandon,
            "exists": self.exists,
            "read": self.read,
            "list": self.listing,
            "locate": self.locate,
            "written": self.written,
            "list state": self.list_state,
            "remove": self.remove,
        }
        codec.READERS["path"] = self._as_path
        signal.signal(signal.SIGIO, lambda *_: None)  # sent if a file is opened while `writers` has a lease on it

    def room(self) -> tuple[int, int]:
        """The bytes that are free on the disk, and its size. A local guest's cap shows as its limit on one file."""
        import resource

        disk, (cap, _) = os.statvfs(self.root), resource.getrlimit(resource.RLIMIT_FSIZE)
        free, size = disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize
        return (free, size) if cap == resource.RLIM_INFINITY else (min(free, cap), min(size, cap))

    def stage(self, staging: str, parts: list[list[Any]], pieces: list[str], then_place: bool) -> None:
        """Write parts below the folder `staging`. A new worker can repeat this, or `place`, from any point."""
        states: dict[str, State] = {}
        made: set[str] = set()
        contents = self._inbox.open(pieces)
        os.close(os.open(self.root, os.O_RDONLY))  # with no descriptor to spare, `abandon` could not clear up
        for part in map(Part._make, parts):
            path = os.path.normpath(os.path.join(self.root, staging, part.name))
            if not part.offset and os.path.lexists(path) and (os.path.islink(path) or os.path.isfile(path)):
                os.unlink(path)
            if (folder := path if part.kind == FOLDER else os.path.dirname(path)) not in made:
                os.makedirs(folder, exist_ok=True)
                made.add(folder)
            if part.kind == LINK:
                os.symlink(part.link, path)
            elif part.kind == FILE:
                states[part.name] = _write_part(path, part, contents)
        if states:
            self._provided.add(states)
        if then_place:
            self.place(staging)

    def place(self, staging: str) -> None:
        """Give what was staged its real names."""
        if os.path.exists(source := os.path.join(self.root, staging)):
            _merge(source, self.root)

    def abandon(self, staging: str) -> None:
        import shutil

        shutil.rmtree(os.path.join(self.root, staging), ignore_errors=True)

    def remove(self, paths: list[str]) -> None:
        from . import state

        for path in paths:
            state.remove(os.path.join(self.root, path))

    def list_state(self, known: list[str], skipped: list[str]) -> object:
        from . import state

        self._lister = self._lister or state.Lister(self.root)
        return list(self._lister.pages(known, skipped))

    def exists(self, path: str) -> bool:
        return os.path.exists(os.path.join(self.root, path))

    def written(self, text: str | None) -> list[str]:
        """The files that code has written in the working directory. With `text`, only those that it names."""
        found = []
        for folder, folders, names in itertools.islice(os.walk(self.root), _MOST_FOLDERS_SEARCHED):
            folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
            for name in sorted(name for name in names if not name.startswith(".")):
                if text is None or (name in text and re.search(rf"(?<![\w.-]){re.escape(name)}(?!\.?\w)", text)):
                    path = os.path.relpath(os.path.join(folder, name), self.root)
                    status = os.lstat(os.path.join(folder, name))
                    is_provided = self._provided.states().get(path) == (status.st_size, status.st_mtime_ns)
                    if stat.S_ISREG(status.st_mode) and not is_provided:
                        found.append(path)
        return found[:_MOST_FOUND]

    def read(self, spans: list[tuple[str, int, int]]) -> list[bytes]:
        return [self._read_span(*span) for span in spans]

    def locate(self, path: str) -> tuple[str, str]:
        """A path as code gave it, made absolute and made relative to the working directory."""
        path = os.path.expanduser(path)
        with contextlib.suppress(OSError):  # code has deleted the current directory
            path = os.path.abspath(path) if os.path.lexists(path) else path
        path = os.path.normpath(os.path.join(self.root, path))
        return path, os.path.relpath(path, self.root)

    def listing(self, path: str, thorough: bool, keeps_links: bool) -> dict[str, list[Any]]:
        """Open files are flushed first. A thorough listing also looks for other writers, and has checksums."""
        from . import writers

        top = os.path.join(self.root, path)
        tree = scan(top, keeps_links)
        self._flusher = self._flusher or writers.Flusher()
        kinds = self._flusher.flush(writers.open_for_writing({each.inode for each in tree.values()}), thorough)
        if kinds:
            tree = scan(top, keeps_links)
        is_busy = thorough and writers.has_background_work()
        # File times are coarse. After this, any further change gets another time.
        newest = max((each.version for each in tree.values()), default=0) / 1e9
        time.sleep(_WATCH_SECONDS if is_busy and newest else _CLOCK_TICK_SECONDS * (time.time() - newest < 1))
        later = scan(top, keeps_links) if thorough else tree
        has_checksums = thorough and sum(each.size for each in later.values()) <= MAX_OUTPUT_BYTES

        def describe(name: str, found: Found) -> Entry:
            if found.kind != FILE:
                return Entry(found.kind, version=found.version, link=found.link)
            kind, version = kinds.get(found.inode, FILE), found.version
            if kind == writers.MAPPED:
                kind, version = FLUSHED, time.time_ns()
            if thorough and kind in WHOLE:
                is_shared = is_busy if kind == FLUSHED else writers.is_open_elsewhere(found.path, is_busy)
                kind = "busy" if is_shared or found != tree.get(name) else kind
            return Entry(kind, found.size, version, _checksum(found) if has_checksums else None, found.is_executable)

        return {name: list(describe(name, found)) for name, found in later.items()}  # a list is quicker to send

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


def _write_part(path: str, part: Part, contents: IO[bytes]) -> State:
    # The mode is set at creation because a confined guest may be unable to change it.
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o755 if part.is_executable else 0o644), "wb") as file:
        file.seek(part.offset)
        for done in range(0, part.length, MiB):
            file.write(contents.read(min(MiB, part.length - done)))
    with contextlib.suppress(OSError):  # nor may it be able to change the time
        os.utime(path, (part.modified, part.modified))
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def _merge(source: str, target: str) -> None:
    """Move what one folder holds into another, and remove the first."""
    for name in os.listdir(source):
        old, new = os.path.join(source, name), os.path.join(target, name)
        if os.path.isdir(new) and os.path.isdir(old) and not os.path.islink(old):
            _merge(old, new)
        elif os.path.isdir(new) and not os.path.islink(new):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), new)
        else:
            _move(old, new)
    os.rmdir(source)


def _move(old: str, new: str) -> None:
    """Before Linux 5.19, a confined guest cannot rename from one folder to another, and has to copy."""
    try:
        return os.replace(old, new)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
    if os.path.isdir(old) and not os.path.islink(old):
        os.mkdir(new)
        return _merge(old, new)
    import shutil

    partial = os.path.join(os.path.dirname(new), ".sandbox-partial")
    try:
        if os.path.lexists(partial):  # an earlier worker died here
            os.unlink(partial)
        shutil.copy2(old, partial, follow_symlinks=False)
        os.replace(partial, new)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)
    os.unlink(old)


def _checksum(found: Found) -> int | None:
    checksum = 0
    try:
        with open(found.path, "rb") as file:
            for offset in range(0, found.size, MiB):
                checksum = zlib.crc32(file.read(min(MiB, found.size - offset)), checksum)
    except OSError:  # the host will meet the same error, and report it
        return None
    return checksum


# Looks at `outputs/` after each step. While it is empty, that takes a few system calls.


class Outputs:
    def __init__(self, root: str, private_directory: str = "") -> None:
        self._root, self._top = root, os.path.join(root, "outputs")
        self._provided = Provided(private_directory)
        self._reported_strays: set[str] = set()

    def fingerprint(self, are_kept: bool) -> int | None:
        """None if there is nothing to list. It differs from the last one whenever the host should look again."""
        try:
            return self._fingerprint(are_kept)
        except Exception:  # out of memory or of descriptors: the host will ask, and report the error
            return time.time_ns()

    def _fingerprint(self, are_kept: bool) -> int | None:
        tree = scan(self._top)
        if "" in tree and tree[""].kind == FOLDER:
            del tree[""]
        if tree and not are_kept:
            provided = self._provided.states()
            tree = {
                name: found
                for name, found in tree.items()
                if found.kind == FILE and provided.get(f"outputs/{name}") != (found.size, found.modified)
            }
        if not tree:
            return None
        from . import writers

        if are_kept and writers.open_for_writing({found.inode for found in tree.values()}):
            return time.time_ns()  # there may be something to flush
        text = ascii(tree).encode()
        return zlib.crc32(text) << 31 ^ zlib.adler32(text)

    def with_note_on_strays(self, outcome: str, text: str, body: bytes) -> tuple[str, str, bytes]:
        """The text of a step that gives a value is not shown, so such a step fails."""
        has_value = outcome in ("submitted", "value")
        if not (note := self._note_on_strays(is_last_chance=outcome == "submitted")):
            return outcome, text, body
        if has_value:
            return "raised", note + "Then call SUBMIT again.\n" * (outcome == "submitted"), NO_BODY
        return outcome, text + note, body

    def _note_on_strays(self, is_last_chance: bool) -> str:
        """Says, once for each, that code has written to some other folder named outputs."""
        parents = []
        with contextlib.suppress(OSError):
            if (current := os.getcwd()) != self._root:
                parents.append(current)
            if is_last_chance:  # the code may have changed back, or given a subprocess another directory
                parents += [os.path.join(self._root, name) for name in os.listdir(self._root)]
        for parent in parents:
            folder = os.path.join(parent, "outputs")
            if folder not in self._reported_strays and (name := self._stray_in(folder)):
                self._reported_strays.add(folder)
                return (
                    f"[Sandbox] {folder}/{name} will not reach the user: only {self._top}/ does, wherever the "
                    "current directory is. If it is for the user, move it there.\n"
                )
        return ""

    def _stray_in(self, folder: str) -> str | None:
        if not (tree := scan(folder)):
            return None
        kept = {found.inode for found in scan(self._top).values()}
        provided = set(self._provided.states().values())  # under any name, since code may have copied a whole input
        for name, found in tree.items():
            if found.kind == FILE and (found.size, found.modified) not in provided and found.inode not in kept:
                return name
        return None
