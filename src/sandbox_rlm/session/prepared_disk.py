"""A saved disk that sessions start from, and what the host knew of the sandbox that it was saved from."""

import dataclasses
import weakref
from typing import Protocol

from .. import backends
from ..connection import Connection
from ..errors import Ended
from ..lifecycle import SnapshotManager
from ..options import Options
from ..packages import Packages
from ..transfer.mounts import Copy
from .files import SessionFiles


class _Session(Protocol):
    options: Options

    def close(self, reason: Ended) -> None: ...


@dataclasses.dataclass(frozen=True)
class Contents:
    snapshot: str
    directory: str  # the guest's private one
    packages: Packages
    held_back: dict[str, str]
    copied_mounts: dict[str, Copy]


def save(connection: Connection, packages: Packages, files: SessionFiles, snapshot: SnapshotManager) -> Contents:
    """Take a snapshot of a sandbox that has started and run nothing. It can run no step afterwards."""
    assert connection.sandbox
    layers = packages.install_dspy(connection.deadline())
    directory = connection.seal()
    read_only = [f"{directory}/packages/{layer}" for layer in layers]
    snapshot_id = snapshot.take(connection.sandbox.id, read_only, connection.deadline())
    return Contents(snapshot_id, directory, packages, files.held_back, files.fields.mounts.copies)


class PreparedDisk:
    """Any thread may use it. It has no lock, which a forked child could inherit while it was held."""

    def __init__(self, contents: Contents, options: Options) -> None:
        self.contents = contents
        self._made_with = _what_shapes_the_disk(options)
        self._sessions: weakref.WeakValueDictionary[int, _Session] = weakref.WeakValueDictionary()
        self._is_closed = False

    def admits(self, session: _Session) -> bool:
        """Whether the session may start from it. An interpreter's options can be changed after it is made."""
        if _what_shapes_the_disk(session.options) != self._made_with:
            return False
        self._sessions[id(session)] = session  # before the check, so that `close` cannot miss one that is admitted
        return not self._is_closed

    def close(self) -> None:
        """End the sessions that started from it. E2B and Docker cannot delete a snapshot that is in use."""
        self._is_closed = True
        for reference in self._sessions.valuerefs():
            if session := reference():
                session.close(Ended("The factory.prepare() block that this sandbox came from has ended."))


def _what_shapes_the_disk(options: Options) -> object:
    backend = backends.resolve(options.backend)
    machine = type(backend), repr(backend), options.template, options.network, options.env
    return machine, options.packages, options.files, options.mounts, options.output_dir is None
