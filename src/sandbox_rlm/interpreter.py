"""DSPy's public interpreter protocol, on top of a session. What it takes to know DSPy's insides is left to rlm/."""

import contextlib
import dataclasses
import keyword
import os
import unicodedata
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, cast

from dspy import CodeExecutionError, CodeInterpreterError, FinalOutput
from dspy.utils import callback

from . import backends
from .configurable import Arguments, Configurable, SuperserveArguments, constructor_like, factory_like
from .errors import Ended, StepFailed
from .factories import Turn
from .options import OPTION_NAMES, check_tools
from .protocol.limits import MAX_CODE
from .protocol.stream import ProtocolError
from .rlm import bridge, fields
from .rlm import tools as tool_calls
from .rlm.async_call import serving_the_caller
from .rlm.call import Call
from .rlm.tools import Function
from .session import Result, Session, Step, StopRequest, Tool, ToolAborted
from .transfer.files import guest_path
from .values.codec import loads
from .values.refusal import Unsendable
from .watching import Watcher

Method = TypeVar("Method", bound=Callable[..., Any])
with_callbacks = cast("Callable[[Method], Method]", callback.with_callbacks)

_READ_AT_EACH_STEP = frozenset({"execution_timeout", "on_timeout", "on_output", "on_step", "callbacks"})
_RESERVED = frozenset({"SUBMIT", "__builtins__"})


