"""What the model is told when a worker has been replaced, in words that let it go on in one step."""

import pydantic

from ..protocol.lines import ProtocolError
from ..protocol.messages import Done
from ..protocol.values import loads
from .step import WorkerDied

_MOST_NAMES = 50


class _Restored(pydantic.BaseModel):
    as_of: int
    lost: list[str]
    reset: list[str]


def describe(death: WorkerDied, done: Done, body: bytes, last_finished: int, between_turns: bool) -> str:
    """`done` and `body` are the result of bringing the variables back."""
    if between_turns:
        cause = f"The Python process died before this turn ({death.how})."
    elif death.was_running:
        cause = f"The Python process died during this step ({death.how}). What the step assigned is lost."
    else:
        cause = f"The Python process died before this step ({death.how}), so none of this step's code ran."
    sentences = [death.stop_reason, cause, "A new one has the same files, inputs and tools."]
    return " ".join(filter(None, [*sentences, *_about_variables(done, body, last_finished)]))


def _about_variables(done: Done, body: bytes, last_finished: int) -> list[str]:
    if done.outcome != "value":
        return ["All variables and imports were lost."]
    try:
        restored = _Restored.model_validate(loads(body))
    except pydantic.ValidationError:
        raise ProtocolError("a malformed list of variables") from None
    if restored.as_of == last_finished:
        sentences = ["Imports and plain variables are back, as they were after the last finished step."]
    elif restored.as_of:
        sentences = ["Imports and plain variables are back, but from before the last finished step: check them."]
    else:
        return ["All variables and imports were lost."]
    if restored.lost:
        sentences.append(f"Lost, so make them again: {_listed(restored.lost)}.")
    if restored.reset:
        sentences.append(f"Back at their first values: {_listed(restored.reset)}.")
    return sentences


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(name[:80] for name in names[:_MOST_NAMES]) + more
