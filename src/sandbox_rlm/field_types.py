"""Looks inside the annotation of a signature's field."""

import typing
from collections.abc import Iterator
from typing import Any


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
