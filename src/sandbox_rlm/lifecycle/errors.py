"""The failures that end a session."""


class Ended(Exception):
    """The session is over. The message says why."""


class Expired(Ended):
    """The sandbox no longer exists."""


class ConnectionLost(Ended):
    """The sandbox may still exist, but it cannot be reached again."""
