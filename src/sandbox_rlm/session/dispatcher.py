"""Sends each step to the worker and sees it to its end: hands on what the guest sends, and keeps the deadline.

Theory of operation. All of this runs on the loop's thread, where Ctrl-C cannot strike. The caller posts a `Dispatch`
and waits for its `ending`. A dispatch names the worker that the caller has set up. If that worker has died meanwhile,
the step is not sent, so no code ever runs in a worker that lacks what the last one had.
"""

import asyncio
import contextvars
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ..connection import Connection
from ..errors import Ended
from ..lifecycle import Pending
from ..protocol.limits import MAX_LINE, KiB
from ..protocol.messages import Died, Done, Execute, Interrupt, Message, Need, Output, Resume, ToolCall, encode
from ..protocol.stream import ProtocolError
from .live_output import LiveOutput
from .states import TICK_SECONDS, StepState
from .step import FIRST_WORKER, Step, WorkerDied
from .tools import ToolServer

_MAX_WAITING = 2 * MAX_LINE
_OVERHEAD = 4 * KiB  # counted for each waiting message, so that a flood of small ones reaches the limit too
_MOST_DEATHS_AT_START = 20
INTERRUPTED = "The step was interrupted."


@dataclass(eq=False)
class Dispatch:
    """One step on its way through the guest. It ends in `Done` and its body, in a death, or in None if never sent."""

    step: Step
    message: Execute
    line: bytes
    worker: int
    timeout: float | None
    kills_on_timeout: bool
    grace: int
    on_output: Callable[[str], object] | None
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    ending: Pending[tuple[Done, bytes] | WorkerDied | None] = field(default_factory=Pending)
    stop_reason: str | None = None


class Dispatcher:
    def __init__(self, connection: Connection, tools: ToolServer, live_output: LiveOutput) -> None:
        self._connection, self._tools, self._live_output = connection, tools, live_output
        self._worker = FIRST_WORKER  # the one that is alive. Workers are counted here, and nowhere else.
        self._has_sent_code = False  # from then on a death may be the model's doing, so deaths are not limited
        self._last_death: Died | None = None
        self._last_begun = self._last_checkpoint = 0
        self._current: tuple[Dispatch, StepState] | None = None
        self._is_ticking = False  # one timer serves steps that follow closely
        self._counted_until = 0.0
        self._waiting: list[tuple[Message, bytes]] = []  # what threads of earlier steps sent between steps
        self._waiting_size = 0

    def begin(self, dispatch: Dispatch) -> None:
        """Safe to repeat, so a caller that was interrupted can make sure."""
        if dispatch.message.step <= self._last_begun:
            return
        self._last_begun = dispatch.message.step
        state = StepState(dispatch.timeout, dispatch.grace, longest_pause=self._connection.patience)
        self._current = dispatch, state
        if self._last_death and dispatch.worker != self._worker:
            self._report(self._last_death._replace(was_running=False))
        elif dispatch.step.stop.is_requested:
            state.handle("stop")
            self._finish(None)
        elif state.handle("send"):
            self._connection.send(dispatch.line)
            self._has_sent_code |= bool(dispatch.step.code) and not dispatch.step.is_setup
            self._counted_until = time.monotonic()
            self._keep_ticking()
            waiting, self._waiting, self._waiting_size = self._waiting, [], 0
            for message, body in waiting:
                self.on_message(message, body)

    def stop_if_asked(self) -> None:
        if self._current and self._current[0].step.stop.is_requested:
            self._stop(INTERRUPTED)

    def on_message(self, message: Message, body: bytes) -> None:
        if isinstance(message, Died):
            self._on_death(message)
        elif not isinstance(message, (ToolCall, Need, Resume, Output, Done)):
            raise ProtocolError(f"a message that answers nothing: {type(message).__name__}")
        elif self._current:
            self._on_message_for_step(message, body, *self._current)
        else:
            self._keep_for_next_step(message, body)

    def _on_message_for_step(self, message: Message, body: bytes, dispatch: Dispatch, state: StepState) -> None:
        match message:
            case ToolCall():
                self._tools.serve_call(message, body, dispatch.step, dispatch.context)
            case Need():
                state.is_paused = True
                self._tools.serve_need(message, body, dispatch.step, dispatch.context)
            case Resume():
                state.is_paused = False
            case Output() if dispatch.on_output:
                self._live_output.write(message.text, dispatch.on_output, dispatch.context)
            case Done() if message.step == dispatch.message.step:
                state.handle("done")
                if message.interrupted:
                    self._tools.leave_calls_behind(self._worker)
                if message.checkpoint:
                    self._last_checkpoint = message.step
                self._finish((message, body))
            case Done():
                raise ProtocolError("the result of a step that is not running")

    def _keep_for_next_step(self, message: Message, body: bytes) -> None:
        if isinstance(message, Done):
            raise ProtocolError("the result of a step that is not running")
        self._waiting.append((message, body))
        self._waiting_size += len(body) + len(repr(message)) + _OVERHEAD
        if self._waiting_size > _MAX_WAITING:
            raise ProtocolError("a flood of messages")

    def _on_death(self, died: Died) -> None:
        died = died._replace(how=died.how[:200])
        if self._worker >= _MOST_DEATHS_AT_START and not self._has_sent_code:
            printed = f" Its last output:\n{died.text[-4000:]}\n" if died.text.strip() else ""
            raise Ended(f"{self._worker} workers died before the first step ({died.how}).{printed}")
        self._worker += 1
        self._last_death = died
        self._waiting, self._waiting_size = [], 0
        self._tools.leave_calls_behind(self._worker)
        if self._current:
            self._report(died)

    def _report(self, died: Died) -> None:
        assert self._current
        dispatch, state = self._current
        state.handle("died")
        self._finish(WorkerDied(*died, dispatch.stop_reason, self._worker, self._last_checkpoint))

    def _finish(self, ending: tuple[Done, bytes] | WorkerDied | None) -> None:
        assert self._current
        (dispatch, _), self._current = self._current, None
        dispatch.line = b""
        dispatch.ending.finish(ending)

    def _stop(self, reason: str) -> None:
        assert self._current
        dispatch, state = self._current
        if state.handle("stop"):
            dispatch.stop_reason = reason
            self._connection.send(encode(Interrupt(dispatch.message.step, dispatch.grace)))

    def _keep_ticking(self) -> None:
        if not self._is_ticking:
            self._is_ticking = True
            asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._is_ticking = False
        if not self._current:
            return
        dispatch, state = self._current
        self._keep_ticking()
        since, self._counted_until = self._counted_until, time.monotonic()
        verdict = state.tick(self._counted_until - since, self._connection.is_attached)
        if verdict == "unresponsive":
            self._connection.end(Ended(f"{dispatch.stop_reason} It did not stop, so the sandbox was deleted."))
        elif verdict == "overdue":
            overdue = f"The step timed out: it ran past execution_timeout ({dispatch.timeout:g} s)."
            if dispatch.kills_on_timeout:
                advice = 'Raise it, or set on_timeout="interrupt" to stop the step and keep the state.'
                self._connection.end(Ended(f"{overdue} {advice}"))
            else:
                self._stop(overdue)
