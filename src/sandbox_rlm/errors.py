"""The failure that a session outlives. One that ends it is `lifecycle.Ended`."""


class StepFailed(Exception):
    """The step failed for a reason other than its own exception, and the session goes on. The model reads this."""

    def __init__(self, printed: str, explanation: str) -> None:
        super().__init__("\n".join(filter(None, [printed.removesuffix("\n"), explanation])))
