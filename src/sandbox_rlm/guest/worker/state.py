"""The guest's part in keeping a conversation between sandboxes: its variables as files, and a list of all files.

Theory of operation. The variables that a checkpoint would keep are written to a folder in the working directory, and
travel with the other files. Unlike a checkpoint, that folder is read by another sandbox, whose Python, libraries, paths
and release of this package may all differ. So:

- Each variable has a pickle to itself, and one that cannot be read costs no other. Only variables that share something
  which can be changed in place are pickled together, so that two names for one list stay one list. In such a group
  those that need the fewest libraries come first, and a part before its whole, since reading ends at a failure.
  One that comes after a library which it does not need itself also has a spare pickle of its own.
- No pickle names a module of ours, and paths in the working directory are stored relative to it.
- What the `setup` option defined, and nothing has changed since, is left out. The next sandbox runs its own.
- The memory of a large array is a file of its own, so that it hashes the same whatever is pickled around it.

This is a stored format. A change to it needs a new version in transfer/state_directory.py.
"""

import contextlib
import errno
import hashlib
import itertools
import json
import os
import pathlib
import pickle
import shutil
import stat
import sys
import time
from collections.abc import Callable, Collection, Iterator
from typing import IO, Any, NamedTuple

from ...protocol.limits import KiB
from ...protocol.listing import FILE, FOLDER, LINK
from ...protocol.state import (
    CHUNK,
    MAX_STATE_BYTES,
    MAX_STATE_FILES,
    TOO_LARGE,
    VARIABLES,
    Saved,
    digest_of,
    write_pages,
)
from ...values import libraries, named_tuples
from ..memory import Gauge
from . import writers
from .checkpoint import Checkpoint, OverBudget, PlainPickler, module_of, smallest_that_fit, working_directory

_LARGE_BUFFER = 64 * KiB
_MEMORY_FOR_AN_OBJECT = 200  # bytes, for the pickler's note of it and ours
_SETTLED_SECONDS = 0.05  # file times are coarse: only after this does any further change get another time
_FOR_VALUES = frozenset({"numpy", "pandas", "polars", "pyarrow"})  # the host sends these, installable or not
_ATOMS = frozenset({int, float, bool, type(None)})


class _Trial(NamedTuple):
    """What pickling some variables showed."""

    size: int
    digest: str
    changeable: dict[int, object]  # by id
    libraries: set[str]
    names_the_root: bool
    arrays: dict[str, list[Any]]


