"""Values that must cross unchanged, and a comparison that tells 1 from 1.0 and True."""

import datetime as dt
import decimal
import uuid
import zoneinfo

UNCHANGED = [
    *(None, True, 0, 1, 1.0, -0.0, 0.1, float("inf"), float("-inf"), float("nan"), 2**70 + 1, -(7**6000)),
    *("", "é€😀\u2028\0\r\n\t", "\ud800", "\ud83d\ude00", b"", bytes(range(256)), bytearray(b"a")),
    *([], {}, (), (1, (2, [3])), set(), {1, "a", (2, 3)}, frozenset({1})),
    *({1: "a", "1": "b", None: 0, (1, 2): {}, 2.5: True}, {"b": 1, "a": 2}, {"\udc80": 1}),
    *({"$sandbox": "bytes", "of": "QQ=="}, {"__dspy__": "tuple", "items": []}, "$sandbox"),
    *(dt.date(1, 2, 3), dt.time(1, 2, 3, 4), dt.timedelta(-1, 2, 3), dt.datetime(2026, 1, 2, 3, 4, 5, 6)),
    dt.datetime(2026, 1, 2, tzinfo=dt.timezone(dt.timedelta(hours=5, minutes=30))),
    *(decimal.Decimal("1.10"), decimal.Decimal("-Infinity"), uuid.UUID(int=5)),
]
AMBIGUOUS_HOUR = dt.datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Berlin"))


def exactly(value):
    """A form of `value` that is equal to another's only if the types, order and signs are too."""
    if isinstance(value, dict):
        return type(value), [(exactly(key), exactly(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value), [exactly(item) for item in value]
    if isinstance(value, (set, frozenset)):
        return type(value), sorted(repr(exactly(item)) for item in value)
    return type(value), hex(value) if type(value) is int else ascii(value)


def nested(depth):
    value = 0
    for _ in range(depth):
        value = [value]
    return value
