"""Saves imports and plain variables after each step, for the worker that follows this one.

Theory of operation. A checkpoint is a file of records. The first holds all variables in one pickle, so that two names
for one object stay that. Most steps could have changed any object, and start a new file. A step that could only have
bound the names that it mentions adds a record with just those, and so costs the same however much the sandbox holds.
A step that only looks at its inputs adds nothing. A short save comes before the step's result, which leaves no moment
without it. A long one goes on after the result.
"""

import contextlib
import importlib
import os
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterator
from typing import IO, Any, NamedTuple

from ..protocol.limits import MAX_CHECKPOINT, MiB
from . import dspy_internals, effects, plain_pickle
from .cell import Cell
from .effects import Import
from .gauge import Gauge

_PREFIX = "checkpoint-"
_ROOM_FOR_ADDITIONS = 4 * MiB
_QUICK = 2 * MiB
_MISSING = object()


class _Header(NamedTuple):
    """It comes before each record's values."""

    step: int
    names: list[str]  # all that the record speaks for, saved or not
    deleted: list[str]
    imports: dict[str, tuple[str, str | None]]
    surroundings: tuple[str, list[str]] | None  # the working directory and sys.path


class _TooLarge(NamedTuple):
    id: int
    length: int
    budget: float


class Checkpoint:
    def __init__(self, directory: str, namespace: dict[str, Any], gauge: Gauge) -> None:
        self._directory, self._namespace, self._gauge = directory, namespace, gauge
        self._our_threads = threading.active_count()
        self._file: IO[bytes] | None = None
        self._room_for_additions = 0
        self._work = 0  # bytes pickled in the latest rewrite
        self._send_result: Callable[[], None] | None = None
        self._had_threads = False  # they may have changed anything since the last save
        self._provided: Collection[str] = ()
        self._payloads: set[str] = set()  # what DSPy's set-up made its typed inputs from
        self._mentioned: dict[str, object] | None = None
        self._changed: list[str] = []  # of those
        self._imports: dict[str, Import] = {}
        self._refused: dict[str, _TooLarge | None] = {}

    def expect_any_change(self) -> None:
        self._mentioned = None

    def before_step(self, cell: Cell, provided: set[str]) -> None:
        """`provided` are the inputs and tools, which the host will send again."""
        is_contained = (
            not (cell.imports or cell.awaits or self._had_threads)
            and provided == self._provided
            and effects.leaves_other_variables_alone(cell.names, self._namespace, provided)
        )
        if provided != self._provided:
            self._provided = provided
            self._payloads.update(filter(dspy_internals.is_hidden_name, provided))
        variables = filter(self._is_variable, cell.names)
        self._mentioned = {name: self._stamp(name) for name in variables} if is_contained else None

    def after_step(self) -> bool:
        """Gives whether there is anything to save."""
        self._had_threads = threading.active_count() > self._our_threads
        if self._mentioned is None or self._file is None:
            return True
        self._changed = [name for name, stamp in self._mentioned.items() if stamp is None or stamp != self._stamp(name)]
        return bool(self._changed)

    def save(self, step: int, cell: Cell | None, send_result: Callable[[], None]) -> None:
        """If this fails, as on a full disk, the last checkpoint stands, and `restore` says how old it is.

        `send_result` is called once: at the end, or as soon as the save proves slow.
        """
        self._send_result = send_result
        try:
            self._imports.update(effects.imported_names(cell.imports if cell else ()))
            if not self._add_record(step):
                self._rewrite(step)
        except Exception:
            self._close()
        self._send_result_once()

    def forget_all_but_the_last(self) -> None:
        """Only once the host is sure to hear that the step finished."""
        if self._mentioned is None and self._file:
            for path in self._files().values():
                if path != self._path:
                    os.unlink(path)

    def restore(self, step: int, with_imports: bool) -> dict[str, Any]:
        """Bring back the variables as they were after `step`, and say how that went."""
        names: dict[str, None] = {}  # in order
        values: dict[str, Any] = {}
        as_of = 0
        for header, saved in self._records(step, with_imports):
            for name in (*header.names, *header.deleted):
                names.pop(name, None)
                values.pop(name, None)
            names |= dict.fromkeys(header.names)
            values |= saved
            as_of = header.step
        self._namespace.update({name: value for name, value in values.items() if name not in self._provided})
        missing = [name for name in names if name not in values]
        remade = [name for name in missing if name in self._namespace and self._is_variable(name)]
        return {
            "as_of": as_of,
            "lost": [name for name in missing if name not in self._namespace],
            "reset": [name for name in remade if not dspy_internals.is_convenience(name, self._namespace[name])],
        }

    # Saving.

    def _add_record(self, step: int) -> bool:
        if self._mentioned is None or self._file is None:
            return False
        variables = {name: self._namespace.get(name, _MISSING) for name in self._changed}
        deleted = [name for name, value in variables.items() if value is _MISSING]
        plain = {name: value for name, value in variables.items() if name not in deleted and _is_plain(value)}
        header = _Header(step, [name for name in variables if name not in deleted], deleted, {}, None)
        parts: list[bytes] = []
        try:
            for part in (tuple(header), plain):
                self._room_for_additions -= plain_pickle.dump(part, parts.append, self._room_for_additions)
        except Exception:
            self._mentioned = None
            return False
        self._file.write(b"".join(parts))
        self._file.flush()
        return True

    def _rewrite(self, step: int) -> None:
        self._count_work(b"")  # the last rewrite is a good guess at this one
        self._work = 0
        self._close()
        self._mentioned = None
        variables = {name: value for name, value in self._namespace.copy().items() if self._is_variable(name)}
        imports = {name: found for name, value in variables.items() if (found := self._import_of(name, value))}
        plain = {name: value for name, value in variables.items() if name not in imports and _is_plain(value)}
        imports |= {name: found for name, found in self._imports.items() if "." in name and found.value()}
        as_tuples = {name: (found.module, found.attribute) for name, found in imports.items()}
        header = _Header(step, list(variables), [], as_tuples, _surroundings())
        os.makedirs(self._directory, exist_ok=True)
        self._path, unfinished = f"{self._directory}/{_PREFIX}{step}", f"{self._directory}/unfinished-checkpoint"
        self._file = open(unfinished, "wb")  # noqa: SIM115
        try:
            plain_pickle.dump(tuple(header), self._file.write, MAX_CHECKPOINT)
            self._write_what_fits(self._file, plain)
            self._file.flush()
        except BaseException:
            os.unlink(unfinished)
            raise
        os.rename(unfinished, self._path)
        self._room_for_additions = _ROOM_FOR_ADDITIONS

    def _write_what_fits(self, file: IO[bytes], values: dict[str, Any]) -> None:
        # Pickling many small objects needs several times their pickled size in memory.
        budget = min(MAX_CHECKPOINT, max(self._gauge.room(os.getpid()) / 16, MiB))
        self._refused = {name: about for name, about in self._refused.items() if name in values}
        suspects = {name for name, value in values.items() if name in self._refused or _length(value) > budget}
        values = {
            name: value
            for name, value in values.items()
            if name not in suspects or self._size_alone(name, value, budget) is not None
        }
        start = file.tell()
        try:
            plain_pickle.dump(values, lambda data: file.write(self._count_work(data)), budget)
        except Exception:
            sizes = {name: size for name in values if (size := self._size_alone(name, values[name], budget))}
            chosen = {name: values[name] for name in _smallest_that_fit(sizes, budget)}
            file.truncate(file.seek(start))
            plain_pickle.dump(chosen, file.write, 2 * budget)

    def _count_work(self, data: bytes) -> bytes:
        self._work += len(data)
        if self._work > _QUICK:
            self._send_result_once()
        return data

    def _send_result_once(self) -> None:
        if self._send_result:
            self._send_result()
            self._send_result = None

    def _size_alone(self, name: str, value: Any, budget: float) -> int | None:
        """None for a value that cannot be saved. One that was too large waits until it shrinks or has more room."""
        known, length = self._refused.get(name), _length(value)
        if known and known.id == id(value) and 0 < known.length <= length and budget < 1.25 * known.budget:
            return None
        self._refused.pop(name, None)
        try:
            if length > budget:
                raise plain_pickle.TooLarge
            return plain_pickle.dump(value, self._count_work, budget)
        except plain_pickle.TooLarge:
            self._refused[name] = _TooLarge(id(value), length, budget)
        except Exception:
            self._refused[name] = None
        return None

    def _import_of(self, name: str, value: object) -> Import | None:
        if isinstance(value, types.ModuleType):
            return Import(value.__name__)
        found = self._imports.get(name)
        is_still_that = found is not None and value is not None and found.value() is value
        return found if is_still_that and not _is_plain(value) else None

    def _is_variable(self, name: object) -> bool:
        if not isinstance(name, str) or name in self._provided or name in self._payloads:
            return False
        return not (name.startswith(("__dspy", "_dspy")) or (name.startswith("__") and name.endswith("__")))

    def _stamp(self, name: str) -> object:
        """Equal for a text that is unchanged, without keeping it alive. None for anything that is cheap to save."""
        value = self._namespace.get(name, _MISSING)
        if value is _MISSING:
            return _MISSING
        return (id(value), hash(value)) if type(value) in (str, bytes) else None

    def _close(self) -> None:
        file, self._file = self._file, None
        if file:
            with contextlib.suppress(OSError):
                file.close()

    # Restoring.

    def _files(self) -> dict[int, str]:
        names = [name for name in os.listdir(self._directory) if name.startswith(_PREFIX)]
        return {int(name.removeprefix(_PREFIX)): f"{self._directory}/{name}" for name in names}

    def _records(self, step: int, with_imports: bool) -> Iterator[tuple[_Header, dict[str, Any]]]:
        # A file that is missing, or ends in half a record, gives what it has.
        with contextlib.suppress(Exception):
            files = self._files()
            with open(files[max(first for first in files if first <= step)], "rb") as file:
                while (header := _Header(*plain_pickle.load(file))).step <= step:
                    _return_to(header.surroundings)
                    imported = self._import_again(header) if with_imports else {}
                    try:
                        yield header, imported | plain_pickle.load(file)
                    except Exception:
                        yield header, imported
                        return

    def _import_again(self, header: _Header) -> dict[str, Any]:
        imported = {}
        for name, (module, attribute) in header.imports.items():
            with contextlib.suppress(Exception, SystemExit):
                value = importlib.import_module(module)
                self._imports[name] = Import(module, attribute)
                if "." not in name:
                    imported[name] = getattr(value, attribute) if attribute else value
        return imported


def _is_plain(value: object) -> bool:
    return plain_pickle.looks_plain(value) and not isinstance(value, types.ModuleType)


def _length(value: Any) -> int:
    return len(value) if type(value) in (str, bytes, bytearray, list, tuple, dict, set) else 0


def _smallest_that_fit(sizes: dict[str, int], budget: float) -> Iterator[str]:
    for name in sorted(sizes, key=sizes.__getitem__):
        budget -= sizes[name]
        if budget >= 0:
            yield name


def _surroundings() -> tuple[str, list[str]]:
    try:
        directory = os.getcwd()
    except OSError:  # code has deleted it
        directory = "."
    return directory, [str(entry) for entry in sys.path]


def _return_to(surroundings: tuple[str, list[str]] | None) -> None:
    if surroundings:
        directory, sys.path[:] = surroundings
        with contextlib.suppress(OSError):
            os.chdir(directory)
