"""Lets a `dspy.Tool` take a date, a UUID, bytes, an array and the like.

It checks each argument against a JSON schema, which such a value never fits, and only then reads it as the declared
type. So the schema is checked here, on the value's JSON form, and the tool gets the value itself.
"""

from typing import Any

import dspy
import pydantic_core

from . import field_types


class PythonValuesTool:
    """Stands in for a `dspy.Tool`, which is left as it is."""

    def __init__(self, tool: dspy.Tool) -> None:
        self._tool = tool

    def __call__(self, /, **kwargs: Any) -> Any:
        kwargs = self._with_lists(kwargs)
        return self._ready_for(kwargs)(**kwargs)

    async def acall(self, /, **kwargs: Any) -> Any:
        kwargs = self._with_lists(kwargs)
        return await self._ready_for(kwargs).acall(**kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tool, name)

    def _with_lists(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {name: field_types.with_lists_where_asked(value, self._type_of(name)) for name, value in kwargs.items()}

    def _type_of(self, name: str) -> Any:
        """A tool may describe an argument by a JSON schema alone."""
        declared, schema = (self._tool.arg_types or {}).get(name, Any), (self._tool.args or {}).get(name, {})
        return list if declared is Any and schema.get("type") == "array" else declared

    def _ready_for(self, kwargs: dict[str, Any]) -> Any:
        schemas = self._tool.args or {}
        checked = [name for name, value in kwargs.items() if _fits_only_as_json(name, value, schemas.get(name, {}))]
        if not checked:
            return self._tool
        return self._tool.model_copy(update={"args": schemas | {name: {} for name in checked}})


def _fits_only_as_json(name: str, value: Any, schema: dict[str, Any]) -> bool:
    if schema.get("type") in (None, "Any") or _is_json(value):  # DSPy checks nothing, or rightly
        return False
    import jsonschema  # type: ignore[import-untyped]  # DSPy too puts this slow import off

    try:
        as_json = pydantic_core.to_jsonable_python(value, bytes_mode="base64")
    except (pydantic_core.PydanticSerializationError, TypeError):
        return False
    validator = jsonschema.validators.validator_for(schema)(schema)
    if validator.is_valid(value):
        return False
    if error := jsonschema.exceptions.best_match(validator.iter_errors(as_json)):
        raise ValueError(f"Arg {name} is invalid: {error.message}")
    return True


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_json, value.values()))
    if type(value) is list:
        return all(map(_is_json, value))
    return value is None or type(value) in (str, int, float, bool)
