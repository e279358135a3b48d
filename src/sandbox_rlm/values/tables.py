"""The tables and arrays of numpy, pandas, pyarrow and polars.

Theory of operation. A table is taken apart into labels and columns, and a column into bare memory: a numpy buffer, or
Arrow buffers (see arrow.py). Only a column of Python objects has cells, which are written as ordinary values. A cell
can hold an array or a table in turn, which is why all of these are one module.

The libraries' own formats are not used, since reading one can unpickle or decompress. The host reads forms that the
guest may have forged, so each reader matches the exact shape that it expects and passes nothing on unchecked.
"""

import contextlib
import math
import re
from _pickle import PickleBuffer
from collections.abc import Callable, Iterator
from typing import Any

from ..protocol.limits import MAX_INPUTS
from . import arrow, libraries, plain
from .codec import CARRIED, dumps, loads
from .plain import Tagged, is_a
from .refusal import TooDeep, TooLarge, Unsendable

_MOST_SEPARATE_COLUMNS = 50  # pandas is slow with more, and warns of it
_MOST_EMPTY_ROWS = 2**20  # they take no room in an array, but do as lists
_NULLABLE = r"U?Int(8|16|32|64)|Float(32|64)|boolean"
_SIMPLE = CARRIED - {list, tuple, dict, set, frozenset}
_POLARS_SIMPLE = r"U?Int(8|16|32|64|128)|Float(16|32|64)|Boolean|String|Binary|Date|Time|Null"


def write(table: Any) -> Tagged:
    """`table` is anything for which `plain.is_table` or `plain.is_array` holds."""
    if is_a(table, "numpy", "ndarray"):
        return _write_ndarray(table)
    try:
        libraries.load("pyarrow")
    except ImportError as error:
        advice = "Install it, or convert the value to lists or dicts."
        raise Unsendable(table, f"a {type(table).__name__} needs pyarrow. {advice} ({error})") from None
    if is_a(table, "polars", "DataFrame", "Series"):
        return _write_polars(table)
    if is_a(table, "pyarrow", "Table", "RecordBatch") or plain.is_arrow_array(table):
        return _write_pyarrow(table)
    return _write_pandas(table)


def read(kind: str, form: Any) -> Any:
    """The other side may have another version of the library, so a failure here need not mean a broken protocol."""
    try:
        return _READERS[kind](form)
    except (MemoryError, Unsendable):
        raise
    except ImportError as error:
        raise Unsendable(None, f"the side that receives it lacks a library: {error}") from None
    except Exception as error:
        what = f"{kind} data" if kind in ("polars", "pyarrow") else kind
        raise Unsendable(None, f"its {what} could not be read ({error!r:.300}).") from None


class _Column:
    """A column that is converted only when the encoder reaches it, so a fingerprint never copies a whole table."""

    def __init__(self, write: Callable[[Any], Tagged], values: Any, name: str) -> None:
        self._write, self._values, self._name = write, values, name

    def _for_sandbox(self) -> Tagged:
        with _naming_in_refusals(self, self._name):
            return self._write(self._values)


def _write_label(value: Any, name: str) -> Any:
    """A name, a frequency or `attrs` is written as a cell is. `name` is what a refusal calls it."""
    with _naming_in_refusals(value, name):
        return _write_cells([value])


@contextlib.contextmanager
def _naming_in_refusals(culprit: object, name: str) -> Iterator[None]:
    try:
        yield
    except (TooLarge, TooDeep):
        raise
    except Unsendable as refusal:
        raise Unsendable(culprit, f"{name} holds an object that is refused: {refusal.reason:.300}") from None
    except (ValueError, TypeError, NotImplementedError, OverflowError) as error:  # Arrow's errors among them
        advice = "Convert it first, to strings for example."
        raise Unsendable(culprit, f"{name} would not stay the same: {error!s:.200}. {advice}") from None


# pandas: labels, frames and series.


