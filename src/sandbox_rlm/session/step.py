"""A step: what `execute` was asked to do, and what came of it."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..dspy_internals import Caller, Tool
from ..errors import StepFailed as StepFailed

Invoke = Callable[[str, list[Any], dict[str, Any]], Any]


class StopRequest:
    """It exists from the moment `execute` is called, so that an early `interrupt` is not lost."""

    def __init__(self) -> None:
        self.is_made = False
        self.thread = threading.current_thread()  # the one that called `execute`


class Restore(NamedTuple):
    """In place of code: bring back the variables as they were after the step `as_of`."""

    as_of: int
    with_imports: bool


@dataclass(frozen=True)
class Step:
    code: str
    variables: Mapping[str, Any]
    fields: list[str] | None
    tools: Mapping[str, Tool]
    invoke: Invoke
    caller: Caller | None = None
    stop: StopRequest = field(default_factory=StopRequest)
    text_fields: Sequence[str] = ()
    turn: int = 0  # counts from 1 in a conversation
    introduction: tuple[str, ...] = ()  # notes for the model that hold for this turn only
    is_repeated: bool = False  # set-up that is run again in a new worker
    restore: Restore | None = None

    @property
    def is_setup(self) -> bool:
        return self.caller is not None and self.caller.is_setup

    @property
    def is_read_by_model(self) -> bool:
        """Without output fields the result is a value, for Flex or for a person."""
        return self.fields is not None and not self.is_setup

    @property
    def needs_all_inputs(self) -> bool:
        """A model cannot leave its inputs out to go and make room, so its steps run without those that do not fit."""
        return bool(self.code) and not (self.is_read_by_model or self.is_repeated)


@dataclass(frozen=True)
class Result:
    outcome: str  # as in `Done`
    text: str
    body: bytes


@dataclass
class WorkerDied(Exception):
    how: str
    printed: str
    was_running: bool  # whether the step's code had begun
    stop_reason: str | None
    next_worker: int
    last_checkpoint: int  # the last finished step that had variables to save
