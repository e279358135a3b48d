"""Keeps credentials out of reprs, pickles, errors and whatever else the host tells the guest."""

import os
import re
from collections.abc import Iterable
from typing import Any, Self

_SECRET_NAME = re.compile(r"(^|_)(api_?key|key|token|secret|password|credentials?|auth)$", re.IGNORECASE)
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s\"']+@")
_SHORTEST_SECRET = 8


class ApiKey:
    """A key that was given, or else the one in `variable` when it is needed. Copies keep it; pickles do not."""

    def __init__(self, variable: str, given: str | None = None) -> None:
        self.variable = variable
        self._given = given

    def reveal(self) -> str:
        return (self._given or os.environ.get(self.variable, "")).strip()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.variable,)


def may_be_secret(name: str, value: str) -> bool:
    return len(value) >= _SHORTEST_SECRET and (bool(_SECRET_NAME.search(name)) or redact(value) != value)


def redact(text: str, known: Iterable[str] = ()) -> str:
    """`text` without the `known` secrets, those in environment variables named like one, or those in URLs."""
    in_environment = (value for name, value in os.environ.items() if _SECRET_NAME.search(name))
    for secret in (*known, *in_environment):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return _URL_CREDENTIALS.sub("***@", text)
