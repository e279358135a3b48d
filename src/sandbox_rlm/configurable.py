"""The three ways to set an option: a class attribute, a constructor keyword and a factory keyword.

`_read_options` lays keywords over attributes and checks the result. It runs when a subclass is defined, when a factory
is made and when an interpreter is made, so a mistake fails where it was written.

A saved DSPy program holds a pickle of its factory, or of its subclass with all the class attributes. Both leave out
the secrets in its options, which an interpreter then reads from the environment as it is made. Copies keep them.
"""

import dataclasses
import difflib
import functools
import inspect
import os
import textwrap
import uuid
import weakref
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import TYPE_CHECKING, Any, ClassVar, Concatenate, Generic, NoReturn, ParamSpec, Protocol, TypeVar

from dspy import CodeInterpreterError

from . import backends, keys
from .factories import Conversation, Prepared
from .options import OPTION_FIELDS, OPTION_NAMES, OptionAttributes, Options, check_options, check_tools, unknown_option
from .rlm.prompt import instructions_for
from .rlm.tools import Function

T = TypeVar("T", bound="Configurable")
P = ParamSpec("P")
_PROPERTIES = (property, functools.cached_property)


@dataclasses.dataclass
class Arguments(OptionAttributes):
    """What the constructor and `factory` take. It is only there for editors and type checkers to read."""

    tools: Mapping[str, Function] | None = None
    """Functions on the host that the code may call, by name. RLM adds its own."""

    output_fields: list[dict[str, Any]] | None = None
    """What SUBMIT takes, such as [{"name": "answer"}]. RLM sets it."""

    execution_instructions: str = dataclasses.field(default="", kw_only=True)
    """What RLM's prompt says about the sandbox. By default it is made from the options."""


@dataclasses.dataclass(kw_only=True)
class SuperserveArguments(Arguments):
    """With the names that Superserve's own recipe has for two options."""

    from_template: str | None = None
    step_timeout: float | None = None


def _showing_the_options(method: Any) -> Any:
    """Have `help` and `inspect.signature` show each option in the place of `**options`."""
    function = getattr(method, "__func__", method)
    signature = inspect.signature(function)
    parameters = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    meanings = []
    for name, field in OPTION_FIELDS.items():
        default = field.get_default(call_default_factory=True)
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=field.annotation))
        meanings.append(f"{name}:\n{textwrap.indent(field.description or '', '    ')}")
    parameters.append(Parameter("execution_instructions", Parameter.KEYWORD_ONLY, default="", annotation=str))
    meanings.append("execution_instructions:\n    What RLM's prompt says about the sandbox, in place of the default.")
    function.__signature__ = signature.replace(parameters=parameters)
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", *meanings]).lstrip()
    return method


def constructor_like(_: Callable[P, object]) -> Callable[[Any], Callable[Concatenate[Any, P], None]]:
    """Tells type checkers and `help` that an `__init__` with `**options` has the given class's parameters."""
    return _showing_the_options


class _FactoryMethod(Protocol[P]):
    def __get__(self, instance: object, owner: type[T]) -> Callable[P, "Factory[T]"]: ...


def factory_like(_: Callable[P, object]) -> Callable[[Any], _FactoryMethod[P]]:
    """As `constructor_like`, for `factory`."""
    return _showing_the_options


class _Instructions:
    """The default `execution_instructions`, made from the options of whichever class or object it is read on."""

    def __get__(self, instance: "Configurable | None", owner: type["Configurable"]) -> str:
        return instructions_for(_read_options(instance or owner, {}))


