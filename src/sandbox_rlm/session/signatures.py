"""Tools' signatures: what the guest is told of them, and how its arguments are fitted to them."""

import contextlib
import inspect
import typing
from collections.abc import Iterable
from inspect import Parameter
from types import GenericAlias, SimpleNamespace
from typing import Any

import dspy

from .. import dspy_internals, field_types, keys, values
from ..dspy_internals import Tool
from ..protocol.refusal import Unsendable
from ..tool_arguments import PythonValuesTool

_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)
_LONGEST_DEFAULT = 200


def describe(name: str, tool: Tool) -> dict[str, Any]:
    signature = _signature(tool)
    return {
        "name": name,
        "doc": inspect.getdoc(dspy_internals.wrapped_function(tool) or tool),
        "parameters": [
            [parameter.name, parameter.kind.name, _default(parameter), _hint(parameter.annotation)]
            for parameter in signature.parameters.values()
        ],
        "returns": _hint(signature.return_annotation),
    }


def call(tool: Tool, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Call `tool`, even if it shows positional parameters and takes keywords only, as DSPy's wrappers do."""
    if field_types.holds_array([args, kwargs]):
        args, kwargs = _with_lists_where_asked(tool, args, kwargs)
    function = dspy_internals.wrapped_function(tool)
    run = PythonValuesTool(tool) if isinstance(tool, dspy.Tool) else tool
    if not args or not (function or _takes_keywords_only(tool)):
        return run(*args, **kwargs)
    signature = _signature(tool)
    signature.bind_partial(*args, **kwargs)  # for its errors
    filled = list(signature.parameters.values())[: len(args)]
    if all(parameter.kind is Parameter.POSITIONAL_OR_KEYWORD for parameter in filled):
        return run(**{parameter.name: value for parameter, value in zip(filled, args, strict=True)}, **kwargs)
    return (function or tool)(*args, **kwargs)  # `*args` and `/` have no names to go by


def _with_lists_where_asked(tool: Tool, args: list[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    if dspy_internals.declared_arguments(tool) is not None:  # an MCP server takes only JSON
        return field_types.with_lists_where_asked(args, str), field_types.with_lists_where_asked(kwargs, str)
    signature = _signature(tool)
    bound = signature.bind_partial(*args, **kwargs)
    for name, value in bound.arguments.items():
        parameter = signature.parameters[name]
        wanted = _resolved(parameter.annotation, tool)
        if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            wanted = GenericAlias(Iterable, wanted)
        bound.arguments[name] = field_types.with_lists_where_asked(value, wanted)
    by_name = bound.arguments | bound.kwargs
    return list(bound.args[: len(args)]), {name: by_name[name] for name in kwargs}


def _resolved(annotation: Any, tool: Tool) -> Any:
    """An annotation may be text. One that names what only a type checker imports asks for nothing."""
    function = inspect.unwrap(dspy_internals.wrapped_function(tool) or tool)
    names = getattr(function, "__globals__", None) or getattr(inspect.getmodule(function), "__dict__", {})
    with contextlib.suppress(Exception):
        if annotation is not Parameter.empty:
            return typing.get_type_hints(SimpleNamespace(__annotations__={"it": annotation}), names)["it"]
    return Any


def _takes_keywords_only(tool: Tool) -> bool:
    code = getattr(tool, "__code__", None)
    return code is not None and not code.co_argcount and not code.co_flags & inspect.CO_VARARGS


def _signature(tool: Tool) -> inspect.Signature:
    try:
        return inspect.signature(dspy_internals.wrapped_function(tool) or tool)
    except (TypeError, ValueError):
        return _ANY_ARGUMENTS


def _default(parameter: Parameter) -> str | None:
    """Only for show, as the host fills defaults in. Empty for one that the guest should not or cannot see."""
    default = parameter.default
    if default is Parameter.empty:
        return None
    is_number = default is None or isinstance(default, (int, float))
    is_harmless_text = isinstance(default, str) and not keys.may_be_secret(parameter.name, default)
    with contextlib.suppress(Unsendable):
        if is_number or is_harmless_text or (isinstance(default, (tuple, list, dict)) and not default):
            return values.dumps(default, parameter.name, _LONGEST_DEFAULT).decode()
    return ""


def _hint(annotation: Any) -> str | None:
    if annotation is Parameter.empty:
        return None
    return annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
