"""Files between the host and the guest's working directory."""

import errno
import io
import os
import tarfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from ..connection import Connection
from ..log import logger
from ..protocol.limits import MAX_OUTPUT_BYTES, MiB
from ..protocol.lines import ProtocolError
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


def send(files: Mapping[str, Source], connection: Connection, until: float, folders: Sequence[str] = ()) -> None:
    if not (files or folders):
        return
    upload: Any = ChunkedUpload(connection, "files", until)
    with tarfile.TarFile(fileobj=upload, mode="w", copybufsize=MiB) as archive:
        for folder in folders:
            archive.addfile(_member(folder, tarfile.DIRTYPE))
        for name, source in files.items():
            if isinstance(source, bytes):
                archive.addfile(_member(name, size=len(source)), io.BytesIO(source))
            else:
                root = Path(os.path.realpath(_host(source)))
                _add(archive, name, root, root)
    connection.ask("unpack", upload.finish(), until=until)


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
    parts = connection.ask("read", spans, until=until)
    if type(parts) is not list or len(parts) != len(spans):
        raise ProtocolError("a malformed file")
    if any(type(part) is not bytes or len(part) > length for part, (_, _, length) in zip(parts, spans, strict=True)):
        raise ProtocolError("more of a file than was asked for")
    return parts


def _host(source: str | os.PathLike[str]) -> str:
    return os.path.expanduser(source)


def _add(archive: tarfile.TarFile, name: str, path: Path, root: Path) -> None:
    if path.is_symlink():
        target = Path(os.path.realpath(path))
        if not target.is_relative_to(root):
            logger.warning("files: left out %s, a link to outside %s. To send it, name it in files.", path, root)
            return
        link = _member(name, tarfile.SYMTYPE)
        link.linkname = Path(os.path.relpath(target, path.parent)).as_posix()
        archive.addfile(link)
    elif path.is_dir():
        archive.addfile(_member(name, tarfile.DIRTYPE))
        for child in sorted(path.iterdir()):
            _add(archive, f"{name}/{child.name}", child, root)
    elif path.is_file():
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            member = _member(name, size=status.st_size)
            member.mode, member.mtime = member.mode | status.st_mode & 0o111, status.st_mtime
            archive.addfile(member, file)
    else:
        logger.warning("files: left out %s, which is not a regular file.", path)


def _member(name: str, kind: bytes = tarfile.REGTYPE, size: int = 0) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    member.type, member.size, member.mtime = kind, size, int(time.time())
    member.mode = 0o755 if kind == tarfile.DIRTYPE else 0o644
    return member
