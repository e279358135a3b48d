"""All that the host knows of DSPy's private names, and why it has to. Each part is idle where its name is missing.

No module or class of DSPy's is changed.
"""

import contextlib
import functools
import importlib.util
import inspect
import json
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType, SimpleNamespace
from typing import Any

import dspy
import pydantic

from .guest.dspy_internals import BRIDGE, TYPES, value_rules
from .protocol.refusal import Unsendable
from .protocol.values import READERS
from .tool_arguments import PythonValuesTool
from .values import simplify

Tool = Callable[..., Any]

_NESTED_CALL = "dspy.primitives.facade", "_run"
_BRIDGE_START = "dspy.primitives.facade", "install"
_RLM_START = "dspy.predict.rlm", "_prepare_serializable_vars"
# The functions that call `execute`, and whether the code is set-up.
_CALL_SITES = {
    ("dspy.predict.rlm", "_execute_code"): False,
    _RLM_START: True,
    _BRIDGE_START: True,
    ("dspy.predict.flex.bridge", "forward"): False,
    _NESTED_CALL: False,
}


def split_prelude(code: str) -> tuple[str, str]:
    """RLM 3.5 adds a line to the model's code. Run apart, it does not shift the model's line numbers."""
    prelude = getattr(sys.modules.get("dspy.predict.rlm"), "_REBIND", "")
    if prelude and prelude in code:
        return prelude, code.replace(prelude, "", 1)
    return "", code


@dataclass(frozen=True)
class Caller:
    """The RLM or Flex call that is running some code. It shuts the interpreter down when it ends."""

    is_setup: bool  # the code is DSPy's own, and only prepares the REPL, so it can be run again
    locals: Mapping[str, Any]  # of its `forward`, if that is on this thread's stack
    only_defines: bool = False  # the code imports nothing of DSPy's, and DSPy does not read its result


def caller(code: str, variables: Mapping[str, Any]) -> Caller | None:
    """DSPy does not tell an interpreter who is calling, or why. The stack does."""
    frames = _dspy_frames()
    nearest = next(frames, None)
    if nearest is None or (site := (_module_of(nearest), nearest.f_code.co_name)) not in _CALL_SITES:
        return None
    if site == _NESTED_CALL:  # its `forward` is in the parent sandbox
        is_setup = is_own_import(code) or any(name.startswith(("_raw_", "__dspy_spec")) for name in variables)
        return Caller(is_setup and not split_prelude(code)[0], {})
    forward = next((frame for frame in (nearest, *frames) if frame.f_code.co_name in ("forward", "aforward")), None)
    only_defines = site == _BRIDGE_START and not is_own_import(code)
    return Caller(_CALL_SITES[site], forward.f_locals if forward else {}, only_defines)


@dataclass(frozen=True)
class RlmCall:
    inputs: dict[str, Any]  # those that it will pass at every step
    all_inputs: Mapping[str, Any]  # with those that it sends once
    input_types: dict[str, Any]
    output_types: dict[str, Any]
    variables: list[Any]  # how its prompt will describe the inputs; the list is this one call's own


def starting_rlm() -> RlmCall | None:
    """The RLM call that has just called `start`, which is the last thing that it does before it asks its model."""
    for frame in _dspy_frames():
        if (_module_of(frame), frame.f_code.co_name) == _RLM_START and frame.f_back:
            forward = frame.f_back.f_locals
            is_sent_once = getattr(sys.modules[_RLM_START[0]], "_crosses_wire", _is_serializable)
            all_inputs = forward.get("input_args", {})
            return RlmCall(
                inputs={name: value for name, value in all_inputs.items() if not is_sent_once(value)},
                all_inputs=all_inputs,
                input_types=_annotations(forward, "input_fields"),
                output_types=output_annotations(forward),
                variables=forward.get("variables", []),
            )
    return None


def output_annotations(forward_locals: Mapping[str, Any]) -> dict[str, Any]:
    return _annotations(forward_locals, "output_fields")


def _annotations(forward_locals: Mapping[str, Any], fields: str) -> dict[str, Any]:
    module = forward_locals.get("self")
    signature = getattr(getattr(module, "_flex", module), "signature", None)
    return {name: field.annotation for name, field in getattr(signature, fields, {}).items()}


def _is_serializable(value: object) -> bool:
    return isinstance(value, dspy.SandboxSerializable)


@dataclass(frozen=True)
class Prompt:
    """What an RLM has shown its model."""

    text: str  # its instructions
    factory_instructions: str  # what the factory gave to be put in them
    has_history: bool


