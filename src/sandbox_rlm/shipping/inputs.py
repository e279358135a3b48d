"""Finds out which inputs the guest does not already have."""

import hashlib
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .. import values
from ..wire.leaves import LEAVES
from ..wire.limits import MAX_INPUTS
from ..wire.refusal import TooLarge, Unsendable

Fingerprint = tuple[type, Any]


@dataclass(frozen=True)
class Changes:
    fingerprints: dict[str, Fingerprint]  # of every input
    sizes: dict[str, int]
    encoded: dict[str, bytes]  # the new and the changed

    def take_chunks(self) -> list[bytes]:
        """The encoded values as the parts of one JSON array. They are let go, since the step may run for minutes."""
        chunks = [chunk for value in self.encoded.values() for chunk in (b",", value)]
        self.encoded.update(dict.fromkeys(self.encoded, b""))
        return [b"[", *chunks[1:], b"]"]


class Inputs:
    def __init__(self) -> None:
        self._sent = Changes({}, {}, {})

    def changes(self, variables: Mapping[str, Any]) -> Changes:
        changes = Changes({}, {}, {})
        for name, value in variables.items():
            fingerprint = _fingerprint(value) if name in self._sent.fingerprints else None
            if fingerprint and fingerprint == self._sent.fingerprints[name]:
                changes.sizes[name] = self._sent.sizes[name]
            else:
                encoded = changes.encoded[name] = values.dumps(value, name)
                changes.sizes[name] = len(encoded)
            changes.fingerprints[name] = fingerprint or _fingerprint(value) or (object, object())
            if sum(changes.sizes.values()) > MAX_INPUTS:
                raise TooLarge(MAX_INPUTS, name)
        return changes

    def commit(self, changes: Changes) -> None:
        self._sent = changes


def _fingerprint(value: Any) -> Fingerprint | None:
    """Equal only for values that would arrive the same. None for one that is too odd to say."""
    if type(value) in (str, bytes):
        return type(value), value  # it cannot change, and comparing an object with itself takes no time
    digest = _Digest()
    try:
        _Fingerprinter(digest).dump(value)
    except (Unsendable, ValueError, RecursionError):
        return None
    return pickle.Pickler, digest.hash.digest()


class _Digest:
    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self._room = 4 * MAX_INPUTS  # pickle takes 9 bytes for the float that JSON writes in 3

    def write(self, data: bytes) -> None:
        self._room -= len(data)
        if self._room < 0:
            raise TooLarge(MAX_INPUTS)
        self.hash.update(data)


class _Fingerprinter(pickle.Pickler):
    """The fastest walk that tells 1 from 1.0 and True. The pickle is only hashed, and never loaded."""

    def __init__(self, digest: _Digest) -> None:
        super().__init__(digest, protocol=5)
        self.fast = True  # no record of which parts are the same object

    def reducer_override(self, value: Any) -> Any:
        if value is _Reduced:
            return NotImplemented
        if leaf := LEAVES.get(type(value)):
            return _Reduced, (type(value).__name__, leaf.write(value))
        return _Reduced, (values.simplify(value),)


class _Reduced:
    pass
