"""Fails a tool that waits for an event loop that is itself waiting for the step, as under `rlm.acall`.

Theory of operation. Nothing marks a client as belonging to a loop, and a time limit would also fail a tool that is
merely slow. But a waiting tool waits for a future, and whatever is going to complete that future holds a reference to
it. So when a tool has waited for a while, we follow references. If the blocked loop or one of its tasks leads to the
future, and the tool's own loop, with its timers and sockets, does not, then no answer can come. In doubt, the tool is
left to wait.
"""

import asyncio
import collections
import concurrent.futures
import contextlib
import contextvars
import gc
import sys
import threading
import traceback
import types
import weakref
from asyncio import AbstractEventLoop, Task
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any

from ..log import logger

_ADVICE = (
    "This tool needs the caller's event loop, which is blocked until the step ends, so trying again will not help. "
    "In place of `await rlm.acall(...)` or `rlm(...)`, the program has to use `await sandbox_rlm.asyncify(rlm)(...)`."
)
_FIRST_LOOK_SECONDS = 0.5  # each wait after it is twice as long
_MOST_OBJECTS = 100_000
# These lead to everything, or do their work without the loop that refers to them.
_NOT_FOLLOWED = (
    *(type, types.ModuleType, types.FrameType, contextvars.Context),
    *(AbstractEventLoop, threading.Thread, concurrent.futures.Executor),
)

_parents: weakref.WeakKeyDictionary[Task[Any], Task[Any]] = weakref.WeakKeyDictionary()


def make_task(loop: AbstractEventLoop, coroutine: Any, **options: Any) -> Task[Any]:
    """A task factory that notes who started each task, since a tool may do its waiting in `gather` or `wait_for`."""
    task: Task[Any] = Task(coroutine, loop=loop, **options)
    if parent := asyncio.current_task(loop):
        _parents[task] = parent
    return task


async def watching_task(tool: Awaitable[Any], blocked: Sequence[AbstractEventLoop]) -> Any:
    """Await an async tool, on a loop whose factory is `make_task`."""
    task, loop = asyncio.current_task(), asyncio.get_running_loop()
    assert task
    stuck: list[object] = []

    def fail_if_stuck() -> None:
        tasks = asyncio.all_tasks(loop)
        waiting = {each: future for each in tasks if task in _lineage(each) and (future := _waiter(each))}
        if not waiting:
            return
        # The task that is blocking a loop holds all that the tool does, whether or not the tool needs that loop.
        others = [each for other in blocked for each in asyncio.all_tasks(other) - {asyncio.current_task(other)}]
        held = _reachable([*blocked, *others], tasks=others)
        for each, future in waiting.items():
            if id(future) in held and id(future) not in _reachable([loop], tasks=tasks - set(_lineage(each))):
                stuck.append(future)
                task.cancel()
                return

    watch = loop.create_task(_now_and_then(fail_if_stuck))
    try:
        return await tool
    except asyncio.CancelledError:
        if stuck:
            raise _error() from None
        raise
    except RuntimeError as error:
        if "a different loop" in str(error) or "a different event loop" in str(error):  # asyncio noticed by itself
            raise _error() from error
        raise
    finally:
        watch.cancel()


@contextlib.contextmanager
def watching_thread(blocked: Sequence[AbstractEventLoop], watcher: AbstractEventLoop) -> Iterator[None]:
    """For a plain function, which can wait for a loop with `asyncio.run_coroutine_threadsafe(...).result()`."""
    thread = threading.get_ident()
    stuck: list[object] = []

    def fail_if_stuck() -> None:
        for frame, _ in traceback.walk_stack(sys._current_frames().get(thread)):
            if frame.f_code is concurrent.futures.Future.result.__code__:
                future = frame.f_locals["self"]
                if future and not future.running() and id(future) in _reachable(blocked, tasks=()):
                    stuck.append(future)
                    future.cancel()  # so the loop does not do the work once it is free

    watch = asyncio.run_coroutine_threadsafe(_now_and_then(fail_if_stuck), watcher)
    try:
        yield
    except concurrent.futures.CancelledError:
        if stuck:
            raise _error() from None
        raise
    finally:
        watch.cancel()


async def _now_and_then(look: Callable[[], None]) -> None:
    seconds = _FIRST_LOOK_SECONDS
    while True:
        await asyncio.sleep(seconds)
        look()
        seconds *= 2


def _lineage(task: Task[Any] | None) -> Iterator[Task[Any]]:
    while task:
        yield task
        task = _parents.get(task)


def _waiter(task: Task[Any]) -> asyncio.Future[Any] | None:
    """What the task is waiting for, unless that is another task."""
    future = getattr(task, "_fut_waiter", None)
    return future if isinstance(future, asyncio.Future) and not (isinstance(future, Task) or future.done()) else None


def _reachable(roots: Iterable[object], tasks: Iterable[Task[Any]]) -> dict[int, object]:
    """What `roots` lead to, nearest first, by way of no task but `tasks`."""
    allowed = set(tasks)
    found = {id(root): root for root in roots}
    queue = collections.deque(found.values())
    while queue and len(found) < _MOST_OBJECTS:
        for item in _referents(queue.popleft()):
            kind = type(item)  # `isinstance` would wake lazy objects up
            if id(item) in found or not gc.is_tracked(item) or issubclass(kind, _NOT_FOLLOWED):
                continue
            if not issubclass(kind, Task) or item in allowed:
                found[id(item)] = item
                queue.append(item)
    return found


def _referents(item: object) -> list[Any]:
    if type(item) is types.FunctionType:  # not its globals
        return [item.__closure__]
    return gc.get_referents(item)[:_MOST_OBJECTS]


def _error() -> RuntimeError:
    logger.warning("%s", _ADVICE)  # the model gets the error, but only the programmer can act on it
    return RuntimeError(_ADVICE)
