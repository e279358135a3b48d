"""Asks git about a repository on the host, and makes the clone that is sent in place of its `.git`.

Theory of operation. A repository's settings can make git run any command, and there are too many such settings to
list. So git never works *in* a repository that it is asked about. It works in a temporary one, whose settings we wrote
and which has no hooks. That one has copies of the refs and the index, and borrows the objects. The real settings are
only listed, as data, and the few that describe the files are carried over. Nothing is written in the real repository.
"""

import contextlib
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..keys import without_logins

_PATIENCE_SECONDS = 600
_SUBMODULE = "160000"
_FORMATS = ("extensions.objectformat", "extensions.refstorage")
# These say how the files on disk stand for what was committed. Without them, a clean work tree would look changed.
_ABOUT_THE_FILES = ("core.autocrlf", "core.eol", "core.filemode", "core.symlinks")
_ABOUT_THE_HOST = ("core.excludesfile", "core.ignorecase", "core.precomposeunicode")
_UNFINISHED_MERGE = ("MERGE_HEAD", "MERGE_MSG", "CHERRY_PICK_HEAD", "REVERT_HEAD")
_USERS_VARIABLES = ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM", "GIT_EXEC_PATH")
_is_remote_url = re.compile(r"remote\.([\w.-]+)\.url").fullmatch
_is_web_address = re.compile(r"https?://[\w.:/~%+-]+").fullmatch


class GitError(Exception):
    """Its text is the end of a sentence, and names no host path."""


class Staged(NamedTuple):
    """An entry of an index or of a commit."""

    name: str
    mode: str
    id: str
    stage: str = "0"  # another during a conflict
    is_sparse: bool = False  # left out of the work tree on purpose


class GitFolders(NamedTuple):
    """Where a repository keeps its own files. The two differ in a linked worktree."""

    own: Path
    common: Path


class Repository:
    """What git says of the work tree at `top`. If its `.git` is of no use, git still says what is ignored."""

    def __init__(self, top: Path, follow_links: bool = False) -> None:
        folders = _find_folders(top)
        self._folders = folders if folders and (follow_links or _belong_to(top, folders)) else None
        self._settings = _read_settings(top, self._folders)
        self._folds_case = self._settings.get("core.ignorecase") == "true"
        with _stand_in(self._folders, self._settings) as git:
            self._index = git.index(top)
            others = git.names("ls-files", "-z", "--others", "--exclude-standard", work_tree=top)
            self._head = git.text("rev-parse", "--quiet", "--verify", "HEAD", may_be_absent=True)
            self._branch = git.text("symbolic-ref", "--quiet", "HEAD", may_be_absent=True)
            layout = "--format=%(objectname) %(refname) %(symref)"
            self._refs = git.text("for-each-ref", layout, "refs/heads", "refs/tags", "refs/remotes")
            self._commit = {entry.name: entry for entry in git.tree(self._head)} if self._head else {}
        self._tracked = self._with_folders(entry.name for entry in self._index)
        self._untracked = self._with_folders(others)
        committed = [self._commit[entry.name] for entry in self._index if entry.name in self._commit]
        self._committed = self._with_folders(entry.name for entry in committed)
        self._committed_ids = {self._key(entry.name): entry.id for entry in committed}

    def tracks(self, name: str) -> bool:
        """For a folder, whether it tracks anything in it."""
        return self._key(name) in self._tracked

    def has_committed(self, name: str) -> bool:
        return self._key(name) in self._committed

    def ignores(self, name: str, path: Path) -> bool:
        """Git lists every file that it does not ignore, but no empty folder, pipe or socket."""
        if self.tracks(name) or self._key(name) in self._untracked:
            return False
        if path.is_symlink() or path.is_file():
            return True
        return path.is_dir() and (not os.access(path, os.R_OK) or any(files for _, _, files in os.walk(path)))

    def committed_if_changed(self, name: str, path: Path) -> bytes | None:
        """A file's contents in the last commit, or None if that is what `path` holds."""
        contents, wanted = path.read_bytes(), self._committed_ids.get(self._key(name))
        if wanted is None:  # it was a folder then
            return b""
        algorithm = self._settings.get("extensions.objectformat", "sha1")
        if hashlib.new(algorithm, b"blob %d\0%b" % (len(contents), contents)).hexdigest() == wanted:
            return None
        with _stand_in(self._folders, self._settings) as git:
            return git.run("cat-file", "blob", wanted)

    def clone(self, must_stay: Callable[[str], bool]) -> "Clone | None":
        """A staged change to a file that `must_stay` is left out of it."""
        if not self._folders:
            return None
        staged = [each for each in self._index if each._replace(is_sparse=False) != self._commit.get(each.name)]
        withheld = {each.name for each in staged if must_stay(each.name)}
        index = [each for each in self._index if each.name not in withheld]
        index += [self._commit[name] for name in sorted(withheld & self._commit.keys())]
        blobs = [each.id for each in staged if each.name not in withheld and each.mode != _SUBMODULE]
        settings = tuple(self._settings.items())
        return Clone(self._folders, settings, self._head, self._branch, self._refs, tuple(index), tuple(blobs))

    def _key(self, name: str) -> str:
        """A disk may spell a name otherwise than the index does."""
        name = unicodedata.normalize("NFC", name)
        return name.casefold() if self._folds_case else name

    def _with_folders(self, names: Iterable[str]) -> set[str]:
        found: set[str] = set()
        for name in map(self._key, names):
            while name and name not in found:
                found.add(name)
                name = name.rpartition("/")[0]
        return found


