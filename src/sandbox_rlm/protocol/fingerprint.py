"""Tells whether a value has changed, without keeping a copy of it.

Pickling is the fastest walk that tells 1 from 1.0 and True. The pickle is only hashed, and never loaded.
"""

import _pickle  # the `pickle` module would add a few milliseconds to every start
from collections.abc import Callable
from typing import Any, NamedTuple

from .leaves import LEAVES
from .plain import Tagged
from .refusal import TooLarge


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
