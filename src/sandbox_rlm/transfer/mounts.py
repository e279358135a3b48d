"""Data that the guest reads in place.

Theory of operation. The host first *surveys* each mount, to find what a copy would leave behind. The backend is asked
to show the mount read-only with that hidden, at a path of its own choice. The name in the working directory is a link
to there, so whatever walks, saves or deletes the working directory never enters a mount. A backend may ignore the
request, and the guest then gets a copy of the same files.

A survey is kept for later sandboxes, as long as no folder in it has changed. That catches a name that was added,
removed or moved. It misses a file that was edited in place, and whatever happens while a sandbox runs.

The host cannot see into a volume claim. The first guest to have one looks through it, before any model code runs.
"""

import collections
import errno
import os
import threading
import time
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..backends.base import Backend, Mount, VolumeClaim
from ..connection import Connection
from ..protocol.listing import LINK, Listing, Part
from ..telemetry import logger
from . import credentials, files
from .sources import CREDENTIALS, HostPath, Item, joined, matches_any, select, text_of_link

MountSource = str | os.PathLike[str] | VolumeClaim
Stamp = tuple[int, int, int]

EXCLUDED, HISTORY = "excluded", "git's own files"
_RESERVED = ("outputs", "sandbox_inputs")
_STAGING = ".sandbox-incoming-mounts"
_MOST_SURVEYS = 64
_CLOCK_TICK_NS = 20_000_000


def check_mounts(given: Mapping[object, object]) -> dict[str, MountSource]:
    """It does not look at the disk, since a saved program must load on a machine that lacks the data."""
    mounts: dict[str, MountSource] = {}
    for key, source in given.items():
        if not isinstance(source, (str, os.PathLike, VolumeClaim)):
            raise TypeError(f"mounts[{key!r}] must be a host path or a VolumeClaim, not {type(source).__name__}.")
        name = files.guest_path(key)
        if reserved := _holder_of(name, _RESERVED):
            raise ValueError(f"mounts[{name!r}]: {reserved}/ has to be writable. Give the mount another path.")
        for other in mounts:
            if _holder_of(name, [other]) or _holder_of(other, [name]):
                raise ValueError(f"mounts[{other!r}] and mounts[{name!r}] overlap. Give each a path of its own.")
        mounts[name] = source
    return mounts


def check_apart(mounts: Mapping[str, MountSource], file_names: Iterable[str]) -> None:
    for name in file_names:
        if mount := _holder_of(name, mounts):
            raise ValueError(
                f"files[{name!r}] would lie in mounts[{mount!r}], which is read-only. Give it another path."
            )


@dataclass(frozen=True)
class Survey:
    """What the host found in a mount. Names are below its top, which is ""."""

    source: HostPath  # by its real path
    hidden: dict[str, str]  # and why
    to_cover: tuple[str, ...]  # all of those but the links, which lead to nothing that the guest could not read anyway
    samples: tuple[str, ...]  # one for each owner, group and mode
    stray_link: str | None  # one that only a copy could follow
    stamps: dict[str, Stamp]  # of the top, the folders and git's lists of what to ignore


class Copy(NamedTuple):
    """A mount that was sent instead."""

    survey: Survey
    stamps: dict[str, Stamp]  # of all that was sent


