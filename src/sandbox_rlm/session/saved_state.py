"""Carries a conversation between a sandbox and its state directory.

Theory of operation. A new sandbox starts as any other, with its packages and the `files` option. Its working directory
is then made the same as the saved one, the `setup` option runs, and a step of our own loads the variables. That leaves
it as the last sandbox was between two turns, so the turn that follows needs to know nothing of all this.

At the end of a turn another such step writes the variables among the files. The guest lists those by their hashes, and
the host fetches only what the directory lacks. It checks each hash, so a file that changes meanwhile fails the attempt.
"""

import contextlib
import errno
from collections.abc import Callable, Collection, Iterator
from pathlib import PurePosixPath

from ..connection import Connection
from ..errors import Ended, some_of
from ..options import Options
from ..packages import Packages
from ..protocol.listing import FOLDER, Part
from ..protocol.state import (
    CHUNK,
    MAX_STATE_BYTES,
    MAX_STATE_FILES,
    PAGES,
    TOO_LARGE,
    VARIABLES,
    Saved,
    digest_of,
    read_pages,
)
from ..protocol.stream import ProtocolError
from ..transfer import files
from ..transfer.state_directory import Manifest, StateDirectory
from ..transfer.uploads import PIECE
from . import briefing
from .briefing import Briefing
from .files import SessionFiles

_ATTEMPTS = 3
_SPANS_PER_REQUEST = 500
_MOST_NOTES = 20


class _Changed(OSError):
    """A file is no longer as it was listed."""


