"""The host's cache of what it has built. Any number of threads and processes can share it.

An entry is a directory that appears whole, by a rename. Beside its content is a seal, which holds the content's
checksum and size, and whose time is that of the last use. Whoever uses an entry holds its lock in shared mode,
and it is evicted only under the exclusive lock. The locks are kept where no guest can open them.
"""

import contextlib
import hashlib
import json
import os
import re
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from ..cache_location import cache_directory
from ..protocol.limits import MiB

BYTECODE = "bytecode"  # in the shared directory. It has no seal: a guest that finds it gone compiles for itself.

_DEFAULT_LIMIT_MB = 5120
_SEAL = "seal"
_WORKSHOP = ".building-"
_ABANDONED_SECONDS = 24 * 3600

_building: defaultdict[Path, threading.Lock] = defaultdict(threading.Lock)


def digest(key: object) -> str:
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]


@contextlib.contextmanager
def cached(name: str, key: object, build: Callable[[Path], None], *, shared: bool = False) -> Iterator[Path]:
    """The file or directory for `key`, which stays in place until the block ends. Local guests can read a `shared` one.

    If it is missing or damaged, `build` makes it at a path in an otherwise empty, temporary directory.
    """
    content = cache_directory() / ("shared" if shared else "") / f"{digest([name, key])}-{name}" / name
    with contextlib.ExitStack() as held:
        # Where there are no locks, nothing is evicted either.
        with contextlib.suppress(OSError):
            held.enter_context(_locked(content.parent, exclusive=False))
        with _building[content]:  # only saves work: two processes may both build, and the rename keeps that safe
            if not _is_sound(content):
                _build(content, build)
                trim()
        with contextlib.suppress(OSError):  # a read-only cache is still of use
            os.utime(content.with_name(_SEAL))
        yield content


def trim() -> None:
    """Evict what was used longest ago, until the cache fits its limit or all that is left is in use."""
    root = cache_directory()
    entries = []
    for path in [*root.glob("*"), *root.glob("shared/*")]:
        with contextlib.suppress(OSError, ValueError):  # another process is at work on it
            if re.match(r"[0-9a-f]{32}-", path.name) or path == root / "shared" / BYTECODE:
                entries.append((*_last_use_and_size(path), path))
            elif path.name.startswith(_WORKSHOP) and time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                _remove(path)
    excess = sum(size for _, size, _ in entries) - _limit()
    for _, size, path in sorted(entries):
        if excess > 0:
            with contextlib.suppress(OSError), _locked(path, exclusive=True):
                _remove(path)
                excess -= size


def _is_sound(content: Path) -> bool:
    try:
        return content.with_name(_SEAL).read_bytes() == _seal_for(content)
    except OSError:
        return False


def _build(content: Path, build: Callable[[Path], None]) -> None:
    entry = content.parent
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        workshop = _workshop()
    except OSError as error:
        raise OSError(f"Cannot write to the cache ({error}). Set SANDBOX_RLM_CACHE to a directory.") from None
    with workshop:
        built, new = Path(workshop.name, content.name), Path(workshop.name, ".entry")
        build(built)
        new.mkdir(0o700)
        (new / _SEAL).write_bytes(_seal_for(built))
        built.rename(new / content.name)
        if entry.exists() and not _is_sound(content):
            _remove(entry)
        try:
            new.rename(entry)
        except OSError:
            if not _is_sound(content):  # otherwise another process was quicker
                raise


def _seal_for(content: Path) -> bytes:
    """Of a directory it covers the names and sizes, since reading every file would take longer than a start."""
    if content.is_dir():
        files = sorted(_sizes(str(content)))
        return f"{digest(files)} {sum(size for _, size in files)}".encode()
    with content.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()} {file.tell()}".encode()


def _sizes(directory: str, prefix: str = "") -> Iterator[tuple[str, int]]:
    for item in list(os.scandir(directory)):
        if item.is_dir(follow_symlinks=False):
            yield from _sizes(item.path, f"{prefix}{item.name}/")
        else:
            yield prefix + item.name, item.stat(follow_symlinks=False).st_size


def _last_use_and_size(entry: Path) -> tuple[float, int]:
    with contextlib.suppress(OSError, ValueError):
        return (entry / _SEAL).stat().st_mtime, int((entry / _SEAL).read_bytes().partition(b" ")[2])
    status = entry.stat()
    return status.st_mtime, sum(size for _, size in _sizes(str(entry))) if entry.is_dir() else status.st_size


def _limit() -> int:
    text = os.environ.get("SANDBOX_RLM_CACHE_MB") or str(_DEFAULT_LIMIT_MB)
    if not text.isdecimal():
        raise OSError(f"SANDBOX_RLM_CACHE_MB must be a whole number of MiB, not {text!r}.")
    return int(text) * MiB


@contextlib.contextmanager
def _locked(entry: Path, *, exclusive: bool) -> Iterator[None]:
    """An exclusive lock does not wait. Entries share 4,096 lock files, so that none ever has to be deleted."""
    if sys.platform == "win32":  # it has no local guests, and refuses to move an archive that is being read
        yield
        return
    import fcntl

    (locks := cache_directory() / "locks").mkdir(parents=True, exist_ok=True)
    with (locks / entry.name[:3]).open("a+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
        yield


def _remove(path: Path) -> None:
    with _workshop() as trash, contextlib.suppress(FileNotFoundError):
        path.rename(Path(trash, "removed"))


def _workshop() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(dir=cache_directory(), prefix=_WORKSHOP, ignore_cleanup_errors=True)
