"""The values of one pandas column or index, with their exact type. Raises `ValueError` for what would change."""

import contextlib
import re
from typing import Any

from . import arrays, arrow, libraries
from .limits import MAX_INPUTS
from .plain import Tagged, is_a
from .refusal import TooLarge
from .values import CARRIED, Packer

_NULLABLE = re.compile(r"U?Int(8|16|32|64)|Float(32|64)|boolean")
_HOLD_OTHERS = {list, tuple, dict, set, frozenset}


def write(values: Any, may_mix: bool = False) -> Tagged:
    """`values` is a Series or an index. Labels may be of mixed types, as they are after a pivot."""
    pd, pa = libraries.load("pandas"), libraries.load("pyarrow")
    dtype, array = values.dtype, values.array
    form: list[Any]
    if array.nbytes > MAX_INPUTS:
        raise TooLarge(MAX_INPUTS)
    if isinstance(dtype, libraries.load("numpy").dtype):
        if dtype.kind == "O":
            form = ["objects", _objects(values.tolist(), may_mix)]
        elif dtype.kind in "biufmM":
            form = ["numpy", arrow.write(pa.array(values.to_numpy()))]
        else:
            raise ValueError(f"its type is {dtype}")
    elif isinstance(dtype, pd.CategoricalDtype):
        form = ["categorical", write(pd.Series(array.codes)), write(array.categories, True), bool(array.ordered)]
    elif isinstance(dtype, pd.IntervalDtype):
        form = ["intervals", write(array.left), write(array.right), array.closed]
    elif isinstance(dtype, pd.PeriodDtype):
        form = ["periods", write(pd.Series(array.asi8)), dtype.name]
    elif isinstance(dtype, pd.DatetimeTZDtype):
        form = ["zoned", arrow.write(pa.array(values))]
    elif isinstance(dtype, pd.StringDtype):
        form = ["strings", arrow.write(pa.array(array)), dtype.storage, dtype.na_value is pd.NA]
    elif isinstance(dtype, pd.ArrowDtype):
        form = ["arrow", arrow.write(pa.array(array))]
    elif _NULLABLE.fullmatch(dtype.name):
        form = ["nullable", arrow.write(pa.array(array)), dtype.name]
    else:
        raise ValueError(f"its type is {dtype}")
    return Tagged("column", form)


def read(form: list[Any]) -> Any:
    """A Series with the default index. The form may be forged, so nothing in it is passed on unchecked."""
    pd = libraries.load("pandas")
    match form:
        case ["objects", list(cells)]:
            values = arrays.of_objects(cells)
        case ["numpy", data] if not data["children"]:
            values = arrow.read(data).to_numpy(zero_copy_only=False).copy()
        case ["categorical", pd.Series() as codes, pd.Series() as categories, bool(ordered)]:
            values = pd.Categorical.from_codes(codes.to_numpy(copy=True), as_index(categories), ordered)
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
        case ["nullable", data, str(name)] if _NULLABLE.fullmatch(name):
            values = pd.api.types.pandas_dtype(name).__from_arrow__(arrow.read(data)).copy()
        case _:
            raise ValueError("a column is malformed")
    return pd.Series(values, dtype=values.dtype, copy=False)


def as_index(column: Any, name: Any = None) -> Any:
    return libraries.load("pandas").Index(column.array, dtype=column.dtype, name=name, tupleize_cols=False)


def read_missing(name: str) -> Any:
    pd = libraries.load("pandas")
    return {"NA": pd.NA, "NaT": pd.NaT}[name]


def exact(value: Any) -> Any:
    """In place of `simplify`, for what is inside a table. It gives only forms that are read back as they were."""
    pd = libraries.load("pandas")
    if value is pd.NA or value is pd.NaT:
        return Tagged("missing", "NA" if value is pd.NA else "NaT")
    if is_a(value, "numpy", "ndarray"):
        if value.dtype.hasobject:
            _objects(value.ravel().tolist(), may_mix=True)
        return arrays.write(value)
    raise ValueError(f"it holds a {type(value).__name__} as an object")


def _objects(cells: list[Any], may_mix: bool) -> list[Any]:
    """Cells that are Python objects keep their own types by going as any other value does."""
    kinds = set(map(type, cells))
    if len(kinds) > 1 and not may_mix:
        absent = libraries.load("pandas").isna(arrays.of_objects(cells))
        present = {type(cell).__name__ for cell, is_absent in zip(cells, absent, strict=True) if not is_absent}
        if len(present) > 1:
            raise ValueError(f"it mixes {' and '.join(sorted(present))}")
    if not kinds <= CARRIED:
        cells = [cell if type(cell) in CARRIED else exact(cell) for cell in cells]
    if kinds & _HOLD_OTHERS:
        Packer(MAX_INPUTS, _refuse, keeps_large_bytes=True).pack(cells, 0)
    return cells


def _refuse(value: Any) -> Any:
    raise ValueError(f"a cell holds a {type(value).__name__}")


def _strings(pd: Any, array: Any, storage: str, uses_na: bool) -> Any:
    """Older pandas has fewer string types, and one that was imported before pyarrow came cannot store in Arrow."""
    for each in (storage, "python"):
        with contextlib.suppress(ImportError, TypeError):
            dtype = pd.StringDtype(each) if uses_na else pd.StringDtype(each, na_value=float("nan"))
            return dtype.__from_arrow__(array)
    return array.to_numpy(zero_copy_only=False)
