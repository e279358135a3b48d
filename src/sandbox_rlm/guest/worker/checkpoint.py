"""Saves imports and plain variables after each step, for the worker that follows this one.

Theory of operation. A checkpoint is one file, which takes its name only when it is whole. It holds a header, which
lists every variable and says how to import those that were imported, and then a pickle of each plain value. The pickles
share their memory of objects, so two names for one list stay one list. Only a worker of the same sandbox loads them:
state.py writes the same variables in a form for other sandboxes.

Whatever does not come back as it was is named. A variable that is not plain, or does not fit, is *lost*. One that comes
back equal, but no longer tied to the array, file or module whose data it shared, is *detached*.

A short save comes before the step's result, so that there is no moment without it. A long one sends the result first,
and goes on while the model thinks.
"""

import ast
import contextlib
import importlib
import mmap
import os
import pickle
import sys
import types
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import IO, Any, NamedTuple

from ...protocol.limits import MAX_CHECKPOINT, KiB, MiB
from ...values import named_tuples
from ...values.plain import is_a, is_table
from ..memory import Gauge
from . import dspy_internals

_PREFIX = "checkpoint-"
_SHORT_SAVE = 2 * MiB
_SMALLEST_BUDGET = 256 * KiB
_MEMORY_LEFT_FREE = 32 * MiB  # a container's kernel memory and code count towards its cap, but not in the gauge
# What these packages define is data, which means the same in another process.
_PLAIN_PACKAGES = frozenset({
    "builtins", "array", "collections", "copyreg", "datetime", "decimal", "fractions", "pathlib", "re", "uuid",
    "zoneinfo", "dateutil", "numpy", "pandas", "polars", "pyarrow", "pytz", "dspy",
})  # fmt: skip
_DEEPEST = 5000
_COST_OF_AN_OBJECT = 100  # bytes: a date pickles small but slowly, and the budget has to bound the time as well


class _Import(NamedTuple):
    """Where a name came from: `import_module(module)`, and then `attribute` of it, if there is one."""

    module: str
    attribute: str | None = None

    def value(self) -> Any:
        module = sys.modules.get(self.module)
        return vars(module).get(self.attribute) if module and self.attribute else module

    def file(self) -> str | None:
        return getattr(sys.modules.get(self.module), "__dict__", {}).get("__file__")


class _Header(NamedTuple):
    names: list[str]  # of all variables, saved or not
    imports: dict[str, tuple[str, str | None, str | None]]  # by name: the module, the attribute and the module's file
    directory: str
    path: list[str]


class Survey(NamedTuple):
    variables: dict[str, Any]
    plain: dict[str, Any]  # those of them that may be worth pickling
    imports: dict[str, _Import]


class _Oversized(NamedTuple):
    """What a variable was when it did not fit, so that the attempt is not repeated after every step."""

    id: int
    length: int
    budget: float


