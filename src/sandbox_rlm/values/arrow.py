"""An Arrow array as its type, its length, its own buffers and its children.

Theory of operation. Arrow's own file format can hold compressed data, arrays of any length that take no room, and
extension types that run code as they are read. This form has no way to say any of those.

A type is written as the name of the pyarrow function that makes it, and that function's plain arguments. The reader
takes the rest of the type from the children, which it has already read and checked, so the two cannot disagree. Every
array takes at least a bit for each item, with padding if need be, so none is much longer than its message.
"""

import importlib
import re
from _pickle import PickleBuffer
from typing import Any

from ..protocol.limits import MAX_INPUTS
from . import libraries
from .refusal import TooLarge

# An offset or a name in the zone database. pandas would open any file that follows "dateutil/".
_ZONE = re.compile(r"[+-]\d\d:\d\d|(?!dateutil)[A-Za-z][\w+-]*(/[\w+-]+)*")
# A view's buffers hold all of the array that it is a slice of, so a view crosses as a copy with this type.
_VIEWS = {"string_view": "large_string", "binary_view": "large_binary"}
# For each class of type that has parameters: the function that makes one, and the attributes that are its arguments.
_MAKERS = {
    "TimestampType": ("timestamp", "unit", "tz"),
    "FixedSizeBinaryType": ("binary", "byte_width"),
    **{f"Decimal{bits}Type": (f"decimal{bits}", "precision", "scale") for bits in (32, 64, 128, 256)},
    "ListType": ("list_",),
    "FixedSizeListType": ("list_", "list_size"),
    "LargeListType": ("large_list",),
    "ListViewType": ("list_view",),
    "LargeListViewType": ("large_list_view",),
    "StructType": ("struct",),
    "MapType": ("map_", "keys_sorted"),
    "SparseUnionType": ("sparse_union", "type_codes"),
    "DenseUnionType": ("dense_union", "type_codes"),
    "DictionaryType": ("dictionary", "ordered"),
    "RunEndEncodedType": ("run_end_encoded",),
    # The extension types that Arrow defines, and the two that pandas writes to Parquet.
    "UuidType": ("uuid",),
    "Bool8Type": ("bool8",),
    "JsonType": ("json_",),
    "OpaqueType": ("opaque", "type_name", "vendor_name"),
    "FixedShapeTensorType": ("fixed_shape_tensor", "shape", "dim_names", "permutation"),
    "ArrowPeriodType": ("period", "freq"),
    "ArrowIntervalType": ("interval", "closed"),
}