class Mounts:
    """One sandbox's mounts. After `attach` it does not change, and any thread may use it."""

    def __init__(self, option: Mapping[str, MountSource], copies: Mapping[str, Copy], backend: Backend | None) -> None:
        """`copies` are on the disk that the sandbox starts from. Raises `ValueError` for a mount that cannot be had."""
        self.copies = dict(copies)
        self._backend = backend
        self._claims = {name: source for name, source in option.items() if isinstance(source, VolumeClaim)}
        self._surveys = {
            name: self.copies[name].survey if name in self.copies else _survey(_real_source(name, source), name)
            for name, source in option.items()
            if not isinstance(source, VolumeClaim)
        }
        self._in_place: dict[str, str] = {}  # where the backend put each

    @property
    def for_backend(self) -> tuple[Mount, ...]:
        wanted = [Mount(name, str(each.source.path), each.to_cover) for name, each in self._surveys.items()]
        wanted += [Mount(name, claim) for name, claim in self._claims.items()]
        return tuple(mount for mount in wanted if mount.name not in self.copies)

    @property
    def hidden(self) -> dict[str, str]:
        """By name in the guest, with the reason."""
        return {joined(top, name): why for top, each in self._surveys.items() for name, why in each.hidden.items()}

    @property
    def has_covers(self) -> bool:
        """Whether the guest can see the name of something hidden."""
        return any(survey.hidden for name, survey in self._surveys.items() if name in self._in_place)

    def attach(self, connection: Connection, until: float, may_collide: bool) -> None:
        """Give each mount its name in the working directory. Raises `ValueError` or `OSError`."""
        mounted = getattr(connection.sandbox, "mounted", {})  # a backend need not know of mounts
        for name in (mount.name for mount in self.for_backend):
            if may_collide and connection.ask("exists", name, until=until):
                raise ValueError(
                    f"mounts[{name!r}] and a directory in files both have that path. Give the mount another, or leave "
                    "it out of the directory with Directory(path, exclude=[...])."
                )
            if name not in mounted:
                self._copy(name, connection, until)
                continue
            path = self._in_place[name] = mounted[name]
            if name in self._surveys:
                _check_in_place(name, self._surveys[name], path, connection, until)
            elif (key := (repr(self._backend), self._claims[name])) not in _checked_claims:
                _check_claim(name, self._claims[name], path, connection, until)
                _checked_claims.add(key)
        if links := [list(Part(name, LINK, link=path)) for name, path in self._in_place.items()]:
            connection.ask("stage", _STAGING, links, [], True, until=until)

    def path_of(self, source: HostPath, connection: Connection, must_be_untouched: bool) -> str | None:
        """Where the guest already has an input. None if no mount shows it as it is now, and it has to be sent."""
        for name, survey in self._surveys.items():
            if (below := _place_in(survey, source)) is None:
                continue
            if name in self._in_place:
                # The guest keeps what was mounted, even if the host has since put something else at that path.
                is_current = survey.source.path.stat().st_ino == survey.stamps[""][0]
            else:
                is_current = not must_be_untouched and _is_unchanged(self.copies[name], below)
            # Code may have deleted the name in the working directory.
            for top in (name, self._in_place.get(name)) if is_current else ():
                if top and connection.ask("exists", joined(top, below), until=connection.deadline()) is True:
                    return joined(top, below)
        return None

    def without_hidden(self, path: str, listing: Listing) -> Listing:
        """Leave the empty covers out of the guest's listing of `path`."""
        hidden = {name for name in self.hidden if _holder_of(name, self._in_place)}
        return {name: each for name, each in listing.items() if not (hidden and _holder_of(joined(path, name), hidden))}

    def _copy(self, name: str, connection: Connection, until: float) -> None:
        if name in self._claims:
            raise ValueError(f'mounts[{name!r}] is a volume claim. Use backend="kubernetes", or give a host path.')
        logger.info("Copying mounts[%r], since %s cannot read the host's disk.", name, connection)
        survey = self._surveys[name]
        items = list(_shown(select(survey.source, name), hidden={}))
        files.send_selected({name: items}, connection, until)
        self.copies[name] = Copy(survey, {item.name: _stamp(item.status) for item in items})


def _check_in_place(name: str, survey: Survey, path: str, connection: Connection, until: float) -> None:
    """The guest is asked what it can read, since only it knows what its user is to the host's files."""
    if survey.stray_link:
        raise ValueError(
            f"{joined(name, survey.stray_link)!r} is a link that is absolute or leaves its mount, so it cannot be "
            "followed in place. Make it a relative link inside the mount, or leave it out with "
            "Directory(path, exclude=[...])."
        )
    for sample in survey.samples:
        try:
            files.read_spans([(joined(path, sample), 0, 0)], connection, until)
        except OSError as error:
            if error.errno != errno.EISDIR:  # that is, unless it was opened
                _surveys.pop(survey.source, None)  # the fix changes no folder, and may be made to this file alone
                raise _unreadable(joined(name, sample).removesuffix("/.")) from None


def _check_claim(name: str, claim: VolumeClaim, path: str, connection: Connection, until: float) -> None:
    names = rf"{credentials.NAME_PATTERN}|(.*/)?\.git$"
    keys = credentials.KEY_PATTERN, list(credentials.MAY_HOLD_A_KEY), credentials.LARGEST_KEY_FILE
    for below, kind in connection.ask("look_through", path, names, *keys, until=until):
        if kind == "unreadable":
            raise _unreadable(joined(name, below))
        is_harmless = (
            kind == "name" and Path(below).name != ".git" and not credentials.is_named_as_credential(Path(below))
        )
        if not (is_harmless or matches_any(below, claim.include)):
            raise ValueError(
                f"{joined(name, below)!r} would stay behind in a copy, and nothing in a volume claim can be hidden. "
                "Move it out, mount a sub_path without it, or show it with VolumeClaim(name, include=[...])."
            )


def _unreadable(name: str) -> ValueError:
    return ValueError(
        f"The sandbox's user cannot read {name!r}. Let all users read the mount, as `chmod -R a+rX` does, "
        "or send a copy with files=."
    )


def _real_source(name: str, given: str | os.PathLike[str]) -> HostPath:
    source = given if isinstance(given, HostPath) else HostPath(Path(os.path.expanduser(given)))
    if not os.fspath(given) or not (source.path.is_dir() or source.path.is_file()):
        raise ValueError(
            f"mounts[{name!r}]: there is no file or directory at {os.fspath(given)!r:.200} (from {os.getcwd()}). "
            "Correct the path."
        )
    return HostPath(Path(os.path.realpath(source.path)), source.exclude, source.follow_links, source.include)


