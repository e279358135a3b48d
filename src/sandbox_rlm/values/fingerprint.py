"""Tells whether a value has changed, without keeping a copy of it.

Theory of operation. `take` hashes the value's pickle, because pickling is the fastest walk that tells 1 from 1.0 and
True. The pickle is never kept or loaded. It does not show which parts are one object: `[[0], [0]]` and `[[0]] * 2` have
the same fingerprint, yet behave differently at the next assignment. `of_identities` tells those apart.
"""

import _pickle  # the `pickle` module would add a few milliseconds to every start
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from .codec import LEAVES
from .plain import Tagged, is_a
from .refusal import TooLarge

_IMMUTABLE = frozenset({*LEAVES, float, bool, type(None)}) - {bytearray}
_AT_ONCE = 4096


class Fingerprint(NamedTuple):
    length: int
    digest: bytes


def take(value: Any, simplify: Callable[[Any], Any], longest: float, spare_text: bool = False) -> Fingerprint | None:
    """None for a value that cannot be simplified, contains itself, or has a pickle of more than `longest` bytes.

    Pickling leaves a UTF-8 copy inside each string that is not ASCII. `spare_text` avoids that, and is slower.
    """
    digest = _Digest(longest)
    pickler = (_TextSparingPickler if spare_text else _Pickler)(digest, 5)
    pickler.fast = True  # no record of which parts are the same object
    pickler.simplify = simplify
    try:
        pickler.dump(value)
    except MemoryError:
        raise
    except Exception:
        return None
    return Fingerprint(digest.length, digest.hash.digest())


def of_identities(value: Any) -> int:
    """A number that changes if a mutable part of `value` is replaced, even by an equal one.

    `value` must have a fingerprint, which shows that it does not contain itself.
    """
    digest, pending = 0, [iter([value])]
    while pending:
        if parts := list(islice(pending[-1], _AT_ONCE)):
            digest = hash((digest, *map(id, parts)))
            pending.append(_mutable_items(parts))
        else:
            pending.pop()
    return digest


def _mutable_items(parts: list[Any]) -> Iterator[Any]:
    """This loop sees every item of an input after every step, so lists and dicts make no further call."""
    for part in parts:
        kind = type(part)
        for item in part.values() if kind is dict else part if kind is list else _items_of(part):
            if type(item) not in _IMMUTABLE:
                yield item


def _items_of(part: Any) -> Iterable[Any]:
    if isinstance(part, tuple):
        return part
    if is_a(part, "pandas", "DataFrame", "Series"):
        columns = [part] if part.ndim == 1 else [column for _, column in part.items()]
        return chain.from_iterable(column.to_numpy() for column in columns if column.dtype == object)
    return part.flat if is_a(part, "numpy", "ndarray") and part.dtype == object else ()


class _Digest:
    def __init__(self, longest: float) -> None:
        from hashlib import sha256

        self.hash = sha256()
        self.length = 0
        self._longest = longest

    def write(self, data: bytes) -> None:
        self.length += memoryview(data).nbytes
        if self.length > self._longest:
            raise TooLarge(self.length)
        self.hash.update(data)


class _Pickler(_pickle.Pickler):
    simplify: Callable[[Any], Any]

    def reducer_override(self, value: Any) -> Any:
        """Called for everything but strings, numbers and the built-in containers."""
        if value is _Reduced:
            return NotImplemented
        if leaf := LEAVES.get(type(value)):
            return _Reduced, (type(value).__name__, leaf.write(value))
        if type(value) is Tagged:
            return _Reduced, (value.kind, value.of)
        return _Reduced, (self.simplify(value),)


class _TextSparingPickler(_Pickler):
    def persistent_id(self, value: Any) -> int | None:
        return hash(value) if type(value) is str else None


class _Reduced:
    """Stands in the pickle for the class of each value that `reducer_override` has simplified."""
