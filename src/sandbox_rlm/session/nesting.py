"""Sandboxes that model code starts from inside another. Each is billed, so they are counted and never outlive it."""

import contextlib
import contextvars
import math
import threading
from collections.abc import Callable, Iterator

from ..errors import Ended

MAX_NESTED = 8
NESTED_QUOTA_SECONDS = 30

_parent: contextvars.ContextVar["SessionTree | None"] = contextvars.ContextVar("sandbox_rlm_parent", default=None)


def is_nested() -> bool:
    """Whether this context works for a tool call that may start sandboxes."""
    return _parent.get() is not None


class SessionTree:
    """One session's place in the tree of sessions under a top-level call."""

    def __init__(self) -> None:
        self._parent: SessionTree | None = None
        self._children: dict[SessionTree, Callable[[], None]] = {}
        self._slots = threading.Semaphore(MAX_NESTED)  # the whole tree shares its root's
        self._lock = threading.Lock()
        self._has_left = False

    @property
    def longest_quota_wait(self) -> float:
        """The quota that a nested sandbox waits for may be held by its own parents."""
        return NESTED_QUOTA_SECONDS if self._parent else math.inf

    def adopt_from_this_context(self) -> None:
        _parent.set(self)

    def join(self, close: Callable[[], None]) -> None:
        """Take a slot under the session that this context works for, if there is one."""
        parent = _parent.get()
        if parent is None or parent is self or self._parent:
            return
        with parent._lock:
            if parent._has_left:
                raise Ended("The sandbox that asked for this nested one has ended.")
            if not parent._slots.acquire(blocking=False):
                raise Ended(
                    f"Too many nested sandboxes: at most {MAX_NESTED} can be alive under one call. "
                    "Run fewer nested RLMs at once, or use dspy.Predict or llm_query, which need none."
                )
            parent._children[self] = close
            self._parent, self._slots = parent, parent._slots

    def close_children(self) -> None:
        with self._lock:
            closers = list(self._children.values())
        for close in closers:
            close()

    def leave(self) -> None:
        self._has_left = True
        self.close_children()
        if self._parent:
            with self._parent._lock:
                if self._parent._children.pop(self, None):
                    self._slots.release()


class NestedCalls:
    """The guest's calls to its nested sandboxes that are being served. Any thread may use it."""

    def __init__(self) -> None:
        self._handles: list[object] = []
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def serving(self, handle: object) -> Iterator[None]:
        """One call at a time for each handle. With two, DSPy gives one the other's result, and that one hangs."""
        with self._changed:
            self._changed.wait_for(lambda: handle is None or handle not in self._handles)
            self._handles.append(handle)
        try:
            yield
        finally:
            with self._changed:
                self._handles.remove(handle)
                self._changed.notify_all()

    def all_end_within(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._handles, seconds)