class Checkpoint:
    def __init__(self, directory: str, namespace: dict[str, Any], gauge: Gauge) -> None:
        self._directory, self._namespace, self._gauge = directory, namespace, gauge
        self._provided: Collection[str] = ()
        self._set_up_inputs: set[str] = set()
        self._tools: set[str] = set()  # of any step so far
        self._imports: dict[str, _Import] = {}
        self._refused: dict[str, _Oversized | None] = {}
        self._latest: int | None = None
        self._bytes_pickled = 0  # in the latest save
        self._send_result: Callable[[], None] | None = None

    def leave_out(self, inputs: Collection[str], tools: Collection[str], is_setup: bool) -> None:
        """The host will send a new worker the last step's inputs and tools, and the inputs of every set-up step."""
        self._provided = {*inputs, *tools, "SUBMIT"}
        self._tools.update(tools)
        self._set_up_inputs.update(inputs if is_setup else ())

    def save(self, step: int, imports: Iterable[ast.Import | ast.ImportFrom], send_result: Callable[[], None]) -> None:
        """If this fails, as on a full disk, the last checkpoint stands, and `restore` says how old it is.

        `imports` are the step's statements. `send_result` is called once: at the end, or when the save proves long.
        """
        self._send_result = send_result
        if self._bytes_pickled > _SHORT_SAVE:  # the last save is a good guess at this one
            self._send_result_once()
        self._bytes_pickled = 0
        with contextlib.suppress(Exception):
            self._imports.update(_imported_names(imports))
            self._write(step)
        self._send_result_once()

    def forget_all_but_the_last(self) -> None:
        """Only once the host is sure to hear that the step finished, since it asks for the last step that it knows."""
        if self._latest is not None:
            for step, path in self._files().items():
                if step != self._latest:
                    os.unlink(path)

    def restore(self, step: int, with_imports: bool) -> dict[str, Any]:
        """Bring back the variables as they were after `step`, and say how that went."""
        as_of, names, values, detached = 0, [], {}, []
        with contextlib.suppress(Exception):  # if the file is missing or damaged, its variables are named as lost
            files = self._files()
            newest = max(number for number in files if number <= step)
            with open(files[newest], "rb") as file:
                header = _Header(*pickle.load(file))
                as_of, names = newest, header.names
                _return_to(header.directory, header.path)
                values = self.import_again(header.imports, lambda file: file or None) if with_imports else {}
                pickles = pickle.Unpickler(file)
                saved = {name: pickles.load() for name in pickles.load()}
                detached = pickles.load()
                values |= saved
        return self.assign(names, values, detached) | {"as_of": as_of}

    def assign(self, names: list[str], values: dict[str, Any], detached: list[str]) -> dict[str, Any]:
        """Set the variables that came back, and say what became of the rest of `names`."""
        self._namespace.update({name: value for name, value in values.items() if name not in self._provided})
        missing = [name for name in names if name not in values]
        remade = [name for name in missing if name in self._namespace and self._is_variable(name)]
        return {
            "lost": [name for name in missing if name not in self._namespace],
            "reset": [name for name in remade if not dspy_internals.is_convenience(name, self._namespace[name])],
            "detached": detached,
        }

    def survey(self) -> Survey:
        variables = {name: value for name, value in self._namespace.copy().items() if self._is_variable(name)}
        plain = {name: value for name, value in variables.items() if _looks_plain(value)}
        imports = {name: found for name in variables if name not in plain and (found := self._import_of(name))}
        imports |= {name: found for name, found in self._imports.items() if "." in name and found.value()}
        return Survey(variables, plain, imports)

    def is_lent(self, name: str, value: object) -> bool:
        """Whether it is a tool or another thing that each call brings with it, and so is no loss."""
        return (name in self._tools and callable(value)) or dspy_internals.is_convenience(name, value)

    def detached(self, values: dict[str, Any], arrays: dict[str, list[Any]]) -> list[str]:
        """`arrays` is what `PlainPickler.add` gave for each of `values`."""
        detached = {*_views(values, arrays), *self._parts_of_modules(values)}
        return [name for name in values if name in detached]

    def import_again(self, imports: dict[str, Any], describe: Callable[[str], str | None]) -> dict[str, Any]:
        """`imports` is as in `_Header`, with each file as `describe` gives it."""
        imported = {}
        for name, (module, attribute, file) in imports.items():
            with contextlib.suppress(Exception, SystemExit):
                value, found = importlib.import_module(module), _Import(module, attribute)
                if describe(found.file() or "") == file:  # or it is another module with the same name
                    self._imports[name] = found
                    if "." not in name:
                        imported[name] = getattr(value, attribute) if attribute else value
        return imported

    def _write(self, step: int) -> None:
        variables, plain, imports = self.survey()
        described = {name: (*found, found.file()) for name, found in imports.items()}
        header = _Header(list(variables), described, working_directory(), [str(entry) for entry in sys.path])
        os.makedirs(self._directory, exist_ok=True)
        unfinished = f"{self._directory}/unfinished-checkpoint"
        try:
            with open(unfinished, "wb") as file:
                pickle.dump(tuple(header), file)
                self._write_what_fits(file, plain)
        except BaseException:
            os.unlink(unfinished)
            raise
        os.rename(unfinished, f"{self._directory}/{_PREFIX}{step}")
        self._latest = step

    def _write_what_fits(self, file: IO[bytes], values: dict[str, Any]) -> None:
        # Pickling many small objects needs up to about 16 times their pickled size in memory.
        budget = min(MAX_CHECKPOINT, max((self._gauge.room(os.getpid()) - _MEMORY_LEFT_FREE) / 16, _SMALLEST_BUDGET))
        self._refused = {name: about for name, about in self._refused.items() if name in values}
        suspects = {name for name, value in values.items() if name in self._refused or _length(value) > budget}
        values = {
            name: value
            for name, value in values.items()
            if name not in suspects or self._size_alone(name, value, budget) is not None
        }
        start = file.tell()
        try:
            self._write_values(file, values, budget)
        except Exception:
            sizes = {name: size for name in values if (size := self._size_alone(name, values[name], budget))}
            file.truncate(file.seek(start))
            self._write_values(file, {name: values[name] for name in smallest_that_fit(sizes, budget)}, 2 * budget)

    def _write_values(self, file: IO[bytes], values: dict[str, Any], budget: float) -> None:
        pickler = PlainPickler(lambda data: file.write(self._count(data)), budget)
        pickler.add(list(values))
        arrays = {name: pickler.add(value) for name, value in values.items()}
        pickler.add(self.detached(values, arrays))

    def _size_alone(self, name: str, value: Any, budget: float) -> int | None:
        """None for a value that cannot be saved. One that was too large waits until it shrinks or has more room."""
        known, length = self._refused.get(name), _length(value)
        if known and known.id == id(value) and 0 < known.length <= length and budget < 1.25 * known.budget:
            return None
        self._refused.pop(name, None)
        pickler = PlainPickler(self._count, budget)
        try:
            if length > budget:
                raise OverBudget
            pickler.add(value)
        except OverBudget:
            self._refused[name] = _Oversized(id(value), length, budget)
        except Exception:
            self._refused[name] = None
        return None if name in self._refused else pickler.sink.size

    def _count(self, data: bytes) -> bytes:
        self._bytes_pickled += len(data)
        if self._bytes_pickled > _SHORT_SAVE:
            self._send_result_once()
        return data

    def _send_result_once(self) -> None:
        if self._send_result:
            self._send_result()
            self._send_result = None

    def _parts_of_modules(self, values: dict[str, Any]) -> list[str]:
        """The variables that are also an attribute of a module that a step imported, and can be changed in place."""
        changeable = {name: id(value) for name, value in values.items() if type(value).__hash__ is None}
        modules = {found.module for found in self._imports.values()} - {"__main__"} if changeable else ()
        attributes = set[int]()
        for module in modules:
            attributes.update(map(id, list(getattr(sys.modules.get(module), "__dict__", {}).values())))
        return [name for name, identity in changeable.items() if identity in attributes]

    def _import_of(self, name: str) -> _Import | None:
        """None unless importing gives this very object, which it does not for a module that was loaded by its path."""
        value = self._namespace.get(name)
        found = _Import(value.__name__) if isinstance(value, types.ModuleType) else self._imports.get(name)
        return found if found and value is not None and found.value() is value else None

    def _is_variable(self, name: object) -> bool:
        if not isinstance(name, str) or name in self._provided or name in self._set_up_inputs:
            return False
        return not (dspy_internals.is_own_name(name) or (name.startswith("__") and name.endswith("__")))

    def _files(self) -> dict[int, str]:
        names = [name for name in os.listdir(self._directory) if name.startswith(_PREFIX)]
        return {int(name.removeprefix(_PREFIX)): f"{self._directory}/{name}" for name in names}


