"""Decides what is sent of a file or a directory on the host. No error names a host path: a model may read it.

Credentials and virtual environments stay behind. In a git work tree, at or below the directory, so does what git
ignores, and `.git` is replaced by a clone. A committed file goes whatever its name, since the history holds it anyway.
`exclude` keeps more behind, and `include` less. Where both match, `exclude` wins.
"""

import contextlib
import fnmatch
import glob
import os
import stat
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..protocol.listing import is_inner_link
from . import credentials
from .repositories import Clone, GitError, Repository

IGNORED = "ignored by git"
LOCAL_TO_GIT = "only its stashes, reflogs, hooks and settings"
CREDENTIALS, _PRIVATE_KEY = "credentials", "a private key"
_JUNCTION = 0xA0000003  # a link to a folder on Windows, which `lstat` calls a folder


@dataclass(frozen=True, repr=False)
class HostPath:
    """What `File` and `Directory` have in common. An older pickle lacks `include`, and gets the class's default."""

    path: Path
    exclude: tuple[str, ...] = ()
    follow_links: bool = False
    include: tuple[str, ...] = ()

    def __fspath__(self) -> str:
        return str(self.path)

    def is_excluded(self, name: str) -> bool:
        return matches_any(name, self.exclude)


class Item(NamedTuple):
    """A file, a folder, a link that stays a link, or something that is held back."""

    name: str  # below the top, which is ""
    path: Path
    status: os.stat_result
    link: str | None = None
    held_back: str | None = None  # why
    instead: bytes | None = None  # a part is held back, and this is sent
    clone: Clone | None = None  # likewise, for a `.git`
    is_committed_credential: bool = False

    @property
    def is_sent(self) -> bool:
        return not self.held_back or self.instead is not None or self.clone is not None

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode) and not self.link

    @property
    def size(self) -> int:
        """Of what is sent."""
        if self.instead is not None:
            return len(self.instead)
        return 0 if self.link or self.is_folder else self.status.st_size

    @property
    def version(self) -> object:
        """It changes whenever what is sent does. On Windows, ctime is when the file was made."""
        if self.clone or self.is_folder:
            return self.name, self.clone
        return self.name, self.size, self.status.st_mtime_ns, self.status.st_ctime_ns, self.instead


def select(source: HostPath, name: str, *, only_top: bool = False) -> Iterator[Item]:
    """Each folder comes before what it holds. With `only_top`, no folder below the top is entered.

    Raises `ValueError`, which calls the source `name`, if something can be neither sent nor held back.
    """
    selection = _Selection(source)
    pending = [("", selection.root, _Surroundings())]
    while pending:
        below, path, around = pending.pop()
        try:
            item, inside = selection.look_at(below, path, around)
            children = [] if inside is None or (only_top and below) else selection.children(item, inside)
        except GitError as error:
            raise ValueError(f"{joined(name, below)!r} is a git repository, and {error}") from None
        except OSError as error:
            if below and isinstance(error, FileNotFoundError) and not os.path.lexists(path):
                continue  # it went while we looked, as lock files do
            advice = " Mend that, or leave it out with Directory(exclude=[...])." if below else ""
            raise ValueError(f"{joined(name, below)!r} cannot be read: {error.strerror}.{advice}") from None
        except ValueError as error:
            raise ValueError(f"{joined(name, below)!r} {error}") from None
        yield item
        pending += reversed(children)


def with_clones(items: Iterable[Item], cleanup: contextlib.ExitStack) -> Iterator[Item]:
    """The items, with each clone made, and given as plain files. Those last until `cleanup` is closed."""
    for item in items:
        if not item.clone:
            yield item
            continue
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="sandbox-rlm-clone-")))
        try:
            item.clone.write(folder)
        except GitError as error:
            raise ValueError(f"{item.name!r} cannot be cloned: {error}") from None
        yield Item(item.name, folder, folder.stat())
        for path in sorted(folder.rglob("*")):
            yield Item(joined(item.name, path.relative_to(folder).as_posix()), path, path.stat())


