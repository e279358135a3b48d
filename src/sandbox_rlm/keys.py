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
_URL = re.compile(
    r"""://( (?P<user>[^\s/?:'"]*) (:(?P<password>[^\s/?'"]*))? @ )? (?P<host>[^\s/?:'"]*) (?P<rest>[^\s'"]*)""", re.X
)
_PARAMETER = re.compile(r"[?&](?P<name>[\w-]+)=(?P<value>[^&#]*)")
_is_placeholder = re.compile(r"\{.*\}|\$\{?[A-Z_0-9]+\}?|%(\(\w+\))?s").fullmatch  # for what code fills in later
_SHORTEST_TOKEN = 16  # a user name or a parameter that is shorter is just that
_may_occur_by_chance = re.compile(r".{,7}|[a-z_-]{,15}|\d{,15}").fullmatch  # such as the password "postgres"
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


def for_saving(variable: str, value: Any, known: Iterable[str] = ()) -> Any:
    """`value`, or `NotSaved` in place of one that is named like a secret or has a secret in it."""
    is_secret = isinstance(value, str) and value and (_SECRET_NAME.search(variable) or redact(value, known) != value)
    return NotSaved(variable) if is_secret else value


def option_for_saving(option: str, value: Any, env: Mapping[str, Any]) -> Any:
    """The value of one of `OPTIONS_WITH_SECRETS`, without its secrets. `env` is the option of that name."""
    # Where `env` gives a variable another value than the host has, the name stands for the one in `env`.
    hosts = {name if env.get(name, text) == text else f"HOST_{name}": text for name, text in os.environ.items()}
    variables = {
        secret: name
        for name, secret in {**hosts, **env}.items()
        if isinstance(secret, str) and (_SECRET_NAME.search(name) or _LOGIN_IN_URL.search(secret))
    }
    if isinstance(value, Mapping):
        return {variable: for_saving(variable, each, variables) for variable, each in value.items()}
    if isinstance(value, (list, tuple, set, frozenset)):
        return [_text_for_saving(each, option, variables) for each in value]
    return _text_for_saving(value, option, variables)


def _text_for_saving(text: Any, option: str, variables: dict[str, str]) -> Any:
    """`variables` names the variable of each known secret. One that is found in a URL is added, under a new name."""
    if not isinstance(text, str):
        return text
    unmistakable = [secret for secret in variables if not _may_occur_by_chance(secret)]
    cuts = [(*found.span(), "") for secret in unmistakable for found in re.finditer(re.escape(secret), text)]
    parts: list[str | NotSaved] = []
    position = 0
    for start, end, role in sorted([*cuts, *_secrets_in_urls(text)], key=lambda cut: (cut[0], -cut[1])):
        if start >= position:  # or it lies in a longer one
            if (secret := text[start:end]) not in variables:
                name = re.sub(r"\W+", "_", f"{option} {role}").strip("_").upper()
                earlier = sum(variable.startswith(name) for variable in variables.values())
                variables[secret] = f"{name}_{earlier + 1}" if earlier else name
            parts += text[position:start], NotSaved(variables[secret])
            position = end
    return PartlySaved((*parts, text[position:])) if parts else text


def _secrets_in_urls(text: str) -> Iterator[tuple[int, int, str]]:
    """Where each begins and ends, and words to name it by, such as "password db.example.com"."""
    for url in _URL.finditer(text):
        found = [("password", url.span("password"))] if url["password"] else []
        found += [("token", url.span("user"))] if len(url["user"] or "") >= _SHORTEST_TOKEN else []
        for parameter in _PARAMETER.finditer(text, *url.span("rest")):
            is_secret = _SECRET_NAME.search(name := parameter["name"]) or name.lower().endswith(("sig", "signature"))
            if is_secret and len(parameter["value"]) >= _SHORTEST_TOKEN:
                found.append((name, parameter.span("value")))
        for role, (start, end) in found:
            if not _is_placeholder(text[start:end]):
                yield start, end, f"{role} {url['host']}"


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
