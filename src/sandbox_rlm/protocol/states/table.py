"""A state, and the table of its changes."""

from collections.abc import Mapping
from typing import Generic, TypeVar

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
