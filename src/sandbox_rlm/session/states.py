"""What a session and a step can be doing, and what moves them on. There is no I/O here, and no clock is read.

A step is sent on the one change from "waiting" to "running", and nothing leads back, so it runs at most once.

The deadline has a clock of its own, so that a step is not blamed for a lost connection or a suspended host. It leaves
out the time without a connection, and the longest gap between two ticks. Other gaps count, since a host that is merely
busy, as with a tool that holds the GIL, leaves one after another.
"""

import math
from collections.abc import Mapping
from typing import Generic, Literal, TypeVar

State = TypeVar("State", bound=str)
Event = TypeVar("Event", bound=str)


class StateMachine(Generic[State, Event]):
    def __init__(self, transitions: Mapping[State, Mapping[Event, State]]) -> None:
        """It starts in the table's first state."""
        self.state = next(iter(transitions))
        self._transitions = transitions

    def handle(self, event: Event) -> bool:
        """Whether the event meant anything in this state. Events race, so one that comes too late is no error."""
        changes = self._transitions[self.state]
        self.state = changes.get(event, self.state)
        return event in changes


_SessionStage = Literal["new", "starting", "unused", "used", "ended"]
SessionEvent = Literal["start", "started", "use", "start over", "close"]

# Only a sandbox that holds nothing of the user's may be given up for another.
SESSION_TRANSITIONS: dict[_SessionStage, dict[SessionEvent, _SessionStage]] = {
    "new": {"start": "starting", "close": "ended"},
    "starting": {"started": "unused", "start over": "new", "close": "ended"},
    "unused": {"use": "used", "start over": "new", "close": "ended"},
    "used": {"use": "used", "close": "ended"},
    "ended": {},
}


class SessionState(StateMachine[_SessionStage, SessionEvent]):
    def __init__(self) -> None:
        super().__init__(SESSION_TRANSITIONS)


_StepStage = Literal["waiting", "running", "stopping", "finished", "cancelled", "lost"]
_StepEvent = Literal["send", "stop", "done", "died"]

STEP_TRANSITIONS: dict[_StepStage, dict[_StepEvent, _StepStage]] = {
    "waiting": {"send": "running", "stop": "cancelled", "died": "lost"},
    "running": {"stop": "stopping", "done": "finished", "died": "lost"},
    "stopping": {"done": "finished", "died": "lost"},
    "finished": {},
    "cancelled": {},
    "lost": {},
}
TICK_SECONDS = 0.1
_REPORT_SECONDS = 30  # after the grace, for the relay to say that it killed the worker


class StepState(StateMachine[_StepStage, _StepEvent]):
    def __init__(self, timeout: float | None, grace: int, longest_pause: float) -> None:
        super().__init__(STEP_TRANSITIONS)
        self.is_paused = False  # the step is waiting for packages
        self._time_left = timeout or math.inf
        self._pause_left = longest_pause  # in all, however often the guest asks
        self._stop_left: float = grace + _REPORT_SECONDS
        self._longest_gap = TICK_SECONDS

    def tick(self, seconds: float, is_attached: bool) -> Literal["overdue", "unresponsive"] | None:
        if not is_attached:
            return None
        if seconds > self._longest_gap:
            seconds, self._longest_gap = self._longest_gap, seconds
        if self.state == "stopping":
            self._stop_left -= seconds
            return "unresponsive" if self._stop_left <= 0 else None
        if self.is_paused and self._pause_left > 0:
            self._pause_left -= seconds
        else:
            self._time_left -= seconds
        return "overdue" if self.state == "running" and self._time_left <= 0 else None
