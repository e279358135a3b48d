"""`asyncify`: a call that runs on a thread, uses its caller's event loop for async tools, and can be cancelled."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, ParamSpec, TypeVar

import dspy
from dspy.utils.callback import BaseCallback

from ..errors import Ended
from ..session import Session, called_from

P = ParamSpec("P")
T = TypeVar("T")

# A DSPy setting reaches the threads of `dspy.Parallel` and `dspy.Evaluate`, which a context variable does not.
_SETTING = "sandbox_rlm_async_call"


def asyncify(program: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Like `dspy.asyncify`, but cancelling the call deletes its sandboxes and prevents any further model call."""

    async def run_async(*args: P.args, **kwargs: P.kwargs) -> T:
        call = AsyncCall(asyncio.get_running_loop())

        def run() -> T:
            # First among the callbacks, so that no other hears of a model call that is not made.
            with dspy.context(callbacks=[call, *dspy.settings.callbacks], **{_SETTING: call}):
                return program(*args, **kwargs)

        try:
            result: T = await dspy.asyncify(run)()
        except asyncio.CancelledError:
            call.cancel()
            raise
        return result

    return run_async


def serving_the_caller(session: Session) -> contextlib.AbstractContextManager[None]:
    """Tie `session` to the `asyncify` call that this thread works for, if any, and its tools to the caller's loop."""
    call: AsyncCall | None = getattr(dspy.settings, _SETTING, None)
    if call:
        call.add(session)
    on_its_loop = called_from(call.loop if call else None)
    return on_its_loop if dspy.settings.send_stream is None else _without_stream(on_its_loop)


@contextlib.contextmanager
def _without_stream(inside: contextlib.AbstractContextManager[None]) -> Iterator[None]:
    """DSPy can write to the stream of `dspy.streamify` from this thread only. In a tool, `llm_query` would fail."""
    with inside, dspy.context(send_stream=None):
        yield


class AsyncCall(BaseCallback):
    """One call of an `asyncify` function. Any thread may use it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._lock = threading.Lock()  # guards what follows
        self._sessions: set[Session] = set()
        self._is_cancelled = False

    def add(self, session: Session) -> None:
        """Have `session` end if the call is cancelled."""
        with self._lock:
            self._sessions = {other for other in self._sessions if other.state != "ended"} | {session}
            is_too_late = self._is_cancelled
        if is_too_late:
            _close(session)

    def cancel(self) -> None:
        with self._lock:
            self._is_cancelled = True
            sessions = list(self._sessions)
        for session in sessions:  # closing waits for the deletion, which the loop must not
            threading.Thread(target=_close, args=(session,), daemon=True).start()

    def on_lm_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        """The error is no `Exception`, so neither DSPy nor the program takes it for a failure to recover from."""
        if self._is_cancelled:
            raise asyncio.CancelledError


def _close(session: Session) -> None:
    session.close(Ended("The call that was using it was cancelled."))
