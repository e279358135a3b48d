"""Keeps a path on the host the same as a path in the guest. It writes only there.

It makes folders, regular files, and links that stay inside. It writes only in folders that it made itself, so never
through a link. `git_folders` says what of a repository's own files may come.
"""

import contextlib
import errno
import os
import re
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path

from ..connection import Connection
from ..errors import some_of
from ..protocol.limits import MAX_OUTPUT_BYTES, MAX_OUTPUT_FILES, MiB
from ..protocol.listing import FILE, FOLDER, LINK, UNFINISHED, UNUSABLE, WHOLE, Entry, Listing, is_inner_link
from ..protocol.stream import ProtocolError
from ..telemetry import logger
from . import git_folders
from .files import Span, read_spans
from .sources import joined
from .uploads import PIECE

Problems = dict[str, str]  # by name in a listing: why, and what to do

_MAX_FOLDER_DEPTH = 40
_FILES_PER_REQUEST = 500
_KINDS = {FOLDER, LINK, *WHOLE, *UNFINISHED, *UNUSABLE}
_IS_WINDOWS = os.name == "nt"
# Windows gives these characters a meaning, drops a last dot or space, and takes these names for devices.
_is_bad_on_windows = re.compile(
    r'(?i)[\\:*?"<>|\0-\x1f]|[. ]$|^(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\.|$)'
).search
_BAD_NAME = (
    f"its name is not allowed{' on Windows, which the user has' * _IS_WINDOWS}, "
    f"or it is more than {_MAX_FOLDER_DEPTH} folders deep. Rename or move it."
)
_NAME_TAKEN = "on the user's disk that name is taken, as by one that differs only in case or accents"
TOO_MUCH = f"the limit is {MAX_OUTPUT_BYTES // MiB} MiB and {MAX_OUTPUT_FILES:,} files in all. Remove or shrink it."


def ask_for_listing(connection: Connection, path: str, *, thorough: bool) -> Listing:
    keeps_links = not _IS_WINDOWS  # where making one takes a privilege
    reply = connection.ask("list", path, thorough, keeps_links, until=connection.deadline())
    if type(reply) is not dict or len(reply) > 2 * (MAX_OUTPUT_FILES + 2):
        raise ProtocolError("a malformed listing of files")
    listing = {}
    for name, entry in reply.items():
        is_entry = type(entry) in (list, tuple) and 0 < len(entry) <= len(Entry._fields)
        match name, Entry(*entry) if is_entry else None:
            case str(), [str(kind), int(size), int(), int() | None, bool(), str()] if kind in _KINDS and size >= 0:
                listing[name] = Entry(*entry)
            case _:
                raise ProtocolError("a malformed listing of files")
    return listing


def is_safe(name: str) -> bool:
    parts = name.split("/")
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        return False
    if _IS_WINDOWS and any(map(_is_bad_on_windows, parts)):
        return False
    return len(parts) <= _MAX_FOLDER_DEPTH + 1 and "\0" not in name and not {"", ".", ".."} & set(parts)


