"""A named tuple as its class's name, its fields' names and its items.

The reader makes a class with those names. `collections.namedtuple` would do that by evaluating text with the names in
it, and the host evaluates nothing that comes from the guest.
"""

import re
import weakref
from collections.abc import Iterable
from operator import itemgetter
from typing import Any, ClassVar

_OUR_PACKAGE = __name__.partition(".")[0] + "."
_classes: "weakref.WeakValueDictionary[tuple[str, ...], type[_Named]]" = weakref.WeakValueDictionary()


def is_one(value: object) -> bool:
    """Whether it crosses with its names. Our own, such as a folder's entries, do not: their readers know the fields."""
    if not isinstance(value, tuple) or type(fields := getattr(type(value), "_fields", None)) is not tuple:
        return False
    is_our_record = type(value).__module__.startswith(_OUR_PACKAGE) and not isinstance(value, _Named)
    return not is_our_record and len(fields) == len(value) and all(map(_is_field_name, fields))


def write(value: Any) -> list[Any]:
    return [type(value).__name__, list(value._fields), list(value)]


def read(form: list[Any]) -> tuple[Any, ...]:
    name, fields, items = form
    if (kind := _classes.get(key := (name, *fields))) is None:
        if not all(map(_is_field_name, fields)):
            raise ValueError("a named tuple is malformed")
        getters = {field: property(itemgetter(position)) for position, field in enumerate(fields)}
        layout = {"__slots__": (), "__module__": __name__, "_fields": key[1:], "__match_args__": key[1:]}
        kind = _classes[key] = type(name, (_Named,), getters | layout)
    return kind._make(items)


def _is_field_name(name: object) -> bool:
    """As `collections.namedtuple` allows, so that no field can take the place of a method."""
    return isinstance(name, str) and name.isidentifier() and not re.match(r"_(?!\d+$)", name)


class _Named(tuple[Any, ...]):
    __slots__ = ()
    _fields: ClassVar[tuple[str, ...]]

    def __new__(cls, /, *items: Any, **named: Any) -> "_Named":
        rest = cls._fields[len(items) :]
        if named.keys() != set(rest) or len(items) > len(cls._fields):
            raise TypeError(f"{cls.__name__} takes each of these once: {', '.join(cls._fields)}.")
        return super().__new__(cls, (*items, *(named[field] for field in rest)))

    @classmethod
    def _make(cls, items: Iterable[Any]) -> "_Named":
        return cls(*items)

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    def _replace(self, /, **changes: Any) -> "_Named":
        return type(self)(**self._asdict() | changes)

    __replace__ = _replace

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{field}={item!r}' for field, item in self._asdict().items())})"

    def __reduce__(self) -> tuple[Any, ...]:
        return read, (write(self),)
