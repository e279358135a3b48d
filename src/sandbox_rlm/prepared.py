"""Packages, DSPy and files installed once, for many sandboxes.

Theory of operation. One sandbox is started without the `setup` option, and runs no step. It is given DSPy and then
sealed: its processes end and its packages are compiled. The backend saves its disk, and it is deleted. Later sandboxes
are private copies with the same paths, so a new relay finds the packages as a restarted worker would.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from dspy import CodeInterpreterError

from . import backends
from .backends.base import BackendError, CanSnapshot
from .conversation import Conversation
from .lifecycle import Ended, SnapshotManager
from .log import logger
from .options import Options
from .protocol.lines import ProtocolError
from .session import Session
from .session.prepared_disk import PreparedDisk
from .temporary_factory import TemporaryFactory

T = TypeVar("T")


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

    def session(self) -> Conversation[T]:
        """As `factory.session()`."""
        return Conversation(self)

    def close(self) -> None:
        """Delete the snapshot, and any sandbox that still uses it. Safe to repeat."""
        self._to_close.close()

    def __repr__(self) -> str:
        return f"{self._factory!r}.prepare()"

    def _make_disk(self, backend: CanSnapshot, options: Options) -> PreparedDisk:
        source = Session(dataclasses.replace(options, setup=None))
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
