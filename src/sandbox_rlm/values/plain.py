"""Reduces models, enums, subclasses and other libraries' scalars to the types that codec.py can write.

Theory of operation. `simplify` takes one step, and looks at nothing inside the value. The encoder calls it again until
it gets a type that it knows, and then does the same for each item. A step has three possible ends: a plainer value that
means the same (a model becomes a dict), a `Tagged` form for a value that arrives with its own type (a table), or a
refusal. No step consumes a value or falls back on its repr.
"""

import datetime as dt
import functools
import sys
from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

from ..protocol.limits import MAX_INPUTS
from . import libraries, named_tuples
from .refusal import TooLarge, Unsendable

_BASES: dict[type, Any] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    bytes: lambda value: bytes(memoryview(value)),
    dict: lambda value: dict(value.items()),
    list: list,
    tuple: tuple,
    set: set,
    frozenset: frozenset,
    dt.datetime: lambda value: dt.datetime.combine(value, dt.datetime.timetz(value)),
    dt.date: lambda value: dt.date(value.year, value.month, value.day),
    dt.time: lambda value: dt.datetime.combine(dt.date.min, value).timetz(),
    dt.timedelta: lambda value: dt.timedelta(value.days, value.seconds, value.microseconds),
}
_LIBRARY_SERIALIZERS = ("pydantic.", "dspy.", "sandbox_rlm.")
_UNSET = object()
_TOO_FINE = "Python's dates and times cannot hold it exactly. Round it to microseconds, or convert it to a string."


class Tagged:
    """A value in a form that the other side's `codec.READERS[kind](of)` makes into an object again."""

    def __init__(self, kind: str, of: Any) -> None:
        self.kind, self.of = kind, of


# Gives the form of a table or an array. The package's __init__.py sets it, since tables.py imports this module.
write_table: Callable[[Any], Tagged] = NotImplemented
# The guest adds a function that gives the form of one of DSPy's values, and None for any other.
writers: list[Callable[[Any], Tagged | None]] = []


class _Layout(NamedTuple):
    declared: list[tuple[str, str, Any]]  # each field's key, its attribute, and its `exclude_if`
    computed: list[tuple[str, str]]
    is_root: bool
    has_own_serializer: bool


def simplify(value: Any) -> Any:
    """`value`, one step plainer. Raises `Unsendable`."""
    if is_a(value, "numpy", "generic") and not isinstance(value, (str, bytes, Enum)):  # the most common case
        return _from_numpy(value)
    if tagged := as_itself(value):
        return tagged
    if isinstance(value, Enum):
        return value.value
    if is_pandas_missing(value):
        return None
    if is_a(value, "pandas", "Timestamp", "Timedelta") and _has_nanoseconds(value):
        raise Unsendable(value, f"it is a {type(value).__name__} with nanoseconds. {_TOO_FINE}")
    if is_array(value) or is_a(value, "array", "array"):
        return as_list(value)
    if is_a(value, "pyarrow", "Scalar"):
        return value.as_py()
    if has_fields(value):
        return next(filter(None, (write(value) for write in writers)), None) or fields(value, as_previewed=False)
    for base, convert in _BASES.items():
        if isinstance(value, base):
            return convert(value)
    if is_a(value, "pathlib", "PurePath"):
        return str(value)
    if is_a(value, "decimal", "Decimal"):
        return sys.modules["decimal"].Decimal(value)
    if is_a(value, "uuid", "UUID"):
        return sys.modules["uuid"].UUID(int=value.int)
    raise Unsendable(value, f"its type is {type(value).__name__}. {_advice(value)}")


def as_itself(value: Any) -> Any:
    """The tagged form of a value that arrives with its own type, or None."""
    if has_own_form(value):
        return value._for_sandbox()
    if named_tuples.is_one(value) and not isinstance(value, Enum):
        return Tagged("namedtuple", named_tuples.write(value))
    if is_a(value, "numpy", "ndarray"):
        if value.ndim and libraries.receiver.takes_arrays_of("numpy"):
            return write_table(value)
    elif is_arrow_array(value):
        if libraries.receiver.takes_arrays_of("pyarrow"):
            return write_table(value)
    elif is_table(value) or (is_array(value) and libraries.receiver.takes_arrays_of("pandas", "pyarrow")):
        return write_table(value)
    return None


def as_list(array: Any) -> Any:
    """The items of an array or index. They may need simplifying in turn."""
    if is_a(array, "numpy", "matrix"):  # each of its rows is a matrix again
        array = array.A
    if is_arrow_array(array):
        return array.to_pylist()
    return _from_numpy(array) if is_a(array, "numpy", "ndarray") else array.tolist()


