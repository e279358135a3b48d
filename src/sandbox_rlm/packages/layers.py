"""Gets a layer, which is a directory of installed packages, from the cache to a guest.

A `Recipe` says what goes in the layer, and the cache builds it once. A guest that can read a directory of the host's
is lent hard links to the compiled files. Any other is sent an archive, in pieces. Either way the result is a `Layer`,
which the guest has yet to install.
"""

import contextlib
import shutil
import sys
import tarfile
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..cache import cached, digest, lend
from ..connection import Connection
from ..transfer.uploads import PIECE, ChunkedUpload
from . import bytecode
from .commands import Commands
from .guest_python import GuestPython

_COMPLETE = ".complete"  # the guest takes a layer that has this file to be whole
_LENT_FORMAT = 2  # the files of the first may be readable by the host's user alone


class Recipe(NamedTuple):
    key: object  # all that the content depends on
    fill: Callable[[Path], None]


class Layer(NamedTuple):
    """The arguments of the guest's `install`."""

    name: str | None
    pieces: list[str]
    with_commands: list[str]


class Shipper:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._uploaded: dict[str, list[str]] = {}  # the guest keeps the pieces until the layer is whole
        self.in_use = contextlib.ExitStack()  # the cache's entries that this sandbox depends on
        weakref.finalize(self, self.in_use.close)

    def ship(self, recipe: Recipe, guest: GuestPython, until: float) -> Layer:
        name, sandbox = digest(recipe.key), self._connection.sandbox
        if name in guest.layers:  # it was uploaded, perhaps to the sandbox that this one is a copy of
            return Layer(name, [], [])
        if directory := getattr(sandbox, "layer_directory", None):
            key = [_LENT_FORMAT, recipe.key, sys.implementation.cache_tag]
            copy = lend("layer", key, lambda path: self._build_compiled(recipe, path, until), Path(directory))
            return Layer(f"{getattr(sandbox, 'layers_seen_at', None) or directory}/{copy.name}", [], [])
        if name not in self._uploaded:
            upload: Any = ChunkedUpload(self._connection, "packages", until)
            with cached("layer.tar.gz", recipe.key, lambda path: _pack(recipe, path)) as path, path.open("rb") as file:
                shutil.copyfileobj(file, upload, PIECE)
            self._uploaded[name] = upload.finish()
        return Layer(name, self._uploaded[name], [])

    def _build_compiled(self, recipe: Recipe, layer: Path, until: float) -> None:
        layer.mkdir()
        recipe.fill(layer)
        (layer / _COMPLETE).touch()
        # Bytecode only saves time, so compiling gets only half of the time that is left.
        bytecode.compile_layer(layer, Commands((time.monotonic() + until) / 2, self._connection.raise_if_ended))
        for path in layer.rglob("*"):  # a container's user is not the host's
            if not path.is_symlink():
                path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)


def _pack(recipe: Recipe, path: Path) -> None:
    (layer := path.with_name("layer")).mkdir()
    recipe.fill(layer)
    with tarfile.open(path, "w:gz", compresslevel=4, dereference=True) as archive:
        for entry in sorted(layer.iterdir()):
            archive.add(entry, entry.name, filter=_portable)
        archive.addfile(tarfile.TarInfo(_COMPLETE))


def _portable(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    member.mtime = int(member.mtime)  # a fraction would cost an extra header for each file
    if member.name.startswith("bin/"):
        member.mode = 0o755  # a Windows host keeps no such mode
    return member
