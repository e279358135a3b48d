"""The user's own wheels and projects.

Each becomes a requirement that names a wheel in the cache, and so changes whenever its content does.

A project may also be sent to the guest as a directory, for the model to edit. Its wheel then still supplies the
metadata, the commands and the dependencies, but its modules have to come from that copy. Only the build backend knows
where a project keeps them, so `modules_in` finds out from the result: it looks for the wheel's files in the project.
"""

import contextlib
import hashlib
import os
import re
import shutil
import sys
import tomllib
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from ..cache import cache_directory, cached
from .commands import Commands
from .requirements import Local

_MADE_BY_BUILDS = ("build", "dist", "target")
_NEVER_SOURCE = ("__pycache__", "node_modules", ".egg-info")


class Built(NamedTuple):
    source: Path  # the project's directory, or the user's own wheel
    wheel: Path  # in the cache
    requirements: list[str]  # "name @ file:///...", and the members of the dependency groups that were asked for


@contextlib.contextmanager
def built(local: Local, commands: Commands) -> Iterator[Built]:
    """The wheel stays in the cache until the block ends. Raises `ImportError` or `ValueError`."""
    path = local.path
    if path.is_dir():
        key = [str(path), sys.version, sorted((str(file), _stamp(file)) for file in _source_files(path))]
        entry = cached("project", key, lambda folder: _build(path, folder, commands))
    else:
        entry = cached("wheel", [path.name, _checksum(path)], lambda folder: _copy(path, folder))
    with entry as folder:
        [wheel] = folder.glob("*.whl")
        yield Built(path, wheel, _requirements(local, wheel))


def modules_in(project: Built) -> dict[str, Path]:
    """The source of each of the wheel's top-level packages and modules, such as "mine/__init__.py" or "tool.py"."""
    by_name = defaultdict(list)
    for file in _source_files(project.source):
        by_name[file.name].append(file)
    with zipfile.ZipFile(project.wheel) as wheel:
        members = {PurePosixPath(name): wheel.read(name) for name in wheel.namelist() if name.endswith(".py")}
    outermost = [member for member in members if _is_outermost(member, members)]
    sources = {str(member): _source_of(member, members, by_name[member.name]) for member in outermost}
    return {member: source for member, source in sources.items() if source}


def _source_of(member: PurePosixPath, members: Mapping[PurePosixPath, bytes], namesakes: list[Path]) -> Path | None:
    """Of the project's files with this name, the one whose package has the most code in common with the wheel's."""
    is_package = member.name == "__init__.py"
    parts = [each for each in members if each.is_relative_to(member.parent)] if is_package else [member]

    def in_common(file: Path) -> int:
        pairs = ((file.parent / part.relative_to(member.parent), members[part]) for part in parts)
        return sum(len(content) for path, content in pairs if path.is_file() and path.read_bytes() == content)

    # A build can rename a package's folder, so if none has the right name, any with the right content will do.
    candidates = [file for file in namesakes if file.match(str(member))] or list(filter(in_common, namesakes))
    return max(candidates, key=lambda file: (in_common(file), -len(file.parts)), default=None)


def _is_outermost(member: PurePosixPath, members: Mapping[PurePosixPath, bytes]) -> bool:
    """Whether no package holds it but a namespace package."""
    module = member.parent if member.name == "__init__.py" else member.with_suffix("")
    is_importable = all(part.isidentifier() for part in module.parts)
    return is_importable and not any(folder / "__init__.py" in members for folder in module.parents)


def _requirements(local: Local, wheel: Path) -> list[str]:
    """A name in brackets may be an extra, a dependency group or both."""
    asked = {canonicalize_name(name) for name in re.findall(r"[\w.-]+", local.extras)}
    extras, groups = (_extras_of(wheel), _groups_of(local.path)) if asked else (set(), {})
    if unknown := sorted(asked - extras - groups.keys()):
        known = ", ".join(sorted({*extras, *groups})) or "none"
        raise ValueError(f"packages: {local.path} has no extra or dependency group {unknown[0]!r}. It has {known}.")
    members = [Requirement(text) for name in sorted(asked & groups.keys()) for text in _members(name, groups, ())]
    if condition := local.marker.strip(" \t;"):
        for member in members:
            member.marker = Marker(f"({condition}) and ({member.marker})" if member.marker else condition)
    brackets = f"[{','.join(sorted(asked & extras))}]" if asked & extras else ""
    own = f"{parse_wheel_filename(wheel.name)[0]}{brackets} @ {wheel.as_uri()} {local.marker}".strip()
    return [own, *map(str, members)]


def _extras_of(wheel: Path) -> set[str]:
    names = (each.metadata.get_all("Provides-Extra") or () for each in metadata.distributions(path=[str(wheel)]))
    return set(map(canonicalize_name, next(names, ())))


def _groups_of(project: Path) -> dict[str, Any]:
    if not (file := project / "pyproject.toml").is_file():
        return {}
    groups = tomllib.loads(file.read_text(encoding="utf-8")).get("dependency-groups", {})
    return {canonicalize_name(name): entries for name, entries in groups.items()}


def _members(name: str, groups: Mapping[str, Any], including: tuple[str, ...]) -> Iterator[str]:
    """`including` are the groups that led to this one."""
    if name in including:
        raise ValueError(f"packages: the dependency group {name!r} includes itself.")
    if not isinstance(groups.get(name), list):
        raise ValueError(f"packages: [dependency-groups] has no list named {name!r}.")
    for entry in groups[name]:
        match entry:
            case str():
                yield entry
            case {"include-group": str(other)}:
                yield from _members(canonicalize_name(other), groups, (*including, name))
            case _:
                raise ValueError(f"packages: {entry!r} in the dependency group {name!r} is not a requirement.")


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


def _source_files(project: Path) -> Iterator[Path]:
    seen = {cache_directory()}
    for directory, folders, files in os.walk(project, followlinks=True):
        if "pyvenv.cfg" in files or (real := Path(directory).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        left_out = _MADE_BY_BUILDS if real == project else ()
        folders[:] = sorted(f for f in folders if not (f[0] == "." or f.endswith(_NEVER_SOURCE) or f in left_out))
        yield from filter(Path.is_file, (Path(directory, name) for name in files))


def _stamp(file: Path) -> str:
    """A value that changes when the file does.

    For a module that is its checksum and not its time, because a build may write one each time, such as `_version.py`.
    """
    status = file.stat()
    return _checksum(file) if file.suffix == ".py" else f"{status.st_size} {status.st_mtime_ns}"


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
