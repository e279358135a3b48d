"""What the guest says of a file or a folder tree, by name below its top. The top itself is named ""."""

from typing import NamedTuple

FOLDER, FILE, LINK = "folder", "file", "link"
FLUSHED = "flushed"  # still open, but all that was written to it is on disk
WHOLE = (FILE, FLUSHED)

# The other kinds, each with what the model is told.
UNFINISHED = {
    "open": "it is still open, and is not whole until it is closed. Close it (commit first, if it is a database).",
    "busy": "a process or thread is still writing it. Wait for that to end, or stop it, and close the file.",
}
UNUSABLE = {
    "special": "it is a pipe, a socket or a device. Remove it.",
    "unreadable": "it cannot be read, or is a link to nothing. Mend it or remove it.",
    "loop": "it is a link to a folder that holds it. Remove it.",
}


class Entry(NamedTuple):
    kind: str
    size: int = 0
    version: int = 0  # changes when the contents do
    checksum: int | None = None  # CRC-32, in a thorough listing
    is_executable: bool = False
    link: str = ""  # what a link points to

    @property
    def has_contents(self) -> bool:
        return self.kind in WHOLE or self.kind in UNFINISHED


Listing = dict[str, Entry]


class Part(NamedTuple):
    """What the host sends: a folder, a link, or a run of a file's bytes."""

    name: str  # below the working directory
    kind: str
    offset: int = 0
    length: int = 0
    is_executable: bool = False
    modified: int = 0  # in whole seconds, which any snapshot keeps
    link: str = ""


def is_inner_link(name: str, target: str) -> bool:
    """Whether the text of the link at `name` keeps it inside its tree, wherever that tree is put.

    It may only climb and then descend. After another link, ".." could lead anywhere.
    """
    parts = [part for part in target.split("/") if part not in ("", ".")]
    climbs = parts.count("..")
    return target[:1] not in ("", "/") and ".." not in parts[climbs:] and climbs <= name.count("/")
