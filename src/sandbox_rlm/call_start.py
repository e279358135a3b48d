"""What is done for an RLM call once its sandbox is up and before its model is first asked."""

import contextlib
import dataclasses
import enum
import os
from pathlib import PurePath
from typing import Any

import dspy
import pydantic

from . import values
from .dspy_internals import RlmCall
from .fields import tables
from .protocol import plain
from .protocol.refusal import Unsendable
from .session.files import is_path

_CONTAINERS = (dict, list, tuple, set)


def check_fields(call: RlmCall) -> None:
    """Refuse a call that cannot work, before a model call is paid for."""
    if packages_for_outputs(call):
        tables.require_pandas()
    for name, value in call.all_inputs.items():
        if isinstance(value, (str, PurePath)) and is_path(call.input_types.get(name)):
            raise dspy.CodeInterpreterError(
                f"The input {name} is only a path, so nothing would be sent. Pass File(path) or Directory(path)."
            )


def packages_for_outputs(call: RlmCall) -> list[str]:
    """The model cannot build a table without them, and may have been given none."""
    return ["pandas", "pyarrow"] if any(map(tables.is_named_in, call.output_types.values())) else []


def describe_inputs(call: RlmCall) -> None:
    """The prompt describes each input as the host holds it. Have it say what the guest will hold."""
    for position, variable in enumerate(call.variables):
        if changes := _description(call.all_inputs.get(variable.name)):
            call.variables[position] = variable.model_copy(update=changes)


def _description(value: Any) -> dict[str, str]:
    name = type(value).__name__
    if plain.is_table(value):
        return {"type_name": f"pandas.{'Series' if value.ndim == 1 else 'DataFrame'}", "preview": tables.preview(value)}
    if plain.is_a(value, "numpy", "ndarray"):
        return {"type_name": f"numpy.{name} of {value.dtype}, with shape {value.shape}"}
    if isinstance(value, PurePath):
        return {"type_name": "str (a path on the host; its file is not in the sandbox)"}
    if isinstance(value, (dspy.Type, dspy.SandboxSerializable, os.PathLike)) or type(value) in _CONTAINERS:
        return {}
    if isinstance(value, (pydantic.BaseModel, enum.Enum, *_CONTAINERS)) or dataclasses.is_dataclass(value):
        with contextlib.suppress(Unsendable):  # sending it will say so
            return {"type_name": f"{type(values.simplify(value)).__name__} (a plain one, made from the host's {name})"}
    return {}