class Variables:
    def __init__(self, checkpoint: Checkpoint, root: str, private_directory: str, gauge: Gauge) -> None:
        self._checkpoint, self._root, self._gauge = checkpoint, root, gauge
        self._folder = os.path.join(root, VARIABLES)
        self._from_setup = os.path.join(private_directory, "set-up-variables")  # on disk, to outlast a worker

    def save(self, free_bytes: int) -> None:
        remove(self._folder)
        os.makedirs(self._folder)
        variables, plain, imports = self._checkpoint.survey()
        budget = min(MAX_STATE_BYTES, free_bytes) // 2
        from_setup = {}
        with contextlib.suppress(FileNotFoundError), open(self._from_setup) as file:
            from_setup = json.load(file)
        alone = {name: trial for name in plain if (trial := self._try({name: plain[name]}, budget, name in from_setup))}
        groups: dict[str, tuple[list[str], _Trial]] = {}
        for names in _groups(alone):
            first = names[0]
            if len(names) == 1 and alone[first].digest == from_setup.get(first):
                del variables[first]
            elif trial := self._try({name: plain[name] for name in names}, budget) if names[1:] else alone[first]:
                groups[first] = names, trial
        sizes = {
            first: trial.size + sum(alone[name].size for name in _needing_spares(names, alone))
            for first, (names, trial) in groups.items()
        }
        fitting = set(smallest_that_fit(sizes, budget))
        kept = [group for first, group in groups.items() if first in fitting]
        spares = [name for names, _ in kept for name in _needing_spares(names, alone)]
        for number, names in enumerate([*(names for names, _ in kept), *([name] for name in spares)]):
            self._write(number, [plain[name] for name in names])
        saved = {name: plain[name] for names, _ in kept for name in names}
        with_root = [name for name in saved if alone[name].names_the_root]
        places = [self._relative(str(entry)) for entry in sys.path]
        index = {
            "names": [name for name, value in variables.items() if not self._checkpoint.is_lent(name, value)],
            "groups": [names for names, _ in kept],
            "spares": spares,
            "libraries": sorted({library for _, trial in kept for library in trial.libraries}),
            "detached": self._checkpoint.detached(saved, {k: v for _, trial in kept for k, v in trial.arrays.items()}),
            "imports": {name: [*found, self._relative(found.file() or "")] for name, found in imports.items()},
            "directory": self._relative(working_directory()),
            "path_first": list(itertools.takewhile(bool, places)),
            "path_last": list(filter(None, itertools.dropwhile(bool, places))),
            "with_root": with_root,
            "root": digest_of(os.fsencode(self._root)) if with_root else "",
        }
        with open(f"{self._folder}/index.json", "w") as file:
            json.dump(index, file)

    def load(self, with_imports: bool) -> dict[str, Any] | None:
        """Straight after the `setup` option. Says how it went, or gives None for a conversation that has just begun."""
        plain = self._checkpoint.survey().plain
        trials = {name: self._try({name: value}, MAX_STATE_BYTES, True) for name, value in plain.items()}
        os.makedirs(os.path.dirname(self._from_setup), exist_ok=True)
        with open(self._from_setup, "w") as file:
            json.dump({name: trial.digest for name, trial in trials.items() if trial}, file)
        if not os.path.isdir(self._folder):
            return None
        with open(f"{self._folder}/index.json") as file:
            index = json.load(file)
        sys.path[:0] = map(self._absolute, index["path_first"])
        sys.path += [entry for entry in map(self._absolute, index["path_last"]) if entry not in sys.path]
        with contextlib.suppress(OSError):
            os.chdir(self._absolute(index["directory"] or "."))
        for library in filter(_FOR_VALUES.__contains__, index["libraries"]):
            with contextlib.suppress(ImportError):
                libraries.load(library)
        values = self._checkpoint.import_again(index["imports"], self._relative) if with_imports else {}
        for number, group in enumerate(index["groups"]):
            with contextlib.suppress(Exception):  # those before the one at fault are kept
                for name, value in self._read(number, group):
                    values[name] = value
        for number, name in enumerate(index["spares"], len(index["groups"])):
            with contextlib.suppress(Exception):
                if name not in values:
                    values.update(self._read(number, [name]))
                    index["detached"].append(name)
        has_moved = index["root"] != digest_of(os.fsencode(self._root))
        return self._checkpoint.assign(index["names"], values, index["detached"]) | {
            "moved": [name for name in index["with_root"] if has_moved and name in values]
        }

    def _try(self, values: dict[str, Any], budget: int, with_digest: bool = False) -> _Trial | None:
        """None if they cannot be saved."""
        digest, root, names_the_root = hashlib.sha256(), os.fsencode(self._root), False

        def look_at(data: Any) -> None:
            nonlocal names_the_root
            names_the_root |= isinstance(data, bytes) and root in data
            if with_digest:
                digest.update(data)

        pickler = _Pickler(look_at, look_at, budget, self._relative)
        pickler.objects_left = self._gauge.room(os.getpid()) / _MEMORY_FOR_AN_OBJECT
        try:
            arrays = {name: pickler.add(value) for name, value in values.items()}
        except Exception:
            return None
        changeable = pickler.changeable | {id(value): value for value in values.values() if _is_worth_sharing(value)}
        for kind in pickler.classes:  # every DataFrame, for one, holds a list that belongs to its class
            for attribute in (each for base in kind.__mro__ for each in list(vars(base).values())):
                changeable.pop(id(attribute), None)
        needed = pickler.packages - sys.stdlib_module_names
        return _Trial(pickler.sink.size, digest.hexdigest(), changeable, needed, names_the_root, arrays)

    def _write(self, number: int, values: list[Any]) -> None:
        buffers = itertools.count()

        def write_buffer(data: Any) -> None:
            with open(f"{self._folder}/{number}.{next(buffers)}", "wb") as file:
                file.write(data)

        with open(f"{self._folder}/{number}", "wb") as file:
            pickler = _Pickler(file.write, write_buffer, MAX_STATE_BYTES, self._relative)
            for value in values:
                pickler.add(value)

    def _read(self, number: int, names: list[str]) -> Iterator[tuple[str, Any]]:
        def buffers() -> Iterator[bytearray]:
            for count in itertools.count():
                with open(f"{self._folder}/{number}.{count}", "rb") as file:
                    buffer = bytearray(os.fstat(file.fileno()).st_size)
                    file.readinto(buffer)
                yield buffer

        with open(f"{self._folder}/{number}", "rb") as file:
            pickles = _Unpickler(file, buffers(), self._absolute)
            for name in names:
                yield name, pickles.load()

    def _relative(self, path: str) -> str | None:
        return _relative(path, self._root)

    def _absolute(self, path: str) -> str:
        return self._root if path == "." else os.path.join(self._root, path)