@dataclass(frozen=True)
class Clone:
    """A `.git` with the branches, the tags, what they reach, and what is staged. Two that are equal hold the same."""

    folders: GitFolders
    settings: tuple[tuple[str, str], ...]
    head: str  # empty before the first commit
    branch: str  # empty if HEAD is detached
    refs: str  # on each line an id, a name, and the name that it stands for, if any
    index: tuple[Staged, ...]
    staged_blobs: tuple[str, ...]

    def write(self, target: Path) -> None:
        settings = dict(self.settings)
        refs = [line.split(" ") for line in self.refs.split("\n") if line]
        kept = {key: settings[key] for key in ("extensions.objectformat", *_ABOUT_THE_FILES) if key in settings}
        files = {
            "HEAD": f"ref: {self.branch}\n" if self.branch else f"{self.head}\n",
            "config": config_text(kept | _remotes(settings)),
            "packed-refs": "".join(f"{id} {name}\n" for id, name, symbolic in refs if not symbolic),
            **{name: f"ref: {symbolic}\n" for _, name, symbolic in refs if symbolic},
        }
        for folder in ("hooks", "info", "objects/pack", "refs/heads", "refs/tags"):
            (target / folder).mkdir(parents=True)
        for name, text in files.items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).write_bytes(os.fsencode(text))
        _copy(self.folders.common, target, ["shallow"])
        _copy(self.folders.own, target, _UNFINISHED_MERGE)
        merged = [id for path in target.glob("*_HEAD") for id in re.findall("[0-9a-f]{40,}", path.read_text("latin-1"))]
        tips = [*filter(None, [self.head]), *(id for id, _, _ in refs), *merged, *self.staged_blobs]
        with _stand_in(self.folders, settings) as git:
            git.write_index(self.index, target / "index")
            if tips:
                # A partial clone lacks some of the files in its history, and must not go and fetch them.
                options = "--quiet", "--revs", "--delta-base-offset", "--missing=allow-any"
                git.run("pack-objects", *options, str(target / "objects/pack/pack"), input="\n".join([*tips, ""]))


def rebuild_index(index: Path, folder: Path, object_format: str) -> None:
    """Replace a file that may be any bytes with an index that git wrote from its entries.

    Git trusts the names in an index, so a forged one could have a checkout write `.git/config`. Names that are added
    to an index are checked. `folder` is the repository's `.git`.
    """
    with _stand_in(None, {"extensions.objectformat": object_format}) as git:
        git.borrow_objects(folder)
        _copy(folder, git.folder, ["sharedindex.*"])
        shutil.copyfile(index, git.folder / "index")
        git.write_index(git.index(folder.parent), index)


