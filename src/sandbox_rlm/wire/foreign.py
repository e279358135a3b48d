"""Holds another library's encoder to our value rules."""

from collections.abc import Callable
from typing import Any

from .refusal import Unsendable
from .values import CARRIED, Simplify, check_keys


def by_our_rules(
    value: Any, encode: Callable[[Any], Any], is_its_own: Callable[[Any], bool], simplify: Simplify
) -> Any:
    """`encode(value)`, with `value` first made plain or refused. `encode` must come back here for each part."""
    plain = value
    try:
        while type(plain) not in CARRIED and not is_its_own(plain):
            plain = simplify(plain)
        if type(plain) in (dict, set, frozenset):
            check_keys(plain, simplify)
        return encode(plain)
    except Unsendable as refusal:
        refusal.inside(value, plain)
        raise