def prompt(caller: Caller, tools: Mapping[str, Tool]) -> Prompt:
    """At a call's first step."""
    known = caller.locals
    if (build := getattr(known.get("self"), "_action_signature_for_current_factory", None)) is None:
        # A nested RLM is built in the parent sandbox, from what the parent's factory says.
        bridge = getattr(tools.get("__dspy_interpreter__"), "__self__", None)
        text = getattr(bridge, "_execution_instructions", str)()
        return Prompt(text, text, False)
    factory = known.get("interpreter_factory")
    arguments = [factory, known.get("sub_agent_rules", "")][: len(inspect.signature(build).parameters)]
    has_history = bool(getattr(known.get("history"), "messages", None))
    instructions = getattr(factory, "execution_instructions", "")
    return Prompt(build(*arguments).instructions, instructions, has_history)


def ends_call(caller: Caller | None, has_value: bool) -> bool:
    """Whether no step will follow this one, though it did not submit: RLM's last, or the one that runs a Flex."""
    names = caller.locals if caller and not caller.is_setup else {}
    if hasattr(names.get("self"), "_flex"):
        return has_value
    return "iteration" in names and names["iteration"] + 1 == getattr(names.get("self"), "max_iters", None)


def submitted_text(value: Any) -> str | None:
    """Once the guest has imported dspy, each submitted value comes in an envelope."""
    if type(value) is dict and value.keys() == {getattr(sys.modules.get(BRIDGE), "TAG", None), "session", "value"}:
        value = value["value"]
    return value if type(value) is str else None


def text_before_repair(value: object) -> str | None:
    """For a validator. DSPy repairs a model's answer as JSON before it validates it, which makes [1] of "a[1].csv"."""
    frame = next(_dspy_frames(), None)
    if frame is None or (_module_of(frame), frame.f_code.co_name) != ("dspy.adapters.utils", "parse_value"):
        return None
    names = frame.f_locals
    return names.get("value") if "candidate" in names and names["candidate"] is value else None


def read_as_flex_will(caller: Caller | None, result: str) -> None:
    """Run the validators of Flex's output fields."""
    names = caller.locals if caller else {}
    fields = json.loads(result)
    names["self"]._to_prediction(*((fields["fields"], names["session"].decode) if "session" in names else (fields,)))


def with_flex_outputs_fitted(caller: Caller | None, result: Any, fit: Callable[[Any, Any], Any]) -> Any:
    """A step's result. If the step ran a Flex, each output in it has become `fit(value, annotation)`."""
    if not (caller and "session" in caller.locals and ends_call(caller, has_value=True) and isinstance(result, str)):
        return result
    annotations = output_annotations(caller.locals)
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):  # Flex will meet the same error
        outputs = json.loads(result)["fields"].items()
        return json.dumps({"fields": {name: fit(value, annotations.get(name, Any)) for name, value in outputs}})
    return result


def is_own_import(code: str) -> bool:
    """If this step fails recoverably, DSPy logs a warning and carries on without the types that the call needs."""
    return code == "import dspy"


def finish_importing() -> str:
    """Code for the guest. `import dspy` loads little, and would leave most of the work to a call's first step."""
    if not importlib.util.find_spec(BRIDGE):
        return "pass"
    return f"if 'dspy' in __import__('sys').modules: __import__({BRIDGE!r})"


def may_start_sandboxes(tool_name: str) -> bool:
    """DSPy builds nested RLMs inside the tools that it registers for itself."""
    return tool_name.startswith("__dspy")


def waits_on_nested_sandbox(tool_name: str) -> bool:
    """DSPy's clean-up of a nested interpreter hangs for good if such a call is still waiting on it."""
    return tool_name == "__dspy_interpreter__"


def nested_handle(keywords: Mapping[str, Any]) -> object:
    """Which nested interpreter such a call is for, or None if it asks for a new one."""
    return keywords.get("id")


def calls_parent_sandbox(tool: Tool) -> bool:
    """Such calls share one queue of replies with no ids, so two at once would swap answers."""
    return _defined_as(tool) == "_NestedInterpreter._parent_call.<locals>.call"


def wrapped_function(tool: Tool) -> Tool | None:
    """The user's function behind one of DSPy's wrappers, which pass every argument on by name."""
    if isinstance(tool, dspy.Tool):
        return tool.func
    return getattr(tool, "__wrapped__", None) if _defined_as(tool) else None


def keep_value_rules(tools: Mapping[str, Tool]) -> None:
    """Once the guest has imported dspy, DSPy encodes tool results itself and turns unknown ones into strings.

    The encoder is an object made for this one call, so the rules go on that object.
    """
    wire: Any = getattr(_bridge_session(tools), "_values", None)
    if wire is None or "encode" in vars(wire):
        return
    rules = value_rules(sys.modules[BRIDGE], simplify)
    their_decode = wire.decode

    def decode(data: Any) -> Any:
        load_types()
        return rules.decode(their_decode, data)

    wire.encode, wire.decode = functools.partial(rules.encode, wire.encode), decode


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
    if not importlib.util.find_spec(BRIDGE) or name not in load_types():
        return fields
    try:
        return load_types()[name].model_validate(fields, by_name=True)
    except (ValueError, TypeError) as error:
        raise Unsendable(None, f"it is not a valid dspy.{name} ({error!s:.300}).") from None


