"""Decides what is sent of a file or a directory on the host. No error names a host path: a model may read it."""

import fnmatch
import glob
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from . import credentials

_JUNCTION = 0xA0000003  # a link to a folder on Windows, which `lstat` calls a folder


@dataclass(frozen=True, repr=False)
class HostPath:
    """What `File` and `Directory` have in common."""

    path: Path
    exclude: tuple[str, ...] = ()
    follow_links: bool = False

    def __fspath__(self) -> str:
        return str(self.path)

    def is_excluded(self, name: str) -> bool:
        """A pattern with a slash in it is for the path below this directory, and any other for the last part."""
        return any(_matches(name, pattern.rstrip("/")) for pattern in self.exclude)


class Item(NamedTuple):
    """A file, a folder, a link that stays a link, or something that is held back."""

    name: str  # below the top, which is ""
    path: Path
    status: os.stat_result
    link: str | None = None
    held_back: str | None = None  # why
    instead: bytes | None = None  # a part is held back, and this is sent


def select(source: HostPath, name: str) -> Iterator[Item]:
    """Raises `ValueError`, which calls the source `name`, if something can be neither sent nor held back."""
    root = Path(os.path.realpath(source.path))
    pending: list[tuple[str, Path, tuple[Path, ...]]] = [("", root, ())]
    while pending:
        below, path, ancestors = pending.pop()
        try:
            item = _look_at(below, path, root, source) if below else Item("", root, root.stat())
            if item.path in ancestors and not item.link:
                raise ValueError("is a link to a folder that holds it. Leave it out with Directory(exclude=[...]).")
            is_entered = stat.S_ISDIR(item.status.st_mode) and not (item.link or item.held_back)
            children = sorted(os.listdir(item.path), reverse=True) if is_entered else []
        except OSError as error:
            if below and isinstance(error, FileNotFoundError) and not os.path.lexists(path):
                continue  # it went while we looked, as lock files do
            advice = " Mend that, or leave it out with Directory(exclude=[...])." if below else ""
            raise ValueError(f"{joined(name, below)!r} cannot be read: {error.strerror}.{advice}") from None
        except ValueError as error:
            raise ValueError(f"{joined(name, below)!r} {error}") from None
        yield item
        ancestors = (*ancestors, item.path)
        for child in children:
            if not source.is_excluded(child_name := joined(below, child)):
                pending.append((child_name, item.path / child, ancestors))


def joined(top: str, below: str) -> str:
    if not below:
        return top
    return below if top in ("", ".") else f"{top.removesuffix('/')}/{below}"


def why_held_back(path: Path) -> str | None:
    if credentials.is_named_as_credential(path):
        return "credentials"
    if not path.exists():
        return None
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        is_environment = os.path.exists(path / "pyvenv.cfg") or os.path.exists(path / "conda-meta")
        return "a virtual environment" if is_environment else None
    if not stat.S_ISREG(status.st_mode):
        return "not a regular file"
    return "a private key" if credentials.holds_private_key(path, status.st_size) else None


def _matches(name: str, pattern: str) -> bool:
    if "/" not in pattern:
        return fnmatch.fnmatchcase(name.rpartition("/")[2], pattern)
    pattern = pattern.removeprefix("./").removeprefix("/")
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, pattern.replace("**/", ""))


def _look_at(name: str, path: Path, root: Path, source: HostPath) -> Item:
    status = path.lstat()
    if why := why_held_back(path):
        return Item(name, path, status, held_back=why)
    if stat.S_ISLNK(status.st_mode) or getattr(status, "st_reparse_tag", 0) == _JUNCTION:
        target = Path(os.path.realpath(path))
        # Folders that the link shares with the source were chosen by the user.
        on_the_way = [each for each in (target, *target.parents) if not root.is_relative_to(each)]
        if why := next(filter(None, map(why_held_back, on_the_way)), None):
            return Item(name, path, status, held_back=f"a link to {why}")
        if target.is_relative_to(root):
            if any(source.is_excluded(each.relative_to(root).as_posix()) for each in on_the_way):
                return Item(name, path, status, held_back="a link to something excluded")
            return Item(name, path, status, link=Path(os.path.relpath(target, (root / name).parent)).as_posix())
        if not source.follow_links:
            raise ValueError(
                "is a link to outside its directory. To send its target, pass Directory(path, follow_links=True). "
                f"To leave it out, pass Directory(path, exclude=[{glob.escape(name)!r}])."
            )
        path, status = target, target.stat()
    if stat.S_ISREG(status.st_mode) and (clean := credentials.without_git_logins(path)) is not None:
        return Item(name, path, status, held_back="only its tokens and passwords", instead=clean)
    return Item(name, path, status)
