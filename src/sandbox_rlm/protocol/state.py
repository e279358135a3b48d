"""How the guest describes a conversation's working directory, and how a state directory stores it.

A file is cut into chunks, each known by the SHA-256 of its bytes. The list of files is cut into a fixed number of
pages, by a checksum of each name, and a page is known in the same way. So a change to one file alters some of its
chunks and one page, and nothing else has to move.

This is a stored format. A change to it needs a new version in transfer/state_directory.py.
"""

import hashlib
import json
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .limits import MiB
from .listing import FILE, FOLDER, LINK

CHUNK = MiB
PAGES = 64
MAX_STATE_BYTES = 1024 * MiB
MAX_STATE_FILES = 100_000
TOO_LARGE = (
    f"A conversation's files and variables may take at most {MAX_STATE_BYTES // MiB:,} MiB, in {MAX_STATE_FILES:,} "
    "files and folders. Have the model delete some, and give large data with mounts=."
)
VARIABLES = ".sandbox-variables"  # a folder in the working directory, only while a state is saved or loaded


class Saved(NamedTuple):
    """A file, a folder or a link."""

    kind: str
    size: int = 0
    modified: int = 0  # in whole seconds
    is_executable: bool = False
    link: str = ""
    chunks: Sequence[str] = ()


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def write_pages(tree: Mapping[str, Saved]) -> list[bytes]:
    pages: list[dict[str, Saved]] = [{} for _ in range(PAGES)]
    for name, saved in tree.items():
        pages[zlib.crc32(name.encode(errors="surrogateescape")) % PAGES][name] = saved
    return [json.dumps(page, sort_keys=True, separators=(",", ":")).encode() for page in pages]


def read_pages(pages: Sequence[bytes]) -> dict[str, Saved]:
    """By name below the working directory, with each folder before what it holds. Raises `ValueError`."""
    try:
        tree = {name: Saved(*entry) for page in pages for name, entry in json.loads(page).items()}
    except (TypeError, AttributeError, RecursionError):
        raise ValueError("a page is malformed") from None
    for name, saved in tree.items():
        parent = name.rpartition("/")[0]
        is_inside = "\0" not in name and not {"", ".", ".."} & set(name.split("/"))
        if not (is_inside and _is_whole(saved) and (not parent or (parent in tree and tree[parent].kind == FOLDER))):
            raise ValueError("a file's entry is malformed")
    return dict(sorted(tree.items()))


def _is_whole(saved: Saved) -> bool:
    match saved:
        case [str(kind), int(size), int(), bool(), str(), [*chunks]] if kind in (FILE, FOLDER, LINK) and size >= 0:
            return len(chunks) == -(-size // CHUNK) and all(type(chunk) is str for chunk in chunks)
    return False
