"""Serves the guest's calls, each on a thread of its own and in the context of whoever called `execute`."""

import contextlib
import contextvars
import functools
import threading
import time
from collections.abc import Callable
from typing import Any

from .. import keys
from ..connection import Connection
from ..errors import Ended
from ..packages import Packages
from ..protocol.limits import MAX_CALLS_AT_ONCE, MAX_MESSAGE
from ..protocol.messages import LEFT_FROM_EARLIER_TURN, Answer, Need, ToolCall, encode
from ..protocol.stream import ProtocolError
from ..transfer.uploads import inline_or_upload
from ..values import batches, errors, host
from ..values.codec import dumps, loads
from . import async_tools
from .nesting import NestedCalls, SessionTree
from .step import FIRST_WORKER, Step, Tool

# The worker holds calls back well before these, so only a forged flood reaches them.
_MAX_UNANSWERED = 8 * MAX_CALLS_AT_ONCE
_MAX_UNANSWERED_BYTES = 3 * MAX_MESSAGE
_NESTED_PATIENCE = 10


class ToolAborted(Ended):
    """A tool raised `error`, which is no `Exception` and so is meant for the caller of `execute`."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(f"A host tool raised {type(error).__name__}.")
        self.error = error


class _Calls:
    """The tool calls that are under way. It is replaced when a step is stopped or the worker dies."""

    def __init__(self, worker: int) -> None:
        self.worker = worker
        self.slots = threading.Semaphore(MAX_CALLS_AT_ONCE)
        self.unanswered: list[int] = []  # their sizes
        self.async_tools = async_tools.AsyncTools()


class ToolServer:
    """It belongs to the loop's thread, except where a method says otherwise."""

    def __init__(self, connection: Connection, packages: Packages, tree: SessionTree) -> None:
        self._connection, self._packages, self._tree = connection, packages, tree
        self._calls = _Calls(FIRST_WORKER)
        self._nested_calls = NestedCalls()

    def serve_call(self, call: ToolCall, body: bytes, step: Step, context: contextvars.Context) -> None:
        work, name = functools.partial(self._call, call, body, step), f"{call.tool[:80]}(): the result"
        self._serve(call.id, len(body), name, work, step.tools.get(call.tool), context)

    def serve_need(self, need: Need, body: bytes, step: Step, context: contextvars.Context) -> None:
        until = self._connection.deadline()

        def ship() -> Any:
            step.check_import(need.module)
            return self._packages.layers_for_import(need.module, body, until)

        self._serve(need.id, len(body), "the list of packages", ship, None, context)

    def leave_calls_behind(self, worker: int) -> None:
        """After a stopped step or a death. Only async tools can be stopped: the rest run on, in slots of their own.

        `worker` is the one that calls from now on. A new one numbers its calls afresh, so it gets no older answer.
        """
        left, self._calls = self._calls, _Calls(worker)
        left.async_tools.cancel()

    def close(self) -> None:
        """Like `close_nested_sandboxes`, this is for any thread but the loop's."""
        self._calls.async_tools.cancel()
        self.close_nested_sandboxes()

    def close_nested_sandboxes(self) -> None:
        """This blocks, so it is for any thread but the loop's."""
        self._tree.close_children()
        until = time.monotonic() + _NESTED_PATIENCE
        while not self._nested_calls.all_end_within(0.1) and time.monotonic() < until:
            self._tree.close_children()  # a call may have been about to start one

    def _serve(
        self, id: int, size: int, name: str, work: Callable[[], Any], tool: Tool | None, context: contextvars.Context
    ) -> None:
        calls = self._calls
        if len(calls.unanswered) >= _MAX_UNANSWERED or sum(calls.unanswered) + size > _MAX_UNANSWERED_BYTES:
            raise ProtocolError("a flood of calls")

        def on_tool_thread() -> None:
            calls.async_tools.adopt_from_this_context()
            try:
                with calls.slots:
                    failed, inline, pieces = self._result_of(work, name, tool)
                self._connection.call(send, Answer(id, failed, pieces), dumps(inline))
            except Exception as error:
                self._connection.fail(error)
            except BaseException as error:
                if calls is self._calls:
                    self._connection.end(ToolAborted(error))

        def send(answer: Answer, body: bytes) -> None:
            calls.unanswered.remove(size)
            if calls.worker == self._calls.worker:
                self._connection.send(encode(answer, body))
            else:
                self._connection.discard(answer.pieces)

        calls.unanswered.append(size)
        # A daemon, since a stuck tool must not keep the process from exiting.
        threading.Thread(target=context.copy().run, args=(on_tool_thread,), daemon=True).start()

    # These run on a tool's thread.

    def _result_of(self, work: Callable[[], Any], name: str, tool: Tool | None) -> tuple[bool, bytes, list[str]]:
        try:
            failed, result = False, host.in_batches(work(), name)
        except (Ended, ProtocolError):
            raise
        except Exception as error:
            failed, result = True, _encode_error(error, tool)
        try:
            return failed, *inline_or_upload(result, self._connection)
        except OSError as error:
            unsent = OSError(error.errno, f"{name} could not be sent. {error.strerror}")
            return True, *inline_or_upload(_encode_error(unsent, tool), self._connection)

    def _call(self, call: ToolCall, body: bytes, step: Step) -> Any:
        if call.turn != step.turn:
            raise RuntimeError(f"This call of {call.tool[:80]}() {LEFT_FROM_EARLIER_TURN}")
        if call.tool not in step.tools:
            raise NameError(f"There is no tool named {call.tool[:80]!r} in this step.")
        tool, (args, kwargs) = step.tools[call.tool], _arguments(call, body)
        if tool.starts_sandboxes:
            self._tree.adopt_from_this_context()
        keyword = tool.sandbox_keyword
        with self._nested_calls.serving(kwargs.get(keyword)) if keyword else contextlib.nullcontext():
            self._connection.raise_if_ended()
            return tool.run(args, kwargs)


def _arguments(call: ToolCall, body: bytes) -> tuple[list[Any], dict[str, Any]]:
    arguments = loads(body)
    if type(arguments) is not list or len(arguments) < len(call.keywords):
        raise ProtocolError("a call with malformed arguments")
    positional = len(arguments) - len(call.keywords)
    return arguments[:positional], dict(zip(call.keywords, arguments[positional:], strict=True))


def _encode_error(error: Exception, tool: Tool | None) -> batches.Writer:
    known = tool.secrets(error) if tool else []
    return host.in_batches(errors.describe(error, redact=lambda text: keys.redact(text, known)), "the error")
