"""Estimates of how large a value is, from a sample of it."""

import itertools
import random
import sys
from typing import Any

from .. import values
from ..protocol import plain
from ..protocol.refusal import Unsendable

_SAMPLE = 1000
_LONG_ENOUGH_TO_SAMPLE = 1_000_000


def is_surely_past(limit: int, value: Any) -> bool:
    """Whether a very long list is too large to send, which would take seconds to find out by writing it."""
    if plain.is_a(value, "array", "array") or type(value) in (list, tuple):
        if len(value) < _LONG_ENOUGH_TO_SAMPLE:
            return False
        try:
            sizes = sorted(len(values.dumps(item, "", 2**16)) for item in random.Random(0).choices(value, k=_SAMPLE))
        except Unsendable:
            return False
        # Without its largest tenth the sample errs on the low side, by six standard deviations or more.
        return sum(sizes[: -_SAMPLE // 10]) / _SAMPLE * len(value) > limit
    return (
        type(value) is dict
        and len(value) < _SAMPLE
        and any(type(item) is not dict and is_surely_past(limit, item) for item in value.values())
    )


def in_memory(value: Any, sample: int = _SAMPLE) -> float:
    """About how many bytes the guest needs for a value that can be sent."""
    if plain.is_table(value):
        usage = value.memory_usage(deep=True)
        return float(usage.sum() if value.ndim == 2 else usage)
    if plain.is_a(value, "numpy", "ndarray"):
        return float(value.nbytes)
    if plain.has_fields(value) and not plain.has_own_form(value):
        value = values.simplify(value)
    if value is None or type(value) is bool or (type(value) is int and -5 <= value <= 256):
        return 0  # Python shares these
    if type(value) is str and not value.isascii():
        value += " "  # a new string, without the UTF-8 copy that Python may keep inside this one
    size: float = sys.getsizeof(value)
    if isinstance(value, (list, tuple, set, frozenset, dict)) and value:
        items = value.values() if isinstance(value, dict) else value
        chosen = list(itertools.islice(items, 0, None, max(len(value) // sample, 1)))
        size += len(value) / len(chosen) * sum(in_memory(item, max(sample // len(chosen), 10)) for item in chosen)
    return size
