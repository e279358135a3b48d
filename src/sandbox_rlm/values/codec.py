"""Values as JSON, exactly. What JSON cannot say is written `{"$sandbox": kind, "of": ...}`."""

import json
import re
from _pickle import PickleBuffer  # the `pickle` module would add a few milliseconds to every start
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import chain
from typing import Any

from ..protocol.limits import MAX_DEPTH, MAX_INPUTS, MAX_MESSAGE
from ..protocol.stream import ProtocolError
from . import named_tuples
from .leaves import LEAVES
from .plain import Tagged, simplify
from .refusal import TooDeep, TooLarge, Unsendable

Simplify = Callable[[Any], Any]

TAG = "$sandbox"
_CONTAINERS = frozenset({list, dict, tuple, set, frozenset})
_LITERALS = frozenset({float, bool, type(None)})
CARRIED = _CONTAINERS | _LITERALS | LEAVES.keys()
_LONGEST_PLAIN_INT = 63  # bits
_PACKABLE = CARRIED | {Tagged, PickleBuffer}  # a tagged form lends its memory as a buffer, which arrives as a bytearray
BINARY = frozenset({bytes, bytearray, PickleBuffer})
LARGE_PART = 4096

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


def loads(text: str | bytes) -> Any:
    try:
        text = text if isinstance(text, str) else text.decode()
        return (_TAGGED if TAG in text else _UNTAGGED).decode(text)
    except Unsendable:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError, RecursionError) as error:
        raise ProtocolError(f"a malformed value ({type(error).__name__})") from None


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
        self._limit = limit
        self._keeps_large_bytes = keeps_large_bytes
        self._simplify = simplify
        self._size = 0  # never more than the JSON will take
        # A part that is shared many times over is walked once, so that `[big] * 10**9` is refused quickly.
        self._large: dict[tuple[int, int], tuple[Any, Any, int]] = {}

    def large_parts(self) -> dict[int, int]:
        """The least size of each large part of what `pack` gave, by its id."""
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


def _untag(node: dict[str, Any]) -> Any:
    return READERS[node[TAG]](node["of"]) if TAG in node else node


def _read_with_libraries(kind: str, of: Any) -> Any:
    from . import tables

    return tables.read(kind, of)


_LIBRARY_KINDS = ("DataFrame", "Series", "Index", "ExtensionArray", "column", "ndarray", "scalar")
READERS: dict[str, Callable[[Any], Any]] = {
    **{kind: partial(_read_with_libraries, kind) for kind in _LIBRARY_KINDS},
    **{kind.__name__: leaf.read for kind, leaf in LEAVES.items()},
    **{kind.__name__: kind for kind in (tuple, set, frozenset)},
    "namedtuple": named_tuples.read,
    "path": str,  # of a file in the guest, which makes it a Path
    "dict": lambda flat: dict(zip(flat[::2], flat[1::2], strict=True)),
}
# `float` makes each NaN its own object, so a set keeps all of them.
_UNTAGGED = json.JSONDecoder(parse_constant=float)
_TAGGED = json.JSONDecoder(parse_constant=float, object_hook=_untag)