def _write_pandas(table: Any) -> Tagged:
    pd = libraries.load("pandas")
    if table.size > MAX_INPUTS:
        raise TooLarge(MAX_INPUTS)
    if isinstance(table, pd.Index):
        return Tagged("Index", _write_index(table, "this index"))
    if isinstance(table, pd.api.extensions.ExtensionArray):
        is_numpy = type(table) is pd.arrays.NumpyExtensionArray  # its type is only a wrapper of numpy's
        series = pd.Series(table, dtype=table.dtype.numpy_dtype if is_numpy else table.dtype, copy=False)
        return Tagged("ExtensionArray", _Column(_write_column, series, "this array"))
    form = {"index": _write_index(table.index, "the index"), "attrs": _write_label(table.attrs, "attrs")}
    if table.ndim == 1:
        column = _Column(_write_column, table, "this Series")
        return Tagged("Series", form | {"name": _write_label(table.name, "the name"), "data": column})
    data = [_Column(_write_column, values, f"the column {label!r:.80}") for label, values in table.items()]
    return Tagged("DataFrame", form | {"columns": _write_index(table.columns, "the column labels"), "data": data})


def _write_index(index: Any, what: str, is_level: bool = False) -> list[Any]:
    pd = libraries.load("pandas")
    if isinstance(index, pd.MultiIndex):
        levels = [_write_index(level, what, is_level=True) for level in index.levels]
        return ["levels", levels, [_Column(_write_column, pd.Series(codes), what) for codes in index.codes]]
    name = _write_label(index.name, f"the name of {what}")
    if isinstance(index, pd.RangeIndex) and not is_level:
        return ["range", name, index.start, index.stop, index.step]
    frequency = index.freq if isinstance(index, (pd.DatetimeIndex, pd.TimedeltaIndex)) else None
    return ["values", name, _Column(_write_column, index, what), _write_label(frequency, f"the frequency of {what}")]


def _read_index(form: list[Any]) -> Any:
    pd = libraries.load("pandas")
    match form:
        case ["range", name, int(start), int(stop), int(step)] if len(range(start, stop, step)) <= MAX_INPUTS:
            return pd.RangeIndex(start, stop, step, name=_read_cells(name)[0])
        case ["values", name, pd.Series() as values, frequency]:
            index, offset = _as_index(values, _read_cells(name)[0]), _read_cells(frequency)[0]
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
    series.index, series.name = _read_index(form["index"]), _read_cells(form["name"])[0]
    series.attrs = _read_cells(form["attrs"])[0]
    return series


def _read_frame(form: dict[str, Any]) -> Any:
    pd, data = libraries.load("pandas"), form["data"]
    index = _read_index(form["index"])
    rows = pd.RangeIndex(len(index))
    if not all(isinstance(column, pd.Series) and column.index.equals(rows) for column in data):
        raise ValueError("a column is malformed")
    frame = pd.DataFrame(dict(enumerate(data)), index=rows, copy=len(data) > _MOST_SEPARATE_COLUMNS)
    frame.index, frame.columns = index, _read_index(form["columns"])
    frame.attrs = _read_cells(form["attrs"])[0]
    return frame


# pandas: the values of one column or index, with their exact type.


def _write_column(values: Any) -> Tagged:
    """`values` is a Series or an index. Raises `ValueError` for a type that would change."""
    pd, pa = libraries.load("pandas"), libraries.load("pyarrow")
    dtype, array = values.dtype, values.array
    form: list[Any]
    if array.nbytes > MAX_INPUTS:
        raise TooLarge(MAX_INPUTS)
    if isinstance(dtype, libraries.load("numpy").dtype):
        form = ["numpy", _write_ndarray(values.to_numpy())]
    elif isinstance(dtype, pd.SparseDtype):
        form = ["sparse", _write_ndarray(array.to_dense()), _write_cells([dtype.fill_value]), array.kind]
    elif isinstance(dtype, pd.CategoricalDtype):
        form = [
            "categorical",
            _write_column(pd.Series(array.codes)),
            _write_column(array.categories),
            bool(array.ordered),
        ]
    elif isinstance(dtype, pd.IntervalDtype):
        form = ["intervals", _write_column(array.left), _write_column(array.right), array.closed]
    elif isinstance(dtype, pd.PeriodDtype):
        form = ["periods", _write_column(pd.Series(array.asi8)), dtype.name]
    elif isinstance(dtype, pd.DatetimeTZDtype):
        form = ["zoned", arrow.write(pa.array(values))]
    elif isinstance(dtype, pd.StringDtype):
        form = ["strings", arrow.write(pa.array(array)), dtype.storage, dtype.na_value is pd.NA]
    elif isinstance(dtype, pd.ArrowDtype):
        form = ["arrow", arrow.write(pa.array(array))]
    elif re.fullmatch(_NULLABLE, dtype.name):
        form = ["nullable", arrow.write(pa.array(array)), dtype.name]
    else:
        raise ValueError(f"its type is {dtype}")
    return Tagged("column", form)


