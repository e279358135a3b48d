"""Looks inside the annotation of a signature's field or a tool's parameter, and fits values to it."""

import contextlib
import types
import typing
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from ..protocol.limits import MAX_INPUTS
from ..values import codec, foreign, plain

_WRAPPERS = (typing.Annotated, typing.Required, typing.NotRequired)


def parts(annotation: Any) -> Iterator[Any]:
    """The annotation, its arguments and the types of its fields, at any depth."""
    pending, seen = [annotation], set()
    while pending:
        if id(part := pending.pop()) in seen:
            continue
        seen.add(id(part))
        yield part
        if fields := getattr(part, "__pydantic_fields__", None):
            pending += [field.annotation for field in fields.values()]
        else:
            pending += [*typing.get_args(part), *getattr(part, "__annotations__", {}).values()]


def choices(annotation: Any) -> list[Any]:
    """The types that a value in this place may have, without the unions and aliases around them."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return [choice for argument in arguments for choice in choices(argument)]
    if origin in _WRAPPERS:
        return choices(arguments[0])
    if getattr(annotation, "__pydantic_root_model__", False):
        return choices(annotation.model_fields["root"].annotation)
    if aliased := getattr(annotation, "__value__", None) or getattr(annotation, "__supertype__", None):
        return choices(aliased)
    return [Any if annotation is object else annotation]


def choices_inside(outer: list[Any], key: Any) -> list[Any]:
    """The types that the item at `key` may have, in a value of one of the types `outer`. In a `str`, all is text."""
    return [choice for annotation in outer for item in _item_types(annotation, key) for choice in choices(item)]


def _item_types(annotation: Any, key: Any) -> list[Any]:
    kind, arguments = class_of(annotation), typing.get_args(annotation)
    if kind in (Any, str):
        return [kind]
    if fields := _field_types(kind):
        return list(fields.values())[key : key + 1] if type(key) is int else [fields.get(key, Any)]
    if kind is tuple and arguments and ... not in arguments:
        return list(arguments[key : key + 1]) if type(key) is int else []
    if issubclass(kind, Iterable):
        return [(arguments or [Any])[-1 if issubclass(kind, Mapping) else 0]]
    return []


def class_of(annotation: Any) -> Any:
    """`Any` for what names no class, such as a type variable."""
    kind = typing.get_origin(annotation) or annotation
    return kind if isinstance(kind, type) else types.NoneType if kind in (None, typing.Literal) else Any


def _field_types(kind: type) -> dict[str, Any]:
    if fields := getattr(kind, "__pydantic_fields__", None):
        return {key: field.annotation for name, field in fields.items() for key in (name, field.alias or name)}
    with contextlib.suppress(NameError):  # a class whose annotations cannot be read asks for nothing
        if any(hasattr(kind, name) for name in ("__dataclass_fields__", "_fields", "__total__")):
            return typing.get_type_hints(kind)
    return {}


def holds_array(value: Any) -> bool:
    """Whether a value from the guest may hold an array. One that is still in DSPy's encoding counts as one."""
    level = [value]
    while level:
        kinds = set(map(type, level))
        if not kinds <= codec.CARRIED and any(map(plain.is_array, level)):
            return True
        dicts = [node for node in level if type(node) is dict] if dict in kinds else []
        if any(map(foreign.is_ours, dicts)):
            return True
        has_sequences = any(issubclass(kind, (list, tuple)) for kind in kinds)
        sequences = [node for node in level if isinstance(node, (list, tuple))] if has_sequences else []
        level = [*chain.from_iterable(sequences), *chain.from_iterable(map(dict.values, dicts))]
    return False


def with_lists_where_asked(value: Any, annotation: Any) -> Any:
    """`value`, in which each array or index has become a list if the annotation has a list or text in its place.

    pydantic would leave numpy's scalars in the list, and the text of a long array leaves most of it out.
    """
    return _fitted(value, choices(annotation))


def _fitted(value: Any, wanted: list[Any]) -> Any:
    if not wanted or Any in wanted or not holds_array(value):
        return value
    if foreign.is_ours(value):
        return value | {"json": codec.dumps(_fitted(codec.loads(value["json"]), wanted), limit=MAX_INPUTS).decode()}
    if type(value) is dict:
        return {key: _fitted(item, choices_inside(wanted, key)) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [_fitted(item, choices_inside(wanted, position)) for position, item in enumerate(value)]
        return getattr(value, "_make", type(value))(items)
    if any(map(_is_array_type, wanted)) or not any(map(_is_list_or_text, wanted)):
        return value
    if any(map(_is_array_type, choices_inside(wanted, 0))):
        return list(value)
    return codec.loads(codec.dumps(value, "the array", MAX_INPUTS, _without_arrays))


def _is_array_type(annotation: Any) -> bool:
    return class_of(annotation).__module__.partition(".")[0] in ("numpy", "pandas", "pyarrow")


def _is_list_or_text(annotation: Any) -> bool:
    kind = class_of(annotation)
    return issubclass(kind, Iterable) and not issubclass(kind, Mapping) and not hasattr(kind, "__pydantic_fields__")


def _without_arrays(value: Any) -> Any:
    return plain.as_list(value) if plain.is_array(value) else plain.simplify(value)
