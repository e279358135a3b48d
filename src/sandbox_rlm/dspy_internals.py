"""All that the host knows of DSPy's private names, and why it has to. Each part is idle where its name is missing.

No module or class of DSPy's is changed.
"""

import functools
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import dspy

from .guest.dspy_internals import BRIDGE, value_rules
from .values import simplify

Tool = Callable[..., Any]


def split_prelude(code: str) -> tuple[str, str]:
    """RLM 3.5 adds a line to the model's code. Run apart, it does not shift the model's line numbers."""
    prelude = getattr(sys.modules.get("dspy.predict.rlm"), "_REBIND", "")
    if prelude and prelude in code:
        return prelude, code.replace(prelude, "", 1)
    return "", code


def is_own_import(code: str) -> bool:
    """If this step fails recoverably, DSPy logs a warning and carries on without the types that the call needs."""
    return code == "import dspy"


def may_start_sandboxes(tool_name: str) -> bool:
    """DSPy builds nested RLMs inside the tools that it registers for itself."""
    return tool_name.startswith("__dspy")


def waits_on_nested_sandbox(tool_name: str) -> bool:
    """DSPy's clean-up of a nested interpreter hangs for good if such a call is still waiting on it."""
    return tool_name == "__dspy_interpreter__"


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
    wire.encode = functools.partial(rules.encode, wire.encode)
    wire.decode = functools.partial(rules.decode, wire.decode)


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


def _bridge_session(tools: Mapping[str, Tool]) -> object:
    return getattr(tools.get("__dspy_tool_call__"), "__self__", None)


def _defined_as(tool: Tool) -> str:
    """Where in DSPy a function was written, whatever name it has taken since. Empty if it is not DSPy's."""
    is_dspys = getattr(tool, "__globals__", {}).get("__name__", "").startswith("dspy.")
    return tool.__code__.co_qualname if is_dspys else ""
