"""The values of one pandas column or index, with their exact type. Raises `ValueError` for what would change."""

import contextlib
import re
from typing import Any

from ..protocol.limits import MAX_INPUTS
from . import arrays, arrow, libraries, objects
from .plain import Tagged
from .refusal import TooLarge

_NULLABLE = re.compile(r"U?Int(8|16|32|64)|Float(32|64)|boolean")


def write(values: Any) -> Tagged:
    """`values` is a Series or an index."""
    pd, pa = libraries.load("pandas"), libraries.load("pyarrow")
    dtype, array = values.dtype, values.array
    form: list[Any]
    if array.nbytes > MAX_INPUTS:
        raise TooLarge(MAX_INPUTS)
    if isinstance(dtype, libraries.load("numpy").dtype):
        form = ["numpy", arrays.write(values.to_numpy())]
    elif isinstance(dtype, pd.SparseDtype):
        form = ["sparse", arrays.write(array.to_dense()), objects.write([dtype.fill_value]), array.kind]
    elif isinstance(dtype, pd.CategoricalDtype):
        form = ["categorical", write(pd.Series(array.codes)), write(array.categories), bool(array.ordered)]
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
        case ["numpy", values] if type(values) is libraries.load("numpy").ndarray:
            pass
        case ["sparse", dense, fill_value, str(kind)]:
            values = pd.arrays.SparseArray(
                dense, dtype=pd.SparseDtype(dense.dtype, *objects.read(fill_value)), kind=kind
            )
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


def _strings(pd: Any, array: Any, storage: str, uses_na: bool) -> Any:
    """Older pandas has fewer string types, and one that was imported before pyarrow came cannot store in Arrow."""
    for each in (storage, "python"):
        with contextlib.suppress(ImportError, TypeError, ValueError):
            dtype = pd.StringDtype(each) if uses_na else pd.StringDtype(each, na_value=float("nan"))
            return dtype.__from_arrow__(array)
    return array.to_numpy(zero_copy_only=False)