def _read_column(form: list[Any]) -> Any:
    """A Series with the default index. The form may be forged, so nothing in it is passed on unchecked."""
    pd = libraries.load("pandas")
    match form:
        case ["numpy", values] if type(values) is libraries.load("numpy").ndarray:
            pass
        case ["sparse", dense, fill_value, str(kind)]:
            values = pd.arrays.SparseArray(
                dense, dtype=pd.SparseDtype(dense.dtype, *_read_cells(fill_value)), kind=kind
            )
        case ["categorical", pd.Series() as codes, pd.Series() as categories, bool(ordered)]:
            values = pd.Categorical.from_codes(codes.to_numpy(copy=True), _as_index(categories), ordered)
        case ["intervals", pd.Series() as left, pd.Series() as right, str(closed)]:
            values = pd.arrays.IntervalArray.from_arrays(left, right, closed).copy()
        case ["periods", pd.Series() as ordinals, str(name)]:
            values = pd.arrays.PeriodArray(ordinals.to_numpy(copy=True), dtype=pd.PeriodDtype(name))
        case ["zoned", data]:
            array = arrow.read(data)
            in_utc = pd.Series(array.to_numpy(zero_copy_only=False, writable=True)).dt.tz_localize("UTC")
            values = in_utc.dt.tz_convert(array.type.tz).array
        case ["strings", data, str(storage), bool(uses_na)] if not data["children"]:
            values = _strings(pd, arrow.read(data), storage, uses_na)
        case ["arrow", data]:
            values = pd.arrays.ArrowExtensionArray(arrow.read(data))
        case ["nullable", data, str(name)] if re.fullmatch(_NULLABLE, name):
            values = pd.api.types.pandas_dtype(name).__from_arrow__(arrow.read(data)).copy()
        case _:
            raise ValueError("a column is malformed")
    return pd.Series(values, dtype=values.dtype, copy=False)


def _as_index(column: Any, name: Any = None) -> Any:
    return libraries.load("pandas").Index(column.array, dtype=column.dtype, name=name, tupleize_cols=False)


def _strings(pd: Any, array: Any, storage: str, uses_na: bool) -> Any:
    """Older pandas has fewer string types, and one that was imported before pyarrow came cannot store in Arrow."""
    for each in (storage, "python"):
        with contextlib.suppress(ImportError, TypeError, ValueError):
            dtype = pd.StringDtype(each) if uses_na else pd.StringDtype(each, na_value=float("nan"))
            return dtype.__from_arrow__(array)
    return array.to_numpy(zero_copy_only=False)


# pyarrow: a table as its fields and its columns. A column's chunks arrive as one.


def _write_pyarrow(table: Any) -> Tagged:
    if plain.is_arrow_array(table):
        with _naming_in_refusals(table, "this array"):
            return _write_pyarrow_array(table)
    kind = "Table" if is_a(table, "pyarrow", "Table") else "RecordBatch"
    fields = [arrow.write_field(field) for field in table.schema]
    columns = [
        _Column(_write_pyarrow_array, values, f"the column {name!r:.80}")
        for name, values in zip(table.schema.names, table.columns, strict=True)
    ]
    return Tagged("pyarrow", [kind, table.num_rows, fields, columns, table.schema.metadata])


def _write_pyarrow_array(array: Any) -> Tagged:
    if array.nbytes > MAX_INPUTS:
        raise TooLarge(MAX_INPUTS)
    return Tagged("pyarrow", ["Array" if is_a(array, "pyarrow", "Array") else "ChunkedArray", arrow.write(array)])


