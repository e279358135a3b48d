"""The host's cache of what it has built. Any number of threads and processes can share it.

An entry is a directory that appears whole, by a rename. Beside its content is a seal, which holds the content's
checksum and size, and whose time is that of the last use. Whoever uses an entry holds its lock in shared mode,
and it is evicted only under the exclusive lock. The locks are kept where no guest can open them.

No guest can read an entry. A guest that shares the host's disk is lent a copy of each layer that it needs, made of hard
links, in a directory of its own. Linking thousands of files takes as long as a start, so when the sandbox ends the copy
is moved into the entry as a spare, and the next sandbox gets it by one rename.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import sys
import sysconfig
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import platformdirs

from .protocol.limits import MiB

_DEFAULT_LIMIT_MB = 5120
_SEAL = "seal"
_SPARES = "spare-*"  # as `backends.local.scratch` names them
_WORKSHOP = ".building-"
_ABANDONED_SECONDS = 24 * 3600

# One lock for each process and entry: a forked child may inherit a held lock, and has no thread that would release it.
_building: defaultdict[tuple[int, Path], threading.Lock] = defaultdict(threading.Lock)


class _Seal(NamedTuple):
    checksum: str
    size: int
    stamp: str  # of a directory's names, sizes and times. While that stays the same, its files are not read again.


def digest(key: object) -> str:
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]


@contextlib.contextmanager
def cached(name: str, key: object, build: Callable[[Path], None]) -> Iterator[Path]:
    """The file or directory for `key`, which stays in place until the block ends.

    If it is missing or damaged, `build` makes it at a path in an otherwise empty, temporary directory.
    """
    content = _entry(name, key) / name
    with contextlib.ExitStack() as held:
        # A cache that cannot be locked, such as a read-only one, is safe to use, since eviction needs the lock too.
        with contextlib.suppress(OSError):
            held.enter_context(_locked(content.parent, exclusive=False))
        # This lock only saves work: two processes may both build, and the rename keeps that safe.
        with _building[os.getpid(), content]:
            if not _is_sound(content):
                _build(content, build)
                trim()
        _note_use(content.parent)
        yield content


def lend(name: str, key: object, build: Callable[[Path], None], directory: Path) -> Path:
    """A copy, inside `directory`, of the directory that `cached` would give. It outlasts the entry's eviction."""
    entry = _entry(name, key)
    copy = directory / entry.name
    if not copy.exists() and not _take_spare(entry, copy):
        with cached(name, key, build) as content:
            try:
                _link_tree(str(content), str(copy))
            except BaseException:
                shutil.rmtree(copy, ignore_errors=True)
                raise
    return copy


def has(name: str, key: object) -> bool:
    """Whether it has been built. It may have been damaged since."""
    return (_entry(name, key) / _SEAL).exists()


def take_back(directory: Path) -> None:
    """Keep what was lent into `directory` as spares. The copy of an entry that has been evicted stays where it is."""
    for copy in list(directory.glob("*-*")):
        with contextlib.suppress(OSError):
            copy.rename(cache_directory() / copy.name / _SPARES.replace("*", os.urandom(8).hex()))


@contextlib.contextmanager
def kept_while_alive(directory: Path) -> Iterator[None]:
    """Keep a sandbox's directory from being taken for abandoned, and remove those beside it that are."""
    if sys.platform == "win32":  # it lends nothing
        yield
        return
    import fcntl

    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # a file system without locks, on which nothing counts as abandoned
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        for other in cache_directory().glob(f"{SHARED}/{SANDBOX_PREFIX}*"):
            with contextlib.suppress(OSError, RuntimeError):  # another process is at work on it, or this one is exiting
                if _is_abandoned(other):  # it may hold thousands of files, and the caller is an event loop
                    threading.Thread(target=shutil.rmtree, args=[other, True], name="sandbox-rlm-sweep").start()
        yield
    finally:
        os.close(descriptor)


def trim() -> None:
    """Evict what was used longest ago, until the cache fits its limit or all that is left is in use."""
    root = cache_directory()
    entries = []
    for path in [*root.glob("*"), *root.glob(f"{SHARED}/*")]:
        with contextlib.suppress(OSError, ValueError):  # another process is at work on it
            if re.match(r"[0-9a-f]{32}-", path.name):
                entries.append((*_last_use_and_size(path), path))
            elif path.name.startswith((_WORKSHOP, SANDBOX_PREFIX)) and _is_abandoned(path):
                _remove(path)
    excess = sum(size for _, size, _ in entries) - _limit()
    for _, size, path in sorted(entries):
        if excess > 0:
            with contextlib.suppress(OSError), _locked(path, exclusive=True):
                _remove(path)
                excess -= size


def _entry(name: str, key: object) -> Path:
    return cache_directory() / f"{digest([name, key])}-{name}"


def _note_use(entry: Path) -> None:
    with contextlib.suppress(OSError):  # a read-only cache is still of use
        os.utime(entry / _SEAL)


def _take_spare(entry: Path, copy: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):
        stamp = _read_seal(entry).stamp
        for spare in list(entry.glob(_SPARES)):
            with contextlib.suppress(FileNotFoundError):  # another sandbox was quicker
                if _stamp(spare) == stamp:
                    spare.rename(copy)
                    _note_use(entry)
                    return True
                _remove(spare)
    return False


def _link_tree(source: str, target: str) -> None:
    """Unlike `shutil.copytree` it makes no parents, so it cannot bring back the directory of a closed sandbox."""
    os.mkdir(target)
    os.chmod(target, 0o755)  # whatever the umask, since a container's user is not the host's
    for item in list(os.scandir(source)):
        path = os.path.join(target, item.name)
        if item.is_dir(follow_symlinks=False):
            _link_tree(item.path, path)
        else:
            try:
                os.link(item.path, path, follow_symlinks=False)
            except OSError:  # the cache is read-only, or its file system has no hard links
                shutil.copy2(item.path, path, follow_symlinks=False)


