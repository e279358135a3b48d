"""A step: what `execute` was asked to do, and what came of it."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

FIRST_WORKER = 1


class Tool(NamedTuple):
    """A function on the host that the guest may call."""

    description: dict[str, Any]  # its name, doc, parameters and return type, for the guest's stub
    run: Callable[[list[Any], dict[str, Any]], Any]
    secrets: Callable[[BaseException | None], list[str]]  # those that this error of its might quote
    starts_sandboxes: bool = False  # any that it starts are nested in this one
    sandbox_keyword: str | None = None  # the argument that says which nested sandbox a call is for


class StopRequest:
    """Says whether a step has been asked to stop, and stands for that step while it has the session to itself.

    It exists from the moment `execute` is called, so that an early `interrupt` is not lost.
    """

    def __init__(self) -> None:
        self.is_requested = False
        self.thread = threading.current_thread()  # the one that called `execute`


class Restore(NamedTuple):
    """In place of code: bring back the variables as they were after the step `as_of`."""

    as_of: int
    with_imports: bool


@dataclass(frozen=True)
class Step:
    code: str
    variables: Mapping[str, Any] = field(default_factory=dict)
    fields: list[str] | None = None  # what SUBMIT takes. If None, a last expression gives its value, not its repr.
    tools: Mapping[str, Tool] = field(default_factory=dict)  # the same object for as long as they do not change
    check_import: Callable[[str], None] = lambda module: None  # it may refuse a module that the guest asks for
    stop: StopRequest = field(default_factory=StopRequest)
    turn: int = 0  # counts from 1 in a conversation
    is_read_by_model: bool = False  # so notes for the model can be added to its text
    on_end: Callable[[str, list[str]], None] | None = None  # gets what it printed, and the paths of its charts
    is_setup: bool = False  # it only prepares the REPL, so it can be run again
    # These are set for the steps of an RLM or Flex call.
    is_in_call: bool = False
    is_last: bool = False  # no step will follow, whether or not it submits
    prelude: str = ""  # runs first, and is left out of line numbers
    introduction: tuple[str, ...] = ()  # notes for the model that hold for this turn only
    # These are set only by `Repl`.
    is_repeated: bool = False  # set-up that is run again in a new worker
    restore: Restore | None = None
    state: str | None = None  # in place of code: save or load a conversation's variables

    @property
    def is_aside(self) -> bool:
        """Whether it is in an RLM call but is neither set-up nor the model's: the user's own step, or a restore."""
        return self.fields is not None and not (self.is_read_by_model or self.is_setup)

    @property
    def needs_all_inputs(self) -> bool:
        """A model cannot leave its inputs out to go and make room, so its steps run without those that do not fit."""
        return bool(self.code) and not (self.is_read_by_model or self.is_repeated)

    def ends_call(self, outcome: str) -> bool:
        """Flex takes its answer from the one step that gives a value."""
        return outcome == "submitted" or self.is_last or (self.is_in_call and outcome == "value" and not self.is_setup)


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
