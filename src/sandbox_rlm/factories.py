"""`factory.session()` and `factory.prepare()`: factories that hold something until their `with` block ends.

A conversation is one sandbox for several calls, which take turns in it. DSPy asks the factory for an interpreter at
each call, and shuts it down afterwards. So each turn gets a new interpreter, with its own tools and output fields, and
all of them share one session. Shutting such an interpreter down ends only its turn.

With a state directory, a turn begins by locking it. The sandbox is kept only if it is alive and holds what the
directory holds. Otherwise a new one starts from the directory. A turn that still has its sandbox at its end is saved,
whether or not the call gave an answer. If that fails, raising would cost the caller the answer. So the failure is
logged, the lock is kept, and the next turn's end or `close` tries again. Those raise only when the turn is lost.

A prepared factory installs packages, DSPy and files once, for many sandboxes. One sandbox is started without the
`setup` option, and runs no step. It is given DSPy and then sealed: its processes end and its packages are compiled. The
backend saves its disk. Later sandboxes are private copies with the same paths, so a new relay finds the packages as a
restarted worker would.
"""

import contextlib
import contextvars
import dataclasses
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, Self, TypeVar

from dspy import CodeInterpreterError

from . import backends
from .backends.base import BackendError, CanSnapshot
from .errors import Ended
from .lifecycle import SnapshotManager
from .options import Options
from .protocol.stream import ProtocolError
from .rlm import prompt
from .session import Session
from .session.prepared_disk import PreparedDisk
from .telemetry import logger
from .transfer.state_directory import StateDirectory

T = TypeVar("T")


class TemporaryFactory(Generic[T]):
    """An `interpreter_factory` that wraps another, and holds something until its `with` block ends."""

    _factory: Callable[[], T]

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object = None) -> Self:
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> Any:
        """A saved program gets the wrapped factory, since a sandbox or a snapshot does not outlive this process."""
        return self._factory.__reduce__()


# A subclass's constructor may take any arguments, so the turn cannot be one of them.
_offered: contextvars.ContextVar["Turn | None"] = contextvars.ContextVar("sandbox_rlm_turn", default=None)
# The conversations whose steps this context works for. Tools, and so nested RLMs, inherit it.
_inside: contextvars.ContextVar[tuple[object, ...]] = contextvars.ContextVar("sandbox_rlm_inside", default=())


class Conversation(TemporaryFactory[T]):
    """An `interpreter_factory`. Its sandbox starts at the first call, and is deleted by `close`."""

    def __init__(self, factory: Callable[[], T], state: str | os.PathLike[str] | None = None) -> None:
        self._state = None if state is None else StateDirectory(state)
        self.execution_instructions = prompt.for_conversation(getattr(factory, "execution_instructions", ""))
        self._factory = factory
        self._lock = threading.RLock()  # guards what follows, and the turns
        self._session: Session | None = None
        self._turn: Turn | None = None
        self._turns_begun = 0
        self._is_closed = False
        self._why_unsaved: str | None = None  # set while the sandbox holds a turn that the directory lacks

    def __call__(self) -> T:
        if self in _inside.get():
            return self._factory()
        turn = self._begin_turn()
        offer = _offered.set(turn)
        try:
            return self._factory()
        except BaseException:
            turn.end()
            raise
        finally:
            _offered.reset(offer)

    def close(self) -> None:
        """Delete the sandbox. Safe to repeat, from any thread and during a call.

        With `state`, it raises `CodeInterpreterError` if a turn that has ended cannot be saved.
        """
        try:
            with self._lock:
                self._is_closed = True
                if self._why_unsaved and not self._turn:
                    self._save()
        finally:
            if self._session:
                self._session.close(Ended("The conversation was closed."))
        if self._state:
            if (turn := self._turn) and not turn.is_over:
                logger.warning("The conversation in %s was closed during a turn, which is not saved.", self._state.path)
                turn.end()
            self._raise_if_unsaved()

    def __repr__(self) -> str:
        state = f"state={str(self._state.path)!r}" if self._state else ""
        return f"{self._factory!r}.session({state})"

    def _begin_turn(self) -> "Turn":
        with self._lock:
            if self._is_closed:
                raise CodeInterpreterError("This conversation was closed. Begin another with factory.session().")
            if self._turn:
                raise CodeInterpreterError(
                    "This conversation is busy with another call, and its sandbox serves one at a time. "
                    "Wait for that call, or give each caller a factory.session() of its own."
                )
            if self._state:
                self._catch_up_with(self._state)
            self._turns_begun += 1
            self._turn = Turn(self, self._turns_begun)
            return self._turn

    def _catch_up_with(self, state: StateDirectory) -> None:
        try:
            is_newer = state.lock()
        except OSError as error:
            raise CodeInterpreterError(f"Could not open the conversation. {error}") from None
        try:
            if self._session and (is_newer or not self._session.is_alive()):
                session, self._session = self._session, None
                session.close(Ended("Its conversation has moved to another sandbox."))
                self._raise_if_unsaved()
        except BaseException:
            self._unlock_if_saved()
            raise
        if not self._session:
            self._turns_begun = state.manifest.turn

    def _end_turn(self) -> None:
        try:
            if self._session:
                self._session.end_turn()
                if self._state and self._session.is_used:
                    self._save()
        finally:
            self._turn = None
            self._unlock_if_saved()

    def _save(self) -> None:
        assert self._session and self._state
        self._why_unsaved = "The save was interrupted."
        try:
            self._session.save_state(self._turns_begun)
            self._why_unsaved = None
        except (Ended, OSError) as error:
            self._why_unsaved = str(error.strerror or error if isinstance(error, OSError) else error)
            logger.error("Could not save the conversation in %s. %s", self._state.path, self._why_unsaved)

    def _unlock_if_saved(self) -> None:
        if self._state and not (self._turn or self._why_unsaved):
            self._state.unlock()

    def _raise_if_unsaved(self) -> None:
        """Once the sandbox is gone."""
        with self._lock:
            why, self._why_unsaved = self._why_unsaved, None
            self._unlock_if_saved()
        if why and self._state:
            raise CodeInterpreterError(
                f"The conversation's last turn was not saved, and {self._state.path} is as it was before. {why}"
            )


