"""A call's fields: the checks on its inputs, how the prompt describes them, and the fitting of its answer.

DSPy checks no input, and reads an answer generously: it makes a string of anything for a `str` field, a list of any
iterable for a list, and JSON of any text. With files, tables and arrays, each of those is a wrong value in silence.
"""

import contextlib
import dataclasses
import enum
import json
import os
import sys
import typing
from collections.abc import Mapping
from pathlib import PurePath, PurePosixPath
from types import FrameType
from typing import Any

import dspy
import pydantic

from ..fields import annotations, paths, tables
from ..transfer.sources import HostPath
from ..values import host, named_tuples, plain
from ..values.refusal import Unsendable
from . import compatibility
from .bridge import Bridge
from .compatibility import Feature

UNKNOWN_SIGNATURE = "the `forward` in which we look for a call's signature, which is needed for fields that hold tables"

_CONTAINERS = (dict, list, tuple, set)


# Inputs.


def check_inputs(inputs: Mapping[str, Any], signature: Any) -> None:
    """Refuse a call that cannot work, before a sandbox or a model call is paid for."""
    if packages_for(signature):
        tables.require_pandas()
    for name, field in signature.input_fields.items():
        if name in inputs and (_names_a_path(field.annotation) or tables.is_named_in(field.annotation)):
            _check_input(name, inputs[name], annotations.choices(field.annotation))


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
            _check_input(f"{place}[{key!r:.60}]", item, annotations.choices_inside(wanted, key))


def _takes(annotation: Any, value: Any) -> bool:
    if typing.get_origin(annotation) is typing.Literal:
        return value in typing.get_args(annotation)
    return annotations.class_of(annotation) in type(value).__mro__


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
    return any(isinstance(part, type) and HostPath in part.__mro__ for part in annotations.parts(annotation))


def packages_for(signature: Any) -> list[str]:
    """The model cannot build a table for an output without them, and may have been given none."""
    has_table = any(tables.is_named_in(field.annotation) for field in signature.output_fields.values())
    return ["pandas", "pyarrow"] if has_table else []


def sent_at_every_step(inputs: Mapping[str, Any], may_have_dspys_types: bool) -> dict[str, Any]:
    """DSPy sends the other inputs once, in a form of its own."""
    is_sent_once = _holds_dspys_type if may_have_dspys_types else _is_serializable
    return {name: value for name, value in inputs.items() if not is_sent_once(value)}


def _is_serializable(value: object) -> bool:
    return isinstance(value, dspy.SandboxSerializable)


def _holds_dspys_type(value: Any) -> bool:
    if isinstance(value, (dspy.Type, dspy.SandboxSerializable)):
        return True
    if isinstance(value, (dict, pydantic.BaseModel)):
        return any(map(_holds_dspys_type, dict(value).values()))
    return isinstance(value, (*_CONTAINERS, frozenset)) and any(map(_holds_dspys_type, value))


def descriptions(inputs: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """The prompt describes each input as the host holds it. These changes have it say what the guest will hold."""
    return {name: changes for name, value in inputs.items() if (changes := _description(value))}


def _description(value: Any) -> dict[str, str]:
    name = type(value).__name__
    if plain.is_table(value):
        return {"type_name": tables.type_name(value), "preview": tables.preview(value)}
    if plain.is_a(value, "numpy", "ndarray"):
        return {"type_name": f"numpy.{name} of {value.dtype}, with shape {value.shape}"}
    if plain.is_arrow_array(value):
        return {"type_name": f"pyarrow.{name} of {value.type}, with {len(value):,} items"}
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
            return {"type_name": f"{type(host.simplify(value)).__name__} (a plain one, made from the host's {name})"}
    return {}


# Outputs.


def fitted_answer(submitted: Mapping[str, Any], types: Mapping[str, Any]) -> dict[str, Any]:
    """What was submitted, in a form that DSPy will read rightly as these types."""
    if trouble := tables.check_submitted(submitted, types):
        raise dspy.CodeExecutionError(f"SUBMIT: {trouble}")
    answer = {}
    for name, value in submitted.items():
        wanted = types.get(name, Any)
        if type(value) is str and value and _takes_only_paths(wanted):
            # DSPy would repair a string as JSON, which makes [1] of "a[1].csv". It leaves other objects alone.
            answer[name] = PurePosixPath(value)
        else:
            answer[name] = annotations.with_lists_where_asked(value, wanted)
    return answer


def refuse_what_needs_a_signature(submitted: Mapping[str, Any]) -> None:
    if tables.is_in(submitted) or annotations.holds_array(submitted):
        raise compatibility.Unsupported(UNKNOWN_SIGNATURE)


def fitted_flex_result(result: Any, types: Mapping[str, Any], bridge: Bridge | None) -> Any:
    """Flex gets its outputs as JSON, and reads them after it has shut the sandbox down. So files are fetched now."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):  # Flex will meet the same error
        outputs = json.loads(result)
        if bridge:
            outputs = {
                name: annotations.with_lists_where_asked(value, types.get(name, Any))
                for name, value in outputs["fields"].items()
            }
            result = json.dumps({"fields": outputs})
        for name, value in outputs.items():
            if _names_a_path(types.get(name)):
                pydantic.TypeAdapter(types[name]).validate_python(bridge.decoded(value) if bridge else value)
    return result


def _takes_only_paths(annotation: Any) -> bool:
    choices = annotations.choices(annotation)
    return str not in choices and any(HostPath in annotations.class_of(choice).__mro__ for choice in choices)


def _text_before_repair(value: object) -> str | None:
    """When RLM runs out of steps, its model writes the answer as text, and DSPy repairs that before we see it."""
    frame: FrameType | None = sys._getframe() if compatibility.has(Feature.FALLBACK_PATHS) else None
    while frame and frame.f_code.co_name != "parse_value":
        frame = frame.f_back
    names = frame.f_locals if frame else {}
    return names.get("value") if "candidate" in names and names["candidate"] is value else None


paths.text_before_repair = _text_before_repair
