"""Keeps the guest's git settings and hooks off the host, where the user's next `git status` would run them.

Theory of operation. Git takes for a repository any folder named `.git`, and any folder that has `HEAD` beside
`objects` and `refs`, or beside `commondir`. A file or a link named `.git` sends it to another. From such a folder only
what is on a list of plain data is copied, so a kind of file that git learns to obey later stays out as well. Two files
are not copied as they are: the host writes its own `config`, and has git write the index anew.

Names are compared as the least strict disk would compare them.
"""

import contextlib
import errno
import os
import re
import shutil
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from ..protocol.limits import MiB
from ..protocol.listing import FOLDER, LINK, Listing
from .repositories import GitError, config_text, rebuild_index

_is_plain_data = re.compile(
    r"""[A-Z_]*(HEAD|MSG) | AUTO_MERGE | MERGE_MODE | description | packed-refs | shallow | sharedindex\.\w+
    | (refs|logs|reftable|lfs/objects)/.+ | info/(exclude|refs) | hooks/[\w-]+\.sample
    | objects/([0-9a-f]{2}|pack)/[^/]+ | objects/info/(packs|commit-graphs?(/[^/]+)?)""",
    re.VERBOSE,
).fullmatch


class Screened(NamedTuple):
    """By name in a listing."""

    left_out: set[str]
    rewritten: set[str]  # with `rewrite`


def screen(listing: Listing) -> Screened:
    folded = {name: [_folded(part) for part in name.split("/")] for name in listing}
    children = defaultdict(set)
    for parts in folded.values():
        children["/".join(parts[:-1])].add(parts[-1])
    git_folders = {
        folder
        for folder, names in children.items()
        if folder.rpartition("/")[2] == ".git"
        or ("head" in names and ("commondir" in names or {"objects", "refs"} <= names))
    }
    rewritable = ("config", "index") if git_folders and shutil.which("git") else ("config",)
    screened = Screened(set(), set())
    for name, entry in listing.items():
        if entry.kind == FOLDER:
            continue
        parts, exact = folded[name], name.split("/")
        within = ["/".join(exact[depth:]) for depth in range(len(parts)) if "/".join(parts[:depth]) in git_folders]
        is_pointer = parts[-1] == ".git" or ".git" in map(_folded, entry.link.split("/"))
        is_listed = all(_is_plain_data(each) or each in rewritable for each in within)
        if is_pointer or not is_listed or (within and entry.kind == LINK):
            screened.left_out.add(name)
        elif any(each in rewritable for each in within):
            screened.rewritten.add(name)
    return screened


def rewrite(download: Path, destination: Path) -> None:
    """Make `download`, which is about to become `destination`, safe. The rest of its folder must be there already."""
    if destination.name == "config":
        settings = {"core.filemode": str(os.name != "nt").lower(), **_formats(download)}
        download.write_bytes(config_text(settings).encode())
    elif destination.name == "index":
        object_format = _formats(destination.with_name("config")).get("extensions.objectformat", "sha1")
        try:
            rebuild_index(download, destination.parent, object_format)
        except GitError as error:
            raise OSError(errno.EINVAL, str(error).removesuffix(".")) from None


def _formats(config: Path) -> dict[str, str]:
    """The settings without which git could not read the repository. The guest only chooses among these."""
    text = b""
    with contextlib.suppress(FileNotFoundError), config.open("rb") as file:
        text = file.read(MiB)
    formats = {"core.bare": "true" if re.search(rb"(?m)^\s*bare = true$", text) else "false"}
    for key, value in {"objectformat": "sha256", "refstorage": "reftable"}.items():
        if re.search(rf"(?mi)^\s*{key} = {value}$".encode(), text):
            formats[f"extensions.{key}"] = value
    return formats


def _folded(part: str) -> str:
    """macOS may skip characters that have no width, and Windows a last dot or space."""
    if not part.isascii():
        part = "".join(each for each in unicodedata.normalize("NFKC", part) if unicodedata.category(each) != "Cf")
    return part.casefold().rstrip(". ")
