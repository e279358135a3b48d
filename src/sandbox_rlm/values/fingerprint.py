"""Tells whether a value has changed, without keeping a copy of it.

Pickling is the fastest walk that tells 1 from 1.0 and True. The pickle is only hashed, and never loaded.
"""

import _pickle  # the `pickle` module would add a few milliseconds to every start
from collections.abc import Callable, Iterable
from itertools import chain, compress, islice
from typing import Any, NamedTuple

from .codec import LEAVES
from .plain import Tagged, is_a, is_table
from .refusal import TooLarge

_UNCHANGEABLE = frozenset({*LEAVES, float, bool, type(None)}) - {bytearray}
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
    """A number that changes if a changeable part of `value` is replaced, even by an equal one.

    `value` must have a fingerprint, which shows that the walk will end. It takes many parts at a time, so that the
    work on each is done in C.
    """
    digest, pending = 0, [iter([value])]
    while pending:
        if not (parts := list(islice(pending[-1], _AT_ONCE))):
            pending.pop()
        elif kinds := set(map(type, parts)) - _UNCHANGEABLE:
            parts = list(compress(parts, map(kinds.__contains__, map(type, parts))))
            digest = hash((digest, *map(id, parts)))
            pending.append(chain.from_iterable(_contents(parts, kinds)))
    return digest


def _contents(parts: list[Any], kinds: set[type]) -> Iterable[Iterable[Any]]:
    if kinds == {dict}:
        return map(dict.values, parts)
    return parts if kinds <= {list, tuple} else map(_contents_of_one, parts)


def _contents_of_one(part: Any) -> Any:
    if isinstance(part, (dict, list, tuple)):
        return part.values() if isinstance(part, dict) else part
    if is_table(part):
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
    pass
