"""The options, with their defaults and checks."""

import dataclasses
import difflib
import inspect
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from . import backends
from .backends.base import Backend
from .transfer import requirements
from .transfer.files import Source, guest_path

OnTimeout = Literal["kill", "interrupt"]


class OptionValues(TypedDict, total=False):
    """The options as keywords."""

    backend: str | Backend | None
    template: str | None
    execution_timeout: float | None
    on_timeout: OnTimeout
    sandbox_timeout: float
    start_timeout: float
    network: bool
    env: Mapping[str, str] | None
    packages: Sequence[requirements.Package] | None
    files: Mapping[str, Source] | None
    output_dir: str | os.PathLike[str] | None
    on_output: Callable[[str], object] | None
    callbacks: Sequence[Any] | None
    execution_instructions: str


@dataclasses.dataclass(frozen=True)
class Options:
    """The options, checked. docs/options.md says what each one does."""

    backend: str | Backend | None = None
    template: str | None = None
    execution_timeout: float | None = 600
    on_timeout: OnTimeout = "interrupt"
    sandbox_timeout: float = 600
    start_timeout: float = 300
    network: bool = False
    env: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    packages: Sequence[requirements.Package] = ()
    files: Mapping[str, Source] = dataclasses.field(default_factory=dict, repr=False)
    output_dir: str | os.PathLike[str] | None = None
    on_output: Callable[[str], object] | None = None
    callbacks: Sequence[Any] = ()

    def __post_init__(self) -> None:
        for name, check in _CHECKS.items():
            object.__setattr__(self, name, check(name, getattr(self, name)))
        backends.check_fit(self.backend, self.template, self.network)


def unknown_option(name: str, known: Iterable[str]) -> TypeError:
    known = sorted(known)
    close = difflib.get_close_matches(name, known, 1)
    advice = f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(known)}."
    if name == "api_key":
        advice = "A key is an argument of the backend: backend=E2BBackend(api_key=...), from sandbox_rlm.backends."
    return TypeError(f"There is no option {name!r}. {advice}")


def _require(holds: bool, name: str, wanted: str, value: object, error: type[Exception] = TypeError) -> None:
    if not holds:
        shown = repr(value) if isinstance(value, (str, int, float)) else type(value).__name__
        raise error(f"{name} must be {wanted}, not {shown}.")


def _optional(wanted: str, *kinds: Any) -> Callable[[str, Any], Any]:
    def check(name: str, value: Any) -> Any:
        _require(value is None or isinstance(value, kinds), name, wanted, value)
        _require(value != "", name, wanted, value, ValueError)
        return value

    return check


def _seconds(name: str, value: Any) -> Any:
    if value is None and name == "execution_timeout":
        return None
    _require(isinstance(value, (int, float)) and not isinstance(value, bool), name, "a number of seconds", value)
    _require(0 < value < math.inf, name, "positive and finite", value, ValueError)
    return value


def _backend(name: str, value: Any) -> Any:
    wanted = f"one of {', '.join(map(repr, backends.BY_NAME))}, or a Backend object"
    _require(value is None or (isinstance(value, (str, Backend)) and not isinstance(value, type)), name, wanted, value)
    _require(not isinstance(value, str) or value in backends.BY_NAME, name, wanted, value, ValueError)
    return value


def _on_timeout(name: str, value: Any) -> Any:
    _require(value in ("kill", "interrupt"), name, '"kill" or "interrupt"', value, ValueError)
    return value


def _callback(name: str, value: Any) -> Any:
    is_plain_function = callable(value) and not inspect.iscoroutinefunction(value)
    _require(value is None or is_plain_function, name, "a synchronous function that takes a string", value)
    return value


def _flag(name: str, value: Any) -> Any:
    _require(isinstance(value, bool), name, "True or False", value)
    return value


def _sequence(name: str, value: Any) -> list[Any]:
    _require(value is None or isinstance(value, (list, tuple, set, frozenset)), name, "a list", value)
    return list(value or ())


def _mapping(name: str, value: Any) -> dict[Any, Any]:
    _require(value is None or isinstance(value, Mapping), name, "a dict", value)
    return dict(value or {})


def _env(name: str, value: Any) -> dict[str, str]:
    env = _mapping(name, value)
    for key, text in env.items():
        is_name = isinstance(key, str) and key.isascii() and key.isidentifier()
        _require(is_name, "A name in env", "letters, digits and underscores", key, ValueError)
        _require(isinstance(text, str), f"env[{key!r}]", "a string", text)
        if "\0" in text:
            raise ValueError(f"env[{key!r}] contains a NUL character, which no environment can hold.")
    return env


def _packages(name: str, value: Any) -> list[requirements.Package]:
    return requirements.check(_sequence(name, value))


def _files(name: str, value: Any) -> dict[str, Source]:
    files: dict[str, Source] = {}
    for key, source in _mapping(name, value).items():
        _require(isinstance(source, (str, os.PathLike, bytes)), f"files[{key!r}]", "a host path or bytes", source)
        path = guest_path(key, may_be_root=not isinstance(source, bytes))
        if path in files:
            raise ValueError(f"files names {path!r} twice. Give each a path of its own.")
        files[path] = source
    return files


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "backend": _backend,
    "template": _optional("a template's name", str),
    "execution_timeout": _seconds,
    "on_timeout": _on_timeout,
    "sandbox_timeout": _seconds,
    "start_timeout": _seconds,
    "network": _flag,
    "env": _env,
    "packages": _packages,
    "files": _files,
    "output_dir": _optional("a path", str, os.PathLike),
    "on_output": _callback,
    "callbacks": _sequence,
}
OPTION_NAMES = frozenset(_CHECKS)
