"""The options. Each is declared here and nowhere else, with its type, its default and its check."""

import dataclasses
import difflib
import inspect
import os
import textwrap
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

import pydantic
from pydantic import Field, PlainValidator
from pydantic.fields import FieldInfo

from . import backends
from .backends.base import Backend
from .packages import installable, requirements
from .packages.installable import COMMON_PACKAGES
from .protocol.limits import MAX_CODE
from .transfer.files import Source, guest_path
from .transfer.mounts import MountSource, check_apart, check_mounts

# Names from other libraries, whose spelling would lead to the wrong option or to none.
_LIKELY_MEANT = {"timeout": "'execution_timeout', the seconds that one step may take", "image": "'template'"}


def _mistake(name: str, wanted: str, value: object, error: type[Exception]) -> Exception:
    shown = repr(value) if isinstance(value, (str, int, float)) else type(value).__name__
    return error(f"{name} must be {wanted}, not {shown:.80}.")


def _require(holds: bool, name: str, wanted: str, value: object, error: type[Exception] = TypeError) -> None:
    if not holds:
        raise _mistake(name, wanted, value, error)


def _list(name: str, value: Any) -> list[Any]:
    _require(value is None or isinstance(value, (list, tuple, set, frozenset)), name, "a list", value)
    return list(value or ())


def _dict(name: str, value: Any) -> dict[Any, Any]:
    _require(value is None or isinstance(value, Mapping), name, "a dict", value)
    return dict(value or {})


def _backend(value: Any) -> Any:
    wanted = f"one of {', '.join(map(repr, backends.BY_NAME))}, or a Backend object"
    is_a_choice = isinstance(value, (str, Backend)) and not isinstance(value, type)
    _require(value is None or is_a_choice, "backend", wanted, value)
    _require(not isinstance(value, str) or value in backends.BY_NAME, "backend", wanted, value, ValueError)
    return value


def _env(value: Any) -> dict[str, str]:
    env = _dict("env", value)
    for key, text in env.items():
        is_name = isinstance(key, str) and key.isascii() and key.isidentifier()
        _require(is_name, "A name in env", "letters, digits and underscores", key, ValueError)
        _require(isinstance(text, str), f"env[{key!r}]", "a string", text)
        if "\0" in text:
            raise ValueError(f"env[{key!r}] contains a NUL character, which no environment can hold.")
    return env


def _packages(value: Any) -> list[requirements.Package]:
    return requirements.check(_list("packages", value))


def _installable(value: Any) -> list[str]:
    return installable.check(_list("installable", value))


def _files(value: Any) -> dict[str, Source]:
    files: dict[str, Source] = {}
    for key, source in _dict("files", value).items():
        _require(isinstance(source, (str, os.PathLike, bytes)), f"files[{key!r}]", "a host path or bytes", source)
        path = guest_path(key, may_be_root=not isinstance(source, bytes))
        if path in files:
            raise ValueError(f"files names {path!r} twice. Give each a path of its own.")
        files[path] = source
    return files


def _mounts(value: Any) -> dict[str, MountSource]:
    return check_mounts(_dict("mounts", value))


def _setup(value: Any) -> Any:
    _require(value is None or isinstance(value, str), "setup", "Python source in a string", value)
    if value and len(value) > MAX_CODE:
        raise ValueError(f"setup is longer than {MAX_CODE:,} characters. Pass data with files=.")
    return textwrap.dedent(value) if value and value.lstrip("\n").startswith((" ", "\t")) else value


def _directory(name: str, value: Any) -> Any:
    _require(value is None or isinstance(value, (str, os.PathLike)), name, "a path", value)
    _require(value != "", name, "a path", value, ValueError)
    return value


def _callback(name: str, takes: str, value: Any) -> Any:
    is_plain_function = callable(value) and not inspect.iscoroutinefunction(value)
    _require(value is None or is_plain_function, name, f"a synchronous function that takes {takes}", value)
    return value


# A title completes the sentence "The option must be ...".
_SECONDS = Field(gt=0, allow_inf_nan=False, title="a number of seconds, positive and finite")
_Path = str | os.PathLike[str]