class _Pickler(PlainPickler):
    def __init__(
        self,
        write: Callable[[Any], object],
        write_buffer: Callable[[Any], object],
        budget: int,
        relative: Callable[[str], str | None],
    ) -> None:
        def stays_in_the_pickle(buffer: pickle.PickleBuffer) -> bool:
            if (memory := buffer.raw()).nbytes < _LARGE_BUFFER:
                return True
            sink.count(memory.nbytes)
            write_buffer(memory)
            return False

        super().__init__(write, budget, stays_in_the_pickle)
        sink = self.sink
        self.objects_left = float("inf")
        self.changeable: dict[int, object] = {}  # holding them keeps their ids from being used again
        self.classes: set[type] = set()
        self.packages: set[str] = set()
        self._relative = relative

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        """Called for every object. Python moves the classes of paths between versions, so they are not pickled."""
        if (kind := type(value)) in _ATOMS:
            return None
        self.objects_left -= 1
        if self.objects_left < 0:
            raise OverBudget
        if kind is str:
            return None
        if kind.__hash__ is None:
            self.changeable[id(value)] = value
        elif kind is pathlib.PosixPath or kind is pathlib.PurePosixPath or kind is pathlib.PureWindowsPath:
            inside = self._relative(str(value))
            return "path", kind.__name__, inside or str(value), bool(inside)
        elif kind.__module__ == named_tuples.__name__:
            return "named tuple", kind.__name__, value._fields, tuple(value)
        return None

    def reducer_override(self, value: Any) -> Any:
        self.classes.add(type(value))
        self.packages.add(module_of(value).partition(".")[0])
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], buffers: Iterator[bytearray], absolute: Callable[[str], str]) -> None:
        super().__init__(file, buffers=buffers)
        self._absolute = absolute

    def persistent_load(self, form: Any) -> Any:
        match form:
            case "path", kind, text, is_inside:
                return getattr(pathlib, kind)(self._absolute(text) if is_inside else text)
            case "named tuple", name, fields, items:
                return named_tuples.read([name, fields, items])
        raise pickle.UnpicklingError("an unknown kind of value")


def _is_worth_sharing(value: object) -> bool:
    """For two names of one object. Python shares small constants between variables that have nothing in common."""
    is_constant = type(value) in _ATOMS or (type(value) in (str, bytes, tuple) and sys.getsizeof(value) < KiB)
    return not is_constant


def _groups(trials: dict[str, _Trial]) -> list[list[str]]:
    """The names, with those that share an object together."""
    groups = {name: [name] for name in trials}
    first_holders: dict[int, str] = {}
    for name, trial in trials.items():
        for other in {first_holders.setdefault(identity, name) for identity in trial.changeable}:
            if groups[other] is not groups[name]:
                joined = groups[other] + groups[name]
                groups.update(dict.fromkeys(joined, joined))
    distinct = {id(group): group for group in groups.values()}.values()
    return [
        sorted(group, key=lambda name: (len(trials[name].libraries), trials[name].size, name)) for group in distinct
    ]


