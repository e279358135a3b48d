"""What the guest says of a file or a folder tree, by name below its top. The top itself is named ""."""

from typing import NamedTuple

FOLDER, FILE = "folder", "file"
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

    @property
    def has_contents(self) -> bool:
        return self.kind in WHOLE or self.kind in UNFINISHED


Listing = dict[str, Entry]