def _read_pyarrow(form: list[Any]) -> Any:
    pa = libraries.load("pyarrow")
    match form:
        case ["Array", data]:
            return arrow.read(data)
        case ["ChunkedArray", data]:
            return pa.chunked_array([arrow.read(data)])
        case ["Table" | "RecordBatch" as kind, int(rows), list(fields), list(columns), metadata]:
            if not all(map(plain.is_arrow_array, columns)):
                raise ValueError("a column is malformed")
            _check_rows(rows, columns)
            if not columns:  # no other way to make one keeps the number of rows
                batch = pa.RecordBatch.from_struct_array(pa.array([{}] * rows, pa.struct([])))
                batch = batch.replace_schema_metadata(metadata) if metadata else batch
                return pa.Table.from_batches([batch]) if kind == "Table" else batch
            schema = pa.schema([arrow.read_field(*each) for each in zip(fields, columns, strict=True)], metadata)
            return getattr(pa, kind).from_arrays(columns, schema=schema)
    raise ValueError("a table is malformed")


def _check_rows(rows: int, columns: list[Any]) -> None:
    if any(len(column) != rows for column in columns) or not (columns or 0 <= rows <= _MOST_EMPTY_ROWS):
        raise ValueError(f"the table does not have {rows:,} rows of data")


# polars: a series as its name, its type and an Arrow array. The array alone would not tell an Enum from a Categorical.


def _write_polars(table: Any) -> Tagged:
    if is_a(table, "polars", "Series"):
        with _naming_in_refusals(table, "this Series"):
            return _write_polars_series(table)
    columns = [_Column(_write_polars_series, each, f"the column {each.name!r:.80}") for each in table.get_columns()]
    return Tagged("polars", ["DataFrame", table.height, columns])


def _write_polars_series(series: Any) -> Tagged:
    if series.estimated_size() > MAX_INPUTS:
        raise TooLarge(MAX_INPUTS)
    described = _write_polars_type(series.dtype)
    with _polars_errors():
        array = series.cast(_read_polars_type(described, for_arrow=True)).to_arrow()
    return Tagged("polars", ["Series", series.name, described, arrow.write(array)])


def _read_polars(form: list[Any]) -> Any:
    pl = libraries.load("polars")
    with _polars_errors():
        match form:
            case ["Series", str(name), list(described), data]:
                # polars gets only an array of the type that it would itself have written.
                expected = pl.Series(dtype=_read_polars_type(described, for_arrow=True)).to_arrow().type
                array = arrow.read(data)
                array = array if array.type == expected else array.cast(expected)
                return pl.Series(array).cast(_read_polars_type(described)).alias(name)
            case ["DataFrame", int(rows), list(columns)] if all(type(each) is pl.Series for each in columns):
                _check_rows(rows, columns)
                if not columns:
                    return pl.DataFrame([pl.Series("none", [None] * rows)]).drop("none")
                frame = pl.DataFrame({str(position): each for position, each in enumerate(columns)})
                frame.columns = [each.name for each in columns]  # the constructor would rename a column named ""
                return frame
    raise ValueError("a table is malformed")


def _write_polars_type(dtype: Any) -> list[Any]:
    """The name of its class, and then its arguments."""
    match name := dtype.base_type().__name__:
        case "List":
            return [name, _write_polars_type(dtype.inner)]
        case "Array":
            return [name, _write_polars_type(dtype.inner), dtype.size]
        case "Map":
            return [name, _write_polars_type(dtype.key), _write_polars_type(dtype.value)]
        case "Struct":
            return [name, {field.name: _write_polars_type(field.dtype) for field in dtype.fields}]
        case "Enum":
            return [name, dtype.categories.to_list()]
        case "Categorical" if (shared := getattr(dtype, "categories", None)) is not None and not shared.is_global():
            return [name, shared.name(), shared.namespace(), _write_polars_type(shared.physical())]
        case "Datetime":
            return [name, dtype.time_unit, dtype.time_zone]
        case "Duration":
            return [name, dtype.time_unit]
        case "Decimal":
            return [name, dtype.precision, dtype.scale]
        case _ if name == "Categorical" or re.fullmatch(_POLARS_SIMPLE, name):
            return [name]
    raise ValueError(f"its type is {dtype}")


