"""What a call's model must know and the standing instructions cannot say: in its prompt, or else at its first step."""

import contextlib
import dataclasses
import enum
import os
from collections.abc import Iterator
from pathlib import PurePath

import dspy
import pydantic

from . import instructions, values
from .dspy_internals import Prompt, RlmCall
from .options import Options
from .protocol.refusal import Unsendable

_CONTAINERS = (dict, list, tuple, set)


def notes(prompt: Prompt, own_instructions: str, options: Options, turn: int) -> Iterator[str]:
    """`turn` counts from 1 in a conversation, and is 0 outside one."""
    yield instructions.corrections(prompt.text, prompt.factory_instructions or own_instructions, options)
    if prompt.has_history and turn <= 1:
        yield "This is a new sandbox. The variables, imports and files of earlier turns are gone."
    elif turn > 1 and not (prompt.has_history and instructions.LASTS_ALL_TURNS in prompt.text):
        yield "The variables, imports and files of this conversation's earlier turns are still here."


def mend_type_names(call: RlmCall) -> None:
    """The prompt names each input's class on the host, which the guest may not have."""
    for position, variable in enumerate(call.variables):
        if became := _what_it_becomes(call.all_inputs.get(variable.name)):
            call.variables[position] = variable.model_copy(update={"type_name": became})


def _what_it_becomes(value: object) -> str | None:
    name = type(value).__name__
    if isinstance(value, PurePath):
        return "str (a path on the host; its file is not in the sandbox)"
    if isinstance(value, (dspy.Type, dspy.SandboxSerializable, os.PathLike)) or type(value) in _CONTAINERS:
        return None
    if isinstance(value, (pydantic.BaseModel, enum.Enum, *_CONTAINERS)) or dataclasses.is_dataclass(value):
        with contextlib.suppress(Unsendable):  # sending it will say so
            return f"{type(values.simplify(value)).__name__} (a plain one, made from the host's {name})"
    return None
