"""All that the host knows of DSPy's private names, and why it has to. Each part is idle where its name is missing.

No module or class of DSPy's is changed.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import dspy

from .values import simplify
from .wire.foreign import by_our_rules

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


def calls_parent_sandbox(tool: Tool) -> bool:
    """Such calls share one queue of replies with no ids, so two at once would swap answers."""
    return _defined_as(tool) == "_NestedInterpreter._parent_call.<locals>.call"


def wrapped_function(tool: Tool) -> Tool | None:
    """The user's function behind one of DSPy's wrappers, which pass every argument on by name."""
    return getattr(tool, "__wrapped__", None) if _defined_as(tool) else None


def keep_value_rules(tools: Mapping[str, Tool]) -> None:
    """Once the guest has imported dspy, DSPy encodes tool results itself and turns unknown ones into strings.

    The encoder is an object made for this one call, so the rules go on that object.
    """
    wire: Any = getattr(_bridge_session(tools), "_values", None)
    if wire is None or "encode" in vars(wire):
        return
    fields_of = sys.modules["dspy.primitives.sandbox_guest"]._fields_of

    def is_dspys(value: Any) -> bool:
        is_model = type(value).__module__.startswith("dspy.") and fields_of(value) is not None
        return is_model or isinstance(value, (dspy.Tool, dspy.SandboxSerializable))

    wire.encode = functools.partial(by_our_rules, encode=wire.encode, is_its_own=is_dspys, simplify=simplify)


def model_keys(tools: Mapping[str, Tool]) -> Iterator[str]:
    """A model server may quote the key in an error, which `llm_query` would hand to the guest."""
    query = getattr(tools.get("llm_query"), "__closure__", None) or ()
    nearby = [cell.cell_contents for outer in query for cell in getattr(outer.cell_contents, "__closure__", None) or ()]
    for lm in (dspy.settings.lm, *nearby):  # RLM keeps its sub_lm in that closure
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
