"""The Python objects inside a table or an array: cells of type object, and labels.

They may be any values that cross. On its own, a numpy or pandas scalar crosses as the plain Python value. Here it keeps
its type, so that the table is the same on both sides.
"""

from typing import Any

from ..protocol.limits import MAX_INPUTS
from . import arrays, columns, libraries, plain
from .codec import CARRIED, dumps, loads
from .plain import Tagged, is_a
from .refusal import TooDeep

_SIMPLE = CARRIED - {list, tuple, dict, set, frozenset}


def write(objects: list[Any]) -> list[Any] | str:
    """All but the simplest become JSON here, since the caller's rules would make their scalars plain."""
    if _SIMPLE.issuperset(map(type, objects)):
        return objects
    try:
        return dumps(objects, "a cell", MAX_INPUTS, _keeping_scalars).decode()
    except RecursionError:  # an array or table that holds itself
        raise TooDeep(objects) from None


def read(form: list[Any] | str) -> list[Any]:
    objects = loads(form) if isinstance(form, str) else form
    if not isinstance(objects, list):
        raise ValueError("a column is malformed")
    return objects


def read_scalar(form: list[Any]) -> Any:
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


def _keeping_scalars(value: Any) -> Any:
    if is_a(value, "numpy", "ndarray"):
        return arrays.write(value)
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
        return ["dtype", columns.write(libraries.load("pandas").Series([], dtype=value))]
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