READERS["dspy"] = _read_dspy_value


def names_types(tool_name: str) -> bool:
    """Whether the tool is given a sub-agent's signature, whose types DSPy looks for among those that are loaded."""
    return tool_name in ("__dspy_lm__", "__dspy_trace__")


def writes_a_prompt(tool_name: str) -> bool:
    """Whether the tool makes text of its arguments for a model."""
    return tool_name in ("llm_query", "llm_query_batched") or names_types(tool_name)


def opened(submitted: Any, tools: Mapping[str, Tool]) -> Any:
    """A submitted value without the envelope that it has once the guest has imported dspy. RLM takes it either way."""
    session: Any = _bridge_session(tools)
    read = getattr(sys.modules.get(BRIDGE), "read_wire", None)
    return read(submitted, session.id, session) if session and read else submitted


def run_bridged_tools_with(tools: Mapping[str, Tool], run: Callable[[Tool, list[Any], dict[str, Any]], Any]) -> None:
    """Once the guest has imported dspy, DSPy calls tools itself, and refuses an async one or runs it on a new loop.

    Have `run` call them. As with the encoder, the changes go on an object that DSPy made for this one call.
    """

    def plain(tool: Tool) -> Tool:
        if isinstance(tool, dspy.Tool):
            copy: Tool = tool.model_copy(update={"func": plain(tool.func)})
            return copy
        is_async = inspect.iscoroutinefunction(tool) or inspect.iscoroutinefunction(type(tool).__call__)
        if not (is_async or inspect.isroutine(tool)):
            return tool  # DSPy could not read a callable object's types through a wrapper
        return functools.wraps(tool)(lambda *args, **kwargs: run(tool, list(args), kwargs))

    bridge: Any = _bridge_session(tools) or getattr(tools.get("__dspy_call__"), "__self__", None)  # or DSPy 3.4's
    if hasattr(bridge, "_tools") and not hasattr(bridge, "_awaits_tools"):
        bridge._awaits_tools = True
        bridge._tools = {name: plain(tool) for name, tool in bridge._tools.items()}
        if hasattr(bridge, "_interpreter"):  # all that it is used for is to look tools up
            bridge._interpreter = SimpleNamespace(tools={name: plain(tool) for name, tool in tools.items()})


def declared_arguments(tool: Tool) -> list[str] | None:
    """An MCP tool's function takes any arguments and drops the positional ones. Only its `dspy.Tool` has the names."""
    if _defined_as(tool).endswith((".invoke", ".entrypoint")):
        tool = inspect.getclosurevars(tool).nonlocals.get("tool", tool)
    if not isinstance(tool, (dspy.Tool, PythonValuesTool)):
        return None
    return list(tool.args or ()) if _defined_as(inspect.unwrap(tool.func)).startswith("convert_mcp_tool.") else None


def take_python_values(tools: Mapping[str, Tool]) -> None:
    """DSPy wraps each `dspy.Tool` in a function made for this one call, so the stand-in goes in that function."""
    for tool in tools.values():
        if _defined_as(tool):
            for cell in tool.__closure__ or ():
                if isinstance(cell.cell_contents, dspy.Tool):
                    cell.cell_contents = PythonValuesTool(cell.cell_contents)


def model_keys(tools: Mapping[str, Tool], error: BaseException | None = None) -> Iterator[str]:
    """A model server may quote the key in an error, which a tool would hand to the guest."""
    query = getattr(tools.get("llm_query"), "__closure__", None) or ()
    closures = [getattr(cell.cell_contents, "__closure__", None) or () for cell in query]
    around_sub_lm = [cell.cell_contents for closure in closures for cell in closure]
    at_fault = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__ if error else None)]
    for lm in (dspy.settings.lm, *around_sub_lm, *at_fault):
        if isinstance(lm, dspy.BaseLM) and isinstance(key := lm.kwargs.get("api_key"), str):
            yield key


def reports_errors_as_text(tool: Tool) -> bool:
    """`llm_query_batched` puts a failed query's message in its result, marked "[ERROR]"."""
    return _defined_as(tool).endswith(".llm_query_batched")


def _dspy_frames() -> Iterator[FrameType]:
    """From the nearest outwards, without the wrappers that call DSPy's callbacks."""
    frame: FrameType | None = sys._getframe()
    while frame:
        module = frame.f_globals.get("__name__")
        if type(module) is str and module.startswith("dspy.") and module != "dspy.utils.callback":
            yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _bridge_session(tools: Mapping[str, Tool]) -> object:
    return getattr(tools.get("__dspy_tool_call__"), "__self__", None)


def _defined_as(tool: Tool) -> str:
    """Where in DSPy a function was written, whatever name it has taken since. Empty if it is not DSPy's."""
    is_dspys = getattr(tool, "__globals__", {}).get("__name__", "").startswith("dspy.")
    return tool.__code__.co_qualname if is_dspys else ""