class Mirror:
    """A file takes its name only when it is whole. Until then its copy has `.unfinished` added."""

    def __init__(self, connection: Connection, source: str, target: Path) -> None:
        self.target = target
        self._connection, self._source = connection, source
        self._saved: dict[str, Entry] = {}  # by name on the host; it removes nothing else
        self._screened = git_folders.Screened(set(), set())

    def update(self, listing: Listing) -> Problems:
        """Gives what could not be copied. An interruption loses nothing, since the next update does the rest."""
        problems: Problems = {}
        before, screened = self._screened, git_folders.screen(listing)
        wanted = dict(_admit({name: listing[name] for name in listing if name not in screened.left_out}, problems))
        changed_role = screened.rewritten ^ before.rewritten  # its folder has become a repository, or ceased to be one
        for name in sorted(self._saved, reverse=True):  # a folder after what it holds
            if name not in wanted or name in changed_role or _form(listing[wanted[name]]) != _form(self._saved[name]):
                self._remove(name)
        self._screened = screened
        if left_out := sorted(screened.left_out - before.left_out):
            names = some_of(map(repr, left_out))
            logger.warning("Not copied from the sandbox, since git could be made to run code: %s.", names)
        stale = [name for name, source in wanted.items() if not self.has(name, listing[source])]
        stale.sort(key=lambda name: (name in screened.rewritten, name))
        until = self._connection.deadline()
        for batch in _batches({name: listing[wanted[name]] for name in stale}):
            try:
                self._save(batch, wanted, until)
            except OSError:
                for name, entry in batch.items():  # find the one at fault
                    try:
                        self._save({name: entry}, wanted, until)
                    except OSError as error:
                        problems[wanted[name]] = f"{error.strerror or error}. Remove, rename or write it again."
        return problems

    def has(self, name: str, entry: Entry) -> bool:
        saved = self._saved.get(name)
        if saved is None or (saved.size, saved.version, saved.link) != (entry.size, entry.version, entry.link):
            return name in self._screened.left_out
        return entry.checksum in (None, saved.checksum) and os.path.lexists(self.target / name)

    def _remove(self, name: str) -> None:
        with contextlib.suppress(OSError):  # the user has moved it, or put something of their own in it
            (os.rmdir if self._saved[name].kind == FOLDER else os.unlink)(self.target / name)
        del self._saved[name]

    def _save(self, batch: Listing, sources: dict[str, str], until: float) -> None:
        """A batch is many small files or one large one."""
        paths = {name: joined(self._source, sources[name]) for name, entry in batch.items() if entry.has_contents}
        spans: list[Span] = [(path, 0, min(batch[name].size, PIECE)) for name, path in paths.items()]
        starts = dict(zip(paths, read_spans(spans, self._connection, until) if spans else [], strict=True))
        for folder in {name.rpartition("/")[0] for name in batch}:
            if not folder or self._has_folder(folder):  # the user may have deleted it
                (self.target / folder).mkdir(parents=True, exist_ok=True)
        for name, entry in batch.items():
            target, folder = self.target / name, name.rpartition("/")[0]
            # Only the disk knows which names it takes to be the same.
            if (folder and not self._has_folder(folder)) or (name not in self._saved and os.path.lexists(target)):
                raise OSError(errno.EEXIST, _NAME_TAKEN)
            self._saved.setdefault(name, Entry(entry.kind, size=-1))
            if entry.kind == FOLDER:
                target.mkdir(parents=True, exist_ok=True)
                self._saved[name] = entry
            elif entry.kind == LINK:
                target.unlink(missing_ok=True)
                target.symlink_to(entry.link)
                self._saved[name] = entry
            else:
                checksum = self._write(name, target, entry, starts[name], paths[name], until)
                self._saved[name] = entry._replace(checksum=checksum)

    def _has_folder(self, name: str) -> bool:
        return name in self._saved and self._saved[name].kind == FOLDER

    def _write(self, name: str, target: Path, entry: Entry, start: bytes, source: str, until: float) -> int:
        mode = 0o777 if entry.is_executable else 0o666
        partial, checksum = os.path.join(os.path.dirname(target), f".partial-{uuid.uuid4().hex}"), zlib.crc32(start)
        try:
            with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
                file.write(start)
                for offset in range(PIECE, entry.size, PIECE):
                    [data] = read_spans([(source, offset, min(entry.size - offset, PIECE))], self._connection, until)
                    file.write(data)
                    checksum = zlib.crc32(data, checksum)
            if entry.kind in WHOLE and entry.checksum not in (None, checksum):
                raise OSError(errno.EBUSY, "it changed while it was being copied")
            if name in self._screened.rewritten:
                git_folders.rewrite(Path(partial), target)
            os.replace(partial, target)
        except BaseException:
            Path(partial).unlink(missing_ok=True)
            raise
        return checksum


def _form(entry: Entry) -> str:
    """One form cannot be written over another."""
    return FILE if entry.has_contents else entry.kind


def _is_safe_link(name: str, target: str) -> bool:
    parts = [part for part in target.split("/") if part not in ("", ".", "..")]
    return not _IS_WINDOWS and is_inner_link(name, target) and all(map(is_safe, parts))


def _admit(listing: Listing, problems: Problems) -> Iterator[tuple[str, str]]:
    """The name on the host and in the listing of all that can be copied. Small files come first."""
    files = folders = total = 0
    for name, entry in sorted(listing.items(), key=lambda pair: pair[1].size):
        is_folder = entry.kind == FOLDER
        if entry.kind in UNUSABLE:
            problems[name] = UNUSABLE[entry.kind]
        elif not is_safe(name):
            problems[name] = _BAD_NAME
        elif entry.kind == LINK and not _is_safe_link(name, entry.link):
            problems[name] = "it is a link to outside its folder. Replace it with a copy."
        elif total + entry.size > MAX_OUTPUT_BYTES or (folders if is_folder else files) >= MAX_OUTPUT_FILES:
            problems[name] = TOO_MUCH
        else:
            files, folders, total = files + (not is_folder), folders + is_folder, total + entry.size
            yield f"{name}.unfinished" if entry.kind in UNFINISHED else name, name


def _batches(entries: Listing) -> Iterator[Listing]:
    batch: Listing = {}
    size = 0
    for name, entry in entries.items():
        if batch and (size + entry.size > PIECE or len(batch) == _FILES_PER_REQUEST):
            yield batch
            batch, size = {}, 0
        batch[name] = entry
        size += entry.size
    if batch:
        yield batch


def describe(problems: Problems, top: str) -> str:
    name, why = next(iter(problems.items()))
    others = f" and {len(problems) - 1} more" if len(problems) > 1 else ""
    return f"Could not save {joined(top, name)!r:.200}{others} for the user: {why}"


def unfinished_in(listing: Listing) -> Problems:
    return {name: UNFINISHED[entry.kind] for name, entry in listing.items() if entry.kind in UNFINISHED}
