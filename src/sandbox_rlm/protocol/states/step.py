"""The life of a step, and its deadline.

A step is sent on the one change from "waiting" to "running", and nothing leads back, so it runs at most once.

The deadline has a clock of its own, which counts only the time in which the host could have heard that the step was
over. So a step that ends in time is not blamed for a lost connection or a sleeping host.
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
_LONGEST_TICK = 0.5  # anything longer means that the host was not running
_REPORT_SECONDS = 30  # after the grace, for the relay to say that it killed the worker


class StepState(StateMachine[State, Event]):
    def __init__(self, timeout: float | None, grace: int, longest_pause: float) -> None:
        super().__init__(TRANSITIONS)
        self.is_paused = False  # the step is waiting for packages
        self._time_left = timeout or math.inf
        self._pause_left = longest_pause  # in all, however often the guest asks
        self._stop_left: float = grace + _REPORT_SECONDS

    def tick(self, seconds: float, is_attached: bool) -> Literal["overdue", "unresponsive"] | None:
        if not is_attached:
            return None
        if seconds > _LONGEST_TICK:
            seconds = TICK_SECONDS
        if self.state == "stopping":
            self._stop_left -= seconds
            return "unresponsive" if self._stop_left <= 0 else None
        if self.is_paused and self._pause_left > 0:
            self._pause_left -= seconds
        else:
            self._time_left -= seconds
        return "overdue" if self.state == "running" and self._time_left <= 0 else None
