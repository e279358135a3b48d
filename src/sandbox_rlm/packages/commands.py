"""Runs uv and the host's other build tools, for no longer than the sandbox is willing to wait.

Of the user's uv settings, only those apply that say where packages come from and how to get there. The rest are about
the user's own environment, and do harm to a guest: `required-version` stops our uv, `override-dependencies` changes
versions, and `require-hashes` refuses DSPy. uv has no way to take only some settings. So this module finds the files
that uv would read, merges them as uv would, and writes the index settings into one file, which uv is given in place of
them all. The `UV_` variables are filtered alike.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uv

from ..keys import redact_downloads
from ..telemetry import logger

_QUIET_SECONDS = 30  # an ordinary first download takes less, and is not worth a warning


@dataclass(frozen=True)
class Commands:
    """Each method gives the command's complaint if it fails, and otherwise None."""

    until: float
    raise_if_cancelled: Callable[[], None]

    def uv(self, arguments: Sequence[str], env: Mapping[str, str], activity: str) -> str | None:
        """`activity` completes the sentence "The host is ..."."""
        command = [uv.find_uv_bin(), *arguments, "--no-python-downloads", "--quiet", "--color", "never"]
        logger.info("The host is %s.", activity)
        with _index_environment() as base:
            return self._run(command, {**base, **env}, activity)

    def run(self, command: Sequence[str], env: Mapping[str, str]) -> str | None:
        return self._run(command, {**os.environ, **env}, None)

    def _run(self, command: Sequence[str], env: Mapping[str, str], activity: str | None) -> str | None:
        with subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        ) as process:
            try:
                complaint = self._wait(process, activity)
            finally:
                process.kill()
        return redact_downloads(complaint).strip()[-2000:] if process.returncode else None

    def _wait(self, process: "subprocess.Popen[str]", activity: str | None) -> str:
        quiet_until = time.monotonic() + _QUIET_SECONDS
        while (now := time.monotonic()) < self.until:
            self.raise_if_cancelled()
            if activity and now >= quiet_until:
                logger.warning("The host is still %s. Later runs take the result from the cache.", activity)
                activity = None
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.communicate(timeout=0.2)[1]
        raise TimeoutError("Fetching packages took too long. Check the host's connection, or raise start_timeout.")


# The user's index settings

Settings = dict[str, Any]

# This matches words, so that it takes in settings that uv adds later. Dropping one of those could make uv look for a
# private package on the public index.
_is_about_indexes = re.compile(
    "index|find.links|torch.backend|offline"  # where packages are
    "|keyring|credentials|token|endpoint|preview"  # logging in, some ways of which are preview features
    "|proxy|http|tls|cert|insecure.host|timeout|concurrent|git"  # the connection
    "|cache",  # where downloads are kept
    re.IGNORECASE,
).search
_MAY_BE_PATHS = ("url", "index-url", "extra-index-url", "find-links", "cache-dir")


@contextlib.contextmanager
def _index_environment() -> Iterator[dict[str, str]]:
    """The environment in which uv has only the user's index settings. It names a file that lasts for the block."""
    merged: Settings = {}
    for path, settings in _settings_files():
        merged = _merge(merged, _index_settings(settings, path.parent))
    env = {name: value for name, value in os.environ.items() if not name.startswith("UV_") or _is_about_indexes(name)}
    with tempfile.TemporaryDirectory(prefix="sandbox-rlm-uv-") as folder:  # private, as an index's URL may hold a login
        file = Path(folder, "uv.toml")
        file.write_text("\n".join(_toml_pairs(merged)), encoding="utf-8")
        yield env | {"UV_CONFIG_FILE": str(file)}


def _settings_files() -> Iterator[tuple[Path, Settings]]:
    """In order of precedence."""
    if named := os.environ.get("UV_CONFIG_FILE"):
        yield Path(named).absolute(), _read(Path(named))
    elif not _is_set("UV_NO_CONFIG"):
        yield from _project_files()
        yield from ((path, _read(path)) for path in _user_and_system_files())


def _project_files() -> Iterator[tuple[Path, Settings]]:
    """The root of the workspace, if there is one, and the nearest folder that has settings."""
    start = Path(os.environ.get("UV_PROJECT", "")).resolve()
    found, roots = [], []
    for folder in (start, *start.parents):
        path = folder / "pyproject.toml"
        settings = None
        with contextlib.suppress(OSError):  # uv, too, passes over a pyproject.toml that it cannot read
            settings = _read(path).get("tool", {}).get("uv")
        is_root = settings is not None and "workspace" in settings
        if os.path.isfile(folder / "uv.toml"):
            path, settings = folder / "uv.toml", _read(folder / "uv.toml")
        if settings is not None:
            found.append((path, settings))
        if is_root:
            roots.append(found[-1])
            break
    yield from [*roots, *found[:1]]


def _user_and_system_files() -> list[Path]:
    if sys.platform == "win32":
        user = os.path.expandvars("%APPDATA%")
        system = [os.path.expandvars(r"%SYSTEMDRIVE%\ProgramData")]
    else:
        user = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        system = [*(os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"), "/etc"]

    def first_in(folders: list[str]) -> list[Path]:
        return [path for folder in folders if os.path.isfile(path := Path(folder, "uv", "uv.toml"))][:1]

    return first_in([user]) + ([] if _is_set("UV_NO_SYSTEM_CONFIG") else first_in(system))


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "t", "yes", "y", "on")


def _read(path: Path) -> Settings:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise OSError(f"uv's settings in {path} are not valid TOML: {error}") from None


def _index_settings(settings: Settings, folder: Path) -> Settings:
    kept = {key: _anchored(key, value, folder) for key, value in settings.items() if _is_about_indexes(key)}
    if isinstance(for_pip := settings.get("pip"), dict):
        kept["pip"] = _index_settings(for_pip, folder)
    return kept


def _anchored(key: str, value: Any, folder: Path) -> Any:
    """A path is relative to the folder of its file, and is about to be written into another."""
    if isinstance(value, dict):
        return {name: _anchored(name, each, folder) for name, each in value.items()}
    if isinstance(value, list):
        return [_anchored(key, each, folder) for each in value]
    is_path = key in _MAY_BE_PATHS and isinstance(value, str) and "://" not in value
    return str(folder / value) if is_path else value


def _merge(first: Settings, second: Settings) -> Settings:
    """Lists are joined, and of other values the first wins."""
    merged = second | first
    for key in first.keys() & second.keys():
        if isinstance(first[key], dict) and isinstance(second[key], dict):
            merged[key] = _merge(first[key], second[key])
        elif isinstance(first[key], list) and isinstance(second[key], list):
            merged[key] = first[key] + [each for each in second[key] if not _is_replaced(each, first[key])]
    return merged


def _is_replaced(index: Any, earlier: list[Any]) -> bool:
    """One file cannot have two indexes of one name, or two that are the default."""
    return isinstance(index, dict) and any(
        index.get(key) and index[key] == other.get(key) for other in earlier for key in ("name", "default")
    )


def _toml_pairs(table: Settings) -> list[str]:
    return [f"{_toml(key)} = {_toml(value)}" for key, value in table.items()]


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(_toml_pairs(value)) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str)  # TOML writes strings, numbers and booleans as JSON does
