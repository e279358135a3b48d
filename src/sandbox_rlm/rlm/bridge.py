"""DSPy's own route for values and tool calls, which takes over once the guest has imported dspy.

Theory of operation. For each call DSPy makes a session object on the host, and registers some of its methods as tools.
After `import dspy`, the guest sends tool calls and submitted values through those, in DSPy's encoding. Left alone, that
encoding turns every value that it does not know into a string, and the session refuses async tools or gives each a new
event loop. So we put our value rules and our way of running tools on that one object. guest/worker/dspy_internals.py
does the same at the other end.
"""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import dspy
import pydantic

from ..guest.worker.dspy_internals import BRIDGE, TYPES, value_rules
from ..values.codec import READERS
from ..values.host import simplify
from ..values.refusal import Unsendable
from . import compatibility
from .compatibility import Feature

_CALL_TOOL_OF_3_4 = "__dspy_call__"


def tool_name(constant: str) -> str | None:
    """The name of one of the bridge's tools, such as "LM_TOOL". None on a DSPy whose bridge is not used."""
    is_used = compatibility.HAS_BRIDGE and compatibility.has(Feature.GUEST_DSPY)
    return getattr(importlib.import_module(BRIDGE), constant) if is_used else None


def check_import(module: str) -> None:
    """The guest gets the host's own DSPy, so a name that is missing here would be missing there."""
    if module == "dspy":
        try:
            compatibility.require(Feature.GUEST_DSPY)
        except compatibility.Unsupported as refusal:
            raise ImportError(str(refusal)) from None


class Bridge:
    def __init__(self, session: Any, is_parents: bool) -> None:
        self._session = session
        self._is_parents = is_parents  # a nested call's own session is in the parent sandbox
        if not is_parents:
            self._keep_value_rules()

    @staticmethod
    def behind(tools: Mapping[str, Any]) -> "Bridge | None":
        for constant, is_parents in (("CALL_TOOL", False), ("INTERPRETER_TOOL", True)):
            if session := getattr(tools.get(tool_name(constant) or ""), "__self__", None):
                return Bridge(session, is_parents)
        return None

    def opened(self, submitted: Any) -> Any:
        """A submitted value without the envelope that it has after `import dspy`. RLM takes it either way."""
        if self._is_parents:
            return submitted
        return importlib.import_module(BRIDGE).read_wire(submitted, self._session.id, self._session)

    def decoded(self, data: Any) -> Any:
        return self._session._values.decode(data)

    def nested_instructions(self) -> str:
        """What the model of a nested RLM is told. If that is not known, it is told everything at its first step."""
        return getattr(self._session, "_execution_instructions", str)()

    def _keep_value_rules(self) -> None:
        wire = self._session._values
        rules, their_decode = value_rules(importlib.import_module(BRIDGE), simplify), wire.decode

        def decode(data: Any) -> Any:
            load_types()
            return rules.decode(their_decode, data)

        if "encode" not in vars(wire):
            wire.encode, wire.decode = functools.partial(rules.encode, wire.encode), decode


def run_tools_with(tools: Mapping[str, Any], run: Any) -> None:
    """Have the session call the user's tools as `run(tool, args, kwargs)`."""

    def plain(tool: Any) -> Any:
        if isinstance(tool, dspy.Tool):
            return tool.model_copy(update={"func": plain(tool.func)})
        is_async = inspect.iscoroutinefunction(tool) or inspect.iscoroutinefunction(type(tool).__call__)
        if not (is_async or inspect.isroutine(tool)):
            return tool  # DSPy could not read a callable object's types through a wrapper
        return functools.wraps(tool)(lambda *args, **kwargs: run(tool, list(args), kwargs))

    session: Any = getattr(tools.get(tool_name("CALL_TOOL") or _CALL_TOOL_OF_3_4), "__self__", None)
    if hasattr(session, "_tools") and not hasattr(session, "_runs_our_way"):
        session._runs_our_way = True
        session._tools = {name: plain(tool) for name, tool in session._tools.items()}
        if compatibility.HAS_BRIDGE:  # it uses the interpreter only to look tools up
            session._interpreter = SimpleNamespace(tools={name: plain(tool) for name, tool in tools.items()})


@functools.cache
def load_types() -> dict[str, type[pydantic.BaseModel]]:
    """`Image` and the like, by name. DSPy loads each on first use, and reads one that is not yet loaded as a dict."""
    found = {}
    for each in pkgutil.iter_modules(importlib.import_module(TYPES).__path__, f"{TYPES}."):
        for name, kind in inspect.getmembers(importlib.import_module(each.name), inspect.isclass):
            if kind.__module__ == each.name and issubclass(kind, pydantic.BaseModel):
                found[name] = kind
    return found


def _read_dspy_value(form: list[Any]) -> Any:
    """As DSPy's bridge would. Without a bridge, as in DSPy 3.4, these classes open files and URLs as they are made."""
    name, fields = form
    if not tool_name("CALL_TOOL") or name not in load_types():
        return fields
    try:
        return load_types()[name].model_validate(fields, by_name=True)
    except (ValueError, TypeError) as error:
        raise Unsendable(None, f"it is not a valid dspy.{name} ({error!s:.300}).") from None


READERS["dspy"] = _read_dspy_value
