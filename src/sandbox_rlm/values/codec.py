"""Writes a value as JSON and reads it back, exactly.

Theory of operation. What JSON cannot say is written `{"$sandbox": kind, "of": ...}`, and so is a dict that has that
key. Writing has two passes. `Packer` walks the value: it asks a `simplify` function about each type that it does not
know, adds the tags, and stops at the limits on depth and size. A JSON library then writes the result.

Reading is one call of the JSON library, with `READERS` for the tags. The host reads what the guest wrote, so a reader
only ever builds data: it evaluates nothing, and imports nothing that the text names.
"""

import datetime as dt
import json
import re
from _pickle import PickleBuffer  # the `pickle` module would add a few milliseconds to every start
from binascii import a2b_base64, b2a_base64
from collections.abc import Callable, Collection, Iterable
from decimal import Decimal
from itertools import chain
from typing import Any, NamedTuple
from uuid import UUID

from ..protocol.limits import MAX_DEPTH, MAX_INPUTS, MAX_MESSAGE
from ..protocol.stream import ProtocolError
from . import named_tuples
from .plain import Tagged, is_a, simplify
from .refusal import TooDeep, TooLarge, Unsendable

Simplify = Callable[[Any], Any]

TAG = "$sandbox"


# The single values that JSON has no form for.


class Leaf(NamedTuple):
    write: Callable[[Any], Any]
    read: Callable[[Any], Any]


def _base64(data: bytes) -> str:
    return b2a_base64(data, newline=False).decode()


def _write_clock(value: dt.datetime | dt.time) -> list[Any]:
    zone = getattr(value.tzinfo, "key", None) if is_a(value.tzinfo, "zoneinfo", "ZoneInfo") else None
    offset = value.utcoffset()
    microseconds = None if offset is None else offset // dt.timedelta(microseconds=1)
    return [value.replace(tzinfo=None).isoformat(), value.fold, microseconds, zone]


def _read_clock(kind: type[dt.datetime] | type[dt.time], text: str, fold: int, offset: int | None, zone: Any) -> Any:
    fixed = None if offset is None else dt.timezone(dt.timedelta(microseconds=offset))
    value = kind.fromisoformat(text).replace(fold=fold, tzinfo=fixed)
    if zone is None:
        return value
    from zoneinfo import ZoneInfo

    try:
        named = value.replace(tzinfo=ZoneInfo(zone))
    except (KeyError, OSError):
        return value
    # This side's zone database may be missing or differ. The instant matters more than the name.
    return named if named.utcoffset() == value.utcoffset() else value


LEAVES: dict[type, Leaf] = {
    # Hexadecimal is read in linear time, so Python sets no limit on its length.
    int: Leaf(hex, lambda text: int(text, 16)),
    # Only strings with surrogates, which UTF-8 cannot hold and JSON's escapes would join into pairs.
    str: Leaf(
        lambda text: _base64(text.encode(errors="surrogatepass")),
        lambda text: a2b_base64(text).decode(errors="surrogatepass"),
    ),
    bytes: Leaf(_base64, a2b_base64),
    bytearray: Leaf(_base64, lambda text: bytearray(a2b_base64(text))),
    dt.datetime: Leaf(_write_clock, lambda parts: _read_clock(dt.datetime, *parts)),
    dt.time: Leaf(_write_clock, lambda parts: _read_clock(dt.time, *parts)),
    dt.date: Leaf(dt.date.isoformat, dt.date.fromisoformat),
    dt.timedelta: Leaf(lambda span: [span.days, span.seconds, span.microseconds], lambda parts: dt.timedelta(*parts)),
    Decimal: Leaf(str, Decimal),
    UUID: Leaf(str, UUID),
}


# Writing.

_CONTAINERS = frozenset({list, dict, tuple, set, frozenset})
_LITERALS = frozenset({float, bool, type(None)})
CARRIED = _CONTAINERS | _LITERALS | LEAVES.keys()
_LONGEST_PLAIN_INT = 63  # bits
_PACKABLE = CARRIED | {Tagged, PickleBuffer}  # an array's memory is a PickleBuffer, which arrives as a bytearray
BINARY = frozenset({bytes, bytearray, PickleBuffer})
LARGE_PART = 4096  # bytes

_has_surrogate = re.compile("[\ud800-\udfff]").search
_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"))


def write_json(packed: Any) -> bytes:
    return _ENCODER.encode(packed).encode()


def dumps(
    value: Any,
    name: str = "the value",
    limit: int = MAX_MESSAGE,
    simplify: Simplify = simplify,
    write_json: Callable[[Any], bytes] = write_json,
) -> bytes:
    """`value` as UTF-8 JSON. Raises `Unsendable`, which calls the value `name`."""
    try:
        encoded = write_json(Packer(limit, simplify).pack(value, 0))
        if len(encoded) > limit:
            raise TooLarge(limit)
    except Unsendable as refusal:
        refusal.name = name
        raise
    return encoded


def dumps_all(named: Iterable[tuple[str, Any]]) -> bytes:
    """Several values as one array, each under its own name in errors."""
    parts, room = [], MAX_MESSAGE
    for name, value in named:
        parts.append(dumps(value, name))
        room -= len(parts[-1]) + 1
        if room < 0:
            raise TooLarge(MAX_MESSAGE, name)
    return b"[%b]" % b",".join(parts)