def _read_polars_type(described: list[Any], for_arrow: bool = False) -> Any:
    """Arrow has no 128-bit integers, so `for_arrow` puts strings in their place."""
    pl = libraries.load("polars")
    match described:
        case ["List", inner]:
            return pl.List(_read_polars_type(inner, for_arrow))
        case ["Array", inner, int(size)]:
            return pl.Array(_read_polars_type(inner, for_arrow), size)
        case ["Map", key, value]:
            return pl.Map(_read_polars_type(key, for_arrow), _read_polars_type(value, for_arrow))
        case ["Struct", dict(fields)]:
            return pl.Struct({name: _read_polars_type(inner, for_arrow) for name, inner in fields.items()})
        case ["Enum", list(categories)]:
            return pl.Enum(categories)
        case ["Categorical"]:
            return pl.Categorical()
        case ["Categorical", str(name), str(namespace), physical]:
            return pl.Categorical(pl.Categories(name, namespace, _read_polars_type(physical)))
        case ["Datetime" | "Duration" | "Decimal" as name, *arguments]:
            return getattr(pl, name)(*arguments)
        case ["Int128" | "UInt128"] if for_arrow:
            return pl.String
        case [str(name)] if re.fullmatch(_POLARS_SIMPLE, name):
            return getattr(pl, name)
    raise ValueError(f"there is no type {described!r:.80}")


@contextlib.contextmanager
def _polars_errors() -> Iterator[None]:
    """Raises them as `ValueError`. A panic is no `Exception`, so it would pass for a request to stop the program."""
    errors = libraries.load("polars").exceptions
    try:
        yield
    except (errors.PolarsError, errors.PanicException) as error:
        raise ValueError(str(error)) from None


# numpy: an array as its class, its type, its shape and its memory.


def _write_ndarray(array: Any) -> Tagged:
    if array.nbytes > MAX_INPUTS:  # before a view is copied
        raise TooLarge(MAX_INPUTS)
    numpy = libraries.load("numpy")
    if is_a(array, "numpy.ma", "MaskedArray"):
        # The default fill value is not sent: it may not fit the type, and printing the array makes numpy store it.
        fill, default = array._fill_value, numpy.ma.masked_all(1, array.dtype).fill_value
        is_default = fill is None or numpy.array_equal(fill, default)
        mask = _write_ndarray(numpy.ma.getmaskarray(array))
        return Tagged(
            "ndarray",
            ["masked", _write_ndarray(array.data), mask, None if is_default else _write_ndarray(numpy.asarray(fill))],
        )
    if type(array) in (numpy.matrix, numpy.recarray):
        return Tagged("ndarray", [type(array).__name__, _write_ndarray(numpy.asarray(array))])
    if type(array) not in (numpy.ndarray, numpy.memmap):
        advice = "Convert it first, with numpy.asarray(...)."
        raise Unsendable(array, f"a plain array would not behave as this {type(array).__name__} does. {advice}")
    flat, shape = numpy.asarray(array).ravel(), list(array.shape)
    if not array.dtype.hasobject:
        dtype = numpy.lib.format.dtype_to_descr(array.dtype)
        return Tagged("ndarray", ["memory", shape, dtype, PickleBuffer(flat.view("u1"))])
    if names := array.dtype.names:
        return Tagged("ndarray", ["fields", shape, list(names), [_write_ndarray(flat[name]) for name in names]])
    return Tagged("ndarray", ["objects", shape, _write_cells(flat.tolist())])


def _read_ndarray(form: list[Any]) -> Any:
    numpy = libraries.load("numpy")
    match form:
        case ["masked", numpy.ndarray() as data, numpy.ndarray() as mask, fill_value]:
            return numpy.ma.array(data, mask=mask, fill_value=fill_value)
        case ["matrix" | "recarray" as name, numpy.ndarray() as data]:
            return data.view(getattr(numpy, name))
        case ["memory", shape, dtype, bytearray() as memory]:  # numpy refuses to read pointers from a buffer
            flat = numpy.frombuffer(memory, numpy.lib.format.descr_to_dtype(dtype))
        case ["fields", shape, names, fields] if len({len(field) for field in fields}) == 1:
            layout = [(name, field.dtype, field.shape[1:]) for name, field in zip(names, fields, strict=True)]
            flat = numpy.empty(len(fields[0]), layout)
            for name, field in zip(names, fields, strict=True):
                flat[name] = field
        case ["objects", shape, cells]:
            items = _read_cells(cells)
            flat = numpy.fromiter(items, object, len(items))  # one dimension, even if the items are lists
        case _:
            raise ValueError("an array is malformed")
    array = flat.reshape(shape)
    if not array.size and math.prod(filter(None, array.shape)) > _MOST_EMPTY_ROWS:
        raise ValueError(f"an empty array has the shape {array.shape}")
    return array


