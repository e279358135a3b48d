"""The host's additions to the value rules: pydantic's text-like leaves, and advice for a DataFrame."""

import ipaddress
from pathlib import PurePath
from typing import Any

import pydantic_core

from .protocol import plain, values
from .protocol.limits import MAX_INPUTS
from .protocol.refusal import Unsendable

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
    if plain.is_a(value, "pandas", "DataFrame"):
        raise Unsendable(
            value,
            "its type is DataFrame. Wrap it in a dspy.SandboxSerializable and set packages=['pandas'] "
            '(docs/files-and-packages.md has one to copy), or pass df.to_dict("records").',
        )
    return plain.simplify(value)


def dumps(value: Any, name: str, limit: int = MAX_INPUTS) -> bytes:
    return values.dumps(value, name, limit, simplify, _write_json)


def _write_json(packed: Any) -> bytes:
    try:
        return pydantic_core.to_json(packed, inf_nan_mode="constants")  # five times as fast as the json module
    except pydantic_core.PydanticSerializationError:
        return values.write_json(packed)  # it stops at 255 levels, and each tagged level counts twice
