"""DSPy's interpreter protocol: the synchronous face of a session."""

import contextlib
import dataclasses
import keyword
import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self, TypeVar, cast

from dspy import CodeExecutionError, CodeInterpreterError, FinalOutput
from dspy.utils import callback

from . import backends, call_start, dspy_internals, field_types, introduction
from .async_call import serving_the_caller
from .configurable import Arguments, Configurable, constructor_like
from .conversation import Turn
from .dspy_internals import Tool
from .fields import tables
from .lifecycle import Ended
from .options import OPTION_NAMES, check_tools
from .protocol.limits import MAX_CODE
from .protocol.lines import ProtocolError
from .protocol.refusal import Unsendable
from .protocol.values import loads
from .session import Result, Session, Step, StepFailed, StopRequest, ToolAborted, run_tool
from .session.files import with_paths_ready
from .transfer.files import guest_path

Method = TypeVar("Method", bound=Callable[..., Any])
with_callbacks = cast("Callable[[Method], Method]", callback.with_callbacks)

_READ_AT_EACH_STEP = frozenset({"execution_timeout", "on_timeout", "on_output", "callbacks"})
_RESERVED = frozenset({"SUBMIT", "__builtins__"})


class SandboxInterpreter(Configurable):
    """A persistent Python REPL in a sandbox, for `dspy.RLM` and `dspy.Flex`.

    Pass the class, a subclass or `.factory(...)` as `interpreter_factory`. Each option is a keyword and also a class
    attribute. Nothing is allocated until the first `start` or `execute`.
    """

    @constructor_like(Arguments)
    def __init__(
        self,
        tools: Mapping[str, Tool] | None = None,
        output_fields: list[dict[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        check_tools(tools)
        self.tools = dict(tools or {})
        self.output_fields = output_fields
        checked = self._configure(options)
        self._turn = Turn.take_offered()
        self._is_introduced = False
        self._session = self._turn.session(checked) if self._turn else Session(checked)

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
            self._session.start()
            if call := dspy_internals.starting_rlm():
                self._prepare(call)

    @with_callbacks
    def execute(self, code: str, variables: Mapping[str, Any] | None = None) -> Any:
        """Assign `variables` afresh and run `code`. docs/errors-and-limits.md lists the results and errors."""
        stop = StopRequest()
        with self._as_dspy_errors(), serving_the_caller(self._session):
            self._session.raise_if_unusable()
            try:
                if not self._session.claim(stop):
                    raise CodeInterpreterError(
                        "A step is already running. Wait for it, or use one interpreter per thread."
                    )
                step = self._check(code, {} if variables is None else variables, stop)
                self._start_if_needed()
                return with_paths_ready(step, _interpret(step, self._session.execute(step)))
            finally:
                self._session.release(stop)

    @with_callbacks
    def invoke_tool(self, tool_name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Run one registered tool on the host."""
        if tool_name not in self.tools:
            raise CodeInterpreterError(f"There is no tool named {tool_name!r}.")
        if dspy_internals.writes_a_prompt(tool_name):
            args, kwargs = field_types.with_lists_where_asked([args, kwargs], str)
        if dspy_internals.names_types(tool_name):
            dspy_internals.load_types()
        return run_tool(self.tools[tool_name], args, kwargs)

    @with_callbacks
    def shutdown(self) -> None:
        """Delete the sandbox. Safe to repeat, from any thread and during a step.

        In a conversation it ends only this interpreter's turn.
        """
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
        else:
            self.start()

    def _prepare(self, call: dspy_internals.RlmCall) -> None:
        call_start.check_fields(call)
        stop = StopRequest()
        try:
            if self._session.claim(stop):
                step = self._check("", call.inputs, stop)
                self._session.prepare_call(step, call_start.packages_for_outputs(call))
                call_start.describe_inputs(call)
        finally:
            self._session.release(stop)

    def _check(self, code: object, variables: object, stop: StopRequest) -> Step:
        """DSPy changes the tools and fields after construction, in a nested call to what a guest sent."""
        if not isinstance(code, str) or len(code) > MAX_CODE:
            raise CodeInterpreterError(
                f"code must be a string of at most {MAX_CODE:,} characters. Pass data as variables."
            )
        if not isinstance(variables, Mapping):
            raise CodeInterpreterError(f"variables must be a dict, not {type(variables).__name__}.")
        tools = dict(self.tools)
        _check_names("tool", tools, _RESERVED)
        _check_names("variable", variables, _RESERVED | tools.keys())
        if uncallable := [name for name, tool in tools.items() if not callable(tool)]:
            raise CodeInterpreterError(f"The tool {uncallable[0]!r} is not callable.")
        dspy_internals.keep_value_rules(tools)
        dspy_internals.take_python_values(tools)
        dspy_internals.run_bridged_tools_with(tools, run_tool)
        fields, caller = _field_names(self.output_fields), dspy_internals.caller(code, variables)
        text_fields = [field["name"] for field in self.output_fields or () if field.get("type") == "str"]
        turn = self._turn.number if self._turn else 0
        step = Step(code, variables, fields, tools, self.invoke_tool, caller, stop, text_fields, turn)
        if caller and step.is_read_by_model and not self._is_introduced:
            self._is_introduced = True
            prompt = dspy_internals.prompt(caller, tools)
            notes = introduction.notes(prompt, self.execution_instructions, self._session.options, turn)
            return dataclasses.replace(step, introduction=tuple(notes))
        return step

    @contextlib.contextmanager
    def _as_dspy_errors(self) -> Iterator[None]:
        """Every failure that ends the session passes through here, and deletes the sandbox on its way."""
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
            lost = " The conversation's variables and files went with its sandbox." if self._turn else ""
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


def _interpret(step: Step, result: Result) -> Any:
    outcome, text = result.outcome, result.text.removesuffix("\n")
    if outcome == "printed":
        return text if result.text else None
    if outcome == "syntax":
        raise SyntaxError(text)
    if outcome == "raised" and dspy_internals.is_own_import(step.code):
        raise Ended(f"DSPy could not be imported in the sandbox.\n{text}\n")
    if outcome in ("raised", "not run"):
        raise CodeExecutionError(text)
    try:
        return _read_value(step, outcome, loads(result.body))
    except Unsendable as refusal:  # a table that this host cannot read
        raise CodeExecutionError(f"The step ran, but {refusal}") from None


def _read_value(step: Step, outcome: str, value: Any) -> Any:
    fields = ["output"] if step.fields is None else step.fields
    if outcome == "value" and step.fields is None:
        return dspy_internals.with_flex_outputs_fitted(step.caller, value, field_types.with_lists_where_asked)
    if outcome == "submitted" and type(value) is list and len(value) == len(fields):
        return FinalOutput(_answer(step, dict(zip(fields, value, strict=True))))
    raise ProtocolError("a malformed result")


def _answer(step: Step, submitted: dict[str, Any]) -> dict[str, Any]:
    """What was submitted, fitted to the types of the output fields."""
    annotations: dict[str, Any] = dict.fromkeys(step.text_fields, str)
    annotations |= dspy_internals.output_annotations(step.caller.locals if step.caller else {})
    answer = {name: dspy_internals.opened(value, step.tools) for name, value in submitted.items()}
    if trouble := tables.check_submitted(answer, annotations):
        raise CodeExecutionError(f"SUBMIT: {trouble}")
    return {
        name: field_types.with_lists_where_asked(value, annotations.get(name, Any)) for name, value in answer.items()
    }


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