# Cells: the Python objects in a column or an array, and labels.
#
# On its own, a numpy or pandas scalar crosses as the plain Python value. In a cell it keeps its type, so that the table
# is the same on both sides.


def _write_cells(objects: list[Any]) -> list[Any] | str:
    """Unless all are simple, they become JSON text here: the caller's `simplify` would make their scalars plain."""
    if _SIMPLE.issuperset(map(type, objects)):
        return objects
    try:
        return dumps(objects, "a cell", MAX_INPUTS, _simplify_cell).decode()
    except RecursionError:  # an array or table that holds itself
        raise TooDeep(objects) from None


def _read_cells(form: list[Any] | str) -> list[Any]:
    objects = loads(form) if isinstance(form, str) else form
    if not isinstance(objects, list):
        raise ValueError("a column is malformed")
    return objects


def _read_scalar(form: list[Any]) -> Any:
    match form:
        case ["complex", float(real), float(imaginary)]:
            return complex(real, imaginary)
        case ["numpy", array]:
            return array[()]
        case ["dtype", empty]:
            return empty.dtype
    pd = libraries.load("pandas")
    match form:
        case ["NA" | "NaT" as name]:
            return getattr(pd, name)
        case ["Timestamp", when, nanosecond, unit] if not isinstance(when, str):
            stamp = pd.Timestamp(when).as_unit(unit)
            return stamp + pd.Timedelta(nanoseconds=nanosecond) if nanosecond else stamp
        case ["Timedelta", span]:
            return pd.Timedelta(span)
        case ["Period", ordinal, frequency]:
            return pd.Period(ordinal=ordinal, freq=frequency)
        case ["Interval", left, right, closed]:
            return pd.Interval(left, right, closed)
        case ["offset", name, count, normalize, details] if issubclass(
            getattr(pd.offsets, name), pd.offsets.BaseOffset
        ):
            return getattr(pd.offsets, name)(count, normalize, **details)
    raise ValueError("a cell is malformed")


def _simplify_cell(value: Any) -> Any:
    if is_a(value, "numpy", "ndarray"):
        return _write_ndarray(value)
    form = _scalar_form(value)
    return Tagged("scalar", form) if form else plain.simplify(value)


def _scalar_form(value: Any) -> list[Any] | None:
    if type(value) is complex:
        return ["complex", value.real, value.imag]
    if is_a(value, "numpy", "generic"):
        return ["numpy", libraries.load("numpy").asarray(value)]
    if is_a(value, "numpy", "dtype"):
        return ["dtype", libraries.load("numpy").empty(0, value)]
    if is_a(value, "pandas.api.extensions", "ExtensionDtype"):
        return ["dtype", _write_column(libraries.load("pandas").Series([], dtype=value))]
    if plain.is_pandas_missing(value):
        return ["NA" if value is libraries.load("pandas").NA else "NaT"]
    if is_a(value, "pandas", "Timestamp"):
        return ["Timestamp", value.to_pydatetime(warn=False), value.nanosecond, value.unit]
    if is_a(value, "pandas", "Timedelta"):
        return ["Timedelta", value.asm8]
    if is_a(value, "pandas", "Period"):
        return ["Period", value.ordinal, value.freqstr]
    if is_a(value, "pandas", "Interval"):
        return ["Interval", value.left, value.right, value.closed]
    if is_a(value, "pandas.tseries.offsets", "BaseOffset") and type(value).__module__.partition(".")[0] == "pandas":
        details = {name: item for name, item in value.kwds.items() if name != "calendar"}  # made from the others
        return ["offset", type(value).__name__, value.n, value.normalize, details]
    return None


_READERS: dict[str, Callable[[Any], Any]] = {
    "DataFrame": _read_frame,
    "Series": _read_series,
    "Index": _read_index,
    "ExtensionArray": lambda column: column.array,
    "column": _read_column,
    "ndarray": _read_ndarray,
    "scalar": _read_scalar,
    "pyarrow": _read_pyarrow,
    "polars": _read_polars,
}
