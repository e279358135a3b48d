"""Whether the host can reach the relay, and when a quiet connection counts as lost."""

from typing import Literal

from .table import StateMachine

State = Literal["attaching", "attached", "reattaching", "closed"]
Event = Literal["ready", "lost", "close"]

_FOR_EVERY_BACKEND: dict[State, dict[Event, State]] = {
    "attaching": {"ready": "attached", "close": "closed"},
    "attached": {"lost": "closed", "close": "closed"},
    "closed": {},
}
TRANSITIONS: dict[State, dict[Event, State]] = _FOR_EVERY_BACKEND | {
    "attached": {"lost": "reattaching", "close": "closed"},
    "reattaching": {"ready": "attached", "close": "closed"},
}


class ConnectionState(StateMachine[State, Event]):
    def __init__(self, can_reattach: bool) -> None:
        super().__init__(TRANSITIONS if can_reattach else _FOR_EVERY_BACKEND)


class Silence:
    """Counts the heartbeats that were missed. It counts and does not time, so a host that slept blames nobody."""

    def __init__(self, can_reattach: bool) -> None:
        # A false alarm costs only a new connection, or else the whole session.
        self.limit = 5 if can_reattach else 15
        self._missed = 0
        self._has_heard = False
        self._awaited: int | None = None

    def heard(self) -> None:
        self._has_heard = True

    def is_too_long(self, acknowledged: int, has_backlog: bool) -> bool:
        """Ask once for each heartbeat. A connection that carries nothing towards the guest is silent too."""
        is_healthy = self._has_heard and acknowledged != self._awaited
        self._missed = 0 if is_healthy else self._missed + 1
        self._has_heard, self._awaited = False, acknowledged if has_backlog else None
        return self._missed >= self.limit
