"""All that the guest knows of DSPy's private names, and why it has to. Each part is idle where its name is missing."""

import functools
from typing import Any

from ..protocol.foreign import Rules
from ..protocol.plain import simplify
from ..protocol.values import Simplify
from .stubs import Stubs

BRIDGE = "dspy.primitives.sandbox_guest"


def is_hidden_name(name: str) -> bool:
    """Python's own names, and those that DSPy's set-up makes. The model neither reads them nor misses them."""
    return name.startswith(("__", "_dspy", "_raw_"))


def keep_value_rules(bridge: Any, stubs: Stubs) -> None:
    """Once imported, DSPy encodes values before we see them, and turns those it does not know into strings."""
    encode, decode = bridge.Wire.encode, bridge.Wire.decode
    rules = value_rules(bridge, simplify)
    bridge.Wire.encode = lambda wire, value: rules.encode(functools.partial(encode, wire), value)
    bridge.Wire.decode = lambda wire, data: rules.decode(functools.partial(decode, wire), data)
    _make_tools_like_stubs(bridge.HostTool, stubs)


def value_rules(bridge: Any, simplify: Simplify) -> Rules:
    """The host uses this too. DSPy's own types are left to DSPy."""

    def is_dspys(value: Any) -> bool:
        is_model = type(value).__module__.startswith("dspy.") and bridge._fields_of(value) is not None
        return is_model or isinstance(value, (bridge.Tool, bridge.SandboxSerializable))

    return Rules(bridge.TAG, is_dspys, simplify)


def _make_tools_like_stubs(host_tool: Any, stubs: Stubs) -> None:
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
