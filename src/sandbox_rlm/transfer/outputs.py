"""Keeps the host's copy of `outputs/` current, and says what stands in the way of a whole one."""

import os
import time
from pathlib import Path

from ..connection import Connection
from ..errors import some_of
from ..protocol.listing import FILE, FOLDER, UNUSABLE, Listing
from ..telemetry import logger
from .mirror import Mirror, Problems, ask_for_listing, describe, unfinished_in
from .sources import joined

_CUT_SHORT = "may be cut short, if it was still open when the process died. Check it, and write it again if so."


def directory_for(output_dir: str | os.PathLike[str] | None, session_id: str) -> Path | None:
    """It is made with its first file."""
    if output_dir is None:
        return None
    parent = Path(output_dir).expanduser().absolute()
    existing = next(folder for folder in (parent, *parent.parents) if folder.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise ValueError(f"output_dir: {existing} is not a directory that can be written to. Choose another.")
    return parent / f"{time.strftime('%Y%m%d-%H%M%S')}-{session_id}"


class Outputs:
    """Without a directory it copies nothing, but still knows what there is."""

    def __init__(self, connection: Connection, directory: Path | None) -> None:
        self.listing: Listing = {}
        self.directory = directory
        self._connection = connection
        self._mirror = directory and Mirror(connection, "outputs", directory)
        self._fingerprint: int | None = None  # of what has been copied
        self._problems: Problems = {}
        self._before_death: Listing | None = None
        self._doubtful: dict[str, int] = {}  # their versions
        self._inherited: dict[str, Listing] = {}  # by name at the top: what an earlier sandbox has copied already

    def inherit(self) -> None:
        """What outputs/ holds now comes from a saved state. An entry at its top is copied once it changes."""
        if self._mirror:
            self._inherited = _by_top(ask_for_listing(self._connection, "outputs", thorough=False))

    def fetch(self, fingerprint: int | None, *, is_final: bool) -> str | None:
        """What could not be saved is reported after every step. What is unfinished matters only at the end."""
        is_checked = is_final and self._mirror is not None and fingerprint is not None
        if fingerprint != self._fingerprint or is_checked or self._problems:
            self._fingerprint = -1  # in case of Ctrl-C
            try:
                self._update(is_empty=fingerprint is None, thorough=is_checked)
            except OSError as error:  # such as a guest that is out of memory
                self._problems = {"": f"{error.strerror or error}."}
            self._fingerprint = fingerprint
        if not self._mirror:
            return None
        if problems := self._problems | (unfinished_in(self.listing) if is_final else {}):
            return describe(problems, "outputs")
        if is_final and (doubts := self.doubts()):
            self._doubtful = {}  # only the model can tell, so it is asked once
            logger.warning("%s", doubts)
            return doubts
        return None

    def copy_of(self, top: str, listing: Listing) -> Path | None:
        """Where the host has all that `listing` found at `top`, if it does."""
        wanted = {joined(top, name): entry for name, entry in listing.items() if top or name}
        is_there = self._mirror and wanted and all(self._mirror.has(*each) for each in wanted.items())
        return self._mirror.target / top if self._mirror and is_there else None

    def forget(self) -> None:
        self.listing, self._problems, self._doubtful = {}, {}, {}

    def expect_damage(self) -> None:
        """The worker has died, and what it had not flushed is lost."""
        self._before_death, self._fingerprint = self.listing, -1

    def doubts(self) -> str:
        return f"{some_of(repr(f'outputs/{name}') for name in self._doubtful)} {_CUT_SHORT}" if self._doubtful else ""

    def warn_of_losses(self) -> None:
        """A call can end with no SUBMIT to refuse, as when it runs out of steps."""
        if not self._mirror:
            return
        if self._problems:
            logger.warning("%s", describe(self._problems, "outputs"))
        if names := [repr(f"{name}.unfinished") for name in unfinished_in(self.listing)]:
            logger.warning("The code never finished writing %s, in %s.", some_of(names), self.directory)
        if self._doubtful:
            logger.warning("%s", self.doubts())

    def _update(self, is_empty: bool, thorough: bool) -> None:
        listing = {} if is_empty else ask_for_listing(self._connection, "outputs", thorough=thorough)
        top = listing.pop("", None)
        self.listing = listing
        if not self._mirror:
            return
        self._note_doubts()
        was_there = self._mirror.target.exists()
        self._problems = self._mirror.update(self._without_inherited(listing) if self._inherited else listing)
        if top and top.kind != FOLDER:
            self._problems[""] = UNUSABLE.get(top.kind, "it has to be a folder. Move it aside, and make the folder.")
        if not was_there and self._mirror.target.exists():
            logger.info("Saving the sandbox's outputs in %s", self._mirror.target)

    def _without_inherited(self, listing: Listing) -> Listing:
        tops = _by_top(listing)
        self._inherited = {top: entries for top, entries in self._inherited.items() if tops.get(top) == entries}
        return {name: entry for name, entry in listing.items() if name.partition("/")[0] not in self._inherited}

    def _note_doubts(self) -> None:
        versions = {name: entry.version for name, entry in self.listing.items() if entry.has_contents}
        self._doubtful = {name: known for name, known in self._doubtful.items() if versions.get(name) == known}
        if self._before_death is not None:
            closed = {name: entry.version for name, entry in self._before_death.items() if entry.kind == FILE}
            self._doubtful |= {name: version for name, version in versions.items() if closed.get(name) != version}
            self._before_death = None


def _by_top(listing: Listing) -> dict[str, Listing]:
    """Without checksums, which only some listings have."""
    tops: dict[str, Listing] = {}
    for name, entry in listing.items():
        tops.setdefault(name.partition("/")[0], {})[name] = entry._replace(checksum=None)
    return tops
