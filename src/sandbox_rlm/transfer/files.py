"""Files between the host and the guest's working directory.

Theory of operation. Files go in batches. A batch's bytes are uploaded, the worker copies them into a staging folder,
and the upload is deleted before the next begins. So the guest needs room for the files and one batch. Each part of a
batch says where in its file it belongs, so if the worker dies the next one repeats the batch to the same effect. Only
when all is there do the files get their real names. If anything fails before that, the staging folder is removed.
"""

import contextlib
import errno
import io
import itertools
import math
import os
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath, PurePosixPath
from typing import IO

from ..connection import Connection
from ..errors import Ended, some_of
from ..protocol.limits import MAX_OUTPUT_BYTES, KiB, MiB
from ..protocol.listing import FILE, FOLDER, LINK, Part
from ..protocol.stream import ProtocolError
from ..telemetry import logger
from .sources import HostPath, Item, joined, select, with_clones
from .uploads import PIECE, ChunkedUpload

Source = str | os.PathLike[str] | bytes
Span = tuple[str, int, int]  # a path, an offset and a length

_SMALLEST_BATCH, _LARGEST_BATCH = 256 * KiB, 64 * MiB
_MOST_PARTS = 5000  # in a batch
_ENLARGE = "For more room, raise the backend's scratch_mb, or on a cloud use a template with a larger disk."


class NeverFits(OSError):
    """The files are larger than the guest's whole disk, so deleting others would not help."""


def guest_path(path: object, *, may_be_root: bool = False) -> str:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"A path in the sandbox must be a string, not {type(path).__name__}.")
    text = path.as_posix() if isinstance(path, PurePath) else os.fsdecode(path)
    pure = PurePosixPath(text)
    if pure.is_absolute() or ".." in pure.parts or "\0" in text or not (pure.parts or (may_be_root and text)):
        raise ValueError(f"{text!r} must be a path inside the guest's working directory, such as 'data/sales.csv'.")
    return str(pure)


def check_sources(files: Mapping[str, Source]) -> None:
    """Find a wrong path before a sandbox is paid for."""
    folders = {str(folder) for name in files for folder in PurePosixPath(name).parents} | {"."}
    for name, source in files.items():
        is_file = isinstance(source, bytes) or os.path.isfile(_host(source))
        if is_file and name in folders:
            raise ValueError(f"files[{name!r}] is a file, but that path has to be a directory. Give it another name.")
        if not (isinstance(source, bytes) or is_file or os.path.isdir(_host(source))):
            raise ValueError(
                f"files[{name!r}]: there is no file or directory at {os.fspath(source)!r:.200} "
                f"(from {os.getcwd()}). Correct the path, or pass bytes to give the contents themselves."
            )
    for name, source in files.items():
        if not isinstance(source, bytes):
            for _ in select(_as_host_path(source), name):
                pass


def send(
    files: Mapping[str, Source], connection: Connection, until: float, folders: Sequence[str] = ()
) -> dict[str, str]:
    """Gives what was held back, by its name in the guest, and why."""
    selected = {
        name: source if isinstance(source, bytes) else list(select(_as_host_path(source), name))
        for name, source in files.items()
    }
    return send_selected(selected, connection, until, folders)


def send_selected(
    selected: Mapping[str, bytes | list[Item]], connection: Connection, until: float, folders: Sequence[str] = ()
) -> dict[str, str]:
    """As `send`, for what `select` has already given. If it raises, the guest has none of it."""
    held_back: dict[str, str] = {}
    if not (selected or folders):
        return held_back
    with contextlib.ExitStack() as clones:
        contents: dict[str, bytes | Item] = {}
        # What is named by itself comes after the directory that holds it, and so takes its place.
        for top, source in sorted(selected.items(), key=lambda pair: len(PurePosixPath(pair[0]).parts)):
            held_back.pop(top, None)
            if isinstance(source, bytes):
                contents[top] = source
                continue
            held_back |= {joined(top, item.name): item.held_back for item in source if item.held_back}
            if names := some_of(repr(joined(top, item.name)) for item in source if item.is_committed_credential):
                logger.warning("Sent to the sandbox as committed, though they look like credentials: %s.", names)
            contents |= {joined(top, item.name): item for item in with_clones(source, clones) if item.is_sent}
        size = sum(len(each) if isinstance(each, bytes) else each.size for each in contents.values())
        parts = itertools.chain(
            ((Part(folder, FOLDER), b"") for folder in folders), *itertools.starmap(_parts_of, contents.items())
        )
        send_parts(parts, size, connection, until)
    return held_back


def send_parts(parts: Iterable[tuple[Part, bytes]], size: int, connection: Connection, until: float) -> None:
    """Each part comes with its bytes, of which there are `size` in all. If it raises, the guest has none of them."""
    delivery = _Delivery(connection, until)
    delivery.check_room(size)
    delivery.deliver(parts)


def read(path: str, connection: Connection) -> bytes:
    contents, until = io.BytesIO(), connection.deadline()
    while True:
        [data] = read_spans([(path, contents.tell(), PIECE)], connection, until)
        contents.write(data)
        if contents.tell() > MAX_OUTPUT_BYTES:
            raise OSError(errno.EFBIG, f"read_file reads at most {MAX_OUTPUT_BYTES // MiB} MiB. Split the file", path)
        if len(data) < PIECE:
            return contents.getvalue()


