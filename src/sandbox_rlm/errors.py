"""The two ways to fail: `Ended`, after which the sandbox is deleted, and `StepFailed`, after which it goes on."""

from collections.abc import Iterable


class Ended(Exception):
    """The session is over. The message says why."""


class Expired(Ended):
    """The sandbox no longer exists."""


class ConnectionLost(Ended):
    """The sandbox may still exist, but it cannot be reached again."""


class StepFailed(Exception):
    """The step failed for a reason other than its own exception, and the session goes on. The model reads this."""

    def __init__(self, printed: str, explanation: str) -> None:
        super().__init__("\n".join(filter(None, [printed.removesuffix("\n"), explanation])))


def some_of(names: Iterable[str], most: int = 5) -> str:
    """For a message: "a, b and 3 more". A name may come from the guest, so each is cut short."""
    names = list(names)
    rest = f" and {len(names) - most:,} more" if names[most:] else ""
    return ", ".join(name[:200] for name in names[:most]) + rest
