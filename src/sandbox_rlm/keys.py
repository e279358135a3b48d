"""Keeps secrets out of saved programs, reprs, errors and whatever else the host tells the guest.

A secret is the value of a variable whose name ends in a word such as TOKEN or PASSWORD, or the login in a URL. Text
that is shown has each replaced by `***`. A pickle has a variable's name in place of each, and the loaded program reads
the value from its own environment.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

OPTIONS_WITH_SECRETS = ("env", "setup", "packages", "installable")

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
# Source code may have a template there, such as {user}:{password} or $LOGIN. This matches only what a login can hold.
_LITERAL_LOGIN = re.compile(r"(?<=://)(?!git@)((?:[\w.~:+=!*-]|%[0-9a-fA-F]{2})+)(?=@([\w.-]+))")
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


@dataclass(frozen=True)
class PartlySaved:
    """What a saved program holds in place of a text with secrets in it. Saves name this class and its attribute."""

    parts: tuple[str | NotSaved, ...]


def for_saving(variable: str, value: Any) -> Any:
    """`value`, or `NotSaved` in place of one that is named like a secret or has a secret in it."""
    is_secret = isinstance(value, str) and value and (_SECRET_NAME.search(variable) or redact(value) != value)
    return NotSaved(variable) if is_secret else value


def option_for_saving(option: str, value: Any, env: Mapping[str, Any]) -> Any:
    """The value of one of `OPTIONS_WITH_SECRETS`, without its secrets. `env` is the option of that name."""
    if isinstance(value, Mapping):
        return {variable: for_saving(variable, each) for variable, each in value.items()}
    variables = {
        secret: variable
        for variable, secret in (*os.environ.items(), *env.items())
        if isinstance(secret, str) and len(secret) >= _SHORTEST_SECRET
        if _SECRET_NAME.search(variable) or _LOGIN_IN_URL.search(secret)
    }
    logins: dict[str, list[str]] = {}
    if isinstance(value, (list, tuple, set, frozenset)):
        return [_text_for_saving(each, option, variables, logins) for each in value]
    return _text_for_saving(value, option, variables, logins)


def _text_for_saving(text: Any, option: str, variables: dict[str, str], logins: dict[str, list[str]]) -> Any:
    """`variables` names the variable of each known secret. `logins` collects the other logins, by their host."""
    if not isinstance(text, str):
        return text
    known = [re.escape(secret) for secret in sorted(variables, key=len, reverse=True)]
    parts: list[str | NotSaved] = []
    for position, piece in enumerate(re.split(f"({'|'.join(known)})", text) if known else [text]):
        parts += [NotSaved(variables[piece])] if position % 2 else _split_at_logins(piece, option, logins)
    return text if parts == [text] else PartlySaved(tuple(parts))


def _split_at_logins(text: str, option: str, logins: dict[str, list[str]]) -> Iterator[str | NotSaved]:
    """No variable holds these logins, so each gets a name, such as PACKAGES_LOGIN_GITHUB_COM."""
    end = 0
    for match in _LITERAL_LOGIN.finditer(text):
        login, host = match.groups()
        name = re.sub(r"\W", "_", f"{option}_login_{host}").upper()
        if login not in logins.setdefault(name, []):
            logins[name].append(login)
        number = logins[name].index(login) + 1
        yield text[end : match.start()]
        yield NotSaved(name if number == 1 else f"{name}_{number}")
        end = match.end()
    yield text[end:]


def from_environment(variable: str) -> str:
    if value := os.environ.get(variable):
        return value
    raise LookupError(
        f"Set the environment variable {variable}. This program's sandbox needs it, "
        "and the value looked like a secret, so it was left out when the program was saved."
    )


def with_secrets(saved: Any, read: Callable[[str], str] = from_environment) -> Any:
    """A copy of nested dicts and lists, with each secret put back. `read` gives the value of a variable."""
    match saved:
        case dict():
            return {key: with_secrets(value, read) for key, value in saved.items()}
        case list():
            return [with_secrets(value, read) for value in saved]
        case PartlySaved():
            return "".join(with_secrets(part, read) for part in saved.parts)
        case NotSaved():
            return read(saved.variable)
    return saved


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
