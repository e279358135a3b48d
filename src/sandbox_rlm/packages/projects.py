"""Turns the user's own wheels and projects into requirements that change whenever their content does."""

import contextlib
import hashlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from packaging.utils import parse_wheel_filename

from ..cache import cache_directory, cached
from .commands import Commands
from .requirements import Local

_MADE_BY_BUILDS = ("build", "dist", "target")
_NEVER_SOURCE = ("__pycache__", "node_modules", ".egg-info")


@contextlib.contextmanager
def requirement_for(local: Local, commands: Commands) -> Iterator[str]:
    """A requirement such as "name @ file:///...", for a wheel in the cache that stays there until the block ends."""
    path = local.path
    if path.is_dir():
        key = [str(path), sys.version, sorted(_stamps(path))]
        entry = cached("project", key, lambda folder: _build(path, folder, commands))
    else:
        entry = cached("wheel", [path.name, _checksum(path)], lambda folder: _copy(path, folder))
    with entry as folder:
        [wheel] = folder.glob("*.whl")
        yield f"{parse_wheel_filename(wheel.name)[0]}{local.extras} @ {wheel.as_uri()} {local.marker}".strip()


def _copy(wheel: Path, folder: Path) -> None:
    folder.mkdir()
    shutil.copyfile(wheel, folder / wheel.name)


def _build(project: Path, folder: Path, commands: Commands) -> None:
    # setuptools would otherwise build inside the project, and pack deleted modules that its last build left there.
    settings, scratch = folder.with_name("setuptools.cfg"), str(folder.parent).replace("%", "%%")
    settings.write_text(f"[build]\nbuild_base = {scratch}/build\n[egg_info]\negg_base = {scratch}\n", encoding="utf-8")
    arguments = ["build", "--wheel", str(project), "--out-dir", str(folder), "--python", sys.executable]
    complaint = commands.uv(arguments, {"DIST_EXTRA_CONFIG": str(settings)}, f"building a wheel of {project}")
    if complaint is not None:
        raise ImportError(f"Could not build a wheel of {project}. `uv build --wheel` there shows more.\n{complaint}")


def _stamps(project: Path) -> Iterator[tuple[str, str]]:
    """Each source file of the project, with a value that changes when the file does.

    For a module that is its checksum and not its time, because a build may write one each time, such as `_version.py`.
    """
    seen = {cache_directory()}
    for directory, folders, files in os.walk(project, followlinks=True):
        if "pyvenv.cfg" in files or (real := Path(directory).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        left_out = _MADE_BY_BUILDS if real == project else ()
        folders[:] = sorted(f for f in folders if not (f[0] == "." or f.endswith(_NEVER_SOURCE) or f in left_out))
        for path in (Path(directory, name) for name in files):
            if path.is_file():
                status = path.stat()
                yield str(path), _checksum(path) if path.suffix == ".py" else f"{status.st_size} {status.st_mtime_ns}"


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
