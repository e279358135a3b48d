"""The directory in which a conversation is kept between turns.

Theory of operation. Everything is in one SQLite database: contents by their hash, and the hash of the manifest, which
leads to all the rest. A save is one transaction, so whenever the host is killed or its disk fills, the database holds
one turn whole. The guest's names and bytes are only ever values in it. So the guest picks no path on the host, and a
repository's hooks can be kept, since nothing on the host could come to run them.

A second, empty database serves as the lock, which a session holds for a whole turn. The system releases it when its
process dies. In case the lock has been got round, as by deleting it, a save also checks that it follows the state
that its turn began with.
"""

import contextlib
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import pydantic

from ..protocol.state import Saved, digest_of, read_pages

VERSION = 1
_APPLICATION_ID = int.from_bytes(b"sRLM", "big")
_DATABASE, _LOCK, _README = "state.sqlite", "lock", "README.txt"
# A directory with no more than these has never been saved to.
_SIGNS_OF_NOTHING = {_DATABASE, f"{_DATABASE}-journal", _LOCK, ".DS_Store", "lost+found"}
_BUSY_SECONDS = 1
_SCHEMA = (
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
    "CREATE TABLE contents (digest TEXT PRIMARY KEY, data BLOB NOT NULL)",
    "CREATE TABLE head (manifest TEXT NOT NULL)",
)


class StateError(OSError):
    """The directory cannot be used, and has not been changed."""


class Manifest(pydantic.BaseModel, frozen=True):
    """The default is a conversation that has not begun."""

    turn: int = 0
    pages: list[str] = []
    provided: list[str] = []  # the names in the `files` option
    inputs: dict[str, str] = {}  # where the guest has each `File` and `Directory`, by a hash of the host's files
    last_input: int = 0  # the highest number in sandbox_inputs/
    packages: list[str] = []  # the requirements that came on demand
    notes: list[str] = []  # that no model has read yet


