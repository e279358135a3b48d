"""All that the guest knows of DSPy's private names, and why it has to. Each part is idle where its name is missing."""

import functools
import sys
from typing import Any

from ..wire.foreign import by_our_rules
from ..wire.plain import simplify
from .stubs import Stubs

BRIDGE = "dspy.primitives.sandbox_guest"


class ImportHook:
    """DSPy's finder links the guest's dspy to the host. It removes itself on first use, even if the import fails."""

    def __init__(self) -> None:
        self._finder: Any = None

    def keep_in_place(self) -> None:
        current = [finder for finder in sys.meta_path if type(finder).__name__ == "InstallOnImport"]
        if current:
            self._finder = current[0]
        elif self._finder:
            sys.meta_path.insert(0, self._finder)


def keep_value_rules(bridge: Any, stubs: Stubs) -> None:
    """Once imported, DSPy encodes values before we see them, and turns those it does not know into strings."""
    encode = bridge.Wire.encode

    def is_dspys(value: Any) -> bool:
        is_model = type(value).__module__.startswith("dspy.") and bridge._fields_of(value) is not None
        return is_model or isinstance(value, (bridge.Tool, bridge.SandboxSerializable))

    def strict_encode(wire: Any, value: Any) -> Any:
        return by_our_rules(value, functools.partial(encode, wire), is_dspys, simplify)

    bridge.Wire.encode = strict_encode
    _allow_variadic_calls(bridge.HostTool, stubs)


def _allow_variadic_calls(host_tool: Any, stubs: Stubs) -> None:
    """DSPy's stand-in for a tool passes every argument by name, which `*args` and `/` cannot take."""
    call = host_tool.__call__

    def call_either_way(tool: Any, /, *args: Any, **kwargs: Any) -> Any:
        stub: Any = stubs.tools.get(tool.name)
        parameters = stub.__signature__.parameters.values() if stub else ()
        if any(parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY) for parameter in parameters):
            return stub(*args, **kwargs)
        return call(tool, *args, **kwargs)

    host_tool.__call__ = call_either_way
