"""A session's private asyncio thread. It makes no difference whether the caller has a running loop of its own.

Theory of operation. The loop's thread owns the sandbox, the connection and the running step. Other threads reach them
only through `LoopThread.call`, and get results back through a `Pending`. Neither takes a lock, because Ctrl-C can
strike the calling thread between any two instructions and would leave it held. That is why this is not anyio's
`BlockingPortal`, whose futures do.
"""

import asyncio
import atexit
import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

import anyio

T = TypeVar("T")

if sys.platform == "win32":
    _new_loop = asyncio.ProactorEventLoop  # Jupyter's default there cannot start a subprocess
    _LONGEST_WAIT = 0.1  # Ctrl-C does not end a wait there
else:
    _new_loop = asyncio.new_event_loop
    _LONGEST_WAIT = threading.TIMEOUT_MAX

_EXIT_PATIENCE = 30
_running: set["LoopThread"] = set()
_exiting = False


class Pending(Generic[T]):
    """A result that any number of threads can wait for. The first one that is given stands."""

    def __init__(self) -> None:
        self._results: list[T] = []
        self._waiters: set[SimpleQueue[None]] = set()

    @property
    def is_finished(self) -> bool:
        return bool(self._results)

    @property
    def result(self) -> T:
        return self._results[0]

    def finish(self, result: T) -> None:
        if not self._results:
            self._results.append(result)
        for waiter in list(self._waiters):
            waiter.put(None)

    def sleep(self, timeout: float, unless: "Pending[Any] | None" = None) -> None:
        """Block until there is a result, or `unless` has one, or the time is up."""
        other, until = unless or self, time.monotonic() + timeout
        waiter: SimpleQueue[None] = SimpleQueue()
        try:
            self._waiters.add(waiter)
            other._waiters.add(waiter)
            while not (self._results or other._results) and (left := until - time.monotonic()) > 0:
                with contextlib.suppress(Empty):
                    waiter.get(timeout=min(left, _LONGEST_WAIT))
        finally:
            self._waiters.discard(waiter)
            other._waiters.discard(waiter)


class LoopThread:
    """Runs `main` until it returns or is stopped, and then `clean_up`.

    The clean-up happens on this thread too, which already exists when Python is exiting and will start no other.
    """

    def __init__(
        self,
        main: Callable[[], Awaitable[None]],
        clean_up: Callable[[], Awaitable[None]],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self._main, self._clean_up, self._on_failure = main, clean_up, on_failure
        self._pid = os.getpid()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._must_stop = False
        self._stopped = asyncio.Event()
        self._tasks: set[asyncio.Future[None]] = set()
        self._thread = threading.Thread(target=self._run, name="sandbox-rlm", daemon=True)

    def start(self) -> None:
        _running.add(self)
        if _exiting:  # nothing would be left to stop it
            self.stop()
        if "multiprocessing.util" in sys.modules:
            _stop_all_in_child(self._pid)
        self._thread.start()

    def call(self, function: Callable[..., object], *args: object) -> None:
        """Have the loop run `function`. It never blocks, and does nothing unless the loop is running."""
        # A forked child has a copy of the loop's wake-up socket, but the sandbox is its parent's.
        if self._loop and os.getpid() == self._pid:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._guarded, function, args)

    def spawn(self, job: Callable[[], Awaitable[None]]) -> None:
        def start() -> None:
            self._tasks.add(task := asyncio.ensure_future(job()))
            task.add_done_callback(self._tasks.discard)

        self.call(start)

    def stop(self) -> None:
        self._must_stop = True  # for a loop that does not exist yet
        self.call(self._stopped.set)

    def join(self, timeout: float) -> None:
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def _guarded(self, function: Callable[..., object], args: tuple[object, ...]) -> None:
        try:
            function(*args)
        except Exception as error:
            self._on_failure(error)

    def _run(self) -> None:
        try:
            if asyncio._get_running_loop():
                raise RuntimeError(
                    "Each sandbox needs a thread for its event loop, but gevent or eventlet has replaced threads. "
                    "Run one sandbox at a time, or call monkey.patch_all(thread=False)."
                )
            with contextlib.closing(_new_loop()) as self._loop:
                self._loop.run_until_complete(self._live())
                self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        except Exception as error:
            self._on_failure(error)
        finally:
            _running.discard(self)

    async def _live(self) -> None:
        try:
            if not self._must_stop:
                await until_one_ends(self._main, self._stopped.wait)
        except Exception as error:
            self._on_failure(error)
        await self._clean_up()
        # Cancel repeatedly, because an SDK call that is just finishing can swallow a cancellation.
        while leftovers := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in leftovers:
                task.cancel()
            await asyncio.wait([asyncio.gather(*leftovers, return_exceptions=True)], timeout=0.05)


async def until_one_ends(*jobs: Callable[[], Awaitable[object]]) -> None:
    """Run the jobs together, and cancel the others when one ends. If it failed, raise its error."""
    endings: list[Exception | None] = []

    async def run(job: Callable[[], Awaitable[object]]) -> None:
        try:
            await job()
            endings.append(None)
        except Exception as error:
            endings.append(error)
        finally:
            group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        for job in jobs:
            group.start_soon(run, job)
    if endings and endings[0]:
        raise endings[0]


@atexit.register
def _stop_all() -> None:
    global _exiting
    _exiting = True
    loops = list(_running)
    for loop in loops:
        loop.stop()
    deadline = time.monotonic() + _EXIT_PATIENCE
    for loop in loops:
        loop.join(max(deadline - time.monotonic(), 0))


@functools.cache
def _stop_all_in_child(pid: int) -> None:
    """A multiprocessing child leaves without running `atexit`, but does run these."""
    if sys.modules["multiprocessing"].parent_process():
        sys.modules["multiprocessing.util"].Finalize(None, _stop_all, exitpriority=0)