def config_text(settings: Mapping[str, str]) -> str:
    """For keys that we chose."""
    version = "1" if any(key.startswith("extensions.") for key in settings) else "0"
    sections: dict[str, str] = {}
    for key, value in {"core.repositoryformatversion": version, **settings}.items():
        section, *middle, name = key.split(".")
        heading = f'[{section} "{".".join(middle)}"]' if middle else f"[{section}]"
        value = value if re.fullmatch(r"\w+", value) else _quoted(value)
        sections[heading] = sections.get(heading, f"{heading}\n") + f"\t{name} = {value}\n"
    return "".join(sections.values())


class _Git:
    """Git, working in a temporary repository."""

    def __init__(self, temporary: Path, folder: Path) -> None:
        self._temporary, self.folder = temporary, folder

    def borrow_objects(self, lender: Path) -> None:
        (self._temporary / "objects/info/alternates").write_bytes(os.fsencode(f"{_quoted(str(lender / 'objects'))}\n"))

    def run(
        self, *arguments: str, input: str = "", work_tree: Path | None = None, may_be_absent: bool = False
    ) -> bytes:
        """With no `work_tree`, git sees an empty one."""
        work_tree = work_tree or self._temporary / "empty"
        variables = {
            "GIT_DIR": str(self.folder),
            "GIT_WORK_TREE": str(work_tree),
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_NO_REPLACE_OBJECTS": "1",
        }
        return _run(arguments, work_tree, variables, os.fsencode(input), also_fine=1 if may_be_absent else 0)

    def text(self, *arguments: str, may_be_absent: bool = False) -> str:
        return os.fsdecode(self.run(*arguments, may_be_absent=may_be_absent)).removesuffix("\n")

    def names(self, *arguments: str, work_tree: Path | None = None) -> list[str]:
        return os.fsdecode(self.run(*arguments, work_tree=work_tree)).split("\0")[:-1]

    def index(self, top: Path) -> list[Staged]:
        entries = []
        for line in self.names("ls-files", "-z", "--stage", "-t"):
            facts, _, name = line.partition("\t")
            tag, mode, id, stage = facts.split(" ")
            entries.append(Staged(name, mode, id, stage, is_sparse=tag == "S" and not os.path.lexists(top / name)))
        return entries

    def tree(self, commit: str) -> Iterator[Staged]:
        for line in self.names("ls-tree", "-z", "-r", commit):
            facts, _, name = line.partition("\t")
            mode, _, id = facts.split(" ")
            yield Staged(name, mode, id)

    def write_index(self, entries: Sequence[Staged], target: Path) -> None:
        self.run("read-tree", "--empty")
        lines = "".join(f"{each.mode} {each.id} {each.stage}\t{each.name}\0" for each in entries)
        self.run("update-index", "-z", "--index-info", input=lines)
        if sparse := "".join(f"{each.name}\0" for each in entries if each.is_sparse):
            self.run("update-index", "-z", "--skip-worktree", "--stdin", input=sparse)
        shutil.copyfile(self.folder / "index", target)


@contextlib.contextmanager
def _stand_in(folders: GitFolders | None, settings: Mapping[str, str]) -> Iterator[_Git]:
    """A temporary repository that stands in for the one in `folders`. With None, it is empty."""
    with tempfile.TemporaryDirectory(prefix="sandbox-rlm-git-") as name:
        common = own = Path(name)
        for folder in ("objects/info", "objects/pack", "refs", "empty", "worktrees/linked"):
            (common / folder).mkdir(parents=True)
        kept = {key: settings[key] for key in (*_FORMATS, *_ABOUT_THE_HOST) if key in settings}
        (common / "config").write_bytes(os.fsencode(config_text(kept)))
        (common / "HEAD").write_bytes(b"ref: refs/heads/main\n")
        if folders and folders.own != folders.common:
            own = common / "worktrees/linked"
            (own / "commondir").write_bytes(b"../..\n")
        git = _Git(common, own)
        if folders:
            git.borrow_objects(folders.common)
            _copy(folders.common, common, ["packed-refs", "refs/**/*", "reftable/*", "shallow"])
            _copy(folders.own, own, ["HEAD", "reftable/*", "index", "sharedindex.*"])
            if (folders.common / "info/exclude").is_file():  # it may be a link, and is not sent
                (common / "info").mkdir()
                shutil.copyfile(folders.common / "info/exclude", common / "info/exclude")
        yield git


