"""A numpy array as its type, its shape and its memory."""

from _pickle import PickleBuffer
from typing import Any

from . import libraries
from .limits import MAX_INPUTS
from .plain import Tagged, is_a
from .refusal import TooLarge


def write(array: Any) -> Tagged:
    if array.nbytes > MAX_INPUTS:  # before a view is copied
        raise TooLarge(MAX_INPUTS)
    numpy = libraries.load("numpy")
    form: dict[str, Any] = {"shape": list(array.shape), "mask": None}
    if is_a(array, "numpy.ma", "MaskedArray"):
        form["mask"] = write(numpy.ma.getmaskarray(array))
    flat = numpy.asarray(array).ravel()
    if array.dtype.hasobject:
        return Tagged("ndarray", form | {"items": flat.tolist()})
    dtype = numpy.lib.format.dtype_to_descr(array.dtype)
    return Tagged("ndarray", form | {"dtype": dtype, "memory": PickleBuffer(flat.view("u1"))})


def read(form: dict[str, Any]) -> Any:
    numpy = libraries.load("numpy")
    if "items" in form:
        flat = of_objects(form["items"])
    else:  # numpy refuses to read pointers from a buffer
        flat = numpy.frombuffer(form["memory"], numpy.lib.format.descr_to_dtype(form["dtype"]))
    array = flat.reshape(form["shape"])
    return array if form["mask"] is None else numpy.ma.array(array, mask=form["mask"])


def of_objects(items: list[Any]) -> Any:
    """One dimension, even if the items are lists."""
    return libraries.load("numpy").fromiter(items, object, len(items))