def read_spans(spans: list[Span], connection: Connection, until: float) -> list[bytes]:
    """The host asks for a piece at a time, so a large file never holds up the channel."""
    with connection.tracer.span("download") as span:
        read_in_place = getattr(connection.sandbox, "read_in_place", None)  # a local sandbox's files are on this disk
        parts = (read_in_place and read_in_place(spans)) or connection.ask("read", spans, until=until)
        if type(parts) is not list or len(parts) != len(spans):
            raise ProtocolError("a malformed file")
        if any(
            type(part) is not bytes or len(part) > length for part, (_, _, length) in zip(parts, spans, strict=True)
        ):
            raise ProtocolError("more of a file than was asked for")
        span.set(bytes=sum(map(len, parts)))
    return parts


def _host(source: str | os.PathLike[str]) -> str:
    return os.path.expanduser(source)


def _as_host_path(source: str | os.PathLike[str]) -> HostPath:
    return source if isinstance(source, HostPath) else HostPath(Path(_host(source)))


class _Delivery:
    """One `send`. See the theory above."""

    def __init__(self, connection: Connection, until: float) -> None:
        self._connection, self._until = connection, until
        self._upload: ChunkedUpload
        self._staging = f".sandbox-incoming-{uuid.uuid4().hex}"
        self._batch_size = PIECE
        self._parts: list[Part] = []
        self._batch_start = 0  # in the upload
        self._is_first_batch = True

    def check_room(self, size: int) -> None:
        """A small delivery does not ask, since it fails as quickly as it could find out."""
        if size <= PIECE:
            return
        match self._connection.ask("room", until=self._until):
            case [int(free), int(total)]:
                needs = f"The files need {math.ceil(size / MiB):,} MiB"
            case _:
                raise ProtocolError("a malformed size of the disk")
        if size + _SMALLEST_BATCH > total:
            raise NeverFits(errno.ENOSPC, f"{needs}, and the sandbox's whole disk has {total // MiB:,} MiB. {_ENLARGE}")
        if size + _SMALLEST_BATCH > free:
            raise OSError(errno.ENOSPC, f"{needs}, and the sandbox's disk has {free // MiB:,} MiB free. {_ENLARGE}")
        self._batch_size = max(_SMALLEST_BATCH, min((free - size) // 2, _LARGEST_BATCH))

    def deliver(self, parts: Iterable[tuple[Part, bytes]]) -> None:
        self._upload = ChunkedUpload(self._connection, "files", self._until)
        try:
            for part, data in parts:
                self._add(part, data)
            self._send_batch(is_last=True)
            self._upload.finish()
        except BaseException as error:
            self._upload.discard()
            with contextlib.suppress(OSError, Ended):
                self._connection.ask("abandon", self._staging, until=self._until)
            if isinstance(error, OSError) and error.errno == errno.ENOSPC and "scratch_mb" not in str(error):
                raise OSError(errno.ENOSPC, f"{str(error.strerror).removesuffix('.')}. {_ENLARGE}") from None
            raise

    def _add(self, part: Part, data: bytes) -> None:
        rest = memoryview(data)
        while len(rest) > (room := self._batch_size - (self._upload.tell() - self._batch_start)):
            if room:
                self._upload.write(rest[:room])
                self._parts.append(part._replace(length=room))
                part, rest = part._replace(offset=part.offset + room, length=part.length - room), rest[room:]
            self._send_batch()
        self._upload.write(rest)
        self._parts.append(part)
        if len(self._parts) >= _MOST_PARTS:
            self._send_batch()

    def _send_batch(self, is_last: bool = False) -> None:
        # Once a file has its real name, a repeat of its last part would make a file of that part alone.
        is_only = is_last and self._is_first_batch
        parts = [list(part) for part in self._parts]
        self._connection.ask("stage", self._staging, parts, self._upload.flush(), is_only, until=self._until)
        self._upload.discard()  # only now: if the worker dies before it answers, the next one reads them again
        self._parts, self._batch_start, self._is_first_batch = [], self._upload.tell(), False
        if is_last and not is_only:
            self._connection.ask("place", self._staging, until=self._until)


def _parts_of(name: str, item: bytes | Item) -> Iterator[tuple[Part, bytes]]:
    if isinstance(item, bytes):
        yield Part(name, FILE, length=len(item), modified=int(time.time())), item
    elif item.link:
        yield Part(name, LINK, link=item.link), b""
    elif item.is_folder:
        yield Part(name, FOLDER), b""
    elif file := _open(name, item):
        with file:
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            is_executable, modified = bool(item.status.st_mode & 0o111), int(item.status.st_mtime)
            for offset in range(0, size or 1, MiB):
                if len(data := file.read(length := min(size - offset, MiB))) < length:
                    raise ValueError(f"{name!r} shrank while it was being sent. Send it once it is whole.")
                yield Part(name, FILE, offset, length, is_executable, modified), data


def _open(name: str, item: Item) -> IO[bytes] | None:
    try:
        return item.path.open("rb") if item.instead is None else io.BytesIO(item.instead)
    except FileNotFoundError:
        if item.name:
            return None  # it went while we looked
        raise ValueError(f"{name!r} no longer exists.") from None
    except OSError as error:
        raise ValueError(f"{name!r} cannot be read: {error.strerror}.") from None
