"""Keeps secrets out of saved programs, reprs, errors and whatever else the host tells the guest.

A secret is the value of a variable whose name ends in a word such as TOKEN or PASSWORD, or the login in a URL. Text
that is shown has each replaced by `***`. A pickle has the variable's name in place of its value, and the loaded
program reads the value from its own environment.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

# Only the end of a name counts, since that says what the value is: TOKEN_PATH is a path, and MAX_TOKENS a number.
_SECRET_NAME = re.compile(
    r"""(
        password | passwd | passphrase | secret | token | apikey  # also when run together, as in PGPASSWORD
        | (^|_) (key | pass | pat | auth | credentials?)          # only as a whole word, unlike in BYPASS
        | _pwd                                                    # MYSQL_PWD, but not the working directory
    ) (_?\d+)? $""",
    re.IGNORECASE | re.VERBOSE,
)
_LOGIN_IN_URL = re.compile(r"(?<=://)(?!git@)[^/\s\"]+@")  # in ssh://git@host, the user is everyone's
_QUERY_IN_URL = re.compile(r"(://[^\s?]*)\?[^\s`'\")]+")
_SHORTEST_SECRET = 8  # removing shorter values from a text would garble it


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


@dataclass(frozen=True)
class NotSaved:
    """What a saved program holds in place of a secret. Saves name this class and its attribute."""

    variable: str


def for_saving(variable: str, value: Any) -> Any:
    """`value`, or `NotSaved` in place of one that is named like a secret or has a secret in it."""
    is_secret = isinstance(value, str) and value and (_SECRET_NAME.search(variable) or redact(value) != value)
    return NotSaved(variable) if is_secret else value


def env_for_saving(env: Mapping[str, Any]) -> dict[str, Any]:
    return {variable: for_saving(variable, value) for variable, value in env.items()}


def with_secrets(saved: Any) -> Any:
    """A copy of nested dicts and lists, with each `NotSaved` read from the environment. Raises `LookupError`."""
    if isinstance(saved, dict):
        return {key: with_secrets(value) for key, value in saved.items()}
    if isinstance(saved, list):
        return [with_secrets(value) for value in saved]
    if not isinstance(saved, NotSaved):
        return saved
    if value := os.environ.get(saved.variable):
        return value
    raise LookupError(
        f"Set the environment variable {saved.variable}. This program passes it to its sandbox, "
        "and the value looked like a secret, so it was left out when the program was saved."
    )


def may_be_secret(name: str, value: str) -> bool:
    return len(value) >= _SHORTEST_SECRET and isinstance(for_saving(name, value), NotSaved)


def redact(text: str, known: Iterable[str] = ()) -> str:
    """`text` without the `known` secrets, those in the host's environment, or the logins in URLs."""
    return redactor(known)(text)


def redactor(known: Iterable[str] = ()) -> Callable[[str], str]:
    """`redact` for many texts. It reads the environment once."""
    in_environment = (value for name, value in os.environ.items() if _SECRET_NAME.search(name))
    long_enough = (secret for secret in {*known, *in_environment} if len(secret) >= _SHORTEST_SECRET)
    secrets = sorted(long_enough, key=len, reverse=True)  # one secret may be a part of another

    def without_secrets(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, "***")
        return without_logins(text, "***@")

    return without_secrets


def without_logins(text: str, replacement: str = "") -> str:
    """`text` with the `user:password@` of each URL replaced. By default the URLs stay valid."""
    return _LOGIN_IN_URL.sub(replacement, text)


def redact_downloads(text: str) -> str:
    """As `redact`, and without the queries of URLs too, since the query of a download is often its signature."""
    return _QUERY_IN_URL.sub(r"\1?***", redact(text))
