"""Makes DSPy's encoder carry values as ours does, and refuse those that it would turn into strings.

Theory of operation. After `import dspy`, DSPy encodes values before we see them. Its `encode` and `decode` are replaced
by those of `Rules`, and call themselves for each item, so every part of a value passes through here. A part that DSPy
would change, such as a table, is written by our codec and travels as JSON text inside one of DSPy's tagged objects.
"""

import datetime as dt
from collections.abc import Callable
from typing import Any, NamedTuple

from ..protocol.limits import MAX_INPUTS
from . import named_tuples
from .codec import CARRIED, Simplify, check_keys, dumps, loads
from .plain import Tagged, is_a
from .refusal import Unsendable

_OURS = "sandbox_rlm"
_NAMED_TUPLE = "sandbox_rlm.namedtuple"


class Rules(NamedTuple):
    tag: str  # the key that marks DSPy's tagged objects
    is_dspys: Callable[[Any], bool]  # whether a value is of one of DSPy's types, which are left to it
    simplify: Simplify

    def encode(self, their_encode: Callable[[Any], Any], value: Any) -> Any:
        plain = value
        try:
            while type(plain) not in CARRIED and type(plain) is not Tagged and not self.is_dspys(plain):
                plain = self.simplify(plain)
            if type(plain) in (dict, set, frozenset):
                check_keys(plain, self.simplify)
            if type(plain) is Tagged and plain.kind == "namedtuple":  # its items may be of DSPy's types
                return {self.tag: _NAMED_TUPLE, "of": their_encode(plain.of)}
            if _would_change(plain):
                return {self.tag: _OURS, "json": dumps(plain, limit=MAX_INPUTS, simplify=self.simplify).decode()}
            return their_encode(plain)
        except Unsendable as refusal:
            refusal.inside(value, plain)
            raise

    def decode(self, their_decode: Callable[[Any], Any], data: Any) -> Any:
        kind = data.get(self.tag) if type(data) is dict else None
        if kind == _NAMED_TUPLE:
            return named_tuples.read(their_decode(data["of"]))
        return loads(data["json"]) if kind == _OURS else their_decode(data)


def is_ours(data: object) -> bool:
    """Whether `Rules.encode` wrote this part."""
    return type(data) is dict and len(data) == 2 and type(data.get("json")) is str and _OURS in map(str, data.values())


def _would_change(value: Any) -> bool:
    if isinstance(value, (dt.datetime, dt.time)):
        return bool(value.fold) or is_a(value.tzinfo, "zoneinfo", "ZoneInfo")
    return type(value) in (bytearray, Tagged)