class SavedState:
    """It belongs to the thread that runs the sandbox's steps. Its methods raise `OSError`."""

    def __init__(
        self,
        directory: StateDirectory,
        connection: Connection,
        options: Options,
        packages: Packages,
        session_files: SessionFiles,
        notes: Briefing,
    ) -> None:
        self._directory, self._connection = directory, connection
        self._packages, self._files, self._briefing = packages, session_files, notes
        self._provided, self._mounted = sorted(options.files), sorted(options.mounts)
        self._news: list[str] = []

    @property
    def manifest(self) -> Manifest:
        return self._directory.manifest

    def before_setup(self, until: float) -> None:
        if not self.manifest.turn:
            return
        self._put_files_back(until)
        self._files.outputs.inherit()
        self._files.fields.carry_on_from(self.manifest.inputs, self.manifest.last_input)
        try:
            self._packages.ensure_again(self.manifest.packages, until)
        except ImportError as error:  # going on would lose the variables that need them, for good at the next save
            raise OSError(
                f"The conversation uses {some_of(self.manifest.packages)}, which could not be sent again. Nothing has "
                f"been lost. To go on without a library and its variables, take it out of installable. {error}"
            ) from None

    def after_loading(self, body: bytes) -> None:
        """`body` is the result of the step that loaded the variables."""
        if self.manifest.turn:
            self._remove_variables()
            self._news = list(dict.fromkeys([*briefing.on_resuming(body), *self.manifest.notes]))
            for note in self._news:
                self._briefing.add(note)

    def take_news(self) -> str:
        """What came back and what did not, for a prompt. If it is not taken, the first step's output has it."""
        news, self._news = [note for note in self._news if note in self._briefing.waiting], []
        self._briefing.withdraw(news)
        return " ".join(news)

    def save(self, turn: int) -> None:
        """Once the guest has written its variables."""
        inputs, last_input = self._files.fields.copies_of_inputs()
        packages = self._packages.names_in_use(self._connection.deadline())
        manifest = Manifest(turn=turn, provided=self._provided, inputs=inputs, last_input=last_input, packages=packages)
        try:
            for _ in range(_ATTEMPTS - 1):
                with contextlib.suppress(_Changed):
                    return self._save_once(manifest)
            self._save_once(manifest)
        finally:
            with contextlib.suppress(OSError, Ended):  # the next save begins by removing them
                self._remove_variables()

    def _put_files_back(self, until: float) -> None:
        """The saved files win over the `files` option, of which only the entries that are new since then stay."""
        wanted = {name: saved for name, saved in self._directory.tree.items() if not _is_in(name, self._mounted)}
        _, present, _ = self._list()
        new = set(self._provided) - set(self.manifest.provided)
        around = {str(folder) for name in (*new, *self._mounted) for folder in PurePosixPath(name).parents}
        unwanted = [
            name
            for name, there in present.items()
            if (there.kind != wanted[name].kind if name in wanted else not _is_in(name, new))
            and name not in around
            and (name, there.kind) != ("outputs", FOLDER)
        ]
        if unwanted:
            self._connection.ask("remove", unwanted, until=until)
        # Only the time of a file that both sides have may differ, which is not worth sending it for.
        lacking = {
            name: saved
            for name, saved in wanted.items()
            if name not in present or present[name]._replace(modified=saved.modified) != saved
        }
        with self._directory.reading() as read:
            size = sum(saved.size for saved in lacking.values())
            files.send_parts(_parts(lacking, read), size, self._connection, until)

    def _remove_variables(self) -> None:
        """Their files, once they have been loaded or saved."""
        self._connection.ask("remove", [VARIABLES], until=self._connection.deadline())

    def _save_once(self, manifest: Manifest) -> None:
        pages, tree, left_out = self._list()
        notes = [note.encode(errors="replace").decode() for note in self._briefing.waiting]
        if left_out:
            names = some_of(map(repr, left_out))
            notes.append(f"Not kept from the last turn, being pipes, sockets or unreadable: {names}.")

        def fetch(lacking: set[str]) -> Iterator[tuple[str, bytes]]:
            yield from ((digest, page) for digest, page in pages.items() if digest in lacking)
            yield from self._fetch_chunks(tree, lacking - pages.keys())

        changes = {"pages": list(pages), "notes": list(dict.fromkeys(notes))[-_MOST_NOTES:]}
        self._directory.save(manifest.model_copy(update=changes), tree, fetch)

    def _list(self) -> tuple[dict[str, bytes], dict[str, Saved], list[str]]:
        """The working directory's pages by their hashes, what they say, and the names that they leave out."""
        known = self.manifest.pages
        match self._connection.ask("list state", known, self._mounted, until=self._connection.deadline()):
            case [list(given), list(left_out)] if len(given) == PAGES:
                pages = {digest_of(page): page for page in given if type(page) is bytes}
            case _:
                raise ProtocolError("a malformed listing of files")
        if unchanged := [page for page in given if type(page) is not bytes]:
            if any(page not in known for page in unchanged):
                raise ProtocolError("a malformed listing of files")
            with self._directory.reading() as read:
                pages |= {digest: read(digest) for digest in unchanged}
        try:
            tree = read_pages(list(pages.values()))
        except ValueError:
            raise ProtocolError("a malformed listing of files") from None
        if len(tree) > MAX_STATE_FILES or sum(saved.size for saved in tree.values()) > MAX_STATE_BYTES:
            raise OSError(errno.EFBIG, TOO_LARGE)
        return dict(sorted(pages.items())), tree, left_out

    def _fetch_chunks(self, tree: dict[str, Saved], lacking: set[str]) -> Iterator[tuple[str, bytes]]:
        spans = {
            digest: (name, offset, min(CHUNK, saved.size - offset))
            for name, saved in tree.items()
            for digest, offset in zip(saved.chunks, range(0, saved.size, CHUNK), strict=True)
            if digest in lacking
        }
        for batch in _batches(spans):
            try:
                parts = files.read_spans(list(batch.values()), self._connection, self._connection.deadline())
            except FileNotFoundError:
                raise _Changed(errno.EBUSY, "Something in the sandbox keeps deleting files. Stop it.") from None
            for (digest, (name, _, _)), data in zip(batch.items(), parts, strict=True):
                if digest_of(data) != digest:
                    raise _Changed(errno.EBUSY, f"Something in the sandbox keeps changing {name!r:.200}. Stop it.")
                yield digest, data


def _is_in(name: str, tops: Collection[str]) -> bool:
    return any(top == "." or f"{name}/".startswith(f"{top}/") for top in tops)


def _parts(tree: dict[str, Saved], read: Callable[[str], bytes]) -> Iterator[tuple[Part, bytes]]:
    for name, saved in tree.items():
        part = Part(name, saved.kind, is_executable=saved.is_executable, modified=saved.modified, link=saved.link)
        for number, chunk in enumerate(saved.chunks or [""]):
            data = read(chunk) if chunk else b""
            yield part._replace(offset=number * CHUNK, length=len(data)), data


def _batches(spans: dict[str, files.Span]) -> Iterator[dict[str, files.Span]]:
    batch: dict[str, files.Span] = {}
    size = 0
    for digest, span in spans.items():
        if size + span[2] > PIECE or len(batch) == _SPANS_PER_REQUEST:
            yield batch
            batch, size = {}, 0
        batch[digest] = span
        size += span[2]
    if batch:
        yield batch
