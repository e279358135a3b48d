"""The host's additions to the value rules: pydantic's text-like leaves, arrays, and models as the prompt shows them."""

import ipaddress
from enum import Enum
from pathlib import PurePath
from typing import Any

import pydantic_core

from ..protocol.limits import MAX_INPUTS
from . import batches, codec, plain
from .refusal import Unsendable

# A fixed list, because pydantic-core would also drain an iterator or an open file.
_TEXT_LEAVES = (
    PurePath,
    pydantic_core.Url,
    pydantic_core.MultiHostUrl,
    ipaddress.IPv4Address,
    ipaddress.IPv6Address,
    ipaddress.IPv4Network,
    ipaddress.IPv6Network,
)


def simplify(value: Any) -> Any:
    if isinstance(value, _TEXT_LEAVES) or plain.is_a(value, "pydantic.networks", "_BaseUrl", "_BaseMultiHostUrl"):
        return pydantic_core.to_jsonable_python(value, fallback=str)
    if plain.is_a(value, "numpy", "ndarray"):  # even one with no dimensions
        return plain.write_table(value)
    if plain.has_fields(value) and not plain.has_own_form(value) and not isinstance(value, Enum):
        return plain.fields(value, as_previewed=True)
    return plain.simplify(value)


def dumps(value: Any, name: str, limit: int = MAX_INPUTS) -> bytes:
    return codec.dumps(value, name, limit, simplify, write_json)


def in_batches(value: Any, name: str) -> batches.Writer:
    """An input or a tool's result. Raises `Unsendable`, which calls the value `name`."""
    try:
        return batches.Writer(value, MAX_INPUTS, simplify, write_json)
    except Unsendable as refusal:
        refusal.name = name
        raise


def write_json(packed: Any) -> bytes:
    try:
        return pydantic_core.to_json(packed, inf_nan_mode="constants")  # five times as fast as the json module
    except pydantic_core.PydanticSerializationError:
        return codec.write_json(packed)  # it stops at 255 levels, and each tagged level counts twice
