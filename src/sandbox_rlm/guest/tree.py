"""Walks a file or a folder tree as it would be copied, so through its links."""

import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from ..protocol.limits import MAX_OUTPUT_FILES
from ..protocol.listing import FILE, FOLDER

Inode = tuple[int, int]


class Found(NamedTuple):
    kind: str
    path: str
    inode: Inode = (0, 0)
    size: int = 0
    version: int = 0
    is_provided: bool = False  # the host sent it, and it has not been written since


def scan(top: str) -> dict[str, Found]:
    """By name below `top`. It stops once there are more files, or more folders, than the host would take."""
    tree: dict[str, Found] = {}
    counts = [0, 0]
    for name, found in _walk(top) if os.path.lexists(top) else ():
        tree[name] = found
        counts[found.kind == FOLDER] += 1
        if max(counts) > MAX_OUTPUT_FILES + 1:
            break
    return tree


def _walk(top: str) -> Iterator[tuple[str, Found]]:
    pending: list[tuple[str, str, tuple[Inode, ...]]] = [("", top, ())]
    while pending:
        name, path, ancestors = pending.pop()
        try:
            found = _look_at(path, ancestors)
            children = sorted(os.listdir(path), reverse=True) if found.kind == FOLDER else []
        except OSError:
            if os.path.lexists(path) or not os.access(os.path.dirname(path), os.X_OK):  # or it went while we looked
                yield name, Found("unreadable", path)
            continue
        yield name, found
        ancestors = (*ancestors, found.inode)
        pending += [(f"{name}/{child}" if name else child, f"{path}/{child}", ancestors) for child in children]


def _look_at(path: str, ancestors: tuple[Inode, ...]) -> Found:
    status = os.stat(path)
    inode = status.st_dev, status.st_ino
    if stat.S_ISDIR(status.st_mode):
        return Found("loop" if inode in ancestors else FOLDER, path, inode)
    if not stat.S_ISREG(status.st_mode):
        return Found("special", path)
    is_provided = status.st_mtime_ns % 10**9 == 0  # the host gives its files times in whole seconds
    return Found(FILE, path, inode, status.st_size, status.st_ctime_ns, is_provided)