def _needing_spares(group: list[str], trials: dict[str, _Trial]) -> Iterator[str]:
    earlier: set[str] = set()
    for name in group:
        if earlier - trials[name].libraries:
            yield name
        earlier |= trials[name].libraries


def _relative(path: str, root: str) -> str | None:
    """None unless `path` is absolute, and in the working directory."""
    return path[len(root) + 1 :] or "." if f"{path}/".startswith(f"{root}/") else None


def remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


class Lister:
    """Describes the working directory. It remembers each file's hashes for as long as the file shows no change."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._flusher = writers.Flusher()
        self._hashed: dict[tuple[int, ...], tuple[int, list[str]]] = {}

    def pages(self, known: Collection[str], skipped: Collection[str]) -> tuple[list[str | bytes], list[str]]:
        """Each page, or only its hash if that is `known`. Also the names of what cannot be saved."""
        tree: dict[str, Saved] = {}
        left_out: list[str] = []
        found = dict(itertools.islice(self._walk(skipped, left_out), MAX_STATE_FILES + 1))
        files = [status for status in found.values() if stat.S_ISREG(status.st_mode)]
        if len(found) > MAX_STATE_FILES or sum(status.st_size for status in files) > MAX_STATE_BYTES:
            raise OSError(errno.EFBIG, TOO_LARGE)
        still_open = self._flusher.flush(writers.open_for_writing({(s.st_dev, s.st_ino) for s in files}), True)
        earlier, self._hashed = self._hashed, {}
        for name, status in found.items():
            path = os.path.join(self._root, name)
            try:
                if stat.S_ISDIR(status.st_mode):
                    tree[name] = Saved(FOLDER)
                elif stat.S_ISLNK(status.st_mode):
                    tree[name] = Saved(LINK, link=self._link_at(path))
                elif stat.S_ISREG(status.st_mode):
                    is_open = (status.st_dev, status.st_ino) in still_open
                    tree[name] = self._file(name, os.stat(path) if is_open else status, {} if is_open else earlier)
                else:
                    left_out.append(name)
            except FileNotFoundError:  # it went while we looked
                continue
            except PermissionError:
                left_out.append(name)
        pages = write_pages(tree)
        return [digest if (digest := digest_of(page)) in known else page for page in pages], sorted(left_out)

    def _walk(self, skipped: Collection[str], unreadable: list[str]) -> Iterator[tuple[str, os.stat_result]]:
        pending = [""]
        while pending:
            folder = pending.pop()
            try:
                names = [folder + name for name in os.listdir(os.path.join(self._root, folder))]
                for name in (name for name in names if name not in skipped):
                    with contextlib.suppress(FileNotFoundError):
                        yield name, (status := os.lstat(os.path.join(self._root, name)))
                        pending += [f"{name}/"] * stat.S_ISDIR(status.st_mode)
            except FileNotFoundError:
                continue
            except PermissionError:
                if not folder:
                    raise
                unreadable.append(folder)

    def _link_at(self, path: str) -> str:
        target = os.readlink(path)
        return os.path.relpath(target, os.path.dirname(path)) if _relative(target, self._root) else target

    def _file(self, name: str, status: os.stat_result, earlier: dict[tuple[int, ...], tuple[int, list[str]]]) -> Saved:
        version = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        is_settled = time.time() - status.st_ctime > _SETTLED_SECONDS
        size, chunks = earlier.get(version) or _hash(os.path.join(self._root, name), status.st_size)
        if is_settled:
            self._hashed[version] = size, chunks
        modified = 0 if name.startswith(f"{VARIABLES}/") else int(status.st_mtime)  # those are new at every save
        return Saved(FILE, size, modified, bool(status.st_mode & stat.S_IXUSR), "", chunks)


def _hash(path: str, longest: int) -> tuple[int, list[str]]:
    size, chunks = 0, []
    with open(path, "rb") as file:
        while size % CHUNK == 0 and (data := file.read(min(CHUNK, longest - size))):
            size += len(data)
            chunks.append(digest_of(data))
    return size, chunks
