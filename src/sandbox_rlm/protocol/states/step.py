"""The life of a step, and its deadline.

A step is sent on the one change from "waiting" to "running", and nothing leads back, so it runs at most once.

The deadline has a clock of its own, so that a step is not blamed for a lost connection or a suspended host. It leaves
out the time without a connection, and the longest gap between two ticks. Other gaps count, since a host that is merely
busy, as with a tool that holds the GIL, leaves one after another.
"""

import math
from typing import Literal

from .table import StateMachine

State = Literal["waiting", "running", "stopping", "finished", "cancelled", "lost"]
Event = Literal["send", "stop", "done", "died"]

TRANSITIONS: dict[State, dict[Event, State]] = {
    "waiting": {"send": "running", "stop": "cancelled", "died": "lost"},
    "running": {"stop": "stopping", "done": "finished", "died": "lost"},
    "stopping": {"done": "finished", "died": "lost"},
    "finished": {},
    "cancelled": {},
    "lost": {},
}
TICK_SECONDS = 0.1
_REPORT_SECONDS = 30  # after the grace, for the relay to say that it killed the worker


class StepState(StateMachine[State, Event]):
    def __init__(self, timeout: float | None, grace: int, longest_pause: float) -> None:
        super().__init__(TRANSITIONS)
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