class _OnlyOnFactories:
    """Stands where users look for a method of `Factory`, and says how to reach it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(f"{self._name}() is a method of a factory: {owner.__name__}.factory(...).{self._name}().")


class _ClassOption:
    """Holds an option of a class body that may have secrets. The attribute reads as it was set, and a pickle has none.

    When cloudpickle loads a class that this process already has, it overwrites the attributes of that class. So a
    pickle has an id as well, by which it finds the original, and the class does not lose its secrets.
    """

    _by_id: ClassVar["weakref.WeakValueDictionary[str, _ClassOption]"] = weakref.WeakValueDictionary()

    def __init__(self, name: str, value: Any, id: str) -> None:
        self._name, self._value, self._id = name, value, id
        # By id, the `env` of each class and saved factory that uses this option. Their secrets may be in it too.
        self.envs: dict[int, Mapping[str, Any]] = {}
        self._by_id[id] = self

    def __get__(self, instance: object, owner: type) -> Any:
        return self._value

    def __reduce__(self) -> tuple[Any, ...]:
        env = {name: value for each in self.envs.values() for name, value in each.items()}
        return load_class_option, (self._name, keys.option_for_saving(self._name, self._value, env), self._id)


def load_class_option(name: str, value: Any, id: str) -> _ClassOption:
    """Saved programs call this, so its import path and its arguments must not change."""
    return _ClassOption._by_id.get(id) or _ClassOption(name, value, id)


class Configurable(OptionAttributes):
    """An object's options are its own attributes. `_checked_options` makes a copy of them for a sandbox to use."""

    execution_instructions: Any = _Instructions()

    if not TYPE_CHECKING:
        session = _OnlyOnFactories()
        prepare = _OnlyOnFactories()

    _aliases: ClassVar[Mapping[str, str]] = {}  # other names for options
    _only_backend: ClassVar[str | None] = None  # for a class that is named after a backend

    def __init_subclass__(cls) -> None:
        for name, value in list(vars(cls).items()):
            if name in cls._aliases:
                setattr(cls, cls._aliases[name], value)
            elif name not in OPTION_NAMES and not name.startswith("_") and _looks_misspelt(name, value):
                raise unknown_option(name, OPTION_NAMES, cls.backend)
        _read_options(cls, {})

    @factory_like(Arguments)
    @classmethod
    def factory(cls, tools: Any = None, output_fields: Any = None, **options: Any) -> Any:
        """An `interpreter_factory` that makes interpreters with these arguments."""
        check_tools(tools)
        arguments = {"tools": tools, "output_fields": output_fields}
        return Factory(cls, {name: value for name, value in arguments.items() if value is not None} | dict(options))

    def _configure(self, keywords: Mapping[str, Any]) -> Options:
        """For the constructor: check the options, and make each an attribute of this object."""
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

    Saved DSPy programs hold a pickle of this, so its import path and its arguments must not change. Those of release
    0.1.0 pass two arguments, and then set `execution_instructions`.
    """

    # With slots, `factory.network = True` raises. Otherwise it would do nothing, in silence.
    __slots__ = ("__weakref__", "_interpreter", "_keywords", "execution_instructions")

    def __init__(self, interpreter: type[T], keywords: dict[str, Any], instructions: str | None = None) -> None:
        self._interpreter = interpreter
        self._keywords = {name: _shallow_copy(value) for name, value in keywords.items()}
        # A subclass's constructor may take keywords of its own.
        own = inspect.signature(interpreter).parameters.keys() - {*OPTION_NAMES, "execution_instructions"}
        options = _read_options(interpreter, {n: v for n, v in keywords.items() if n not in own})
        written = keywords.get("execution_instructions", inspect.getattr_static(interpreter, "execution_instructions"))
        if instructions is not None:
            written = instructions
        elif isinstance(written, _PROPERTIES):
            written = self().execution_instructions
        self.execution_instructions: str = written if isinstance(written, str) else instructions_for(options)

    def __call__(self) -> T:
        return self._interpreter(**self._keywords)

    def session(self, state: str | os.PathLike[str] | None = None) -> Conversation[T]:
        """A factory whose calls take turns in one sandbox, until its `with` block ends. See docs/apps.md.

        With `state`, it starts from what that directory holds, and saves there at the end of each turn.
        """
        return Conversation(self, state)

    def prepare(self) -> Prepared[T]:
        """A factory whose sandboxes start with their packages, DSPy and files in place. See docs/libraries.md."""
        return Prepared(self)

    def __deepcopy__(self, memo: object = None) -> "Factory[T]":
        """Copies of a program share the callbacks and the backend, as they share their LM."""
        return Factory(self._interpreter, self._keywords, self.execution_instructions)

    __copy__ = __deepcopy__

    def __reduce__(self) -> tuple[Any, ...]:
        _guard_class_options(self._interpreter, self._keywords.get("env"))
        keywords = self._keywords_without_keys()
        env = {**_mapping_or_empty(self._interpreter.env), **_mapping_or_empty(keywords.get("env"))}
        for name in keywords.keys() & keys.OPTIONS_WITH_SECRETS:
            keywords[name] = keys.option_for_saving(name, keywords[name], env)
        return Factory, (self._interpreter, keywords, self.execution_instructions)

    def __repr__(self) -> str:
        keywords = self._keywords_without_keys()
        # The values in env may be secret, and those in files huge.
        shown = {name: list(value) if isinstance(value, Mapping) else value for name, value in keywords.items()}
        arguments = ", ".join(f"{name}={value!r}" for name, value in shown.items())
        return keys.redact(f"{self._interpreter.__name__}.factory({arguments})")

    def _keywords_without_keys(self) -> dict[str, Any]:
        """The keywords without any API key, which a subclass's constructor may take."""
        return {name: value for name, value in self._keywords.items() if not name.lower().endswith("api_key")}


