"""An input or a tool's result as a stream of batches, so that neither side ever holds a large one twice.

Theory of operation. Each record is a letter, a length, a newline and that many bytes. A small value is one record of
JSON. Long text and bytes are one record each, as they are. A large list or dict opens, is filled from records that
hold a run of its small items or else one large item, and closes. Only the host writes this format, so the reader
checks nothing.
"""

import codecs
import itertools
from collections.abc import Callable, Iterator
from typing import IO, Any

from ..protocol.limits import KiB
from . import codec
from .refusal import TooLarge

Part = bytes | memoryview | str  # text is encoded only as it is sent

_VALUE, _TEXT, _BYTES, _BYTEARRAY, _LIST, _DICT, _ITEMS, _KEY, _END = b"V T B A [ { I K .".split()
_BATCH = 256 * KiB
_MOST_ITEMS = 4096


class Writer:
    """Checks and encodes one value. Raises `Unsendable`."""

    def __init__(self, value: Any, limit: int, simplify: codec.Simplify, write_json: Callable[[Any], bytes]) -> None:
        packer = codec.Packer(limit, simplify, keeps_large_bytes=True)
        packed = packer.pack(value, 0)
        self.size = 0
        self._limit, self._write_json = limit, write_json
        self._large = packer.large_parts()
        self._parts: list[Part] = []
        self._add(packed, self._large.get(id(packed), 0))

    def chunks(self) -> Iterator[bytes | memoryview]:
        for part in self._parts:
            yield from _encoded(part) if isinstance(part, str) else [part]

    def _add(self, node: Any, size: int) -> None:
        """`size` is 0 unless the node is one of the large parts."""
        kind = type(node)
        if not size or kind not in (str, list, dict, *codec.BINARY):
            self._record(_VALUE, self._write_json(node))
        elif kind is str:
            self._record(_TEXT, node)
        elif kind in codec.BINARY:
            self._record(_BYTES if kind is bytes else _BYTEARRAY, memoryview(node).cast("B"))
        else:
            self._record(_LIST if kind is list else _DICT)
            if kind is dict and codec.TAG in node:
                self._record(_ITEMS, self._write_json({"kind": node[codec.TAG]}))
                self._record(_KEY, b'"of"')
                self._add(node["of"], size)
            else:
                self._add_items(node, min(max(len(node) * _BATCH // size, 1), _MOST_ITEMS))
            self._record(_END, b"tagged" if kind is dict and codec.TAG in node else b"")

    def _add_items(self, node: Any, at_once: int) -> None:
        """Small items go `at_once` to a record, and each large one is added by itself."""
        is_dict = type(node) is dict
        entries = iter(node.items() if is_dict else node)

        def size_of(entry: Any) -> int:
            return self._large.get(id(entry[1] if is_dict else entry), 0)

        while batch := list(itertools.islice(entries, at_once)):
            are_small = self._large.keys().isdisjoint(map(id, dict(batch).values() if is_dict else batch))
            for size, run in [(0, iter(batch))] if are_small else itertools.groupby(batch, size_of):
                if not size:
                    self._record(_ITEMS, self._write_json(type(node)(run)))
                for entry in run:
                    if is_dict:
                        self._record(_KEY, self._write_json(entry[0]))
                    self._add(entry[1] if is_dict else entry, size)

    def _record(self, kind: bytes, part: Part = b"") -> None:
        length = sum(map(len, _encoded(part))) if isinstance(part, str) and not part.isascii() else len(part)
        self._parts += b"%b%d\n" % (kind, length), part
        self.size += length
        if self.size > self._limit:
            raise TooLarge(self._limit)


def _encoded(text: str) -> Iterator[bytes]:
    for start in range(0, len(text), _BATCH):
        yield text[start : start + _BATCH].encode()


class Reader:
    def __init__(self, file: IO[bytes], expect: Callable[[int], None] = lambda size: None) -> None:
        """`expect` hears how many bytes are about to be read, and may raise `MemoryError`."""
        self.is_ascii = True  # of all the text read so far
        self._file, self._expect = file, expect

    def read(self) -> Any:
        return self._value(*self._header())

    def _header(self) -> tuple[bytes, int]:
        line = self._file.readline()
        return line[:1], int(line[1:])

    def _value(self, kind: bytes, length: int) -> Any:
        if kind == _TEXT:
            return self._text(length)
        if kind in (_LIST, _DICT):
            return self._filled([] if kind == _LIST else {})
        self._expect(length)
        if kind == _BYTEARRAY:
            memory = bytearray(length)
            self._file.readinto(memory)  # type: ignore[attr-defined]
            return memory
        data = self._file.read(length)
        if kind == _BYTES:
            return data
        self.is_ascii &= data.isascii()
        return codec.loads(data)

    def _filled(self, container: Any) -> Any:
        while True:
            kind, length = self._header()
            if kind == _END:
                is_tagged = self._file.read(length)
                return codec.READERS[container["kind"]](container["of"]) if is_tagged else container
            value = self._value(kind, length)
            if kind == _KEY:
                container[value] = self.read()
            elif kind != _ITEMS:
                container.append(value)
            elif type(container) is list:
                container += value
            else:
                container |= value

    def _text(self, length: int) -> str:
        text, decoder = "", codecs.getincrementaldecoder("utf-8")()
        for start in range(0, length, _BATCH):
            self._expect(size := min(_BATCH, length - start))
            # CPython grows the string in place, where a join would need twice the room.
            text += decoder.decode(self._file.read(size))
        self.is_ascii &= text.isascii()
        return text
