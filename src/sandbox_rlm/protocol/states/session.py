"""The life of a session."""

from typing import Literal

from .table import StateMachine

State = Literal["new", "starting", "unused", "used", "ended"]
Event = Literal["start", "started", "use", "start over", "close"]

# Only a sandbox that holds nothing of the user's may be given up for another.
TRANSITIONS: dict[State, dict[Event, State]] = {
    "new": {"start": "starting", "close": "ended"},
    "starting": {"started": "unused", "start over": "new", "close": "ended"},
    "unused": {"use": "used", "start over": "new", "close": "ended"},
    "used": {"use": "used", "close": "ended"},
    "ended": {},
}


class SessionState(StateMachine[State, Event]):
    def __init__(self) -> None:
        super().__init__(TRANSITIONS)