def _read_options(source: Configurable | type[Configurable], keywords: Mapping[str, Any]) -> Options:
    _guard_class_options(source if isinstance(source, type) else type(source))
    values = {name: getattr(source, name) for name in _option_names(source)}
    values |= {name: _unbound_if_plain(values[name], source) for name in ("on_output", "on_step")}
    for keyword, value in keywords.items():
        name = source._aliases.get(keyword, keyword)
        if name != keyword and name in keywords:
            raise TypeError(f"{keyword} is another name for {name}. Pass only one of them.")
        if name in OPTION_NAMES:
            values[name] = value
        elif name != "execution_instructions":
            raise unknown_option(name, [*OPTION_NAMES, *source._aliases], keywords.get("backend", source.backend))
        elif not isinstance(value, str):
            raise TypeError(f"execution_instructions must be a string, not {type(value).__name__}.")
    # A saved program loads anywhere. Its secrets are needed only when it makes an interpreter.
    read_secret = (lambda variable: variable) if isinstance(source, type) else _read_secret
    values |= {name: keys.with_secrets(values[name], read_secret) for name in values.keys() & keys.OPTIONS_WITH_SECRETS}
    # A subclass's property has no value until there is an object to read it on.
    options = check_options({name: value for name, value in values.items() if not isinstance(value, _PROPERTIES)})
    if source._only_backend and (options.backend is None or backends.name_of(options.backend) != source._only_backend):
        raise ValueError(f"This class always uses {source._only_backend}. For another backend, use SandboxInterpreter.")
    return options


def _guard_class_options(cls: type[Configurable], factorys_env: object = None) -> None:
    """Keep the secrets of a class and its bases out of pickles. Done at each use, as options may be assigned later."""
    for base in set(cls.__mro__) - {OptionAttributes}:  # which has only the defaults
        for name in vars(base).keys() & keys.OPTIONS_WITH_SECRETS:
            if isinstance(value := vars(base)[name], (str, Mapping, list, tuple, set, frozenset)):
                setattr(base, name, value := _ClassOption(name, value, uuid.uuid4().hex))
            if isinstance(value, _ClassOption):
                value.envs |= {id(env): env for env in (cls.env, factorys_env) if isinstance(env, Mapping)}


def _mapping_or_empty(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _read_secret(variable: str) -> str:
    try:
        return keys.from_environment(variable)
    except LookupError as missing:
        raise CodeInterpreterError(str(missing)) from None


def _option_names(source: object) -> frozenset[str]:
    """A subclass may have a method of its own named `setup`, which is then not the option."""
    return OPTION_NAMES - {"setup"} if callable(getattr(source, "setup", None)) else OPTION_NAMES


def _unbound_if_plain(callback: Any, source: object) -> Any:
    """`on_step = show` in a class body means `show(step)`, although Python makes a method of it."""
    if inspect.ismethod(callback) and callback.__self__ is source:
        try:
            inspect.signature(callback).bind("text")
        except TypeError:
            return callback.__func__
    return callback


def _looks_misspelt(name: str, value: object) -> bool:
    """Whether an attribute of a subclass was probably meant to be an option."""
    is_code = callable(value) or hasattr(value, "__get__")
    return not is_code and bool(difflib.get_close_matches(name, OPTION_NAMES, cutoff=0.85))


def _shallow_copy(value: Any) -> Any:
    return value.copy() if isinstance(value, (list, dict, set)) else value