def check_keys(container: Collection[Any], simplify: Simplify) -> None:
    """Refuse a dict or set whose keys would merge, or stop being hashable, once they are plain."""
    if _CONTAINERS.isdisjoint(kinds := set(map(type, container))) and kinds <= CARRIED:
        return
    try:
        intact = len(set(loads(dumps(list(container), limit=MAX_INPUTS, simplify=simplify)))) == len(container)
    except TypeError:
        intact = False
    if not intact:
        names = ", ".join(sorted(kind.__name__ for kind in kinds))
        raise Unsendable(container, f"its keys ({names}) have no distinct, hashable plain form. Use strings or tuples.")


class Packer:
    """Checks a value and tags what needs it. Parts that are already JSON are passed on uncopied."""

    def __init__(self, limit: int, simplify: Simplify, keeps_large_bytes: bool = False) -> None:
        """With `keeps_large_bytes`, long binary data is not turned into base64: the caller sends it as it is."""
        self._limit = limit
        self._keeps_large_bytes = keeps_large_bytes
        self._simplify = simplify
        self._size = 0  # a lower bound on the length of the JSON so far
        # A part that is shared many times over is walked once, so that `[big] * 10**9` is refused quickly.
        self._large: dict[tuple[int, int], tuple[Any, Any, int]] = {}

    def large_parts(self) -> dict[int, int]:
        """For each large part of what `pack` returned: its id, and a lower bound on its size."""
        return {id(packed): size for _, packed, size in self._large.values()}

    def pack(self, value: Any, depth: int) -> Any:
        before = self._size
        if self._large and (known := self._large.get((id(value), depth))):
            _, packed, size = known
            self._size += size
        else:
            plain = value
            try:
                while type(plain) not in _PACKABLE:
                    plain = self._simplify(plain)
                if type(plain) in _CONTAINERS:
                    packed = self._container(plain, depth + 1)
                elif type(plain) is Tagged:
                    packed = {TAG: plain.kind, "of": self.pack(plain.of, depth + 1)}
                else:
                    packed = self._leaf(plain)
            except Unsendable as refusal:
                refusal.inside(value, plain)
                raise
            if self._size - before > LARGE_PART:
                self._large[id(value), depth] = value, packed, self._size - before
        if self._size > self._limit:
            raise TooLarge(self._limit)
        return packed

    def _leaf(self, value: Any) -> Any:
        kind = type(value)
        if kind is str or kind is int or kind in BINARY:
            size = len(value) if kind is str else value.bit_length() // 4 if kind is int else memoryview(value).nbytes
            self._size += size
            if self._size > self._limit:
                raise TooLarge(self._limit)
            if self._keeps_large_bytes and kind in BINARY and size > LARGE_PART:
                return value
            kind = bytearray if kind is PickleBuffer else kind
        if (
            kind in _LITERALS
            or (kind is int and value.bit_length() <= _LONGEST_PLAIN_INT)
            or (kind is str and _is_text(value))
        ):
            return value
        self._size += len(TAG)
        return {TAG: kind.__name__, "of": LEAVES[kind].write(value)}

    def _container(self, value: Any, depth: int) -> Any:
        """Nearly all of a large input passes through here, so the common cases make no further call."""
        if depth > MAX_DEPTH:
            raise TooDeep(value)
        kind, items, size = type(value), value, 2 * len(value)
        is_json = kind is list
        if kind is dict:
            try:
                keys = "".join(value)
                is_json, size = TAG not in value and (keys.isascii() or _is_text(keys)), size + len(keys)
            except TypeError:
                pass
            items = value.values() if is_json else list(chain.from_iterable(value.items()))
        if size > self._limit:
            raise TooLarge(self._limit)
        copy = None
        for index, item in enumerate(items):
            item_kind = type(item)
            if item_kind is str and item.isascii() and (length := len(item)) <= LARGE_PART:
                size += length
            elif not (item_kind in _LITERALS or (item_kind is int and item.bit_length() <= _LONGEST_PLAIN_INT)):
                packed = self.pack(item, depth)
                if packed is not item:
                    copy = copy or list(items)
                    copy[index] = packed
        self._size += size
        if is_json:
            return value if copy is None else copy if kind is list else dict(zip(value, copy, strict=True))
        if kind is not tuple:
            check_keys(value, self._simplify)
        return {TAG: kind.__name__, "of": copy or list(items)}


def _is_text(text: str) -> bool:
    return text.isascii() or not _has_surrogate(text)


# Reading.


def loads(text: str | bytes) -> Any:
    """Raises `Unsendable` for a value that this side cannot make, and `ProtocolError` for a malformed one."""
    try:
        text = text if isinstance(text, str) else text.decode()
        return (_TAGGED if TAG in text else _UNTAGGED).decode(text)
    except Unsendable:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError, RecursionError) as error:
        raise ProtocolError(f"a malformed value ({type(error).__name__})") from None


def _untag(node: dict[str, Any]) -> Any:
    return READERS[node[TAG]](node["of"]) if TAG in node else node


# For each kind of tag, the function that makes the value from its "of". Tables and DSPy's types add theirs.
READERS: dict[str, Callable[[Any], Any]] = {
    **{kind.__name__: leaf.read for kind, leaf in LEAVES.items()},
    **{kind.__name__: kind for kind in (tuple, set, frozenset)},
    "namedtuple": named_tuples.read,
    "path": str,  # of a file in the guest, which makes it a Path
    "dict": lambda flat: dict(zip(flat[::2], flat[1::2], strict=True)),
}
# `float` makes each NaN its own object, so a set keeps all of them.
_UNTAGGED = json.JSONDecoder(parse_constant=float)
_TAGGED = json.JSONDecoder(parse_constant=float, object_hook=_untag)
