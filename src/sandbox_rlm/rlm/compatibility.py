"""The private names of DSPy's that we use, and what happens on a DSPy that lacks one.

Theory of operation. A plain call needs only DSPy's public interpreter protocol. Some features need more, and a release
may rename any of that. So the names are listed here by feature, and each is looked for once. A feature that would give
a wrong result without its names calls `require`, which refuses. One that only improves what the model reads asks `has`,
and goes without. Either way the log says once what is missing.

On DSPy 3.4, `has` is always true and `require` never refuses: that release will not change, and the tests run on it.
"""

import enum
import functools
import importlib
import inspect
import re
from typing import Any

import dspy

from ..guest.worker.dspy_internals import BRIDGE, PATCHED_NAMES, TYPES
from ..telemetry import logger

WORKING_VERSION = "3.5.1"
RLM = "dspy.predict.rlm"
HAS_BRIDGE = [int(number) for number in re.findall(r"\d+", dspy.__version__)[:2]] >= [3, 5]


class Feature(enum.Enum):
    """Each value completes the sentence "DSPy lacks what is needed for ..."."""

    GUEST_DSPY = "dspy in the sandbox, which sub-agents, Flex and fields of DSPy's own types use"
    PREVIEWS = "describing an input that changes on its way, such as a table"
    LAST_STEP = "checking the model's files when it runs out of steps"
    PROMPT = "correcting the prompt only where it is wrong"
    LINE_NUMBERS = "exact line numbers in tracebacks"
    TRAJECTORY = "recording a refused SUBMIT, and the answer of a call that ran out of steps"
    FALLBACK_PATHS = "reading a path that looks like JSON when the model runs out of steps"


# "module:a.b" is an attribute. "module:function:name" is a local variable, or an attribute that an `__init__` sets.
_SESSION = "dspy.primitives.facade:SandboxSession.__init__"
_FORWARDS = (f"{RLM}:RLM.forward", f"{RLM}:RLM.aforward")
NAMES = {
    Feature.GUEST_DSPY: [
        *(f"{BRIDGE}:{name}" for name in ("CALL_TOOL", "INTERPRETER_TOOL", "LM_TOOL", "TRACE_TOOL", "read_wire")),
        *(f"{_SESSION}:{name}" for name in ("_values", "_tools", "_interpreter", "id")),
        f"{TYPES}:__path__",
        *PATCHED_NAMES,
    ],
    Feature.PREVIEWS: [f"{forward}:variables" for forward in _FORWARDS],
    Feature.LAST_STEP: [f"{forward}:iteration" for forward in _FORWARDS],
    Feature.PROMPT: [
        f"{RLM}:RLM._action_signature_for_current_factory",
        *(f"{forward}:{name}" for forward in _FORWARDS for name in ("history", "sub_agent_rules")),
        *(f"{forward}:interpreter_factory" for forward in _FORWARDS),
    ],
    Feature.TRAJECTORY: [f"{forward}:{name}" for forward in _FORWARDS for name in ("history", "turn_entries")],
    Feature.LINE_NUMBERS: [f"{RLM}:_REBIND"],
    Feature.FALLBACK_PATHS: [f"dspy.adapters.utils:parse_value:{name}" for name in ("value", "candidate")],
}


class Unsupported(dspy.CodeInterpreterError):
    def __init__(self, lacks: str) -> None:
        super().__init__(_explanation(lacks))


def require(feature: Feature) -> None:
    if missing := _missing(feature):
        raise Unsupported(f"{missing}, which is needed for {feature.value}")


def has(feature: Feature) -> bool:
    return not _missing(feature)


@functools.cache
def warn_once(lacks: str) -> None:
    logger.warning("%s", _explanation(lacks))


def _explanation(lacks: str) -> str:
    return f"DSPy {dspy.__version__} lacks {lacks}. Upgrade sandbox-rlm, or use DSPy {WORKING_VERSION}, which works."


@functools.cache
def _missing(feature: Feature) -> str | None:
    missing = next((name for name in NAMES[feature] if not _exists(name)), None) if HAS_BRIDGE else None
    if missing:
        warn_once(f"{missing}, which is needed for {feature.value}")
    return missing


def _exists(name: str) -> bool:
    module, attributes, *local = name.split(":")
    try:
        found: Any = functools.reduce(getattr, attributes.split("."), importlib.import_module(module))
        code = inspect.unwrap(found).__code__ if local else None
    except (ImportError, AttributeError):
        return False
    if code is None:
        return True
    return local[0] in (code.co_names if attributes.endswith("__init__") else (*code.co_varnames, *code.co_cellvars))
