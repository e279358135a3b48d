"""Reads the `packages` option: requirements, local wheels and projects, and requirements files. It runs nothing.

uv can read a requirements file too, but the host needs its lines before it runs uv, and often in place of that. The
prompt names the packages. A guest that has them all needs no index. And a project that the file lists has to be built
into a wheel first, since uv is told to take only wheels.
"""

import contextlib
import json
import os
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import parse_wheel_filename

from ..keys import redact_downloads

Package = str | os.PathLike[str]

# An entry that is a path: ".", "..", anything with a slash that is no URL, or the name of a wheel or a list.
_PATH = re.compile(r"(?!-)(?!.*://)(\.\.?|.*[/\\].*|.*\.(whl|txt|in))(\[[\w\s,.-]*\])?")
# Splits an entry such as "./mylib[plots] ; os_name == 'posix'" into its path, extras and marker.
_PATH_PARTS = re.compile(r"(.*?)(\[[\w\s,.-]*\])?(\s*;\s+.*|\s+;.*)?")
_INDEX_OPTIONS = ("-i", "--index-url", "--extra-index-url", "--no-index")
_IGNORED_OPTIONS = ("--only-binary", "--prefer-binary", "--require-hashes")  # only wheels are taken, and hashes checked


class Local(NamedTuple):
    """A wheel or a project directory on the host."""

    path: Path
    extras: str = ""  # such as "[plots]"
    marker: str = ""


@dataclass
class Requested:
    """All that the option and its requirements files ask for."""

    requirements: list[str] = field(default_factory=list)
    local: list[Local] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    index_options: list[str] = field(default_factory=list)  # lines of a requirements file


def check(packages: Iterable[Any]) -> list[Package]:
    """Check the form of each entry. Paths are read only when a sandbox starts, so a saved program loads anywhere."""
    packages = list(packages)
    for package in packages:
        if not isinstance(package, os.PathLike):
            _parse(package)
    return packages


def read(packages: Iterable[Package]) -> Requested:
    requested = Requested()
    for package in packages:
        item = Local(Path(package)) if isinstance(package, os.PathLike) else _parse(package)
        _add(item, requested, ())
    return requested


def names(packages: Iterable[Package]) -> list[str]:
    """What to tell the model: names of distributions, and never a path or a URL."""
    found = []
    for package in packages:
        with contextlib.suppress(ValueError, OSError):  # the start will report it
            requested = read([package])
            found += [r.name for r in map(Requirement, requested.requirements) if not r.marker or r.marker.evaluate()]
            found += filter(None, (_name_of(local.path) for local in requested.local))
    return list(dict.fromkeys(found))


def as_constraint(text: str) -> str:
    """The requirement without its extras, which a constraint may not have."""
    requirement = Requirement(text)
    requirement.extras = set()
    return str(requirement)


def _parse(text: Any) -> Requirement | Local:
    with contextlib.suppress(InvalidRequirement):
        if isinstance(text, str) and (parts := _PATH_PARTS.fullmatch(text)):
            path, extras, marker = parts.groups("")
            if _PATH.fullmatch(path):
                return Local(Path(path), extras, marker)
            if text.startswith("file:"):
                return Local(_path_of(path), extras, marker)
            requirement = Requirement(text)
            if requirement.url and requirement.url.startswith("file:"):
                extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
                return Local(
                    _path_of(requirement.url), extras, f" ; {requirement.marker}" if requirement.marker else ""
                )
            return requirement
    raise ValueError(
        f"packages: {redact_downloads(repr(text))} is not a requirement such as 'pandas', 'duckdb>=1' or "
        "'name @ URL', nor the path of a wheel, a project or a requirements file."
    )


def _path_of(url: str) -> Path:
    from urllib.request import url2pathname

    return Path(url2pathname(urlsplit(url).path))


def _add(item: Requirement | Local, requested: Requested, files: tuple[Path, ...]) -> None:
    """Add one entry to `requested`. `files` are the requirements files that led to it, the innermost last."""
    if isinstance(item, Requirement):
        requested.requirements.append(str(item))
        return
    path = item.path.expanduser()
    if files and _is_installable(files[-1].parent / path):
        path = files[-1].parent / path
    if _is_installable(path):
        requested.local.append(item._replace(path=path.resolve()))
    elif not path.exists():
        raise ValueError(f"packages: {path.absolute()} does not exist.")
    elif path.is_dir():
        raise ValueError(
            f"packages: {path.absolute()} has no pyproject.toml or setup.py. For plain modules, use files=."
        )
    elif path.name.endswith((".gz", ".zip", ".toml", ".py", ".cfg", ".lock")):
        raise ValueError(f"packages: {path} is not a wheel or a requirements file. For a project, give its directory.")
    else:
        _read_file(path.resolve(), requested, files)


def _is_installable(path: Path) -> bool:
    if path.is_dir():
        return (path / "pyproject.toml").exists() or (path / "setup.py").exists()
    return path.suffix == ".whl" and path.exists()


def _read_file(path: Path, requested: Requested, files: tuple[Path, ...]) -> None:
    if path in files:
        raise ValueError(f"packages: {path} includes itself.")
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))  # by its byte order mark, as pip and uv do
        for line in re.sub(r"\\\r?\n", " ", text).splitlines():
            line = re.sub(r"(^|\s)#.*", "", line).strip()
            if line := re.sub(r"\$\{(\w+)\}", lambda match: os.environ.get(match[1], match[0]), line):
                _read_line(line, requested, (*files, path))
    except ValueError as error:
        raise ValueError(f"{error} (in {path})") from None


def _read_line(line: str, requested: Requested, files: tuple[Path, ...]) -> None:
    parts = re.fullmatch(r"(--[\w-]+|-\w)[\s=]*(.*)", line)
    option, value = parts.groups() if parts else (None, line)
    if option in (None, "-e", "--editable"):
        text, *hashes = re.split(r"\s+--hash[\s=]+", value)
        _add(item := _parse(text), requested, files)
        if hashes and isinstance(item, Requirement):
            requested.constraints.append(" --hash=".join([as_constraint(text), *hashes]))
    elif option in ("-r", "--requirement"):
        _read_file((files[-1].parent / value).resolve(), requested, files)
    elif option in ("-c", "--constraint"):
        _read_file((files[-1].parent / value).resolve(), limits := Requested(), files)
        requested.constraints += [*limits.requirements, *limits.constraints]
    elif option in ("-f", "--find-links"):
        requested.index_options.append(f"-f {value if '://' in value else (files[-1].parent / value).as_uri()}")
    elif option in _INDEX_OPTIONS:
        requested.index_options.append(line)
    elif option not in _IGNORED_OPTIONS:
        raise ValueError(f"packages: the option {option} is not supported. Remove it, or use uv's own settings.")


def _name_of(path: Path) -> str | None:
    """The name of a wheel or a project, if it can be told without running the project's code."""
    if path.is_file():
        return parse_wheel_filename(path.name)[0]
    with contextlib.suppress(OSError, KeyError):
        settings = tomllib.loads((path / "pyproject.toml").read_text(encoding="utf-8"))
        return str(settings.get("project", {}).get("name") or settings["tool"]["poetry"]["name"])
    for file, pattern in (
        ("setup.cfg", r"(?m)^name *= *([\w.-]+)$"),
        ("setup.py", r"""\bname *= *["']([\w.-]+)["']"""),
    ):
        if (path / file).exists() and (match := re.search(pattern, (path / file).read_text(encoding="utf-8"))):
            return match[1]
    return None
