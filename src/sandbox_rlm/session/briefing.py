"""What the model is told of events in its sandbox: notes that wait for its next step, and the report of a restart."""

import collections
import contextlib
import re
from collections.abc import Iterable, Iterator

import pydantic

from ..errors import some_of
from ..protocol.messages import Done
from ..protocol.stream import ProtocolError
from ..values.codec import loads
from .step import WorkerDied


class Briefing:
    """Each note is said once, at the end of the next text that the model reads.

    Any thread may add to it, also during the step that is to carry the note.
    """

    def __init__(self) -> None:
        self._notes: collections.deque[str] = collections.deque()

    def add(self, text: str) -> None:
        """`text` is one or more whole sentences. One that is already waiting is not doubled."""
        if text:
            self._notes.append(text)

    def withdraw(self, notes: Iterable[str]) -> None:
        """Those that have not been said yet will not be."""
        for note in notes:
            with contextlib.suppress(ValueError):
                self._notes.remove(note)

    @property
    def waiting(self) -> list[str]:
        return list(self._notes)

    def appended_to(self, text: str) -> str:
        """`text`, and then a line for each waiting note, which now counts as said."""
        notes = dict.fromkeys(self._notes.popleft() for _ in range(len(self._notes)))
        if not notes:
            return text
        lines = [text.removesuffix("\n")] if text else []
        return "\n".join([*lines, *(f"[Sandbox] {note}" for note in notes)])


SETUP_LEFT_OUT = "The set-up code was not run in the new process, since that kept dying. What it defined is missing."
WORKERS_KEEP_DYING = "New ones keep dying too, so something that earlier code left running may be killing them."

_SUCCESSOR = "A new one has the same files, inputs and tools, but no threads, child processes, seeds or settings."
_RESUMED = (
    "This conversation goes on in a new sandbox. The working directory, imports, plain variables and inputs of earlier "
    "turns are back, but no other files, threads, child processes, seeds or settings."
)
_MOST_NAMES = 50


class _Restored(pydantic.BaseModel):
    as_of: int = 0
    lost: list[str]
    reset: list[str]
    detached: list[str]
    moved: list[str] = []


def is_shortage(error: str) -> bool:
    return bool(re.search("Too many open files|No space left|disk is full|MemoryError", error))


def on_postponed_setup(error: str) -> str:
    return (
        "This turn's set-up could not finish, so some inputs or packages are missing. Close or delete what earlier "
        f"turns left, and it will be tried again before the next step. The error was: {error[-500:]}"
    )


def on_death(death: WorkerDied, is_before_turn: bool) -> str:
    if is_before_turn:
        cause = f"The Python process died before this turn ({death.how})."
    elif death.was_running:
        cause = f"The Python process died during this step ({death.how}). What the step assigned is lost."
    else:
        cause = f"The Python process died before this step ({death.how}), so none of this step's code ran."
    return f"{death.stop_reason} {cause}" if death.stop_reason else cause


def on_variables(restoring: Done, body: bytes, altered_inputs: list[str], last_finished: int) -> str:
    """From the result of the step that restored them in a new worker."""
    restored = _read(body) if restoring.outcome == "value" else None
    if restored is None or not (restored.as_of or restored.as_of == last_finished):
        return f"{_SUCCESSOR} All variables and imports were lost."
    is_current = restored.as_of == last_finished
    when = (
        "as they were after the last finished step"
        if is_current
        else "but from before the last finished step: check them"
    )
    return " ".join([_SUCCESSOR, f"Imports and plain variables are back, {when}.", *_losses(restored, altered_inputs)])


def on_resuming(body: bytes) -> list[str]:
    """From the result of the step that loaded a saved state. It names no path, so a rerun gets the same text."""
    return [_RESUMED, *_losses(_read(body), [])]


def _read(body: bytes) -> _Restored:
    try:
        return _Restored.model_validate(loads(body))
    except pydantic.ValidationError:
        raise ProtocolError("a malformed list of variables") from None


def _losses(restored: _Restored, altered_inputs: list[str]) -> Iterator[str]:
    for opening, names in (
        (
            "Now copies, which no longer share data with the array, file or module that they came from",
            restored.detached,
        ),
        ("Lost, so make them again", restored.lost),
        ("Back at their first values", restored.reset + altered_inputs),
        ("The working directory has another path now, and these hold the old one as text", restored.moved),
    ):
        if names:
            yield f"{opening}: {some_of(names, _MOST_NAMES)}."
