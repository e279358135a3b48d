"""The two ways to fail: `Ended`, after which the sandbox is deleted, and `StepFailed`, after which it goes on."""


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
