"""A numpy array as its class, its type, its shape and its memory."""

import math
from _pickle import PickleBuffer
from typing import Any

from ..protocol.limits import MAX_INPUTS
from . import libraries, objects
from .plain import Tagged, is_a
from .refusal import TooLarge, Unsendable

_MOST_EMPTY_ROWS = 2**20  # they take no room in an array, but do as lists


def write(array: Any) -> Tagged:
    if array.nbytes > MAX_INPUTS:  # before a view is copied
        raise TooLarge(MAX_INPUTS)
    numpy = libraries.load("numpy")
    if is_a(array, "numpy.ma", "MaskedArray"):
        # The default is left out: it may not fit the type, and numpy stores it as soon as the array is printed.
        fill, default = array._fill_value, numpy.ma.masked_all(1, array.dtype).fill_value
        is_default = fill is None or numpy.array_equal(fill, default)
        mask = write(numpy.ma.getmaskarray(array))
        return Tagged(
            "ndarray", ["masked", write(array.data), mask, None if is_default else write(numpy.asarray(fill))]
        )
    if type(array) in (numpy.matrix, numpy.recarray):
        return Tagged("ndarray", [type(array).__name__, write(numpy.asarray(array))])
    if type(array) not in (numpy.ndarray, numpy.memmap):
        advice = "Convert it first, with numpy.asarray(...)."
        raise Unsendable(array, f"a plain array would not behave as this {type(array).__name__} does. {advice}")
    flat, shape = numpy.asarray(array).ravel(), list(array.shape)
    if not array.dtype.hasobject:
        dtype = numpy.lib.format.dtype_to_descr(array.dtype)
        return Tagged("ndarray", ["memory", shape, dtype, PickleBuffer(flat.view("u1"))])
    if names := array.dtype.names:
        return Tagged("ndarray", ["fields", shape, list(names), [write(flat[name]) for name in names]])
    return Tagged("ndarray", ["objects", shape, objects.write(flat.tolist())])


def read(form: list[Any]) -> Any:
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
            items = objects.read(cells)
            flat = numpy.fromiter(items, object, len(items))  # one dimension, even if the items are lists
        case _:
            raise ValueError("an array is malformed")
    array = flat.reshape(shape)
    if not array.size and math.prod(filter(None, array.shape)) > _MOST_EMPTY_ROWS:
        raise ValueError(f"an empty array has the shape {array.shape}")
    return array
