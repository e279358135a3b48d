"""The Python objects inside a table: cells of type object, and labels. Each keeps its own type, or is refused."""

from typing import Any

from . import arrays, libraries
from .limits import MAX_INPUTS
from .plain import Tagged
from .values import CARRIED, dumps, loads

_SIMPLE = CARRIED - {list, tuple, dict, set, frozenset}


def write(objects: list[Any]) -> list[Any] | str:
    """Elsewhere a `Timestamp` would become a `datetime`, so all but the simplest are written here, by other rules."""
    if _SIMPLE.issuperset(map(type, objects)):
        return objects
    return dumps(objects, "a cell", MAX_INPUTS, _exact).decode()


def read(form: list[Any] | str) -> list[Any]:
    objects = loads(form) if isinstance(form, str) else form
    if not isinstance(objects, list):
        raise ValueError("a column is malformed")
    return objects


def read_scalar(form: list[Any]) -> Any:
    pd = libraries.load("pandas")
    match form:
        case ["NA" | "NaT" as name]:
            return getattr(pd, name)
        case ["numpy", array]:
            return array[()]
        case ["Timestamp", when, nanosecond, unit] if not isinstance(when, str):
            stamp = pd.Timestamp(when).as_unit(unit)
            return stamp + pd.Timedelta(nanoseconds=nanosecond) if nanosecond else stamp
        case ["Timedelta", span]:
            return pd.Timedelta(span)
        case ["Period", ordinal, frequency]:
            return pd.Period(ordinal=ordinal, freq=frequency)
        case ["Interval", left, right, closed]:
            return pd.Interval(left, right, closed)
    raise ValueError("a cell is malformed")


def _exact(value: Any) -> Tagged:
    pd, numpy = libraries.load("pandas"), libraries.load("numpy")
    if isinstance(value, numpy.ndarray):
        return arrays.write(value)
    if value is pd.NA or value is pd.NaT:
        return Tagged("scalar", ["NA" if value is pd.NA else "NaT"])
    if isinstance(value, numpy.generic):
        return Tagged("scalar", ["numpy", numpy.asarray(value)])
    if isinstance(value, pd.Timestamp):
        return Tagged("scalar", ["Timestamp", value.to_pydatetime(warn=False), value.nanosecond, value.unit])
    if isinstance(value, pd.Timedelta):
        return Tagged("scalar", ["Timedelta", value.asm8])
    if isinstance(value, pd.Period):
        return Tagged("scalar", ["Period", value.ordinal, value.freqstr])
    if isinstance(value, pd.Interval):
        return Tagged("scalar", ["Interval", value.left, value.right, value.closed])
    raise ValueError(f"it holds an object of type {type(value).__name__}")