class OverBudget(Exception):
    pass


class _Sink:
    def __init__(self, write: Callable[[Any], object], budget: float) -> None:
        self.size = 0
        self._write, self._budget = write, budget

    def count(self, size: int) -> None:
        self.size += size
        if self.size > self._budget:
            raise OverBudget

    def write(self, data: Any) -> None:
        self.count(memoryview(data).nbytes)
        self._write(data.raw() if isinstance(data, pickle.PickleBuffer) else data)  # an array, in any order


class PlainPickler(pickle.Pickler):
    """It raises `OverBudget` soon after `budget` bytes, and some other exception at a part that is not plain."""

    def __init__(
        self, write: Callable[[Any], object], budget: float, buffer_callback: Callable[[Any], bool] | None = None
    ) -> None:
        self.sink = _Sink(write, budget)
        super().__init__(self.sink, 5, buffer_callback=buffer_callback)
        self._arrays: list[Any] = []

    def add(self, value: object) -> list[Any]:
        """Gives the numpy arrays in `value` that no earlier value held."""
        self._arrays, depth = [], sys.getrecursionlimit()
        try:
            # Model code raises the recursion limit, and a long chain of objects would then overflow the C stack.
            sys.setrecursionlimit(min(depth, _DEEPEST))
            self.dump(value)
        finally:
            sys.setrecursionlimit(depth)
        return self._arrays

    def reducer_override(self, value: Any) -> Any:
        """Called for everything but strings, numbers and the built-in containers."""
        if not _is_from_a_plain_package(value) or is_a(value, "polars", "LazyFrame"):  # a plan, which names files
            raise TypeError(f"{type(value).__name__} is not plain")
        self.sink.size += _COST_OF_AN_OBJECT
        if is_a(value, "numpy", "ndarray"):
            self._arrays.append(value)
        return dspy_internals.reduce_prediction(value)


