"""Which step a piece of running code works for. A thread or a task can outlive the step that started it."""

import contextvars
import threading
from typing import Any, NamedTuple


class Origin(NamedTuple):
    step: int
    turn: int  # 0 outside a conversation


_UNKNOWN = Origin(0, 0)
_origin: contextvars.ContextVar[Origin | None] = contextvars.ContextVar("sandbox_rlm_origin", default=None)


def begin_step(step: int, turn: int) -> None:
    _origin.set(Origin(step, turn))


def current() -> Origin:
    """All zeros on a thread that compiled code started."""
    return _origin.get() or getattr(threading.current_thread(), "_sandbox_origin", _UNKNOWN)


def follow_threads() -> None:
    """Tasks inherit the step with their context, but threads have none to inherit."""
    start = threading.Thread.start

    def start_for_this_step(thread: threading.Thread) -> None:
        vars(thread)["_sandbox_origin"] = current()
        start(thread)

    threading.Thread.start = start_for_this_step  # type: ignore[assignment]


def follow_pooled_work(module: Any) -> None:
    """A pool's threads work for whoever gave them the job, however old the pool is."""
    submit = module.ThreadPoolExecutor.submit

    def submit_for_this_step(pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        origin = current()

        def work() -> Any:
            _origin.set(origin)  # it stays, for the job's callbacks, until the thread's next job
            return function(*args, **kwargs)

        return submit(pool, work)

    module.ThreadPoolExecutor.submit = submit_for_this_step
