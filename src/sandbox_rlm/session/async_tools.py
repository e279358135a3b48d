"""Chooses the event loop that an async tool runs on, and waits for the tool there.

Theory of operation. A client, such as an MCP session, works only on the loop that first used it. So a tool runs on the
caller's loop if there is one and it is free, and otherwise on a loop that the whole process shares. `execute` works out
which, and leaves the answer in its context. Tools inherit that, and so do the nested RLMs that they start.

Under `rlm.acall` the caller's loop is blocked until the step ends, so a tool that needs it waits until the deadline.
Nothing marks such a tool. So any that takes long there is left to run, and the programmer gets a warning.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import os
import threading
from asyncio import AbstractEventLoop
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import anyio.from_thread

from ..telemetry import logger

_REMEDY = (
    "In place of `await rlm.acall(...)` or `rlm(...)`, the program has to use `await sandbox_rlm.asyncify(rlm)(...)`."
)
_NEEDS_BLOCKED_LOOP = (
    "This tool needs the caller's event loop, which is blocked until the step ends, so trying again will not help. "
    + _REMEDY
)
_SLOW_SECONDS = 5
_MAY_NEED_BLOCKED_LOOP = (
    f"A tool has run for {_SLOW_SECONDS} s while the caller's event loop is blocked. If it is waiting for that loop, "
    f"it will wait until execution_timeout. {_REMEDY}"
)


class _Loops(NamedTuple):
    callers: AbstractEventLoop | None = None
    blocked: tuple[AbstractEventLoop, ...] = ()  # their threads are waiting for this step


_loops = contextvars.ContextVar("sandbox_rlm_loops", default=_Loops())  # noqa: B039
_group: contextvars.ContextVar["AsyncTools | None"] = contextvars.ContextVar("sandbox_rlm_async_tools", default=None)
_shared: dict[int, list[AbstractEventLoop]] = {}  # by process, since a forked child has no thread to run its parent's
_shared_locks: dict[int, threading.Lock] = {}


@contextlib.contextmanager
def called_from(loop: AbstractEventLoop | None) -> Iterator[None]:
    """For the thread that calls `execute`. `loop` is the caller's, if that is known already."""
    callers, blocked = _loops.get()
    if running := asyncio._get_running_loop():
        blocked = (*blocked, running)
    token = _loops.set(_Loops(loop or _loop_of_worker_thread() or callers, blocked))
    try:
        yield
    finally:
        _loops.reset(token)


def require_callers_loop() -> None:
    """For a tool that is known to work only on the loop of its caller."""
    callers, blocked = _loops.get()
    if blocked and (callers is None or callers in blocked):
        raise _blocked_loop_error()


def run(function: Callable[[], Any]) -> Any:
    """Call a tool on this thread, and if it gives an awaitable, wait for that."""
    callers, blocked = _loops.get()
    if running := asyncio._get_running_loop():  # `invoke_tool` can be called directly
        blocked = (*blocked, running)
    free = callers if callers not in blocked else None
    with _explaining_waits_for(blocked) if blocked and not free else contextlib.nullcontext():
        result = function()
        if isinstance(result, Awaitable):
            return (_group.get() or AsyncTools()).wait(result, free or _shared_loop(blocked))
    return result


@contextlib.contextmanager
def _explaining_waits_for(blocked: tuple[AbstractEventLoop, ...]) -> Iterator[None]:
    async def warn_if_slow() -> None:
        await asyncio.sleep(_SLOW_SECONDS)
        logger.warning("%s", _MAY_NEED_BLOCKED_LOOP)

    warning = asyncio.run_coroutine_threadsafe(warn_if_slow(), _shared_loop(blocked))
    try:
        yield
    except RuntimeError as error:
        if "a different loop" in str(error) or "a different event loop" in str(error):  # asyncio has noticed
            raise _blocked_loop_error() from error
        raise
    finally:
        warning.cancel()


def _blocked_loop_error() -> RuntimeError:
    logger.warning("%s", _NEEDS_BLOCKED_LOOP)  # the model gets the error, but only the programmer can act on it
    return RuntimeError(_NEEDS_BLOCKED_LOOP)


class AsyncTools:
    """The async tools that are running for a worker, so that they can be cancelled. Any thread may use it."""

    def __init__(self) -> None:
        self._running: set[concurrent.futures.Future[Any]] = set()
        self._is_cancelled = False

    def adopt_from_this_context(self) -> None:
        _group.set(self)

    def cancel(self) -> None:
        """Those that are yet to start are cancelled too."""
        self._is_cancelled = True
        for future in list(self._running):
            future.cancel()

    def wait(self, awaitable: Awaitable[Any], loop: AbstractEventLoop) -> Any:
        future = asyncio.run_coroutine_threadsafe(_outcome(awaitable), loop)
        self._running.add(future)
        try:
            if self._is_cancelled:
                future.cancel()
            result = future.result()
        except concurrent.futures.CancelledError:
            raise RuntimeError("The tool was cancelled.") from None
        finally:
            self._running.discard(future)
        if isinstance(result, _Raised):
            raise result.error
        return result


@dataclass
class _Raised:
    error: BaseException


async def _outcome(awaitable: Awaitable[Any]) -> Any:
    """Errors travel as results, because a `SystemExit` or `KeyboardInterrupt` in a task would stop its loop."""
    try:
        return await awaitable
    except GeneratorExit:
        raise
    except BaseException as error:
        return _Raised(error)


def _loop_of_worker_thread() -> AbstractEventLoop | None:
    """`dspy.asyncify` and FastAPI use anyio's threads. The public way to ask would make each step wait for the loop."""
    token = getattr(anyio.from_thread.threadlocals, "current_token", None)  # type: ignore[attr-defined]
    loop = getattr(token, "native_token", None)
    return loop if isinstance(loop, AbstractEventLoop) else None


def _shared_loop(blocked: tuple[AbstractEventLoop, ...]) -> AbstractEventLoop:
    """There is a second one only if an async tool blocks the first with an RLM call of its own."""
    with _shared_locks.setdefault(os.getpid(), threading.Lock()):
        loops = _shared.setdefault(os.getpid(), [])
        if all(loop in blocked for loop in loops):
            new = asyncio.new_event_loop()
            threading.Thread(target=new.run_forever, name="sandbox-rlm-tools", daemon=True).start()
            loops.append(new)
        return next(loop for loop in loops if loop not in blocked)
