"""What is done for an RLM call once its sandbox is up and before its model is first asked."""

import contextlib
import dataclasses
import enum
import os
import typing
from pathlib import PurePath
from typing import Any

import dspy
import pydantic

from . import field_types, values
from .dspy_internals import RlmCall
from .fields import tables
from .protocol import named_tuples, plain
from .protocol.refusal import Unsendable
from .transfer.sources import HostPath

_CONTAINERS = (dict, list, tuple, set)


def check_fields(call: RlmCall) -> None:
    """Refuse a call that cannot work, before a model call is paid for."""
    if packages_for_outputs(call):
        tables.require_pandas()
    for name, value in call.all_inputs.items():
        annotation = call.input_types.get(name, Any)
        if _names_a_path(annotation) or tables.is_named_in(annotation):
            _check_input(name, value, field_types.choices(annotation))


def _check_input(place: str, value: Any, wanted: list[Any]) -> None:
    """DSPy does not check inputs, so the model would get a file's name where the field promises its contents."""
    if not wanted or Any in wanted or isinstance(value, HostPath):
        return
    if isinstance(value, (str, os.PathLike, dspy.Type)):
        if not any(_takes(choice, value) for choice in wanted):
            _refuse_stand_in(place, value, wanted)
    elif isinstance(value, _CONTAINERS) or dataclasses.is_dataclass(value):
        items = value if isinstance(value, _CONTAINERS) else plain.fields(value, as_previewed=False)
        for key, item in items.items() if isinstance(items, dict) else enumerate(items):
            _check_input(f"{place}[{key!r:.60}]", item, field_types.choices_inside(wanted, key))


def _takes(annotation: Any, value: Any) -> bool:
    if typing.get_origin(annotation) is typing.Literal:
        return value in typing.get_args(annotation)
    return field_types.class_of(annotation) in type(value).__mro__


def _refuse_stand_in(place: str, value: Any, wanted: list[Any]) -> None:
    if any(map(_names_a_path, wanted)):
        advice = "Pass File(path) or Directory(path), from sandbox_rlm."
    elif any(map(tables.is_named_in, wanted)):
        advice = "Pass a DataFrame, such as pandas.read_csv(path), or make the field a File and pass File(path)."
    else:
        return
    what = f"a dspy.{type(value).__name__}" if isinstance(value, dspy.Type) else "only a path"
    raise dspy.CodeInterpreterError(f"The input {place} is {what}, so nothing would be sent. {advice}")


def _names_a_path(annotation: Any) -> bool:
    return any(isinstance(part, type) and HostPath in part.__mro__ for part in field_types.parts(annotation))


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
    if plain.is_array(value):
        return {"type_name": f"pandas {name} of {value.dtype}, with {len(value):,} items"}
    if named_tuples.is_one(value):
        return {"type_name": f"{name} (a named tuple of {', '.join(value._fields)})"}
    if isinstance(value, PurePath):
        return {"type_name": "str (a path on the host; its file is not in the sandbox)"}
    if isinstance(value, (dspy.Type, dspy.SandboxSerializable, os.PathLike)) or type(value) in _CONTAINERS:
        return {}
    if isinstance(value, (pydantic.BaseModel, enum.Enum, *_CONTAINERS)) or dataclasses.is_dataclass(value):
        with contextlib.suppress(Unsendable):  # sending it will say so
            return {"type_name": f"{type(values.simplify(value)).__name__} (a plain one, made from the host's {name})"}
    return {}
