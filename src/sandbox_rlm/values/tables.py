"""A pandas DataFrame, Series, index or array as its labels and its columns.

Arrow's pandas metadata is neither written nor read.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ..protocol.limits import MAX_INPUTS
from . import arrays, columns, libraries, objects
from .plain import Tagged
from .refusal import TooDeep, TooLarge, Unsendable

_MOST_SEPARATE_COLUMNS = 50  # pandas is slow with more, and warns of it


def write(table: Any) -> Tagged:
    try:
        pd, _ = libraries.load("pandas"), libraries.load("pyarrow")
    except ImportError as error:
        advice = "Install it, or convert the value, as with .to_dict() or .tolist()."
        raise Unsendable(table, f"a {type(table).__name__} needs pyarrow. {advice} ({error})") from None
    if table.size > MAX_INPUTS:
        raise TooLarge(MAX_INPUTS)
    if isinstance(table, pd.Index):
        return Tagged("Index", _write_index(table, "this index"))
    if isinstance(table, pd.api.extensions.ExtensionArray):
        is_numpy = type(table) is pd.arrays.NumpyExtensionArray  # its type is only a wrapper of numpy's
        series = pd.Series(table, dtype=table.dtype.numpy_dtype if is_numpy else table.dtype, copy=False)
        return Tagged("ExtensionArray", _Column(series, "this array"))
    form = {"index": _write_index(table.index, "the index"), "attrs": _exactly(table.attrs, "attrs")}
    if table.ndim == 1:
        return Tagged(
            "Series", form | {"name": _exactly(table.name, "the name"), "data": _Column(table, "this Series")}
        )
    data = [_Column(values, f"the column {label!r:.80}") for label, values in table.items()]
    return Tagged("DataFrame", form | {"columns": _write_index(table.columns, "the column labels"), "data": data})


def read(kind: str, form: Any) -> Any:
    """The other side may have another version of pandas, so a failure here need not mean a broken protocol."""
    try:
        return _READERS[kind](form)
    except (MemoryError, Unsendable):
        raise
    except ImportError as error:
        raise Unsendable(None, f"the side that receives it lacks a library: {error}") from None
    except Exception as error:
        raise Unsendable(None, f"its {kind} could not be read ({error!r:.300}).") from None


class _Column:
    """It is converted only when its turn comes, so that checking a table for changes never copies all of it."""

    def __init__(self, values: Any, name: str) -> None:
        self._values, self._name = values, name

    def _for_sandbox(self) -> Tagged:
        with _blaming(self, self._name):
            return columns.write(self._values)


def _exactly(value: Any, name: str) -> Any:
    """A name, a frequency or `attrs`, by the rules for a cell."""
    with _blaming(value, name):
        return objects.write([value])


@contextlib.contextmanager
def _blaming(culprit: object, name: str) -> Iterator[None]:
    try:
        yield
    except (TooLarge, TooDeep):
        raise
    except Unsendable as refusal:
        raise Unsendable(culprit, f"{name} holds an object that is refused: {refusal.reason:.300}") from None
    except (ValueError, TypeError, NotImplementedError, OverflowError) as error:  # Arrow's errors among them
        advice = "Convert it first, as with .astype(str)."
        raise Unsendable(culprit, f"{name} would not stay the same: {error!s:.200}. {advice}") from None


def _write_index(index: Any, what: str, is_level: bool = False) -> list[Any]:
    pd = libraries.load("pandas")
    if isinstance(index, pd.MultiIndex):
        levels = [_write_index(level, what, is_level=True) for level in index.levels]
        return ["levels", levels, [_Column(pd.Series(codes), what) for codes in index.codes]]
    name = _exactly(index.name, f"the name of {what}")
    if isinstance(index, pd.RangeIndex) and not is_level:
        return ["range", name, index.start, index.stop, index.step]
    frequency = index.freq if isinstance(index, (pd.DatetimeIndex, pd.TimedeltaIndex)) else None
    return ["values", name, _Column(index, what), _exactly(frequency, f"the frequency of {what}")]


def _read_index(form: list[Any]) -> Any:
    pd = libraries.load("pandas")
    match form:
        case ["range", name, int(start), int(stop), int(step)] if len(range(start, stop, step)) <= MAX_INPUTS:
            return pd.RangeIndex(start, stop, step, name=objects.read(name)[0])
        case ["values", name, pd.Series() as values, frequency]:
            index, offset = columns.as_index(values, objects.read(name)[0]), objects.read(frequency)[0]
            return index if offset is None else type(index)(index, freq=offset)
        case ["levels", list(forms), list(codes)] if all(form[0] == "values" for form in forms):
            levels = [_read_index(form) for form in forms]
            positions, names = [each.to_numpy() for each in codes], [level.name for level in levels]
            # pandas' check also renumbers missing labels, which would change how a groupby's result sorts.
            pd.MultiIndex(levels, positions, verify_integrity=True)
            return pd.MultiIndex(levels, positions, names=names, verify_integrity=False)
    raise ValueError("an index is malformed")


def _read_series(form: dict[str, Any]) -> Any:
    pd, series = libraries.load("pandas"), form["data"]
    if not isinstance(series, pd.Series):
        raise ValueError("a column is malformed")
    series.index, series.name = _read_index(form["index"]), objects.read(form["name"])[0]
    series.attrs = objects.read(form["attrs"])[0]
    return series


def _read_frame(form: dict[str, Any]) -> Any:
    pd, data = libraries.load("pandas"), form["data"]
    index = _read_index(form["index"])
    rows = pd.RangeIndex(len(index))
    if not all(isinstance(column, pd.Series) and column.index.equals(rows) for column in data):
        raise ValueError("a column is malformed")
    frame = pd.DataFrame(dict(enumerate(data)), index=rows, copy=len(data) > _MOST_SEPARATE_COLUMNS)
    frame.index, frame.columns = index, _read_index(form["columns"])
    frame.attrs = objects.read(form["attrs"])[0]
    return frame


_READERS: dict[str, Callable[[Any], Any]] = {
    "DataFrame": _read_frame,
    "Series": _read_series,
    "Index": _read_index,
    "ExtensionArray": lambda column: column.array,
    "column": columns.read,
    "ndarray": arrays.read,
    "scalar": objects.read_scalar,
}