class StateDirectory:
    """It belongs to one turn at a time. Between `lock` and `unlock`, `manifest` and `tree` are what it holds."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
            raise TypeError(f"state must be the path of a directory, not {path!r:.200}.")
        self.path = Path(path).expanduser().absolute()
        self.manifest = Manifest()
        self.tree: dict[str, Saved] = {}
        self._head: str | None = None
        self._lock: sqlite3.Connection | None = None

    def lock(self) -> bool:
        """Gives whether the state differs from the one that this object last read or saved. Safe to repeat."""
        before = self._head
        with self._explaining():
            if not (self.path / _LOCK).exists():
                self._read_head()  # what is refused does not even get a lock
                self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            try:
                if not self._lock:
                    self._lock = self._connect(_LOCK)
                    self._lock.execute("PRAGMA journal_mode = OFF")
                    self._lock.execute("BEGIN IMMEDIATE")
                self._read_head()
            except BaseException:
                self.unlock()
                raise
        return self._head != before

    def unlock(self) -> None:
        lock, self._lock = self._lock, None
        if lock:
            lock.close()

    @contextlib.contextmanager
    def reading(self) -> Iterator[Callable[[str], bytes]]:
        """Gives a function from a hash to its contents."""
        with self._explaining(), contextlib.closing(self._connect(_DATABASE)) as database:
            database.execute("BEGIN")
            yield lambda digest: self._contents(database, digest)

    def save(
        self, manifest: Manifest, tree: dict[str, Saved], fetch: Callable[[set[str]], Iterable[tuple[str, bytes]]]
    ) -> None:
        """Replace the state. `fetch` is given the hashes of the pages and chunks that are lacking, and yields them."""
        text = manifest.model_dump_json().encode()
        head, needed = digest_of(text), _needed_by(manifest, tree)
        with self._explaining(), contextlib.closing(self._connect(_DATABASE)) as database:
            database.execute("PRAGMA auto_vacuum = FULL")  # so that the file shrinks
            database.execute("BEGIN IMMEDIATE")
            if (current := self._head_in(database)) != self._head:
                raise StateError(f"{self.path} was changed by something else during the turn.")
            for statement in () if current else _SCHEMA:
                database.execute(statement)
            present = _digests_in(database)
            database.executemany("DELETE FROM contents WHERE digest = ?", ((each,) for each in present - needed))
            for digest, data in fetch(needed - present):
                database.execute("INSERT INTO contents VALUES (?, ?)", (digest, data))
            database.execute("INSERT OR IGNORE INTO contents VALUES (?, ?)", (head, text))
            database.execute("DELETE FROM head")
            database.execute("INSERT INTO head VALUES (?)", (head,))
            database.execute("COMMIT")
            self._head, self.manifest, self.tree = head, manifest, tree
        # With this beside it, a database that has been emptied or deleted is not taken for a new conversation.
        with contextlib.suppress(OSError), open(self.path / _README, "x") as file:
            file.write("A conversation that sandbox_rlm saved. To forget it, delete this whole directory.\n")

    def _read_head(self) -> None:
        names = set(os.listdir(self.path)) if self.path.exists() else set()
        if _DATABASE in names:
            with contextlib.closing(self._connect(_DATABASE)) as database:
                database.execute("BEGIN")
                if head := self._head_in(database):
                    return None if head == self._head else self._read_state(database, head)
        if others := sorted(names - _SIGNS_OF_NOTHING):
            raise StateError(
                f"{self.path} holds {others[0]!r:.200} but no conversation, so it is damaged or is not a state "
                "directory. Give state= a new or empty directory."
            )
        self._head, self.manifest, self.tree = None, Manifest(), {}

    def _head_in(self, database: sqlite3.Connection) -> str | None:
        """None if the database is empty."""
        [(application,)], [(version,)] = (
            database.execute(f"PRAGMA {name}") for name in ("application_id", "user_version")
        )
        if not application and not database.execute("SELECT 1 FROM sqlite_master").fetchall():
            return None
        if application != _APPLICATION_ID:
            raise StateError(f"{self.path} is not a state directory. Give state= a new or empty directory.")
        if version > VERSION:
            raise StateError(
                f"{self.path} was saved in version {version} of the format, and this release reads up to version "
                f"{VERSION}. Upgrade sandbox_rlm."
            )
        match database.execute("SELECT manifest FROM head").fetchall():
            case [(str(head),)]:
                return head
        raise self._damaged("it has no manifest")

    def _read_state(self, database: sqlite3.Connection, head: str) -> None:
        if database.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]:
            raise self._damaged("its database fails SQLite's check")
        try:
            manifest = Manifest.model_validate_json(self._contents(database, head))
            tree = read_pages([self._contents(database, page) for page in manifest.pages])
        except ValueError:
            raise self._damaged("its manifest is malformed") from None
        if _needed_by(manifest, tree) - _digests_in(database):
            raise self._damaged("a part of it is missing")
        self._head, self.manifest, self.tree = head, manifest, tree

    def _contents(self, database: sqlite3.Connection, digest: str) -> bytes:
        match database.execute("SELECT data FROM contents WHERE digest = ?", (digest,)).fetchall():
            case [(bytes(data),)] if digest_of(data) == digest:
                return data
        raise self._damaged("a part of it is missing or has changed")

    def _connect(self, name: str) -> sqlite3.Connection:
        return sqlite3.connect(self.path / name, _BUSY_SECONDS, isolation_level=None, check_same_thread=False)

    def _damaged(self, how: str) -> StateError:
        return StateError(f"{self.path} is damaged: {how}. Put a backup in its place, or delete it to begin again.")

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code == sqlite3.SQLITE_BUSY:
                raise StateError(
                    f"The conversation in {self.path} is busy with a turn of another session, and serves one at a "
                    "time. Try again when that turn has ended."
                ) from None
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
                raise self._damaged(str(error)) from None
            raise StateError(f"Could not use {self.path}: {error}.") from None


def _needed_by(manifest: Manifest, tree: dict[str, Saved]) -> set[str]:
    return {*manifest.pages, *(chunk for saved in tree.values() for chunk in saved.chunks)}


def _digests_in(database: sqlite3.Connection) -> set[str]:
    return {digest for (digest,) in database.execute("SELECT digest FROM contents")}
