"""Finds out which inputs the guest does not already have."""

import hashlib
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .. import values
from ..protocol.leaves import LEAVES
from ..protocol.limits import MAX_INPUTS
from ..protocol.refusal import TooLarge, Unsendable

Fingerprint = tuple[int, Any]  # the length of a value's pickle, and something to compare

_LONGEST_PICKLE = 8 * MAX_INPUTS  # it can be several times as long as the JSON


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
        changes, sent, total = Changes({}, {}, {}), self._sent, 0
        for name, value in variables.items():
            known = sent.fingerprints.get(name)
            # One that has grown has changed, so it goes straight to the encoder, which refuses quickly.
            fingerprint = known and _fingerprint(value, longest=known[0])
            if fingerprint and fingerprint == known:
                changes.sizes[name] = sent.sizes[name]
            else:
                encoded = changes.encoded[name] = values.dumps(value, name)
                changes.sizes[name] = len(encoded)
            changes.fingerprints[name] = fingerprint or _fingerprint(value, _LONGEST_PICKLE) or (0, object())
            total += changes.sizes[name]
            if total > MAX_INPUTS:
                raise TooLarge(MAX_INPUTS, name)
        return changes

    def commit(self, changes: Changes) -> None:
        self._sent = changes

    def forget(self) -> None:
        self._sent = Changes({}, {}, {})


def _fingerprint(value: Any, longest: int) -> Fingerprint | None:
    """Equal only for values that would arrive the same. None for one that is too long or too odd to say."""
    if type(value) in (str, bytes):
        return 0, (type(value), value)  # it cannot change, and comparing an object with itself takes no time
    digest = _Digest(longest)
    try:
        _Fingerprinter(digest).dump(value)
    except (Unsendable, ValueError, RecursionError):
        return None
    return digest.length, digest.hash.digest()


class _Digest:
    def __init__(self, longest: int) -> None:
        self.hash = hashlib.sha256()
        self.length = 0
        self._longest = longest

    def write(self, data: bytes) -> None:
        self.length += len(data)
        if self.length > self._longest:
            raise TooLarge(self._longest)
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