def is_a(value: object, module: str, *classes: str) -> bool:
    """`isinstance` for classes that cannot have instances unless their module is already loaded."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, name, ()) for name in classes))


def has_own_form(value: object) -> bool:
    """Whether its class has a method `_for_sandbox`, which gives a `Tagged`. That of a `File` also sends the file."""
    return hasattr(type(value), "_for_sandbox")


def is_frame(value: object) -> bool:
    """Whether it is a table with rows and columns."""
    return (
        is_a(value, "pandas", "DataFrame")
        or is_a(value, "polars", "DataFrame")
        or is_a(value, "pyarrow", "Table", "RecordBatch")
    )


def is_table(value: object) -> bool:
    """Whether it is a frame or a series."""
    return is_frame(value) or is_a(value, "pandas", "Series") or is_a(value, "polars", "Series")


def is_array(value: object) -> bool:
    """Whether it is an array or an index. Unlike a table, one of these becomes a list where a list is wanted."""
    return (
        is_a(value, "numpy", "ndarray")
        or is_a(value, "pandas", "Index")
        or is_a(value, "pandas.api.extensions", "ExtensionArray")
        or is_arrow_array(value)
    )


def is_arrow_array(value: object) -> bool:
    return is_a(value, "pyarrow", "Array", "ChunkedArray")


def has_fields(value: object) -> bool:
    return hasattr(type(value), "__pydantic_fields_set__") or hasattr(type(value), "__dataclass_fields__")


def is_pandas_missing(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return any(value is getattr(pandas, name, None) for name in ("NA", "NaT"))


def _has_nanoseconds(value: Any) -> bool:
    return bool(getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0))


def _from_numpy(value: Any) -> Any:
    if value.size > MAX_INPUTS // 2:
        raise TooLarge(MAX_INPUTS)
    kind = value.dtype.kind
    if value.ndim:
        # tolist() would turn nanosecond times into bare integers.
        return list(value) if kind in "mM" or value.dtype.names else value.tolist()
    if value.dtype.names:
        return tuple(value[name] for name in value.dtype.names)
    plain = value.tolist()
    if kind in "mM" and isinstance(plain, int):
        coarse = value.astype(f"{kind}8[us]")
        has_fixed_unit = not value.dtype.name.endswith(("[Y]", "[M]", "64"))
        if not has_fixed_unit or coarse != value or isinstance(coarse.item(), int):
            raise Unsendable(value, f"it is a {value.dtype.name}. {_TOO_FINE}")
        return coarse.item()
    if type(plain) is type(value):  # a long double has no Python twin
        if kind == "f" and (float(value) == value or value != value):
            return float(value)
        raise Unsendable(value, f"a float cannot hold this {value.dtype.name} exactly. Convert it first.")
    return plain


def fields(value: Any, as_previewed: bool) -> Any:
    """The fields of a model or dataclass. `as_previewed` adds the computed fields and aliases that the prompt shows."""
    kind: Any = type(value)
    serializer = getattr(kind, "__pydantic_serializer__", None)
    declared, computed, is_root, has_own_serializer = _layout(kind, as_previewed, serializer)
    if has_own_serializer:  # it may hide a secret, or undo what a validator does
        return kind.__pydantic_serializer__.to_python(
            value, by_alias=None if as_previewed else False, round_trip=not as_previewed, warnings=False
        )
    if is_root:
        return value.root
    found = {}
    for key, name, exclude_if in declared:
        item = getattr(value, name, _UNSET)
        if item is not _UNSET and not (exclude_if and exclude_if(item)):
            found[key] = item
    found |= getattr(value, "__pydantic_extra__", None) or {}
    for key, name in computed:
        found[key] = getattr(value, name)
    return found


@functools.lru_cache(maxsize=256)
def _layout(kind: Any, as_previewed: bool, serializer: object) -> _Layout:
    """Cached, since an input may hold many instances. `serializer` is only a cache key: a rebuild changes it."""
    config = getattr(kind, "model_config", None) or getattr(kind, "__pydantic_config__", {})
    by_alias = as_previewed and config.get("serialize_by_alias", False)
    known = getattr(kind, "__pydantic_fields__", None) or getattr(kind, "model_fields", {})
    is_dataclass = hasattr(kind, "__dataclass_fields__")
    layout = _Layout([], [], getattr(kind, "__pydantic_root_model__", False), _has_own_serializer(kind))
    for name in [field.name for field in sys.modules["dataclasses"].fields(kind)] if is_dataclass else known:
        field = known.get(name)
        if getattr(field, "exclude", None) is not True:
            alias = by_alias and getattr(field, "serialization_alias", None)
            layout.declared.append((alias or name, name, getattr(field, "exclude_if", None)))
    if as_previewed and (decorators := getattr(kind, "__pydantic_decorators__", None)):
        for name, computed in decorators.computed_fields.items():
            layout.computed.append(((by_alias and computed.info.alias) or name, name))
    return layout


def _has_own_serializer(kind: type) -> bool:
    """Whether the model's author wrote a serializer. If not we read attributes: a dump drops a subclass's fields."""
    pending, seen = [vars(kind).get("__pydantic_core_schema__")], set()
    while pending:
        node: Any = pending.pop()
        if type(node) in (dict, list) and id(node) not in seen:
            seen.add(id(node))
            if type(node) is dict and type(serializer := node.get("serialization")) is dict:
                function = getattr(function := serializer.get("function"), "func", function)
                if function and not getattr(function, "__module__", "").startswith(_LIBRARY_SERIALIZERS):
                    return True
            pending += [item for key, item in node.items() if key != "metadata"] if type(node) is dict else node
    return False


def _advice(value: object) -> str:
    if is_a(value, "polars", "LazyFrame"):
        return "Run the query first, with .collect()."
    if hasattr(value, "to_pandas"):
        return "Convert it first, with .to_pandas()."
    if hasattr(value, "read"):
        return "Read it first, and pass the text or bytes."
    if hasattr(value, "__iter__"):
        return "Convert it first, as with list(...) or dict(...)."
    return "Convert it to a string, number, list or dict first."
