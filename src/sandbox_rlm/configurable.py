"""The three ways to set an option: a class attribute, a constructor keyword and a factory keyword."""

import dataclasses
import difflib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, Protocol, TypeVar

from . import backends, keys
from .conversation import Conversation
from .dspy_internals import Tool
from .instructions import instructions_for
from .options import OPTION_NAMES, OptionAttributes, Options, check_options, unknown_option
from .prepared import Prepared

T = TypeVar("T", bound="Configurable")
P = ParamSpec("P")
_PROPERTIES = (property, functools.cached_property)


@dataclasses.dataclass
class Arguments(OptionAttributes):
    """What the constructor and `factory` take. It is only there for editors and type checkers to read."""

    tools: Mapping[str, Tool] | None = None
    output_fields: list[dict[str, Any]] | None = None
    execution_instructions: str = dataclasses.field(default="", kw_only=True)


def constructor_like(_: Callable[P, object]) -> Callable[[Any], Callable[Concatenate[Any, P], None]]:
    return lambda method: method


class _FactoryMethod(Protocol[P]):
    def __get__(self, instance: object, owner: type[T]) -> Callable[P, "Factory[T]"]: ...


def _factory_like(_: Callable[P, object]) -> Callable[[Any], _FactoryMethod[P]]:
    return lambda method: method


class _Instructions:
    """A string made from the options of whichever class or object it is read on."""

    def __get__(self, instance: "Configurable | None", owner: type["Configurable"]) -> str:
        return instructions_for(_read_options(instance or owner, {}))


class Configurable(OptionAttributes):
    """An object's options are its own attributes. `_checked_options` makes a copy of them for a sandbox to use."""

    execution_instructions: Any = _Instructions()

    _aliases: ClassVar[Mapping[str, str]] = {}
    _only_backend: ClassVar[str | None] = None

    def __init_subclass__(cls) -> None:
        for name, value in list(vars(cls).items()):
            if name in cls._aliases:
                setattr(cls, cls._aliases[name], value)
            elif name not in OPTION_NAMES and not name.startswith("_") and _looks_misspelt(name, value):
                raise unknown_option(name, OPTION_NAMES)
        _read_options(cls, {})

    @_factory_like(Arguments)
    @classmethod
    def factory(cls, tools: Any = None, output_fields: Any = None, **options: Any) -> Any:
        """An `interpreter_factory` that makes interpreters with these arguments."""
        arguments = {"tools": tools, "output_fields": output_fields}
        return Factory(cls, {name: value for name, value in arguments.items() if value is not None} | dict(options))

    def _configure(self, keywords: Mapping[str, Any]) -> Options:
        options = _read_options(self, keywords)
        vars(self).update({name: getattr(options, name) for name in _option_names(type(self))})
        if "execution_instructions" in keywords:
            self.execution_instructions = keywords["execution_instructions"]
        return options

    def _checked_options(self, **changes: Any) -> Options:
        own = {name: vars(self)[name] for name in OPTION_NAMES & vars(self).keys()}
        return _read_options(self, own | changes)


class Factory(Generic[T]):
    """Makes a new interpreter at each call.

    Saved DSPy programs hold a pickle of this, so its import path and its two arguments must not change.
    """

    __slots__ = ("__weakref__", "_interpreter", "_keywords", "execution_instructions")  # so a stray option is an error

    def __init__(self, interpreter: type[T], keywords: dict[str, Any]) -> None:
        self._interpreter = interpreter
        self._keywords = {name: _snapshot(value) for name, value in keywords.items()}
        # A subclass's constructor may take keywords of its own.
        own = inspect.signature(interpreter).parameters
        options = _read_options(interpreter, {n: v for n, v in keywords.items() if n in OPTION_NAMES or n not in own})
        written = keywords.get("execution_instructions", inspect.getattr_static(interpreter, "execution_instructions"))
        if isinstance(written, _PROPERTIES):
            written = self().execution_instructions
        self.execution_instructions: str = written if isinstance(written, str) else instructions_for(options)

    def __call__(self) -> T:
        return self._interpreter(**self._keywords)

    def session(self) -> Conversation[T]:
        """A factory whose calls take turns in one sandbox, until its `with` block ends. See docs/conversations.md."""
        return Conversation(self)

    def prepare(self) -> Prepared[T]:
        """A factory whose sandboxes start with their packages, DSPy and files in place. See docs/prepare.md."""
        return Prepared(self)

    def __deepcopy__(self, memo: object = None) -> "Factory[T]":
        """Copies of a program share the callbacks and the backend, as they share their LM."""
        twin = Factory(self._interpreter, self._keywords)
        twin.execution_instructions = self.execution_instructions
        return twin

    __copy__ = __deepcopy__

    def __reduce__(self) -> tuple[Any, ...]:
        slots = {"execution_instructions": self.execution_instructions}
        return Factory, (self._interpreter, self._keywords_without_keys()), (None, slots)

    def __repr__(self) -> str:
        keywords = self._keywords_without_keys()
        # The values in env may be secret, and those in files huge.
        shown = {name: list(value) if isinstance(value, Mapping) else value for name, value in keywords.items()}
        arguments = ", ".join(f"{name}={value!r}" for name, value in shown.items())
        return keys.redact(f"{self._interpreter.__name__}.factory({arguments})")

    def _keywords_without_keys(self) -> dict[str, Any]:
        """A subclass may take a key as a keyword of its own."""
        return {name: value for name, value in self._keywords.items() if not name.lower().endswith("api_key")}


def _read_options(source: Configurable | type[Configurable], keywords: Mapping[str, Any]) -> Options:
    values = {name: getattr(source, name) for name in _option_names(source)}
    values["on_output"] = _unbound_if_plain(values["on_output"], source)
    for keyword, value in keywords.items():
        name = source._aliases.get(keyword, keyword)
        if name != keyword and name in keywords:
            raise TypeError(f"{keyword} is another name for {name}. Pass only one of them.")
        if name in OPTION_NAMES:
            values[name] = value
        elif name != "execution_instructions":
            raise unknown_option(name, [*OPTION_NAMES, *source._aliases])
        elif not isinstance(value, str):
            raise TypeError(f"execution_instructions must be a string, not {type(value).__name__}.")
    # A subclass's property has no value until there is an object to read it on.
    options = check_options({name: value for name, value in values.items() if not isinstance(value, _PROPERTIES)})
    if source._only_backend and (options.backend is None or backends.name_of(options.backend) != source._only_backend):
        raise ValueError(f"This class always uses {source._only_backend}. For another backend, use SandboxInterpreter.")
    return options


def _option_names(source: object) -> frozenset[str]:
    """`setup` is also a likely name for a subclass's own method."""
    return OPTION_NAMES - {"setup"} if callable(getattr(source, "setup", None)) else OPTION_NAMES


def _unbound_if_plain(callback: Any, source: object) -> Any:
    """`on_output = show` in a class body means `show(text)`, although Python makes a method of it."""
    if inspect.ismethod(callback) and callback.__self__ is source:
        try:
            inspect.signature(callback).bind("text")
        except TypeError:
            return callback.__func__
    return callback


def _looks_misspelt(name: str, value: object) -> bool:
    is_code = callable(value) or hasattr(value, "__get__")
    return not is_code and bool(difflib.get_close_matches(name, OPTION_NAMES, cutoff=0.85))


def _snapshot(value: Any) -> Any:
    return value.copy() if isinstance(value, (list, dict, set)) else value
