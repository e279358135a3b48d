"""The single values that JSON has no form for, as a name and plain JSON."""

import datetime as dt
from binascii import a2b_base64, b2a_base64
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

from .plain import is_a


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
