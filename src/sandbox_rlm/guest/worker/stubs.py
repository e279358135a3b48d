"""The functions that model code calls to reach the host: a stub for each tool, and SUBMIT.

Theory of operation. A stub encodes its arguments, asks the host and waits. SUBMIT encodes the answer, records it, and
raises `Submitted` to end the step. Code can keep either in a variable or a thread, so each remembers the turn that it
was made for, and is refused in a later one.
"""

import builtins
import threading
import typing
from collections.abc import Callable
from typing import Any, NoReturn

from ...protocol.messages import LEFT_FROM_EARLIER_TURN, Execute, ToolCall
from ...values import codec, errors
from ...values.refusal import Unsendable
from ..inbox import Inbox
from . import dspy_internals, origin
from .link import Link

# Built-in names, for the calls that `Cell` adds to a step's code.
STOP_IF_SUBMITTED = "__stop_if_submitted__"
AS_AWAITABLE = "__as_awaitable__"

_NAMES_IN_HINTS = {**vars(typing), "typing": typing}


class Submitted(BaseException):
    """Unwinds the step. The answer is already recorded, so catching this changes nothing."""


class Stubs:
    def __init__(self, link: Link, inbox: Inbox) -> None:
        self.tools: dict[str, Callable[..., Any]] = {}
        self.called: dict[str, None] = {}  # the tools that the running step has called, in order
        self._link = link
        self._inbox = inbox
        self._lock = threading.Lock()
        self._step: Execute | None = None
        self._submission: tuple[str, str, bytes] | None = None
        self._submit_stub = self._make_submit(turn=0)
        setattr(builtins, STOP_IF_SUBMITTED, self._stop_if_submitted)
        setattr(builtins, AS_AWAITABLE, _as_awaitable)

    def begin_step(self, namespace: dict[str, Any], step: Execute) -> None:
        if step.tools is not None:
            for name, stub in self.tools.items():
                if namespace.get(name) is stub or dspy_internals.is_tool_stand_in(namespace.get(name)):
                    del namespace[name]
            self.tools = {tool["name"]: self._make_stub(step.turn, **tool) for tool in step.tools}
            self._submit_stub = self._make_submit(step.turn)
        namespace.update(self.tools, SUBMIT=self._submit_stub)
        self._step, self.called = step, {}

    def end_step(self) -> tuple[str, str, bytes] | None:
        """The step's outcome, if SUBMIT decided it."""
        with self._lock:
            submission, self._submission, self._step = self._submission, None, None
        return submission

    def _make_submit(self, turn: int) -> Callable[..., NoReturn]:
        def SUBMIT(*args: Any, **kwargs: Any) -> NoReturn:
            """End the step and give the final answer."""
            self._submit(turn, args, kwargs)

        return SUBMIT

    def _submit(self, turn: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NoReturn:
        self._stop_if_submitted()
        step = self._step
        if step is None or self._link.is_forked:
            raise RuntimeError("SUBMIT works only while a step runs, and not in a child process.")
        if turn not in (step.turn, 0):
            raise RuntimeError(f"This call of SUBMIT() {LEFT_FROM_EARLIER_TURN}")
        if origin.current().step not in (step.step, 0):
            raise RuntimeError("SUBMIT works only in this step's own code, not in a thread or task of an earlier one.")
        fields = _match_fields(["output"] if step.fields is None else step.fields, args, kwargs)
        try:
            submission = "submitted", "", codec.dumps_all(fields.items())
        except Unsendable as refusal:
            raise TypeError(f"SUBMIT: {refusal}") from None
        with self._lock:
            if self._step is step:
                self._submission = self._submission or submission
        raise Submitted

    def _stop_if_submitted(self) -> None:
        # Threads from earlier steps have work of their own, which this step's end must not cut short.
        if self._submission and threading.current_thread() is threading.main_thread():
            raise Submitted

    def _make_stub(
        self, turn: int, name: str, doc: str | None, parameters: list[list[Any]], returns: str | None
    ) -> Any:
        def stub(*args: Any, **kwargs: Any) -> Any:
            # The host refuses it if either the stub or its caller is left from an earlier turn.
            return self._call(name, min(turn, origin.current().turn or turn), args, kwargs)

        stub.__name__ = stub.__qualname__ = name
        stub.__module__, stub.__doc__ = "__main__", doc
        _set_signature(stub, parameters, returns)
        return stub

    def _call(self, name: str, turn: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._stop_if_submitted()
        positional = [(f"argument {position}", value) for position, value in enumerate(args, 1)]
        try:
            body = codec.dumps_all([*positional, *kwargs.items()])
        except Unsendable as refusal:
            raise TypeError(f"{name}(): {refusal}") from None
        self.called[name] = None
        answer, body = self._link.ask(lambda id: ToolCall(id, name, list(kwargs), turn), body)
        result = self._inbox.value(body, answer.pieces)
        if answer.failed:
            raise errors.rebuild(**result)
        return result


async def _as_awaitable(result: Any) -> Any:
    return await result if hasattr(type(result), "__await__") else result  # code may have reused a tool's name


def _match_fields(fields: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    given = dict(zip(fields, args, strict=False))
    problems = []
    if len(args) > len(fields):
        problems.append(f"got {len(args)} positional values for {len(fields)} fields")
    problems += [f"got multiple values for {name!r}" for name in kwargs if name in given]
    problems += [f"got an unexpected field {name!r}" for name in kwargs if name not in fields]
    given |= kwargs
    problems += [f"is missing {name!r}" for name in fields if name not in given]
    if problems:
        right_call = ", ".join(f"{name}=..." for name in fields)
        raise TypeError(f"SUBMIT {' and '.join(problems)}. Call it as SUBMIT({right_call}).")
    return {name: given[name] for name in fields}


def _set_signature(stub: Any, parameters: list[list[Any]], returns: str | None) -> None:
    from inspect import Parameter, Signature

    hints = stub.__annotations__ = {}

    def annotation(name: str, text: str | None) -> Any:
        if not text:
            return Parameter.empty
        try:
            hints[name] = eval(text, _NAMES_IN_HINTS)
        except Exception:
            return text  # a class of the host's, which only has a name here
        return hints[name]

    stub.__signature__ = Signature(
        [
            Parameter(
                name,
                getattr(Parameter, kind),
                default=Parameter.empty if default is None else codec.loads(default) if default else ...,
                annotation=annotation(name, hint),
            )
            for name, kind, default, hint in parameters
        ],
        return_annotation=annotation("return", returns),
    )
