"""All that the guest knows of DSPy's private names, and why it has to.

The guest has the host's own DSPy. So the host checks `PATCHED_NAMES`, and refuses the import if one is missing.
"""

import contextlib
import functools
import os
import sys
import typing
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any, Protocol

from ...values import plain
from ...values.codec import Simplify
from ...values.foreign import Rules
from . import origin

BRIDGE = "dspy.primitives.sandbox_guest"
TYPES = "dspy.adapters.types"
PREDICT = "dspy.predict.predict"
RLM = "dspy.predict.rlm"
PATCHED_NAMES = (
    *(f"{BRIDGE}:{name}" for name in ("TAG", "_fields_of", "Tool", "SandboxSerializable")),
    *(f"{BRIDGE}:Wire.{name}" for name in ("encode", "decode")),
    f"{BRIDGE}:HostTool._validate_and_parse_args",
    f"{PREDICT}:Predict._forward_preprocess",
    f"{RLM}:RLM._validate_inputs",
)


class _Stubs(Protocol):
    """What this module needs of `stubs.Stubs`. That module imports this one."""

    tools: dict[str, Callable[..., Any]]


def reduce_prediction(value: Any) -> Any:
    """A sub-agent's result is worth keeping, but it refers to a signature that cannot be pickled. Its fields can."""
    is_prediction = type(value).__name__ == "Prediction" and type(value).__module__.startswith("dspy.")
    return (type(value), (dict(value.items(include_dspy=True)),)) if is_prediction else NotImplemented


def is_own_name(name: str) -> bool:
    """DSPy keeps these prefixes for itself. Its set-up makes such variables again in a new worker."""
    return name.startswith(("__dspy", "_dspy"))


def is_tool_stand_in(value: object) -> bool:
    """Once imported, DSPy puts an object of its own in the place of each tool's stub."""
    return type(value).__name__ == "HostTool"


def is_bridge_file(filename: str) -> bool:
    return filename.endswith(f"{BRIDGE.replace('.', '/')}.py")


def finish_importing() -> None:
    """After set-up. `import dspy` loads little, and would leave most of the work to a call's first step."""
    if "dspy" in sys.modules:
        with contextlib.suppress(ImportError):  # DSPy 3.4 has no bridge
            __import__(BRIDGE)


def _is_from_bootstrap(value: object) -> bool:
    """DSPy's first step defines its helper classes inside a function with one of its own names."""
    return is_own_name(type(value).__qualname__)


def is_convenience(name: str, value: object) -> bool:
    """DSPy binds its stand-in for `dspy` and a few names from `typing`, and does so again in a new worker."""
    is_stand_in = _is_from_bootstrap(value) or name.startswith("_Dspy")
    return is_stand_in or (name in typing.__all__ and getattr(typing, name) is value)


class ImportHook:
    """Works with the finder that DSPy's set-up puts ahead of ours.

    When `dspy` is first imported, that finder links it to one call on the host. It fires only once, and patches the
    spec that our finder gives it, even if the import then fails or was only a look.
    """

    def __init__(self) -> None:
        self._turn = 0
        self._spec: ModuleSpec | None = None

    def spec(self, make: Callable[[], ModuleSpec]) -> ModuleSpec:
        """The same one throughout a turn, so that a later import still has the patch."""
        self._spec = self._spec or make()
        return self._spec

    def enter_turn(self, turn: int) -> None:
        """Each turn of a conversation brings a finder of its own, and an earlier turn's must not fire."""
        if turn != self._turn:
            self._turn, self._spec = turn, None
            sys.meta_path[:] = [finder for finder in sys.meta_path if not _is_from_bootstrap(finder)]


def adjustments(stubs: _Stubs) -> dict[str, Callable[[Any], None]]:
    """By module of DSPy's, what to do once it is loaded."""
    return {
        f"{TYPES}.image": _notice_pillow_later,
        PREDICT: keep_sub_agents_to_their_turn,
        RLM: refuse_files_for_nested_rlms,
        BRIDGE: lambda bridge: keep_value_rules(bridge, stubs),
    }


def _notice_pillow_later(module: Any) -> None:
    """`dspy.Image` looks for pillow only once, as it is imported, but pillow may arrive in a later step."""

    class IsPillowThere:
        def __bool__(self) -> bool:
            with contextlib.suppress(ImportError):
                pillow = __import__("PIL.Image")
                module.PILImage, module.UnidentifiedImageError = pillow.Image, pillow.UnidentifiedImageError
                module.PIL_AVAILABLE = True
            return module.PIL_AVAILABLE is True

    if getattr(module, "PIL_AVAILABLE", None) is False:
        module.PIL_AVAILABLE = IsPillowThere()