_checked_claims: set[tuple[str, VolumeClaim]] = set()  # by the backend's settings
_surveys: collections.OrderedDict[HostPath, Survey] = collections.OrderedDict()
# Calls that start together share one look. By process, since a forked child may inherit a held lock.
_locks: dict[tuple[int, HostPath], threading.Lock] = {}


def _survey(source: HostPath, name: str) -> Survey:
    with _locks.setdefault((os.getpid(), source), threading.Lock()):
        if (kept := _surveys.get(source)) and _have_stamps(source.path, kept.stamps):
            return kept
        began = time.time_ns()
        survey = _look_through(source, name)
        # File times are coarse, so a folder that had only just changed could change again and keep its stamp.
        if not any(abs(began - changed) < _CLOCK_TICK_NS for _, _, changed in survey.stamps.values()):
            _surveys[source] = survey
        if len(_surveys) > _MOST_SURVEYS:
            _locks.pop((os.getpid(), _surveys.popitem(last=False)[0]), None)
        return survey


def _look_through(source: HostPath, name: str) -> Survey:
    hidden: dict[str, str] = {}
    samples: dict[tuple[int, int, int], str] = {}
    stamps, stray_link = {}, None
    for item in _shown(select(source, name), hidden):
        path, status = source.path / item.name, item.status
        if item.path != path or (item.link and item.link != text_of_link(path)):
            stray_link = stray_link or item.name
        elif not item.link:
            # A folder is opened by way of ".", which takes the right to search it as well.
            sample = joined(item.name, ".") if item.is_folder else item.name
            samples.setdefault((status.st_uid, status.st_gid, status.st_mode), sample)
        if item.is_folder or not item.name or path.name == ".gitignore":
            stamps[item.name] = _stamp(status)
        if item.is_folder and source.exclude:  # `select` passes over these in silence
            children = (joined(item.name, child) for child in sorted(os.listdir(item.path)))
            hidden |= dict.fromkeys(filter(source.is_excluded, children), EXCLUDED)
    to_cover = tuple(each for each in hidden if not (source.path / each).is_symlink())
    return Survey(source, hidden, to_cover, tuple(samples.values()), stray_link, stamps)


def _shown(items: Iterable[Item], hidden: dict[str, str]) -> Iterator[Item]:
    """The rest are added to `hidden`. A file cannot be shown in part, so what a copy would edit is hidden whole."""
    for item in items:
        if hidden and _holder_of(item.name, hidden):
            continue
        if why := HISTORY if item.clone else CREDENTIALS if item.is_committed_credential else item.held_back:
            hidden[item.name] = CREDENTIALS if item.instead is not None else why
        else:
            yield item


def _place_in(survey: Survey, source: HostPath) -> str | None:
    """The name below a mount's top at which it shows `source`."""
    mount, real = survey.source, Path(os.path.realpath(source.path))
    if (source.exclude or source.include) and HostPath(
        real, source.exclude, mount.follow_links, source.include
    ) != mount:
        return None  # its patterns make another selection
    by_own_name = Path(os.path.realpath(source.path.parent), source.path.name)  # a link's name may have the suffix
    if not real.is_relative_to(mount.path):
        return None
    names = [_below(mount.path, path) for path in (by_own_name, real) if path.is_relative_to(mount.path)]
    return None if any(_holder_of(name, survey.hidden) for name in names) else names[0]


def _is_unchanged(copy: Copy, top: str) -> bool:
    """Whether the host still has what was sent of `top`, and of its target if it is a link."""
    root = copy.survey.source.path
    names = tops = {top, _below(root, Path(os.path.realpath(root / top)))}
    if (root / top).is_dir():
        names = tops | {name for name in copy.stamps if "" in tops or _holder_of(name, tops)}
    return names <= copy.stamps.keys() and _have_stamps(root, {name: copy.stamps[name] for name in names})


def _have_stamps(root: Path, stamps: Mapping[str, Stamp]) -> bool:
    try:
        return all(_stamp(os.lstat(joined(str(root), name))) == stamp for name, stamp in stamps.items())
    except OSError:
        return False


def _stamp(status: os.stat_result) -> Stamp:
    """On Windows, ctime is when the file was made."""
    return status.st_ino, status.st_size, max(status.st_mtime_ns, status.st_ctime_ns)


def _below(root: Path, path: Path) -> str:
    return "/".join(path.relative_to(root).parts)


def _holder_of(name: str, tops: Container[str]) -> str | None:
    """The one of `tops` that `name` is, or lies in."""
    while name and name not in tops:
        name = name.rpartition("/")[0]
    return name or None