def joined(top: str, below: str) -> str:
    if not below:
        return top
    return below if top in ("", ".") else f"{top.removesuffix('/')}/{below}"


def why_held_back(path: Path, status: os.stat_result | None = None) -> str | None:
    """By its own name and contents, whatever git says of it. `status` is its `lstat`, if that is known."""
    if credentials.is_named_as_credential(path):
        return CREDENTIALS
    if status is None or stat.S_ISLNK(status.st_mode):
        if not path.exists():
            return None
        status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        is_environment = os.path.exists(path / "pyvenv.cfg") or os.path.exists(path / "conda-meta")
        return "a virtual environment" if is_environment else None
    if not stat.S_ISREG(status.st_mode):
        return "not a regular file"
    return _PRIVATE_KEY if credentials.holds_private_key(path, status.st_size) else None


class _Surroundings(NamedTuple):
    """What a folder means for the things in it."""

    ancestors: tuple[Path, ...] = ()
    repository: Repository | None = None  # the nearest
    top: str = ""  # the name of its work tree
    sends_history: bool = False
    is_included: bool = False  # so what git ignores goes too
    held_back: str | None = None  # why it would have stayed, but for something committed or included in it


class _Selection:
    def __init__(self, source: HostPath) -> None:
        self.root = Path(os.path.realpath(source.path))
        self._source = source

    def look_at(self, name: str, path: Path, around: _Surroundings) -> tuple[Item, _Surroundings | None]:
        """The item, and if it is to be entered, the surroundings of what it holds."""
        if not name:
            item = Item("", path, path.stat())
            return item, around if item.is_folder else None
        item, repository = Item(name, path, path.lstat()), around.repository
        in_repository = name.removeprefix(around.top).removeprefix("/")
        is_included = matches_any(name, self._source.include)
        if repository and in_repository.lower() == ".git":
            return self._git_folder(item, repository, around, is_included)
        is_tracked = bool(repository and repository.tracks(in_repository))
        is_committed = bool(repository and around.sends_history and repository.has_committed(in_repository))
        if is_included:
            why, around = None, around._replace(is_included=True, held_back=None)
        elif repository and not around.is_included and repository.ignores(in_repository, path):
            why = IGNORED
        else:
            why = around.held_back or why_held_back(path, item.status)

        if stat.S_ISLNK(item.status.st_mode) or getattr(item.status, "st_reparse_tag", 0) == _JUNCTION:
            if is_committed and is_inner_link(name, target := text_of_link(path)):
                return item._replace(link=target), None
            item = item._replace(held_back=why) if why else self._link(item, is_included)
            if item.held_back or item.link:
                return item, None
            around = _Surroundings(around.ancestors)  # what it leads to is no part of this repository
        elif why and item.is_folder and (is_committed or any(self._included_in(item, self._source.include))):
            around = around._replace(held_back=None if is_committed and why != CREDENTIALS else why)
        elif why and repository and is_committed and stat.S_ISREG(item.status.st_mode):
            committed = repository.committed_if_changed(in_repository, path)
            why = None if committed is None else "only its uncommitted changes"
            return item._replace(held_back=why, instead=committed, is_committed_credential=True), None
        elif why:
            return item._replace(held_back=why), None

        if item.is_folder:
            return item, around
        if not is_tracked and (clean := credentials.without_git_logins(item.path)) is not None:
            return item._replace(held_back="only its tokens and passwords", instead=clean), None
        return item, None

    def children(self, item: Item, around: _Surroundings) -> list[tuple[str, Path, _Surroundings]]:
        if item.clone:  # a pattern such as "config" or "logs" is not meant for git's own files
            patterns = [pattern for pattern in self._source.include if "/" in pattern.rstrip("/")]
            return [(name, path, around) for name, path in self._included_in(item, patterns)]
        if item.path in around.ancestors:
            raise ValueError("is a link to a folder that holds it. Leave it out with Directory(exclude=[...]).")
        around = around._replace(ancestors=(*around.ancestors, item.path))
        if os.path.lexists(item.path / ".git") and not around.held_back:
            sends_history = not self._source.is_excluded(joined(item.name, ".git"))
            repository = Repository(item.path, self._source.follow_links)
            around = _Surroundings(around.ancestors, repository, item.name, sends_history)
        names = {joined(item.name, child): child for child in sorted(os.listdir(item.path))}
        return [(name, item.path / names[name], around) for name in names if not self._source.is_excluded(name)]

    def _git_folder(
        self, item: Item, repository: Repository, around: _Surroundings, is_included: bool
    ) -> tuple[Item, _Surroundings | None]:
        def must_stay(in_repository: str) -> bool:
            """What is staged is in `.git` too, so the same must stay out of there."""
            parts = in_repository.split("/")
            for depth in range(len(parts), 0, -1):
                name = joined(around.top, below := "/".join(parts[:depth]))
                if self._source.is_excluded(name):
                    return True
                is_secret = why_held_back(item.path.parent / below) in (CREDENTIALS, _PRIVATE_KEY)
                if is_secret and not matches_any(name, self._source.include):
                    return not matches_any(joined(around.top, in_repository), self._source.include)
            return False

        inside = _Surroundings(around.ancestors) if item.is_folder else None
        if is_included and inside:
            return item, inside
        if clone := repository.clone(must_stay):
            return item._replace(held_back=LOCAL_TO_GIT, clone=clone), inside
        return item._replace(held_back="it is broken, or leads to another folder's repository"), None

    def _link(self, item: Item, is_included: bool) -> Item:
        """As a link, as something held back, or as what it points to."""
        root, target = self.root, Path(os.path.realpath(item.path))
        # Folders that the link shares with the source were chosen by the user.
        on_the_way = [each for each in (target, *target.parents) if not root.is_relative_to(each)]
        if not is_included and (why := next(filter(None, map(why_held_back, on_the_way)), None)):
            return item._replace(held_back=f"a link to {why}")
        if target.is_relative_to(root):
            if any(self._source.is_excluded(each.relative_to(root).as_posix()) for each in on_the_way):
                return item._replace(held_back="a link to something excluded")
            if item.path == root / item.name and is_inner_link(item.name, text := text_of_link(item.path)):
                return item._replace(link=text)
            return item._replace(link=Path(os.path.relpath(target, (root / item.name).parent)).as_posix())
        if not self._source.follow_links:
            raise ValueError(
                "is a link to outside its directory. To send its target, pass Directory(path, follow_links=True). "
                f"To leave it out, pass Directory(path, exclude=[{glob.escape(item.name)!r}])."
            )
        return Item(item.name, target, target.stat())

    def _included_in(self, folder: Item, patterns: Sequence[str]) -> Iterator[tuple[str, Path]]:
        """The outermost things in a folder that the patterns match."""
        for parent, folders, files in os.walk(folder.path) if patterns else ():
            above = joined(folder.name, "/".join(Path(parent).relative_to(folder.path).parts))
            for child in sorted([*folders, *files]):
                is_excluded = self._source.is_excluded(name := joined(above, child))
                is_included = not is_excluded and matches_any(name, patterns)
                if (is_excluded or is_included) and child in folders:
                    folders.remove(child)
                if is_included:
                    yield name, Path(parent, child)


def text_of_link(path: Path) -> str:
    """Empty for one with a drive, which has no meaning in the guest."""
    text = os.readlink(path)
    return "" if os.path.splitdrive(text)[0] else text.replace(os.sep, "/")


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    """A pattern with a slash in it is for the path below the directory, and any other for the last part."""
    return any(_matches(name, pattern.rstrip("/")) for pattern in patterns)


def _matches(name: str, pattern: str) -> bool:
    if "/" not in pattern:
        return fnmatch.fnmatchcase(name.rpartition("/")[2], pattern)
    pattern = pattern.removeprefix("./").removeprefix("/")
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, pattern.replace("**/", ""))