class SandboxInterpreter(Configurable):
    """A persistent Python REPL in a sandbox, for `dspy.RLM` and `dspy.Flex`.

    Pass the class, a subclass or `.factory(...)` as `interpreter_factory`. Each option is a keyword and also a class
    attribute. Nothing is allocated until the first `start` or `execute`.
    """

    @constructor_like(Arguments)
    def __init__(
        self,
        tools: Mapping[str, Function] | None = None,
        output_fields: list[dict[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        """Make an interpreter with these options. Its sandbox starts when it is first needed."""
        check_tools(tools)
        self.tools = dict(tools or {})
        self.output_fields = output_fields
        checked = self._configure(options)
        self._turn = Turn.take_offered()
        self._call: Call | None = None
        self._served: tuple[dict[str, Function], dict[str, Tool]] | None = None  # `tools`, and the session's form
        self._is_implicit_start = False  # only an explicit `start` prepares the call
        self._session = self._turn.session(checked) if self._turn else Session(checked)
        self._watcher = Watcher(self._session, self._turn.number if self._turn else 0)

    @property
    def session_id(self) -> str:
        return self._session.id

    @property
    def sandbox_id(self) -> str | None:
        return self._session.sandbox_id

    @with_callbacks
    def start(self) -> None:
        """Get the sandbox ready, unless it already is."""
        with self._as_dspy_errors(), serving_the_caller(self._session):
            if self._session.state == "new":  # `env` and the like may have been changed in place
                self._session.options = self._checked_options()
            # RLM's own call of `start` is the last thing that it does before it asks its model.
            step = None if self._is_implicit_start else self._make_step("", {}, StopRequest())
            self._session.start()
            if step and self._call:
                self._call.prepare(self._session, step)

    @with_callbacks
    def execute(self, code: str, variables: Mapping[str, Any] | None = None) -> Any:
        """Assign `variables` afresh and run `code`. docs/reference.md lists results, and debugging.md errors."""
        stop = StopRequest()
        with self._watcher.step(self) as watched, self._as_dspy_errors(), serving_the_caller(self._session):
            self._session.raise_if_unusable()
            try:
                self._claim(stop)
                step = self._make_step(code, {} if variables is None else variables, stop)
                if self._call:
                    step = self._call.annotate(step, self._own_instructions, self._session.options)
                self._start_if_needed()
                self._claim(stop)  # again, since a subclass's `start` may have run steps of its own
                watched.result = self._interpret(step, self._session.execute(watched.begin(step, self._call)))
                return watched.result
            except StepFailed as failure:
                if self._call:
                    self._call.raise_if_fatal(code, failure)
                raise
            finally:
                self._session.release(stop)

    @with_callbacks
    def invoke_tool(self, tool_name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Run one registered tool on the host."""
        if tool_name not in self.tools:
            raise CodeInterpreterError(f"There is no tool named {tool_name!r}.")
        return tool_calls.call(tool_name, self.tools[tool_name], args, kwargs)

    @with_callbacks
    def shutdown(self) -> None:
        """Delete the sandbox. Safe to repeat, from any thread and during a step.

        In a conversation it ends only this interpreter's turn.
        """
        self._call = self._served = None  # they hold the call's inputs and tools
        try:
            self._watcher.end()
        finally:
            if self._turn:
                self._turn.end()
            else:
                self._session.close(Ended("The interpreter was shut down."))

    def provide_dspy(self) -> None:
        """Nothing to do in advance: the guest asks for DSPy when an import needs it."""

    def interrupt(self) -> None:
        """From another thread: stop the running step, if there is one, and keep the state."""
        if not (self._turn and self._turn.is_over):
            self._session.interrupt()

    def write_file(self, path: str | os.PathLike[str], data: bytes | str) -> None:
        """Write a file, relative to the guest's working directory. Text is written as UTF-8."""
        if not isinstance(data, (bytes, bytearray, memoryview, str)):
            raise TypeError(f"data must be bytes or a string, not {type(data).__name__}.")
        path, data = guest_path(path), data.encode() if isinstance(data, str) else bytes(data)
        with self._as_dspy_errors():
            self._start_if_needed()
            self._session.write_file(path, data)

    def read_file(self, path: str | os.PathLike[str]) -> bytes:
        """Read a file, relative to the guest's working directory."""
        path = guest_path(path)
        with self._as_dspy_errors():
            self._start_if_needed()
            return self._session.read_file(path)

    def __call__(self, code: str, variables: Mapping[str, Any] | None = None) -> Any:
        return self.execute(code, variables)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def __setattr__(self, name: str, value: Any) -> None:
        name = self._aliases.get(name, name)
        if name in OPTION_NAMES and "_session" in vars(self):
            if name not in _READ_AT_EACH_STEP and self._session.state != "new":
                raise AttributeError(f"{name} cannot change once the sandbox has started. Make a new interpreter.")
            options = self._checked_options(**{name: value})
            value = vars(self)[name] = getattr(options, name)
            if name in _READ_AT_EACH_STEP and not (self._turn and self._turn.is_over):
                self._session.options = dataclasses.replace(self._session.options, **{name: value})
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        session = self._session
        backend = session.backend_name or backends.name_of(self.backend)
        return f"<{type(self).__name__} backend={backend} state={session.state} sandbox_id={self.sandbox_id}>"

    def _start_if_needed(self) -> None:
        if self._session.is_started:
            self._session.replace_if_expired()
            return
        self._is_implicit_start = True
        try:
            self.start()
        finally:
            self._is_implicit_start = False

    def _claim(self, stop: StopRequest) -> None:
        if not self._session.claim(stop):
            raise CodeInterpreterError("A step is already running. Wait for it, or use one interpreter per thread.")

    def _own_instructions(self) -> str:
        return str(self.execution_instructions)

    def _make_step(self, code: object, variables: object, stop: StopRequest) -> Step:
        """The tools and fields are read afresh: DSPy sets them late, and for a nested call to what a guest sent."""
        if not isinstance(code, str) or len(code) > MAX_CODE:
            raise CodeInterpreterError(
                f"code must be a string of at most {MAX_CODE:,} characters. Pass data as variables."
            )
        if not isinstance(variables, Mapping):
            raise CodeInterpreterError(f"variables must be a dict, not {type(variables).__name__}.")
        tools, names = self._tools_to_serve(), _field_names(self.output_fields)
        _check_names("variable", variables, _RESERVED | tools.keys())
        turn = self._turn.number if self._turn else 0
        return Step(code, variables, names, tools, bridge.check_import, stop, turn, is_read_by_model=names is not None)

    def _tools_to_serve(self) -> dict[str, Tool]:
        functions, served = dict(self.tools), self._served
        if served is None or functions != served[0]:
            _check_names("tool", functions, _RESERVED)
            if uncallable := [name for name, function in functions.items() if not callable(function)]:
                raise CodeInterpreterError(f"The tool {uncallable[0]!r} is not callable.")
            self._find_call(functions)
            me = weakref.proxy(self)  # or a cycle would keep the sandbox of an interpreter that has been dropped
            invoke = self._watcher.timing(lambda *arguments: me.invoke_tool(*arguments))
            served = self._served = functions, tool_calls.for_session(functions, invoke)
        return served[1]

    def _find_call(self, functions: Mapping[str, Function]) -> None:
        """A change of tools is the sign that DSPy may have begun a call."""
        if (call := Call.find(functions, self._call)) and call is not self._call:
            self._watcher.follow(call, self)
            call.check_inputs()
        self._call = call

    def _interpret(self, step: Step, result: Result) -> Any:
        outcome, text = result.outcome, result.text.removesuffix("\n")
        if outcome == "printed":
            return text if result.text else None
        if outcome == "syntax":
            raise SyntaxError(text)
        if outcome in ("raised", "not run"):
            raise CodeExecutionError(text)
        try:
            value = loads(result.body)
            if outcome == "value" and step.fields is None:
                return self._call.value(value) if self._call else value
            names = ["output"] if step.fields is None else step.fields
            if outcome == "submitted" and type(value) is list and len(value) == len(names):
                return FinalOutput(self._answer(step, dict(zip(names, value, strict=True))))
        except Unsendable as refusal:  # a table that this host cannot read
            raise CodeExecutionError(f"The step ran, but {refusal}") from None
        raise ProtocolError("a malformed result")

    def _answer(self, step: Step, submitted: dict[str, Any]) -> dict[str, Any]:
        types = {field["name"]: str for field in self.output_fields or () if field.get("type") == "str"}
        answer = self._call.answer(submitted, types) if self._call else fields.fitted_answer(submitted, types)
        if step.is_read_by_model:
            self._session.note_files_named_in(answer)
        return answer

    @contextlib.contextmanager
    def _as_dspy_errors(self) -> Iterator[None]:
        """Turn our failures into DSPy's. One that ends the session deletes the sandbox on its way."""
        try:
            with self._turn.in_use() if self._turn else contextlib.nullcontext():
                yield
        except StepFailed as failure:
            raise CodeExecutionError(str(failure)) from None
        except Unsendable as refusal:
            raise CodeInterpreterError(f"The input {refusal}") from None
        except (Ended, ProtocolError) as failure:
            reason = failure if isinstance(failure, Ended) else Ended(failure.explanation())
            self._session.close(reason)
            if isinstance(reason, ToolAborted):
                raise reason.error from reason.error.__cause__
            lost = f" {self._turn.cost_of_losing_the_sandbox}" if self._turn else ""
            error = CodeInterpreterError(f"{reason}{lost} (sandbox_id={self.sandbox_id}, session_id={self.session_id})")
            vars(error).update(sandbox_id=self.sandbox_id, session_id=self.session_id)
            raise error from reason.__cause__


class E2BInterpreter(SandboxInterpreter):
    """`SandboxInterpreter` on E2B."""

    backend = _only_backend = "e2b"


class SuperserveInterpreter(SandboxInterpreter):
    """`SandboxInterpreter` on Superserve. It also takes the option names of Superserve's own recipe."""

    backend = _only_backend = "superserve"
    _aliases: ClassVar[Mapping[str, str]] = {"from_template": "template", "step_timeout": "execution_timeout"}

    if TYPE_CHECKING:

        @constructor_like(SuperserveArguments)
        def __init__(self) -> None: ...

        @factory_like(SuperserveArguments)
        @classmethod
        def factory(cls) -> Any: ...


def _check_names(kind: str, names: Iterable[object], taken: Iterable[str]) -> None:
    for name in names:
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
            raise CodeInterpreterError(f"The {kind} name {name!r:.80} is not a Python identifier. Rename it.")
        if (read_as := unicodedata.normalize("NFKC", name)) != name:
            raise CodeInterpreterError(f"Python reads the {kind} name {name!a} as {read_as!a}. Rename it.")
        if name in taken:
            raise CodeInterpreterError(f"The {kind} name {name!r} is taken by a tool or by the REPL. Rename it.")


def _field_names(output_fields: Any) -> list[str] | None:
    if output_fields is None:
        return None
    if not isinstance(output_fields, (list, tuple)) or not all(isinstance(f, Mapping) for f in output_fields):
        raise CodeInterpreterError('output_fields must be a list such as [{"name": "answer"}].')
    names = [field.get("name") for field in output_fields]
    _check_names("output field", names, ())
    if len(set(names)) < len(names):
        raise CodeInterpreterError(f"output_fields names a field twice: {names}.")
    return names