class Turn:
    """One interpreter's use of the conversation's session."""

    def __init__(self, conversation: Conversation[Any], number: int) -> None:
        self.number = number
        self.is_over = False
        self._conversation = conversation
        self._uses = 0

    @staticmethod
    def take_offered() -> "Turn | None":
        """For an interpreter's constructor."""
        turn = _offered.get()
        _offered.set(None)
        return turn

    def session(self, options: Options) -> Session:
        with self._conversation._lock:
            session = self._conversation._session = self._conversation._session or Session(options)
            session.options, session.state_directory = options, self._conversation._state
            return session

    @property
    def cost_of_losing_the_sandbox(self) -> str:
        if self._conversation._state:
            return "This turn is not saved. The next one starts from the last that was."
        return "The conversation's variables and files went with its sandbox."

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        conversation = self._conversation
        with conversation._lock:
            if self.is_over or conversation._is_closed:
                raise CodeInterpreterError("This interpreter was shut down, or its conversation was closed.")
            self._uses += 1
        inside = _inside.set((*_inside.get(), conversation))
        try:
            yield
        finally:
            _inside.reset(inside)
            with conversation._lock:
                self._uses -= 1
            self._make_way_if_done()

    def end(self) -> None:
        """A running step is stopped, and the next turn can begin once it has."""
        with self._conversation._lock:
            self.is_over = True
            if self._uses and self._conversation._session:
                self._conversation._session.interrupt()
        self._make_way_if_done()

    def _make_way_if_done(self) -> None:
        conversation = self._conversation
        with conversation._lock:
            if self.is_over and not self._uses and conversation._turn is self:
                conversation._end_turn()


class Prepared(TemporaryFactory[T]):
    """An `interpreter_factory`. After `close` it acts as the plain factory."""

    def __init__(self, factory: Callable[[], T]) -> None:
        self.execution_instructions: str = getattr(factory, "execution_instructions", "")
        self._factory = factory
        self._disk: PreparedDisk | None = None
        self._to_close = contextlib.ExitStack()
        sample: Any = factory()  # a subclass's constructor may work its options out
        options = sample._checked_options()
        sample.shutdown()
        if isinstance(backend := backends.resolve(options.backend), CanSnapshot):
            try:
                self._disk = self._make_disk(backend, options)
            except BaseException:
                self.close()
                raise
        else:
            logger.info("The %s backend has no snapshots, so prepare() changes nothing.", backend.name)

    def __call__(self) -> T:
        interpreter = self._factory()
        interpreter._session.disk = self._disk  # type: ignore[attr-defined]
        return interpreter

    def session(self, state: str | os.PathLike[str] | None = None) -> Conversation[T]:
        """As `factory.session()`."""
        return Conversation(self, state)

    def close(self) -> None:
        """Delete the snapshot, and any sandbox that still uses it. Safe to repeat."""
        self._to_close.close()

    def __repr__(self) -> str:
        return f"{self._factory!r}.prepare()"

    def _make_disk(self, backend: CanSnapshot, options: Options) -> PreparedDisk:
        source = Session(dataclasses.replace(options, setup=None))
        source.is_for_snapshot = True
        snapshot = SnapshotManager(backend, source.id)
        self._to_close.callback(snapshot.delete)
        try:
            source.start()
            contents = source.save_disk(snapshot)
            self._to_close.enter_context(contents.packages.take_cache_entries())
        except (Ended, ProtocolError, BackendError, OSError) as error:
            raise CodeInterpreterError(f"Could not prepare a sandbox. {error} (session_id={source.id})") from None
        finally:
            source.close(Ended("It was only for prepare()."))
        return self._to_close.enter_context(contextlib.closing(PreparedDisk(contents, options)))