def _is_abandoned(directory: Path) -> bool:
    """Whether a killed process left it. A live sandbox may be old, but its directory is locked."""
    if time.time() - directory.stat().st_mtime <= _ABANDONED_SECONDS:
        return False
    if sys.platform != "win32" and directory.name.startswith(SANDBOX_PREFIX):
        import fcntl

        descriptor = os.open(directory, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        finally:
            os.close(descriptor)
    return True


def _is_sound(content: Path) -> bool:
    try:
        seal = _read_seal(content.parent)
        if content.is_dir() and _stamp(content) == seal.stamp:
            return True
        found = _seal_for(content)
    except (OSError, ValueError):
        return False
    if found.checksum == seal.checksum and found != seal:  # only the times differ, as in a copy of the cache
        with contextlib.suppress(OSError), _workshop() as workshop:
            _write_seal(Path(workshop), found).replace(content.with_name(_SEAL))
    return found.checksum == seal.checksum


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
        _write_seal(new, _seal_for(built))
        built.rename(new / content.name)
        if entry.exists() and not _is_sound(content):
            _remove(entry)
        try:
            new.rename(entry)
        except OSError:
            if not _is_sound(content):  # otherwise another process was quicker
                raise


def _read_seal(entry: Path) -> _Seal:
    checksum, size, stamp = (entry / _SEAL).read_text(encoding="ascii").split(" ")
    return _Seal(checksum, int(size), stamp)


def _write_seal(directory: Path, seal: _Seal) -> Path:
    (path := directory / _SEAL).write_text(" ".join(map(str, seal)), encoding="ascii")
    return path


def _seal_for(content: Path) -> _Seal:
    if not content.is_dir():
        return _Seal(_checksum(content), content.stat().st_size, "")
    files = sorted(_files(str(content)))
    checksum = digest([(name, _checksum(content / name)) for name, _, _ in files])
    return _Seal(checksum, sum(size for _, size, _ in files), digest(files))


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stamp(directory: Path) -> str:
    return digest(sorted(_files(str(directory))))


def _files(directory: str, prefix: str = "") -> Iterator[tuple[str, int, int]]:
    """The name, size and time of each."""
    for item in list(os.scandir(directory)):
        if item.is_dir(follow_symlinks=False):
            yield from _files(item.path, f"{prefix}{item.name}/")
        else:
            status = item.stat(follow_symlinks=False)
            yield prefix + item.name, status.st_size, status.st_mtime_ns


def _last_use_and_size(entry: Path) -> tuple[float, int]:
    """Bytecode has no seal: a guest checks each file of it, and compiles for itself what is damaged or gone."""
    with contextlib.suppress(OSError, ValueError):
        return (entry / _SEAL).stat().st_mtime, _read_seal(entry).size
    status = entry.stat()
    return status.st_mtime, sum(size for _, size, _ in _files(str(entry))) if entry.is_dir() else status.st_size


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
        try:
            yield
        finally:
            if exclusive:  # closing would not release it if the process has forked meanwhile
                fcntl.flock(lock, fcntl.LOCK_UN)


def _remove(path: Path) -> None:
    with _workshop() as trash, contextlib.suppress(FileNotFoundError):
        path.rename(Path(trash, "removed"))


def _workshop() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(dir=cache_directory(), prefix=_WORKSHOP, ignore_cleanup_errors=True)


# Where the host's cache is, and the two parts of it that a local guest can read. A container has only the first.
#
# One is a directory of the guest's own, which holds only the layers that were sent to it. The other holds the bytecode
# of the host's environment, whose sources the guest can read anyway.


BYTECODE_VARIABLE = "SANDBOX_RLM_BYTECODE"
"""Where a guest finds the bytecode that the host keeps for it. In a local guest, that is `bytecode_directory`."""

SHARED = "shared"
"""The directory in the cache that holds those parts. No guest can read the whole of it."""

SANDBOX_PREFIX = "sandbox-"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def cache_directory() -> Path:
    return Path(os.environ.get("SANDBOX_RLM_CACHE") or platformdirs.user_cache_dir("sandbox-rlm")).resolve()


def site_directories() -> list[str]:
    """Of `sys.path`, what an installer filled. The rest is the project and the sources of editable installs."""
    return [path for path in map(str, sys.path) if os.path.basename(path) in ("site-packages", "dist-packages")]


def module_directories() -> list[str]:
    return [*site_directories(), _STANDARD_LIBRARY]


def bytecode_directory() -> str | None:
    """For the modules in `module_directories`. None if it cannot be made.

    Its name changes with what is installed, so it holds no package that was removed, or that another container has at
    the same path.
    """
    directories, installed = module_directories(), []
    for directory in site_directories():
        with contextlib.suppress(OSError):
            installed += sorted(set(os.listdir(directory)) - {"__pycache__"})
    path = cache_directory() / SHARED / f"{_digest(directories)}-bytecode" / _digest(installed)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return str(path)


def new_layer_directory(name: str) -> str | None:
    """For one sandbox. It is in the cache so that layers can be linked and moved into it. None if it cannot be made."""
    path = cache_directory() / SHARED / f"{SANDBOX_PREFIX}{name}"
    try:
        path.mkdir(0o700, parents=True)
    except OSError:
        return None
    return str(path)


def _digest(names: list[str]) -> str:
    return hashlib.sha256(os.fsencode("\0".join(names))).hexdigest()[:32]
