"""Walks a file or a folder tree as it would be copied.

A link to something in the tree stays a link. Any other is followed, since its target would not reach the host.
"""

import contextlib
import json
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from ...protocol.limits import MAX_OUTPUT_FILES
from ...protocol.listing import FILE, FOLDER, LINK, is_inner_link

Inode = tuple[int, int]
State = tuple[int, int]  # a file's size, and when it was modified


class Found(NamedTuple):
    kind: str
    path: str
    inode: Inode = (0, 0)
    size: int = 0
    version: int = 0
    modified: int = 0
    is_executable: bool = False
    link: str = ""


def scan(top: str, keeps_links: bool = True) -> dict[str, Found]:
    """By name below `top`. It stops once there are more files, or more folders, than the host would take."""
    tree: dict[str, Found] = {}
    counts = [0, 0]
    for name, found in _walk(top, keeps_links) if os.path.lexists(top) else ():
        tree[name] = found
        counts[found.kind == FOLDER] += 1
        if max(counts) > MAX_OUTPUT_FILES + 1:
            break
    return tree


def _walk(top: str, keeps_links: bool) -> Iterator[tuple[str, Found]]:
    pending: list[tuple[str, str, tuple[Inode, ...], bool]] = [("", top, (), False)]
    while pending:
        name, path, ancestors, is_in_repository = pending.pop()
        try:
            link = os.readlink(path) if keeps_links and name and os.path.islink(path) else ""
            # A repository may hold a link to nothing, or to a folder above it. Elsewhere that is a mistake.
            if is_inner_link(name, link) and (is_in_repository or _look_at(path, ancestors).kind in (FILE, FOLDER)):
                found = Found(LINK, path, version=os.lstat(path).st_ctime_ns, link=link)
            else:
                found = _look_at(path, ancestors)
            children = sorted(os.listdir(path), reverse=True) if found.kind == FOLDER else []
        except OSError:
            if os.path.lexists(path) or not os.access(os.path.dirname(path), os.X_OK):  # or it went while we looked
                yield name, Found("unreadable", path)
            continue
        yield name, found
        around = (*ancestors, found.inode), is_in_repository or ".git" in children
        pending += [(f"{name}/{child}" if name else child, f"{path}/{child}", *around) for child in children]


def _look_at(path: str, ancestors: tuple[Inode, ...]) -> Found:
    status = os.stat(path)
    inode = status.st_dev, status.st_ino
    if stat.S_ISDIR(status.st_mode):
        return Found("loop" if inode in ancestors else FOLDER, path, inode)
    if not stat.S_ISREG(status.st_mode):
        return Found("special", path)
    is_executable = bool(status.st_mode & stat.S_IXUSR)
    return Found(FILE, path, inode, status.st_size, status.st_ctime_ns, status.st_mtime_ns, is_executable)


class Provided:
    """The files that the host sent, as they arrived. The record is on disk, so it outlasts a worker."""

    def __init__(self, private_directory: str) -> None:
        self._record = os.path.join(private_directory, "provided")
        self._read_to = 0
        self._states: dict[str, State] = {}

    def add(self, states: dict[str, State]) -> None:
        """By path below the working directory."""
        os.makedirs(os.path.dirname(self._record), exist_ok=True)
        with open(self._record, "a") as file:
            file.write(f"\n{json.dumps(states)}\n")

    def states(self) -> dict[str, State]:
        with contextlib.suppress(FileNotFoundError), open(self._record, "rb") as file:
            file.seek(self._read_to)
            for line in file:
                with contextlib.suppress(ValueError):  # blank, or cut short by a worker's death
                    self._states |= {name: (size, time) for name, (size, time) in json.loads(line).items()}
                    self._read_to = file.tell()
        return self._states
