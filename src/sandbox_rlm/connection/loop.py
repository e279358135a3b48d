"""A session's private asyncio thread. It makes no difference whether the caller has a running loop of its own."""

import asyncio
import atexit
import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Coroutine
from typing import Any

_EXIT_PATIENCE = 30
_running: set["Loop"] = set()
_exiting = False


class Loop:
    """Runs `main` until it returns or is stopped, then `unwind`, then the synchronous `final_cleanup`.

    All of the clean-up happens on this thread, which already exists when the interpreter is exiting and will start
    no other.
    """

    def __init__(
        self,
        main: Callable[[], Coroutine[Any, Any, None]],
        unwind: Callable[[], Coroutine[Any, Any, None]],
        final_cleanup: Callable[[], None],
    ) -> None:
        self._pid = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._thread = threading.Thread(
            target=self._run, args=(main, unwind, final_cleanup), name="sandbox-rlm", daemon=True
        )

    def start(self) -> None:
        _running.add(self)
        if _exiting:  # nothing would be left to stop it
            self._stop.set()
        if "multiprocessing.util" in sys.modules:
            _stop_all_in_child(self._pid)
        self._thread.start()

    def call(self, function: Callable[..., object], *args: object) -> None:
        # A forked child has a copy of the loop's wake-up socket, but the sandbox is its parent's.
        if os.getpid() == self._pid:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(function, *args)

    def spawn(self, job: Callable[[], Coroutine[Any, Any, None]]) -> None:
        def start() -> None:
            self._tasks.add(task := asyncio.create_task(job()))
            task.add_done_callback(self._tasks.discard)

        self.call(start)

    def stop(self) -> None:
        self.call(self._stop.set)

    def join(self, timeout: float) -> None:
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def _run(self, main: Callable[[], Any], unwind: Callable[[], Any], final_cleanup: Callable[[], None]) -> None:
        async def live() -> None:
            task = asyncio.create_task(asyncio.sleep(0) if self._stop.is_set() else main())
            task.add_done_callback(lambda _: self._stop.set())
            await self._stop.wait()
            await cancel([task])
            await unwind()
            await cancel(asyncio.all_tasks() - {asyncio.current_task()})
            await self._loop.shutdown_asyncgens()

        try:
            self._loop.run_until_complete(live())
        finally:
            self._loop.close()
            final_cleanup()
            _running.discard(self)


async def until_one_ends(*coroutines: Coroutine[Any, Any, Any]) -> Any:
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        await cancel(tasks)


async def cancel(tasks: Collection[asyncio.Task[Any]]) -> None:
    """It insists, because an SDK call that is just finishing can swallow a cancellation."""
    finished = asyncio.gather(*tasks, return_exceptions=True)
    while not finished.done():
        for task in tasks:
            task.cancel()
        await asyncio.wait([finished], timeout=0.05)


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
