"""What a call's model must know and the standing instructions cannot say. It is told at its first step."""

from collections.abc import Iterator

from . import instructions
from .dspy_internals import Prompt
from .options import Options


def notes(prompt: Prompt, own_instructions: str, options: Options, turn: int) -> Iterator[str]:
    """`turn` counts from 1 in a conversation, and is 0 outside one."""
    yield instructions.corrections(prompt.text, prompt.factory_instructions or own_instructions, options)
    if prompt.has_history and turn <= 1:
        yield "This is a new sandbox. The variables, imports and files of earlier turns are gone."
    elif turn > 1 and not (prompt.has_history and instructions.LASTS_ALL_TURNS in prompt.text):
        yield "The variables, imports and files of this conversation's earlier turns are still here."
