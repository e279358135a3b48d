"""The life of a session, and of the workers that succeed each other in it."""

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
MAX_FRUITLESS_WORKERS = 3


class SessionState(StateMachine[State, Event]):
    def __init__(self) -> None:
        super().__init__(TRANSITIONS)


class Workers:
    """Numbers the workers, and tells when another is not worth starting."""

    def __init__(self) -> None:
        self.current = 1
        self._last_to_finish_a_step = 0

    def finished_a_step(self) -> None:
        self._last_to_finish_a_step = self.current

    def replace(self) -> bool:
        """After a death. False if too many in a row have died without finishing a step."""
        fruitless = self.current - self._last_to_finish_a_step
        self.current += 1
        return fruitless < MAX_FRUITLESS_WORKERS
