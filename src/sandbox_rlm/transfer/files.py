"""Files between the host and the guest's working directory."""

import errno
import io
import os
import stat
import tarfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from ..connection import Connection
from ..protocol.limits import MAX_OUTPUT_BYTES, MiB
from ..protocol.lines import ProtocolError
from .sources import HostPath, Item, joined, select
from .uploads import PIECE, ChunkedUpload

Source = str | os.PathLike[str] | bytes
Span = tuple[str, int, int]  # a path, an offset and a length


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
    held_back: dict[str, str] = {}
    if not (files or folders):
        return held_back
    upload: Any = ChunkedUpload(connection, "files", until)
    try:
        with tarfile.TarFile(fileobj=upload, mode="w", copybufsize=MiB) as archive:
            for folder in folders:
                archive.addfile(_member(folder, tarfile.DIRTYPE))
            # What is named by itself comes after the directory that holds it, and so takes its place.
            for name, source in sorted(files.items(), key=lambda pair: len(PurePosixPath(pair[0]).parts)):
                held_back.pop(name, None)
                if isinstance(source, bytes):
                    archive.addfile(_member(name, size=len(source)), io.BytesIO(source))
                    continue
                for item in select(_as_host_path(source), name):
                    if item.held_back:
                        held_back[joined(name, item.name)] = item.held_back
                    _add(archive, joined(name, item.name), item)
        connection.ask("unpack", upload.finish(), until=until)
    finally:
        upload.discard()  # only now: if the worker dies before it answers, the next one unpacks them again
    return held_back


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
        parts = connection.ask("read", spans, until=until)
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


def _add(archive: tarfile.TarFile, name: str, item: Item) -> None:
    if item.instead is not None:
        archive.addfile(_member(name, size=len(item.instead)), io.BytesIO(item.instead))
    elif item.held_back:
        return
    elif item.link:
        link = _member(name, tarfile.SYMTYPE)
        link.linkname = item.link
        archive.addfile(link)
    elif stat.S_ISDIR(item.status.st_mode):
        archive.addfile(_member(name, tarfile.DIRTYPE))
    else:
        try:
            file = item.path.open("rb")
        except FileNotFoundError:
            if item.name:
                return  # it went while we looked
            raise ValueError(f"{name!r} no longer exists.") from None
        except OSError as error:
            raise ValueError(f"{name!r} cannot be read: {error.strerror}.") from None
        with file:
            status = os.fstat(file.fileno())
            member = _member(name, size=status.st_size)
            # By the whole seconds the guest tells these files from those that its code wrote.
            member.mode, member.mtime = member.mode | status.st_mode & 0o111, int(status.st_mtime)
            archive.addfile(member, file)


def _member(name: str, kind: bytes = tarfile.REGTYPE, size: int = 0) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    member.type, member.size, member.mtime = kind, size, int(time.time())
    member.mode = 0o755 if kind == tarfile.DIRTYPE else 0o644
    return member