def write(array: Any) -> dict[str, Any]:
    """`array` may be chunked. Raises `ValueError` for an extension type of some other library's."""
    pa = libraries.load("pyarrow")
    kind = array.type
    chunks = array.chunks if isinstance(array, pa.ChunkedArray) else [array]
    maker, *attributes = _MAKERS.get(type(kind).__name__, [str(kind)])
    form = {"type": [maker, *(getattr(kind, name) for name in attributes)], "length": len(array)}
    buffers, fields = [], []
    if isinstance(kind, pa.BaseExtensionType):
        if type(kind).__name__ not in _MAKERS:
            raise ValueError(f"its type is {kind}")
        children = [pa.chunked_array([chunk.storage for chunk in chunks], kind.storage_type)]
    elif maker in _VIEWS:
        children = [array.cast(_VIEWS[maker])]
    else:
        # This copies, so the buffers hold nothing of a larger array that this one is a slice of.
        array = pa.concat_arrays(chunks or [pa.nulls(0, kind)])
        children = _children(pa, array)
        if not pa.types.is_dictionary(kind):
            buffers = array.buffers()[: kind.num_buffers]
            fields = [write_field(kind.field(position)) for position in range(kind.num_fields)]
    if maker == "timestamp":
        _check_zone(kind.tz)
    form["fields"], form["children"] = fields, [write(child) for child in children]
    form["buffers"] = [None if each is None else PickleBuffer(memoryview(each).toreadonly()) for each in buffers]
    if (shortfall := (len(array) + 7) // 8 - _size(form)) > MAX_INPUTS:
        raise TooLarge(MAX_INPUTS)
    return form | {"padding": bytes(shortfall)} if shortfall > 0 else form


def write_field(field: Any) -> list[Any]:
    """All of a field but its type, which the reader takes from the field's array."""
    return [field.name, field.nullable, *([field.metadata] if field.metadata else [])]


def read_field(form: list[Any], array: Any) -> Any:
    name, *details = form
    return libraries.load("pyarrow").field(name, array.type, *details)


def _children(pa: Any, array: Any) -> list[Any]:
    if pa.types.is_dictionary(array.type):
        return [array.indices, array.dictionary]
    if pa.types.is_run_end_encoded(array.type):
        return [array.run_ends, array.values]
    if pa.types.is_struct(array.type) or pa.types.is_union(array.type):
        return [array.field(position) for position in range(array.type.num_fields)]
    return [array.values] if array.type.num_fields else []


def _size(form: dict[str, Any]) -> int:
    own = sum(memoryview(each).nbytes for each in (*form["buffers"], form.get("padding")) if each is not None)
    return own + sum(map(_size, form["children"]))


def read(form: dict[str, Any]) -> Any:
    """The form may be forged. Some malformed arrays make Arrow abort the process, so those are refused first."""
    pa = libraries.load("pyarrow")
    length, children = form["length"], [read(child) for child in form["children"]]
    if not 0 <= length <= 8 * _size(form):
        raise ValueError("an array is longer than its data")
    fields = [read_field(field, child) for field, child in zip(form["fields"], children, strict=False)]
    # Only the first buffer, which marks the missing values, can be absent. Arrow checks the size of an empty one.
    buffers = [pa.py_buffer(buffer or b"") if buffer or at else None for at, buffer in enumerate(form["buffers"])]
    match form["type"], children:
        case ["null"], []:
            array = pa.nulls(length)
        case [str(name)], [copy] if _VIEWS.get(name) == str(copy.type):
            array = copy.cast(_function(pa, name)())
        case ["dictionary", bool(ordered)], [indices, values]:
            array = pa.DictionaryArray.from_arrays(indices, values, ordered=ordered)
        case described, [storage] if not fields and not isinstance(storage, pa.ExtensionArray):
            array = pa.ExtensionArray.from_storage(_extension_type(pa, described, storage.type), storage)
        case described, _:
            kind = _type(pa, described, fields)
            if pa.types.is_struct(kind) and any(len(child) != length for child in children):
                raise ValueError("a struct's field has another length")
            if pa.types.is_map(kind) and (children[0].null_count or children[0].field(0).null_count):
                raise ValueError("a map has a missing key")
            if pa.types.is_union(kind):
                buffers[0] = None  # a union has no missing values of its own
            array = pa.Array.from_buffers(kind, length, buffers, children=children or None)
    array.validate(full=True)
    if len(array) != length:
        raise ValueError("an array's length is wrong")
    return array


def _type(pa: Any, described: list[Any], fields: list[Any]) -> Any:
    match described, fields:
        case ["struct"], _:
            return pa.struct(fields)
        case ["sparse_union" | "dense_union" as maker, list(codes)], _ if all(0 <= code < 128 for code in codes):
            return _function(pa, maker)(fields, codes)
        case ["list_" | "large_list" | "list_view" | "large_list_view" as maker, *size], [item]:
            return _function(pa, maker)(item, *size)
        case ["run_end_encoded"], [ends, values]:
            return pa.run_end_encoded(ends.type, values.type)
        case ["map_", bool(keys_sorted)], [entries] if pa.types.is_struct(entries.type):
            key, item = entries.type
            return pa.map_(key, item, keys_sorted)
        case ["timestamp", unit, zone], []:
            _check_zone(zone)
            return pa.timestamp(unit, zone)
        case ["binary", int(width)], [] if width >= 0:
            return pa.binary(width)
        case ["decimal32" | "decimal64" | "decimal128" | "decimal256" as maker, precision, scale], []:
            return _function(pa, maker)(precision, scale)
        case ["month_day_nano_interval"], []:  # older versions have no alias for it
            return pa.month_day_nano_interval()
        case [str(alias)], [] if alias not in _VIEWS:
            return pa.type_for_alias(alias)
    raise ValueError(f"there is no type {described!r:.80}")


def _extension_type(pa: Any, described: list[Any], storage: Any) -> Any:
    match described:
        case ["uuid" | "bool8" as maker]:
            return _function(pa, maker)()
        case ["json_"]:
            return _function(pa, "json_")(storage)
        case ["opaque", str(name), str(vendor)]:
            return _function(pa, "opaque")(storage, name, vendor)
        case ["fixed_shape_tensor", shape, names, permutation]:
            return pa.fixed_shape_tensor(storage.value_type, shape, names, permutation)
        case ["period" | "interval" as name, str(detail)]:
            libraries.load("pandas")
            types = importlib.import_module("pandas.core.arrays.arrow.extension_types")
            return (
                types.ArrowPeriodType(detail) if name == "period" else types.ArrowIntervalType(storage[0].type, detail)
            )
    raise ValueError(f"there is no type {described!r:.80}")


def _function(pa: Any, name: str) -> Any:
    if not hasattr(pa, name):
        raise ImportError(f"its pyarrow, {pa.__version__}, has no type {name}. Upgrade it, or cast the column.")
    return getattr(pa, name)


def _check_zone(zone: str | None) -> None:
    if zone is not None and not _ZONE.fullmatch(zone):
        raise ValueError(f"its time zone, {zone:.80}, is neither an offset nor a name such as Europe/Berlin")
