"""Which step a piece of running code works for. A thread or a task can outlive the step that started it."""

import contextvars
import threading

_step: contextvars.ContextVar[int | None] = contextvars.ContextVar("sandbox_rlm_step", default=None)


def begin_step(step: int) -> None:
    _step.set(step)


def current() -> int | None:
    """None on a thread that compiled code started."""
    return _step.get() or getattr(threading.current_thread(), "_sandbox_step", None)


def follow_threads() -> None:
    """Tasks inherit the step with their context, but threads have none to inherit."""
    start = threading.Thread.start

    def start_for_this_step(thread: threading.Thread) -> None:
        vars(thread)["_sandbox_step"] = current()
        start(thread)

    threading.Thread.start = start_for_this_step  # type: ignore[assignment]