def keep_sub_agents_to_their_turn(module: Any) -> None:
    """One that the model made in an earlier turn may not spend this turn's budget. A library's own may."""
    predict = module.Predict
    initialize, prepare = predict.__init__, getattr(predict, "_forward_preprocess", None)

    @functools.wraps(initialize)
    def create(agent: Any, /, *args: Any, **kwargs: Any) -> None:
        initialize(agent, *args, **kwargs)
        maker: Any = sys._getframe(1)
        while maker.f_back and maker.f_globals.get("__name__", "").startswith("dspy."):
            maker = maker.f_back
        if origin.current().turn and maker.f_code.co_filename.startswith("<step "):
            agent._sandbox_turn = origin.current().turn

    def check_and_prepare(agent: Any, /, *args: Any, **kwargs: Any) -> Any:
        if 0 < vars(agent).get("_sandbox_turn", 0) < origin.current().turn:
            raise RuntimeError("This sub-agent is left from an earlier turn. Make it again.")
        return prepare and prepare(agent, *args, **kwargs)

    predict.__init__, predict._forward_preprocess = create, check_and_prepare


def refuse_files_for_nested_rlms(module: Any) -> None:
    """A path would arrive as a string, and name nothing in the other sandbox."""
    validate = getattr(module.RLM, "_validate_inputs", None)

    def validate_with_files(rlm: Any, inputs: dict[str, Any]) -> Any:
        for name, value in inputs.items():
            if name != "history" and _has_file(value):
                raise TypeError(
                    f"The input {name} has a file or directory, but a nested RLM has a sandbox of its own, without "
                    "your files. Pass the contents, as with .read_text() or .read_bytes()."
                )
        return validate and validate(rlm, inputs)

    module.RLM._validate_inputs = validate_with_files


def _has_file(value: Any) -> bool:
    if isinstance(value, (dict, list, tuple, set)):
        return any(map(_has_file, value.values() if isinstance(value, dict) else value))
    return isinstance(value, os.PathLike) and os.path.exists(value)


def keep_value_rules(bridge: Any, stubs: _Stubs) -> None:
    """Once imported, DSPy encodes values before we see them, and turns those it does not know into strings."""
    encode, decode = bridge.Wire.encode, bridge.Wire.decode
    rules = value_rules(bridge, plain.simplify)
    bridge.Wire.encode = lambda wire, value: rules.encode(functools.partial(encode, wire), value)
    bridge.Wire.decode = lambda wire, data: rules.decode(functools.partial(decode, wire), data)
    _make_tools_like_stubs(bridge.HostTool, stubs)
    plain.writers.append(_write_dspy_value)


def _write_dspy_value(value: Any) -> plain.Tagged | None:
    """For a call that DSPy's encoder never sees.

    In `llm_query([dspy.Image(page)])`, Python has looked `llm_query` up before `dspy` is imported and replaces it.
    """
    kind = type(value)
    if not (kind.__module__.startswith(f"{TYPES}.") and hasattr(kind, "model_fields")):
        return None
    return plain.Tagged("dspy", [kind.__name__, {name: getattr(value, name) for name in kind.model_fields}])


def value_rules(bridge: Any, simplify: Simplify) -> Rules:
    """The host uses this too. DSPy's own types are left to DSPy."""

    def is_dspys(value: Any) -> bool:
        is_model = type(value).__module__.startswith("dspy.") and bridge._fields_of(value) is not None
        return is_model or isinstance(value, (bridge.Tool, bridge.SandboxSerializable))

    return Rules(bridge.TAG, is_dspys, simplify)


def _make_tools_like_stubs(host_tool: Any, stubs: _Stubs) -> None:
    """DSPy's stand-in for a tool has no name or signature, and names every argument, which `*args` cannot take."""
    initialize, call, get = host_tool.__init__, host_tool.__call__, host_tool.__getattr__

    def call_either_way(tool: Any, /, *args: Any, **kwargs: Any) -> Any:
        stub: Any = stubs.tools.get(tool.name)
        parameters = stub.__signature__.parameters.values() if stub else ()
        if any(parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY) for parameter in parameters):
            return stub(*args, **kwargs)
        return call(tool, *args, **kwargs)

    def get_from_stub(tool: Any, name: str) -> Any:
        if name in ("__name__", "__signature__") and tool.name in stubs.tools:
            return getattr(stubs.tools[tool.name], name)
        return get(tool, name)

    def create(tool: Any, *args: Any) -> None:
        initialize(tool, *args)
        vars(tool)["__doc__"] = tool.desc

    host_tool.__init__, host_tool.__call__, host_tool.__getattr__ = create, call_either_way, get_from_stub
    # The host checks the arguments. Here they would be held to a JSON schema, which a date does not fit.
    host_tool._validate_and_parse_args = lambda tool, /, **kwargs: kwargs