def _looks_plain(value: object) -> bool:
    """Without a look at what it holds."""
    return not callable(value) and _is_from_a_plain_package(value) and not isinstance(value, types.ModuleType)


def _is_from_a_plain_package(value: Any) -> bool:
    module = module_of(value)
    return module.partition(".")[0] in _PLAIN_PACKAGES or module == named_tuples.__name__


def module_of(value: Any) -> str:
    """Where a class or a function was defined, or else where the value's class was."""
    definition = value if callable(value) else type(value)
    return str(getattr(definition, "__module__", None) or getattr(definition, "__self__", definition).__module__)


def _views(values: dict[str, Any], arrays: dict[str, list[Any]]) -> Iterator[str]:
    """The variables that hold a view of a file, or of memory that is also saved as something else.

    Tables are left out: pandas shares their memory only until one of them is written to.
    """
    owners = {id(array): _owner_of_memory(array) for held in arrays.values() for array in held}
    users = Counter(map(id, owners.values()))
    variables = set(map(id, values.values())) if owners else ()
    for name, held in arrays.items():
        viewed = (owner for array in held if (owner := owners[id(array)]) is not array)
        is_view = any(
            isinstance(owner, mmap.mmap) or users[id(owner)] > 1 or id(owner) in variables for owner in viewed
        )
        if is_view and not is_table(values[name]):
            yield name


def _owner_of_memory(array: Any) -> object:
    while (base := array.obj if isinstance(array, memoryview) else getattr(array, "base", None)) is not None:
        array = base
    return array


def _imported_names(statements: Iterable[ast.Import | ast.ImportFrom]) -> Iterator[tuple[str, _Import]]:
    """After they have run. `import a.b` gives the name "a.b", since it is more than a name for `a`."""
    for statement in statements:
        for alias in statement.names:
            if isinstance(statement, ast.Import):
                yield alias.name, _Import(alias.name)
            elif alias.name != "*":
                yield alias.asname or alias.name, _Import(statement.module or "", alias.name)
            elif module := sys.modules.get(statement.module or ""):
                yield from ((name, _Import(module.__name__, name)) for name in list(vars(module)))


def _length(value: Any) -> int:
    return len(value) if type(value) in (str, bytes, bytearray, list, tuple, dict, set) else 0


def smallest_that_fit(sizes: dict[str, int], budget: float) -> Iterator[str]:
    for name in sorted(sizes, key=sizes.__getitem__):
        budget -= sizes[name]
        if budget >= 0:
            yield name


def working_directory() -> str:
    try:
        return os.getcwd()
    except OSError:  # code has deleted it
        return "."


def _return_to(directory: str, path: list[str]) -> None:
    sys.path[:] = path
    with contextlib.suppress(OSError):
        os.chdir(directory)
