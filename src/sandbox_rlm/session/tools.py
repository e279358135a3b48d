"""Serves the guest's calls, each on a thread of its own and in the context of whoever called `execute`."""

import contextlib
import contextvars
import functools
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from .. import dspy_internals, keys, values
from ..connection import Connection
from ..dspy_internals import Tool
from ..lifecycle import Ended
from ..protocol import errors
from ..protocol.limits import MAX_CALLS_AT_ONCE, MAX_MESSAGE
from ..protocol.lines import ProtocolError
from ..protocol.messages import LEFT_FROM_EARLIER_TURN, Answer, Call, Need, encode
from ..protocol.values import loads
from ..transfer import uploads
from ..transfer.packages import Packages
from . import async_tools, signatures
from .nesting import NestedCalls, SessionTree
from .step import Step

# The worker holds calls back well before these, so only a forged flood reaches them.
_MAX_UNANSWERED = 8 * MAX_CALLS_AT_ONCE
_MAX_UNANSWERED_BYTES = 3 * MAX_MESSAGE
_NESTED_PATIENCE = 10


class ToolAborted(Ended):
    """A tool raised `error`, which is no `Exception` and so is meant for the caller of `execute`."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(f"A host tool raised {type(error).__name__}.")
        self.error = error


def run_tool(tool: Tool, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if args and (names := dspy_internals.declared_arguments(tool)) is not None:
        if len(args) > len(names) or kwargs.keys() & names[: len(args)]:
            raise TypeError(f"The tool takes each of these arguments once, and no others: {', '.join(names)}.")
        args, kwargs = [], dict(zip(names, args, strict=False)) | kwargs
    # In a context of its own: if it uses another sandbox, a `File` in its result must still go to this one.
    return contextvars.copy_context().run(async_tools.run, lambda: signatures.call(tool, args, kwargs))


class _Calls:
    """The calls of one worker, since the last time that a step of its was stopped."""

    def __init__(self) -> None:
        self.slots = threading.Semaphore(MAX_CALLS_AT_ONCE)
        self.unanswered: list[int] = []  # their sizes
        self.async_tools = async_tools.AsyncTools()


class ToolServer:
    """It belongs to the loop's thread, except where a method says otherwise."""

    def __init__(self, connection: Connection, packages: Packages, tree: SessionTree) -> None:
        self._connection, self._packages, self._tree = connection, packages, tree
        self._worker = 1
        self._calls = _Calls()
        self._nested_calls = NestedCalls()
        self._parent_lock = threading.Lock()

    def serve_call(self, call: Call, body: bytes, step: Step, context: contextvars.Context) -> None:
        self._serve(
            call.id, len(body), f"{call.tool[:80]}(): the result", lambda: self._call(call, body, step), step, context
        )

    def serve_need(self, need: Need, body: bytes, step: Step, context: contextvars.Context) -> None:
        ship = functools.partial(self._packages.layers_for_import, need.module, body, self._connection.deadline())
        self._serve(need.id, len(body), "the list of packages", ship, step, context)

    def leave_calls_behind(self) -> None:
        """Only async tools can be stopped. The rest of a stopped step's run on, without taking later ones' slots."""
        left, self._calls = self._calls, _Calls()
        left.async_tools.cancel()

    def close(self) -> None:
        """Like `close_nested_sandboxes`, this is for any thread but the loop's."""
        self._calls.async_tools.cancel()
        self.close_nested_sandboxes()

    def forget_worker(self) -> None:
        """The next worker numbers its calls afresh, and must not get this one's answers."""
        self._worker += 1
        self.leave_calls_behind()

    def close_nested_sandboxes(self) -> None:
        """This blocks, so it is for any thread but the loop's."""
        self._tree.close_children()
        until = time.monotonic() + _NESTED_PATIENCE
        while not self._nested_calls.all_end_within(0.1) and time.monotonic() < until:
            self._tree.close_children()  # a call may have been about to start one

    def _serve(
        self, id: int, size: int, name: str, work: Callable[[], Any], step: Step, context: contextvars.Context
    ) -> None:
        calls, worker = self._calls, self._worker
        if len(calls.unanswered) >= _MAX_UNANSWERED or sum(calls.unanswered) + size > _MAX_UNANSWERED_BYTES:
            raise ProtocolError("a flood of calls")

        def on_tool_thread() -> None:
            calls.async_tools.adopt_from_this_context()
            try:
                with calls.slots:
                    failed, body, pieces = self._result_of(work, name, step.tools)
                self._connection.call(send, Answer(id, failed, pieces), body)
            except Exception as error:
                self._connection.fail(error)
            except BaseException as error:
                if calls is self._calls:
                    self._connection.end(ToolAborted(error))

        def send(answer: Answer, body: bytes) -> None:
            calls.unanswered.remove(size)
            if worker == self._worker:
                self._connection.send(encode(answer, body))
            else:
                self._connection.discard(answer.pieces)

        calls.unanswered.append(size)
        # A daemon, since a stuck tool must not keep the process from exiting.
        threading.Thread(target=context.copy().run, args=(on_tool_thread,), daemon=True).start()

    # These run on a tool's thread.

    def _result_of(
        self, work: Callable[[], Any], name: str, tools: Mapping[str, Tool]
    ) -> tuple[bool, bytes, list[str]]:
        try:
            failed, body = False, values.dumps(work(), name)
        except (Ended, ProtocolError):
            raise
        except Exception as error:
            failed, body = True, _encode_error(error, tools)
        try:
            return failed, *uploads.wrap([body], self._connection)
        except OSError as error:
            return True, _encode_error(OSError(error.errno, f"{name} could not be sent. {error.strerror}"), tools), []

    def _call(self, call: Call, body: bytes, step: Step) -> Any:
        if call.turn != step.turn:
            raise RuntimeError(f"This call of {call.tool[:80]}() {LEFT_FROM_EARLIER_TURN}")
        if call.tool not in step.tools:
            raise NameError(f"There is no tool named {call.tool[:80]!r} in this step.")
        if dspy_internals.may_start_sandboxes(call.tool):
            self._tree.adopt_from_this_context()
        tool, arguments = step.tools[call.tool], _arguments(call, body)
        with contextlib.ExitStack() as stack:
            if dspy_internals.waits_on_nested_sandbox(call.tool):
                stack.enter_context(self._nested_calls.serving(dspy_internals.nested_handle(arguments[1])))
            if dspy_internals.calls_parent_sandbox(tool):
                stack.enter_context(self._parent_lock)
            self._connection.raise_if_ended()
            result = step.invoke(call.tool, *arguments)
        if dspy_internals.reports_errors_as_text(tool):
            known = list(dspy_internals.model_keys(step.tools))
            result = [keys.redact(text, known) if text.startswith("[ERROR]") else text for text in result]
        return result


def _arguments(call: Call, body: bytes) -> tuple[list[Any], dict[str, Any]]:
    arguments = loads(body)
    if type(arguments) is not list or len(arguments) < len(call.keywords):
        raise ProtocolError("a call with malformed arguments")
    positional = len(arguments) - len(call.keywords)
    return arguments[:positional], dict(zip(call.keywords, arguments[positional:], strict=True))


def _encode_error(error: Exception, tools: Mapping[str, Tool]) -> bytes:
    known = list(dspy_internals.model_keys(tools, error))
    return errors.dumps(error, redact=lambda text: keys.redact(text, known))
