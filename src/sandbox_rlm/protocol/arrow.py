"""An Arrow array as its type, its length and its buffers.

Arrow's own file format can hold compressed data, arrays of any length that take no room, and extension types that run
code as they are read. This form has no way to say any of those, so an array is never larger than its message.
"""

import re
from _pickle import PickleBuffer
from typing import Any

from . import libraries

# An offset or a name in the zone database. pandas would open any file that follows "dateutil/".
_ZONE = re.compile(r"[+-]\d\d:\d\d|(?!dateutil)[A-Za-z][\w+-]*(/[\w+-]+)*")
_LISTS = {"ListType": "list_", "LargeListType": "large_list"}
_DECIMALS = {"Decimal128Type": "decimal128", "Decimal256Type": "decimal256"}


def write(array: Any) -> dict[str, Any]:
    """Raises `ValueError` for a type that has no form here."""
    pa = libraries.load("pyarrow")
    # This copies, so the buffers hold nothing of a larger array that this one is a slice of.
    array = pa.concat_arrays((array.chunks or [pa.array([], array.type)]) if hasattr(array, "chunks") else [array])
    kind, name = array.type, type(array.type).__name__
    buffers, children = array.buffers()[: kind.num_buffers], []
    described: list[Any] = [str(kind)]
    if pa.types.is_null(kind):
        buffers = [bytes(len(array))]
    elif name in _LISTS:
        described, children = [_LISTS[name]], [array.values]
    elif name in _DECIMALS:
        described = [_DECIMALS[name], kind.precision, kind.scale]
    elif pa.types.is_struct(kind):
        described, children = ["struct", *(field.name for field in kind)], array.flatten()
    elif pa.types.is_timestamp(kind):
        described = ["timestamp", kind.unit, kind.tz]
    if not _type(pa, described, children).equals(kind):
        raise ValueError(f"its type is {kind}")
    return {
        "type": described,
        "length": len(array),
        "buffers": [None if buffer is None else PickleBuffer(memoryview(buffer).toreadonly()) for buffer in buffers],
        "children": [write(child) for child in children],
    }


def read(form: dict[str, Any]) -> Any:
    pa = libraries.load("pyarrow")
    children = [read(child) for child in form["children"]]
    kind = _type(pa, form["type"], children)
    buffers = [None if buffer is None else pa.py_buffer(buffer) for buffer in form["buffers"]]
    if pa.types.is_null(kind):
        return pa.nulls(len(form["buffers"][0]))
    array = pa.Array.from_buffers(kind, form["length"], buffers, children=children or None)
    array.validate(full=True)
    return array


def _type(pa: Any, described: list[Any], children: list[Any]) -> Any:
    name, *details = described
    if name in _LISTS.values():
        return getattr(pa, name)(children[0].type)
    if name in _DECIMALS.values():
        return getattr(pa, name)(*details)
    if name == "struct" and children:
        return pa.struct([(field, child.type) for field, child in zip(details, children, strict=True)])
    if name == "timestamp" and (details[1] is None or _ZONE.fullmatch(details[1])):
        return pa.timestamp(*details)
    if not re.fullmatch(r"\w+(\[\w+\])?", name) or details or name.endswith("_view"):
        raise ValueError(f"its type is {name:.80}")
    return pa.type_for_alias(name)
