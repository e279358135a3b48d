"""Pickles plain values, up to a size. Such a pickle is only ever loaded by the next worker of the same sandbox."""

import _pickle  # the `pickle` module would add a few milliseconds to every start
import sys
from collections.abc import Callable
from typing import Any

from . import dspy_internals

# What these packages define is data, which means the same in another process.
_PLAIN = frozenset({
    "builtins", "array", "collections", "copyreg", "datetime", "decimal", "fractions", "pathlib", "re", "uuid",
    "zoneinfo", "dateutil", "numpy", "pandas", "pyarrow", "pytz", "dspy",
})  # fmt: skip
_DEEPEST = 5000
_COST_OF_AN_OBJECT = 100  # bytes: a date pickles small but slowly, and the limit has to bound the time as well


class TooLarge(Exception):
    pass


def looks_plain(value: object) -> bool:
    """Without a look at what it holds."""
    return _is_plain(type(value)) and not callable(value)


def dump(value: object, write: Callable[[Any], object], limit: float) -> int:
    """Gives the size. Raises `TooLarge` soon after `limit`, and some other exception for a part that is not plain."""
    sink, depth = _Sink(write, limit), sys.getrecursionlimit()
    try:
        sys.setrecursionlimit(min(depth, _DEEPEST))  # model code raises it, and a long chain would overflow the C stack
        _Pickler(sink).dump(value)
    finally:
        sys.setrecursionlimit(depth)
    return sink.size


load = _pickle.load


def _is_plain(definition: Any) -> bool:
    module = getattr(definition, "__module__", None) or getattr(definition, "__self__", definition).__module__
    return module.partition(".")[0] in _PLAIN


class _Sink:
    def __init__(self, write: Callable[[Any], object], limit: float) -> None:
        self.size = 0
        self._write, self._limit = write, limit

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes
        if self.size > self._limit:
            raise TooLarge
        self._write(data.raw() if isinstance(data, _pickle.PickleBuffer) else data)  # an array, in any order


class _Pickler(_pickle.Pickler):
    def __init__(self, sink: _Sink) -> None:
        super().__init__(sink, 5)
        self._sink = sink

    def reducer_override(self, value: Any) -> Any:
        """Called for everything but strings, numbers and the built-in containers."""
        if not _is_plain(value if callable(value) else type(value)):
            raise TypeError(f"{type(value).__name__} is not plain")
        self._sink.size += _COST_OF_AN_OBJECT
        return dspy_internals.reduce_prediction(value)
