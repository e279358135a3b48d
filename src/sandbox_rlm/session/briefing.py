"""Notes for the model. Each is said once, at the end of the text of the next step that the model reads."""

import collections
import contextlib
from collections.abc import Iterable


class Briefing:
    """Any thread may add to it, also during the step that is to carry the note."""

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

    def appended_to(self, text: str) -> str:
        """`text`, and then a line for each waiting note, which now counts as said."""
        notes = dict.fromkeys(self._notes.popleft() for _ in range(len(self._notes)))
        if not notes:
            return text
        lines = [text.removesuffix("\n")] if text else []
        return "\n".join([*lines, *(f"[Sandbox] {note}" for note in notes)])
