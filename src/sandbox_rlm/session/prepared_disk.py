"""A saved disk that sessions start from, and what the host knew of the sandbox that it was saved from."""

import dataclasses
import threading
import weakref
from typing import TYPE_CHECKING

from .. import backends
from ..connection import Connection
from ..lifecycle import Ended, SnapshotManager
from ..options import Options
from ..transfer.packages import Packages

if TYPE_CHECKING:
    from .session import Session


@dataclasses.dataclass(frozen=True)
class Contents:
    snapshot: str
    directory: str  # the guest's private one
    packages: Packages
    held_back: dict[str, str]


def save(connection: Connection, packages: Packages, held_back: dict[str, str], snapshot: SnapshotManager) -> Contents:
    """For a sandbox that has started and run nothing. It is of no further use afterwards."""
    assert connection.sandbox
    layers = packages.install_dspy(connection.deadline())
    directory = connection.seal()
    read_only = [f"{directory}/packages/{layer}" for layer in layers]
    snapshot_id = snapshot.take(connection.sandbox.id, read_only, connection.deadline())
    return Contents(snapshot_id, directory, packages, held_back)


class PreparedDisk:
    """Any thread may use it."""

    def __init__(self, contents: Contents, options: Options) -> None:
        self.contents = contents
        self._made_with = _what_shapes_the_disk(options)
        self._lock = threading.Lock()
        self._sessions: weakref.WeakSet[Session] = weakref.WeakSet()
        self._is_closed = False

    def admits(self, session: "Session") -> bool:
        """Whether the session may start from it. An interpreter's options can be changed after it is made."""
        fits = _what_shapes_the_disk(session.options) == self._made_with
        with self._lock:
            if is_admitted := fits and not self._is_closed:
                self._sessions.add(session)
        return is_admitted

    def close(self) -> None:
        """End the sessions that started from it. E2B and Docker cannot delete a snapshot that is in use."""
        with self._lock:
            self._is_closed = True
            sessions = list(self._sessions)
        for session in sessions:
            session.close(Ended("The factory.prepare() block that this sandbox came from has ended."))


def _what_shapes_the_disk(options: Options) -> object:
    backend = backends.resolve(options.backend)
    machine = type(backend), repr(backend), options.template, options.network, options.env
    return machine, options.packages, options.files, options.output_dir is None