def _find_folders(top: Path) -> GitFolders | None:
    """In a submodule or a linked worktree, `.git` is a file that names them."""
    found = _run(["rev-parse", "--resolve-git-dir", str(top / ".git")], top, also_fine=128)
    if not found:
        return None
    own = (top / os.fsdecode(found.removesuffix(b"\n"))).resolve()
    pointer = own / "commondir"
    return GitFolders(own, _named_in(pointer) if pointer.is_file() else own)


def _belong_to(top: Path, folders: GitFolders) -> bool:
    """A `.git` in a download could name any repository on the host. A submodule's or a worktree's points back."""
    own, common = folders
    if own != common:
        way_back = own / "gitdir"
        is_linked = own.parent == common / "worktrees" and way_back.is_file()
        return is_linked and _named_in(way_back).parent == top.resolve()
    if own == top.resolve() / ".git":
        return True
    way_back_text = _run(["config", "--file", str(own / "config"), "core.worktree"], top, also_fine=1).rstrip(b"\n")
    return bool(way_back_text) and (own / os.fsdecode(way_back_text)).resolve() == top.resolve()


def _named_in(pointer: Path) -> Path:
    return (pointer.parent / os.fsdecode(pointer.read_bytes()).rstrip("\r\n")).resolve()


def _read_settings(top: Path, folders: GitFolders | None) -> dict[str, str]:
    """The user's and the repository's. `git config` only reads them."""

    def listed(*arguments: str) -> dict[str, str]:
        variables = {"GIT_DIR": str(folders.own) if folders else os.devnull, "GIT_WORK_TREE": str(top)}
        lines = os.fsdecode(_run(["config", "-z", "--list", *arguments], top, variables)).split("\0")[:-1]
        return {key: value if has_value else "true" for key, has_value, value in (x.partition("\n") for x in lines)}

    settings = {key: value for key, value in listed().items() if key not in _FORMATS}
    if folders and (folders.common / "config").is_file():  # git skips this file if it names a format that git lacks
        own = listed("--file", str(folders.common / "config"))
        settings |= {key: own[key] for key in _FORMATS if key in own}
    return settings


def _remotes(settings: Mapping[str, str]) -> dict[str, str]:
    """A clone knows where it came from. Only web addresses are kept, without their logins."""
    kept = {}
    for key, value in settings.items():
        if (remote := _is_remote_url(key)) and _is_web_address(address := without_logins(value)):
            kept[key] = address
            kept[f"remote.{remote[1]}.fetch"] = f"+refs/heads/*:refs/remotes/{remote[1]}/*"
    return kept


def _run(
    arguments: Sequence[str], cwd: Path, variables: Mapping[str, str] = {}, input: bytes = b"", also_fine: int = 0
) -> bytes:
    if not (program := shutil.which("git")):
        raise GitError("git is not installed on the host. Install it, so that what git ignores can be told apart.")
    # In a hook, for one, git's variables point at another repository.
    inherited = {key: value for key, value in os.environ.items() if key[:4] != "GIT_" or key in _USERS_VARIABLES}
    command = [os.path.abspath(program), "--no-pager", *arguments]
    try:
        result = subprocess.run(
            command,
            cwd=cwd,
            env={**inherited, **variables},
            input=input,
            capture_output=True,
            timeout=_PATIENCE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise GitError(f"`git {arguments[0]}` did not finish in {_PATIENCE_SECONDS} seconds.") from None
    if result.returncode not in (0, also_fine):
        complaint = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        complaint = re.sub(r"(?<![\w.])([A-Za-z]:)?[/\\].*[/\\]", "", complaint)  # the folders of a host path
        raise GitError(f"`git {arguments[0]}` failed on it ({complaint:.300}). Mend the repository.")
    return result.stdout


def _copy(source: Path, target: Path, patterns: Iterable[str]) -> None:
    """Never through a link, which could lead to any file on the host."""
    source = source.resolve()
    for pattern in patterns:
        for path in [path for path in source.glob(pattern) if path.is_file() and path.resolve() == path]:
            copy = target / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):  # it went while we looked, as lock files do
                shutil.copyfile(path, copy)


def _quoted(text: str) -> str:
    return '"{}"'.format(text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n"))
