"""Turns an interpreter's `tools` into the plain `Tool`s that a session serves, and calls them.

Theory of operation. What DSPy registers is rarely the user's own function. It is a wrapper around a `dspy.Tool`, which
may show positional parameters and take keywords only, and which checks each argument against a JSON schema. So `call`
looks through the wrapper for the real signature, names the arguments, and fits them to the declared types.

A wrapper is known by what it is, and never by its name: a function that was written in DSPy, with the user's function
as its `__wrapped__` and the `dspy.Tool` in its closure.
"""

import contextlib
import contextvars
import functools
import inspect
import threading
import traceback
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from inspect import Parameter
from types import GenericAlias, SimpleNamespace
from typing import Any

import dspy
import pydantic_core

from .. import keys
from ..fields import annotations
from ..session import Tool, async_tools
from ..values import host
from ..values.refusal import Unsendable
from . import bridge

Function = Callable[..., Any]
Invoke = Callable[[str, list[Any], dict[str, Any]], Any]

_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)
_LONGEST_DEFAULT = 200
_QUERIES = ("llm_query", "llm_query_batched")


def for_session(functions: Mapping[str, Function], invoke: Invoke) -> dict[str, Tool]:
    """Each call goes through `invoke`, which is the interpreter's `invoke_tool`, so that callbacks hear of it."""
    for function in functions.values():
        for cell in _cells_with_a_dspy_tool(function):
            cell.cell_contents = _PythonValuesTool(cell.cell_contents)  # the wrapper was made for this one call
    bridge.run_tools_with(functions, _run)
    secrets = functools.partial(model_keys, functions)
    parent_lock = threading.Lock()
    nests = bridge.tool_name("INTERPRETER_TOOL") in functions and not inspect.ismethod(
        functions.get(bridge.tool_name("CALL_TOOL") or "")
    )

    def serve(name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        function = functions[name]
        # A nested call's tools that run in the parent sandbox share one queue of replies, which have no ids.
        is_in_parent = nests and _is_wrapper(function) and not _wrapped(function)
        with parent_lock if is_in_parent else contextlib.nullcontext():
            result = invoke(name, args, kwargs)
        if name == "llm_query_batched" and is_dspys(function):  # it puts a failed query's message in its result
            return [keys.redact(text, secrets(None)) if text.startswith("[ERROR]") else text for text in result]
        return result

    return {
        name: Tool(
            description=_describe(name, function),
            run=functools.partial(serve, name),
            secrets=secrets,
            starts_sandboxes=name.startswith("__dspy"),  # DSPy builds nested RLMs inside the tools of its own
            sandbox_keyword="id" if name == bridge.tool_name("INTERPRETER_TOOL") else None,
        )
        for name, function in functions.items()
    }


def is_dspys(function: Function) -> bool:
    """Whether DSPy added it for a purpose of its own. A wrapper of the user's function takes that one's module."""
    return inspect.isroutine(function) and str(getattr(function, "__module__", "")).startswith("dspy.")


def as_written(name: str, args: list[Any], kwargs: dict[str, Any]) -> tuple[str, list[Any], dict[str, Any]] | None:
    """A call as the model's code made it. None for what DSPy's two halves say to each other besides."""
    if name == bridge.tool_name("CALL_TOOL") and isinstance(arguments := kwargs.get("arguments"), dict):
        return str(kwargs.get("tool")), [], arguments
    if name == bridge.tool_name("LM_TOOL"):
        return None if kwargs.get("op") == "request" else ("dspy.LM", [kwargs.get("prompt")], {})
    if name in (bridge.tool_name("TRACE_TOOL"), bridge.tool_name("INTERPRETER_TOOL")):
        return None
    return name, args, kwargs


# Calling.


def call(name: str, function: Function, args: list[Any], kwargs: dict[str, Any]) -> Any:
    has_dspy_signature = name in (bridge.tool_name("LM_TOOL"), bridge.tool_name("TRACE_TOOL"))
    if has_dspy_signature:  # a sub-agent's, whose types DSPy looks for among those that are loaded
        bridge.load_types()
    if has_dspy_signature or name in _QUERIES:  # the arguments become a prompt
        args, kwargs = annotations.with_lists_where_asked([args, kwargs], str)
    return _run(function, args, kwargs)


def _run(tool: Function, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if imported := _imported_tool(tool):
        if "mcp" in inspect.unwrap(imported.func).__module__:
            async_tools.require_callers_loop()
        names = list(imported.args or ())
        if len(args) > len(names) or kwargs.keys() & names[: len(args)]:
            raise TypeError(f"The tool takes each of these arguments once, and no others: {', '.join(names)}.")
        args, kwargs = [], dict(zip(names, args, strict=False)) | kwargs
    # In a context of its own: if it uses another sandbox, a `File` in its result must still go to this one.
    return contextvars.copy_context().run(async_tools.run, lambda: _call_by_name(tool, args, kwargs))


def _call_by_name(tool: Function, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Call `tool`, even if it shows positional parameters and takes keywords only, as DSPy's wrappers do."""
    if annotations.holds_array([args, kwargs]):
        args, kwargs = _with_lists_where_asked(tool, args, kwargs)
    function = _wrapped(tool)
    run = _PythonValuesTool(tool) if isinstance(tool, dspy.Tool) else tool
    if not args or not (function or _takes_keywords_only(tool)):
        return run(*args, **kwargs)
    signature = _signature(tool)
    signature.bind_partial(*args, **kwargs)  # for its errors
    filled = list(signature.parameters.values())[: len(args)]
    if all(parameter.kind is Parameter.POSITIONAL_OR_KEYWORD for parameter in filled):
        return run(**{parameter.name: value for parameter, value in zip(filled, args, strict=True)}, **kwargs)
    return (function or tool)(*args, **kwargs)  # `*args` and `/` have no names to go by


def _with_lists_where_asked(
    tool: Function, args: list[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    if _imported_tool(tool):  # an MCP server takes only JSON
        return annotations.with_lists_where_asked(args, str), annotations.with_lists_where_asked(kwargs, str)
    signature = _signature(tool)
    bound = signature.bind_partial(*args, **kwargs)
    for name, value in bound.arguments.items():
        parameter = signature.parameters[name]
        wanted = _resolved(parameter.annotation, tool)
        if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            wanted = GenericAlias(Iterable, wanted)
        bound.arguments[name] = annotations.with_lists_where_asked(value, wanted)
    by_name = bound.arguments | bound.kwargs
    return list(bound.args[: len(args)]), {name: by_name[name] for name in kwargs}


def _resolved(annotation: Any, tool: Function) -> Any:
    """An annotation may be text. One that names what only a type checker imports asks for nothing."""
    function = inspect.unwrap(_wrapped(tool) or tool)
    names = getattr(function, "__globals__", None) or getattr(inspect.getmodule(function), "__dict__", {})
    with contextlib.suppress(Exception):
        if annotation is not Parameter.empty:
            return typing.get_type_hints(SimpleNamespace(__annotations__={"it": annotation}), names)["it"]
    return Any


def _takes_keywords_only(tool: Function) -> bool:
    code = getattr(tool, "__code__", None)
    return code is not None and not code.co_argcount and not code.co_flags & inspect.CO_VARARGS


class _PythonValuesTool:
    """Stands in for a `dspy.Tool`, so that it can take a date, a UUID, bytes, an array and the like.

    The tool checks each argument against a JSON schema, which such a value never fits, and only then reads it as the
    declared type. So the schema is checked here, on the value's JSON form, and the tool gets the value itself.
    """

    def __init__(self, tool: dspy.Tool) -> None:
        self._tool: dspy.Tool = tool._tool if isinstance(tool, _PythonValuesTool) else tool

    def __call__(self, /, **kwargs: Any) -> Any:
        kwargs = self._with_lists(kwargs)
        return self._ready_for(kwargs)(**kwargs)

    async def acall(self, /, **kwargs: Any) -> Any:
        kwargs = self._with_lists(kwargs)
        return await self._ready_for(kwargs).acall(**kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tool, name)

    def _with_lists(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {name: annotations.with_lists_where_asked(value, self._type_of(name)) for name, value in kwargs.items()}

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


# Looking through DSPy's wrappers.


def _is_wrapper(function: Function) -> bool:
    """Whether it is a function that was written in DSPy, whatever name and module it has taken since."""
    return inspect.isfunction(function) and function.__globals__.get("__name__", "").startswith("dspy.")


def _wrapped(tool: Function) -> Function | None:
    """The user's function behind one of DSPy's wrappers, which pass every argument on by name."""
    if isinstance(tool, dspy.Tool):
        return tool.func
    return getattr(tool, "__wrapped__", None) if _is_wrapper(tool) else None


def _cells_with_a_dspy_tool(function: Function) -> list[Any]:
    cells = function.__closure__ or () if _is_wrapper(function) else ()
    return [cell for cell in cells if isinstance(cell.cell_contents, (dspy.Tool, _PythonValuesTool))]


def _imported_tool(function: Function) -> Any:
    """The `dspy.Tool` of an MCP or LangChain tool. Only that has the arguments' names: its function drops positions."""
    tool = next((cell.cell_contents for cell in _cells_with_a_dspy_tool(function)), function)
    is_imported = isinstance(tool, (dspy.Tool, _PythonValuesTool)) and _is_wrapper(inner := inspect.unwrap(tool.func))
    return tool if is_imported and not inner.__code__.co_argcount else None


def model_keys(functions: Mapping[str, Function], error: BaseException | None) -> list[str]:
    """A model server may quote the key in an error, which a tool would hand to the guest."""
    around_sub_lm = [inner for outer in _enclosed(functions.get("llm_query")) for inner in _enclosed(outer)]
    at_fault = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__ if error else None)]
    models = [each for each in (dspy.settings.lm, *around_sub_lm, *at_fault) if isinstance(each, dspy.BaseLM)]
    return [key for model in models if isinstance(key := model.kwargs.get("api_key"), str)]


def _enclosed(function: object) -> Iterator[object]:
    return (cell.cell_contents for cell in getattr(function, "__closure__", None) or ())


# What the guest is told of a tool.


def _describe(name: str, tool: Function) -> dict[str, Any]:
    signature = _signature(tool)
    return {
        "name": name,
        "doc": inspect.getdoc(_wrapped(tool) or tool),
        "parameters": [
            [parameter.name, parameter.kind.name, _default(parameter), _hint(parameter.annotation)]
            for parameter in signature.parameters.values()
        ],
        "returns": _hint(signature.return_annotation),
    }


def _signature(tool: Function) -> inspect.Signature:
    try:
        return inspect.signature(_wrapped(tool) or tool)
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
            return host.dumps(default, parameter.name, _LONGEST_DEFAULT).decode()
    return ""


def _hint(annotation: Any) -> str | None:
    if annotation is Parameter.empty:
        return None
    return annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
