"""A pandas DataFrame or Series as its labels and its columns. Arrow's pandas metadata is neither written nor read."""

from collections.abc import Callable
from typing import Any

from . import arrays, columns, libraries, objects
from .limits import MAX_INPUTS
from .plain import Tagged
from .refusal import TooLarge, Unsendable

_MOST_SEPARATE_COLUMNS = 50  # pandas is slow with more, and warns of it


def write(table: Any) -> Tagged:
    try:
        libraries.load("pyarrow")
    except ImportError as error:
        raise Unsendable(table, f"a table needs pyarrow. Install it. ({error})") from None
    if table.size > MAX_INPUTS:
        raise TooLarge(MAX_INPUTS)
    form = {"index": _write_index(table.index, "the index"), "attrs": table.attrs}
    if table.ndim == 1:
        return Tagged("Series", form | {"name": _label(table.name), "data": _Column(table, "this Series")})
    data = [_Column(values, f"the column {label!r:.80}") for label, values in table.items()]
    return Tagged("DataFrame", form | {"columns": _write_index(table.columns, "the column labels"), "data": data})


def read(kind: str, form: Any) -> Any:
    """The other side may have another version of pandas, so a failure here need not mean a broken protocol."""
    try:
        return _READERS[kind](form)
    except MemoryError:
        raise
    except ImportError as error:
        raise Unsendable(None, f"the side that receives it lacks a library. {error}") from None
    except Exception as error:
        raise Unsendable(None, f"its {kind} could not be read ({error!r:.300}).") from None


class _Column:
    """It is converted only when its turn comes, so that checking a table for changes never copies all of it."""

    def __init__(self, values: Any, name: str, may_mix: bool = False) -> None:
        self._values, self._name, self._may_mix = values, name, may_mix

    def _for_sandbox(self) -> Tagged:
        try:
            return columns.write(self._values, self._may_mix)
        except TooLarge:
            raise
        except (ValueError, TypeError, NotImplementedError, OverflowError) as error:  # Arrow's errors among them
            advice = "Give it one plain type first, as with .astype(str) or .infer_objects()."
            raise Unsendable(self, f"Arrow cannot carry {self._name} exactly: {error!s:.200}. {advice}") from None


def _write_index(index: Any, what: str, is_level: bool = False) -> list[Any]:
    pd = libraries.load("pandas")
    if isinstance(index, pd.MultiIndex):
        levels = [_write_index(level, what, is_level=True) for level in index.levels]
        return ["levels", levels, [_Column(pd.Series(codes), what) for codes in index.codes]]
    if isinstance(index, pd.RangeIndex) and not is_level:
        return ["range", _label(index.name), index.start, index.stop, index.step]
    frequency = index.freqstr if isinstance(index, (pd.DatetimeIndex, pd.TimedeltaIndex)) else None
    if frequency and not _names_exactly(pd, frequency, index.freq):
        raise Unsendable(index, f"the frequency of {what} has no name. Set its .freq to None first.")
    return ["values", _label(index.name), _Column(index, what, may_mix=True), frequency]


def _names_exactly(pd: Any, name: str, frequency: Any) -> bool:
    try:
        return bool(pd.tseries.frequencies.to_offset(name) == frequency)
    except ValueError:
        return False


def _label(name: Any) -> Any:
    try:
        return objects.write([name])
    except ValueError as error:
        raise Unsendable(name, f"the name {name!r:.80} would change: {error}. Rename it.") from None


def _read_index(pd: Any, form: list[Any]) -> Any:
    match form:
        case ["range", name, int(start), int(stop), int(step)] if len(range(start, stop, step)) <= MAX_INPUTS:
            return pd.RangeIndex(start, stop, step, name=objects.read(name)[0])
        case ["values", name, pd.Series() as values, (str() | None) as frequency]:
            index = columns.as_index(values, objects.read(name)[0])
            return type(index)(index, freq=frequency) if frequency else index
        case ["levels", list(forms), list(codes)] if all(form[0] == "values" for form in forms):
            levels = [_read_index(pd, form) for form in forms]
            return pd.MultiIndex(levels, [each.to_numpy() for each in codes], names=[level.name for level in levels])
    raise ValueError("an index is malformed")


def _read_series(form: dict[str, Any]) -> Any:
    pd, series = libraries.load("pandas"), form["data"]
    if not isinstance(series, pd.Series):
        raise ValueError("a column is malformed")
    series.index, series.name = _read_index(pd, form["index"]), objects.read(form["name"])[0]
    series.attrs = form["attrs"]
    return series


def _read_frame(form: dict[str, Any]) -> Any:
    pd, data = libraries.load("pandas"), form["data"]
    index = _read_index(pd, form["index"])
    rows = pd.RangeIndex(len(index))
    if not all(isinstance(column, pd.Series) and column.index.equals(rows) for column in data):
        raise ValueError("a column is malformed")
    frame = pd.DataFrame(dict(enumerate(data)), index=rows, copy=len(data) > _MOST_SEPARATE_COLUMNS)
    frame.index, frame.columns, frame.attrs = index, _read_index(pd, form["columns"]), form["attrs"]
    return frame


_READERS: dict[str, Callable[[Any], Any]] = {
    "DataFrame": _read_frame,
    "Series": _read_series,
    "column": columns.read,
    "ndarray": arrays.read,
    "scalar": objects.read_scalar,
}
