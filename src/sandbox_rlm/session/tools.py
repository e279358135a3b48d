"""Serves the guest's calls, each on a thread of its own and in the context of whoever called `execute`."""

import asyncio
import contextlib
import contextvars
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from .. import dspy_internals, keys, values
from ..connection import Connection, Ended, broken_protocol
from ..dspy_internals import Tool
from ..protocol import errors
from ..protocol.limits import MAX_CALLS_AT_ONCE, MAX_MESSAGE
from ..protocol.lines import ProtocolError
from ..protocol.messages import Answer, Call, encode
from ..protocol.values import loads
from ..transfer import uploads
from . import signatures
from .nesting import SessionTree

Invoke = Callable[[str, list[Any], dict[str, Any]], Any]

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
    async def wait_for(awaitable: Awaitable[Any]) -> Any:
        return await awaitable

    result = signatures.call(tool, args, kwargs)
    return asyncio.run(wait_for(result)) if inspect.isawaitable(result) else result


class ToolServer:
    def __init__(self, machine: Connection, nest: SessionTree) -> None:
        self._machine = machine
        self._channel = machine.channel
        self._nest = nest
        self._slots = threading.Semaphore(MAX_CALLS_AT_ONCE)
        self._unanswered: dict[threading.Thread, int] = {}
        self._nesting: set[threading.Thread] = set()
        self._parent_lock = threading.Lock()

    def serve_call(self, call: Call, body: bytes, tools: Mapping[str, Tool], invoke: Invoke) -> None:
        def work() -> Any:
            if call.tool not in tools:
                raise NameError(f"There is no tool named {call.tool[:80]!r} in this step.")
            if dspy_internals.may_start_sandboxes(call.tool):
                self._nest.adopt_from_this_context()
            if dspy_internals.waits_on_nested_sandbox(call.tool):
                self._nesting.add(threading.current_thread())
            tool, arguments = tools[call.tool], _arguments(call, body)
            with self._parent_lock if dspy_internals.calls_parent_sandbox(tool) else contextlib.nullcontext():
                self._channel.raise_if_ended()
                result = invoke(call.tool, *arguments)
            if dspy_internals.reports_errors_as_text(tool):
                known = list(dspy_internals.model_keys(tools))
                result = [keys.redact(text, known) if text.startswith("[ERROR]") else text for text in result]
            return result

        self.serve(call.id, len(body), f"{call.tool[:80]}(): the result", work, tools)

    def serve(self, id: int, size: int, name: str, work: Callable[[], Any], tools: Mapping[str, Tool]) -> None:
        sizes = list(self._unanswered.values())
        if len(sizes) >= _MAX_UNANSWERED or sum(sizes) + size > _MAX_UNANSWERED_BYTES:
            raise ProtocolError("a flood of calls")
        context = contextvars.copy_context()
        thread = threading.Thread(target=context.run, args=(self._answer, id, name, work, tools, self._slots))
        thread.daemon = True  # a stuck tool must not keep the process from exiting
        self._unanswered[thread] = size
        thread.start()

    def abandon(self) -> None:
        """Python cannot stop a running tool. Those of a stopped step run on, without taking slots from later ones."""
        self._slots, self._unanswered = threading.Semaphore(MAX_CALLS_AT_ONCE), {}
        self._nest.close_children()
        until, waiting, self._nesting = time.monotonic() + _NESTED_PATIENCE, self._nesting, set()
        for thread in list(waiting):
            while thread.is_alive() and time.monotonic() < until:
                thread.join(0.1)
                self._nest.close_children()  # it may have been about to start one

    def _answer(
        self, id: int, name: str, work: Callable[[], Any], tools: Mapping[str, Tool], slots: threading.Semaphore
    ) -> None:
        thread = threading.current_thread()
        try:
            with slots:
                try:
                    failed, body = False, values.dumps(work(), name)
                except (Ended, ProtocolError):
                    raise
                except Exception as error:
                    failed, body = True, _encode_error(error, tools)
                body, pieces = uploads.wrap([body], self._machine)
            self._channel.send(encode(Answer(id, failed, pieces), body))
        except ProtocolError as error:
            self._channel.end(broken_protocol(error))
        except Ended as reason:
            self._channel.end(reason)
        except BaseException as error:
            if thread in self._unanswered:
                self._channel.end(ToolAborted(error))
        finally:
            self._unanswered.pop(thread, None)
            self._nesting.discard(thread)


def _arguments(call: Call, body: bytes) -> tuple[list[Any], dict[str, Any]]:
    arguments = loads(body)
    if type(arguments) is not list or len(arguments) < len(call.keywords):
        raise ProtocolError("a call with malformed arguments")
    positional = len(arguments) - len(call.keywords)
    return arguments[:positional], dict(zip(call.keywords, arguments[positional:], strict=True))


def _encode_error(error: Exception, tools: Mapping[str, Tool]) -> bytes:
    known = list(dspy_internals.model_keys(tools, error))
    return errors.dumps(error, redact=lambda text: keys.redact(text, known))