@pydantic.dataclasses.dataclass(
    kw_only=True, repr=False, config=pydantic.ConfigDict(strict=True, use_attribute_docstrings=True)
)
class Options:
    """Checked options. Make them with `check_options`, for its clear errors. Editors and `help` show the docstrings."""

    backend: Annotated[str | Backend | None, PlainValidator(_backend)] = None
    """Where sandboxes come from: "local", "docker", "podman", "kubernetes", "e2b", "superserve" or a backend object.
    By default it is the variable SANDBOX_RLM_BACKEND, or else "local"."""

    template: Annotated[str | None, Field(min_length=1, title="the name of a template or an image")] = None
    """The provider's template, or the container's image."""

    execution_timeout: Annotated[float | None, _SECONDS] = 600
    """Seconds that one step may take, with its tools and nested RLMs. None means no limit."""

    on_timeout: Annotated[Literal["kill", "interrupt"], Field(title='"kill" or "interrupt"')] = "interrupt"
    """At the deadline, "interrupt" stops the step and keeps its variables. "kill" ends the call."""

    sandbox_timeout: Annotated[float, _SECONDS] = 600
    """Seconds that a cloud sandbox or a container lives when no call is using it, or after the host has crashed."""

    start_timeout: Annotated[float, _SECONDS] = 300
    """Seconds to get a sandbox ready, with its packages, files and setup. It also limits each later transfer."""

    network: Annotated[bool, Field(title="True or False")] = False
    """Whether the model's code can reach the network."""

    env: Annotated[MutableMapping[str, str], PlainValidator(_env)] = dataclasses.field(default_factory=dict)
    """Environment variables for the sandbox, which inherits none of your program's. The model is told their names."""

    packages: Annotated[Sequence[requirements.Package], PlainValidator(_packages)] = ()
    """Requirements, wheels, projects and requirements files to install before the first step."""

    installable: Annotated[Sequence[str], PlainValidator(_installable)] = COMMON_PACKAGES
    """Requirements that are sent when the model first imports one. An empty list turns this off."""

    files: Annotated[Mapping[str, Source], PlainValidator(_files)] = dataclasses.field(default_factory=dict)
    """What to copy in: {path in the working directory: host path, File, Directory or bytes}."""

    mounts: Annotated[Mapping[str, MountSource], PlainValidator(_mounts)] = dataclasses.field(default_factory=dict)
    """What to read in place, and never write: {path in the working directory: host directory or file}."""

    setup: Annotated[str | None, PlainValidator(_setup)] = None
    """Python source that runs in the sandbox before the first step."""

    output_dir: Annotated[_Path | None, PlainValidator(partial(_directory, "output_dir"))] = None
    """A directory on the host that gets what the model saves in outputs/."""

    on_output: Annotated[
        Callable[[str], object] | None, PlainValidator(partial(_callback, "on_output", "a string"))
    ] = None
    """A function that gets a step's output as it is printed, on another thread."""

    on_step: Annotated[
        Callable[[Any], object] | None, PlainValidator(partial(_callback, "on_step", "a StepRecord"))
    ] = None
    """A function that gets a StepRecord as each step of the model ends, such as sandbox_rlm.show."""

    record_dir: Annotated[_Path | None, PlainValidator(partial(_directory, "record_dir"))] = None
    """A directory that gets one entry for each call, which `sandbox-rlm show` lists and replays."""

    callbacks: Annotated[Sequence[Any], PlainValidator(lambda value: _list("callbacks", value))] = ()
    """DSPy callbacks, as on DSPy's own interpreters."""


OPTION_FIELDS: Mapping[str, FieldInfo] = Options.__pydantic_fields__  # type: ignore[attr-defined]
OPTION_NAMES = frozenset(OPTION_FIELDS)

# A base class that has each option as an attribute, and nothing else of `Options`.
if TYPE_CHECKING:
    OptionAttributes = Options
else:
    OptionAttributes = type("OptionAttributes", (), {name: getattr(Options, name, None) for name in OPTION_NAMES})


def check_options(values: Mapping[str, Any]) -> Options:
    """Options with copies of the lists and dicts in `values`. Raises a plain `TypeError` or `ValueError`."""
    try:
        options = Options(**values)
    except pydantic.ValidationError as errors:
        problem = errors.errors()[0]
    else:
        backends.check_fit(options.backend, options.template, options.network)
        check_apart(options.mounts, options.files)
        return options
    if problem["type"] == "value_error":
        raise problem["ctx"]["error"]
    name = str(problem["loc"][0])
    wanted = str(OPTION_FIELDS[name].title)
    raise _mistake(name, wanted, values[name], TypeError if problem["type"].endswith("_type") else ValueError)


def check_tools(tools: object) -> None:
    """`tools` is the first positional argument, which is where users also try a backend."""
    if isinstance(tools, Mapping | None):
        return
    message = f"tools must be a dict of names and functions, not {type(tools).__name__}."
    if isinstance(tools, str) and tools in backends.BY_NAME:
        message += f" Did you mean backend={tools!r}?"
    elif isinstance(tools, Backend):
        message += f" Did you mean backend={type(tools).__name__}(...)?"
    raise TypeError(message)


def unknown_option(name: str, known: Iterable[str], backend: object) -> TypeError:
    """`backend` is the value of that option, which has not been checked yet."""
    known = sorted(known)
    if name in _LIKELY_MEANT:
        advice = f"Did you mean {_LIKELY_MEANT[name]}?"
    elif owner := _backend_that_takes(name, backend):
        advice = f"It is an argument of the backend: backend={owner}({name}=...), from sandbox_rlm.backends."
    elif close := difflib.get_close_matches(name, known, 1):
        advice = f"Did you mean {close[0]!r}?"
    else:
        advice = f"The options are {', '.join(known)}."
    return TypeError(f"There is no option {name!r}. {advice}")


def _backend_that_takes(argument: str, chosen: object) -> str | None:
    """The name of a backend's class that has this argument: the chosen backend's, if that is one of them."""
    takers = {name: kind for name, kind in backends.BY_NAME.items() if argument in inspect.signature(kind).parameters}
    if not takers:
        return None
    name = backends.name_of(chosen if isinstance(chosen, (str, Backend)) else None)
    return takers.get(name, next(iter(takers.values()))).__name__
