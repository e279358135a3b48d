"""Where the host's cache is, and the two parts of it that a local guest can read.

One is a directory of the guest's own, which holds only the layers that were sent to it. The other holds the bytecode
of the host's environment, whose sources the guest can read anyway.
"""

import contextlib
import hashlib
import os
import sys
import sysconfig
from pathlib import Path

import platformdirs

BYTECODE_VARIABLE = "SANDBOX_RLM_BYTECODE"
"""Set in a local guest, to the path of `bytecode_directory`."""

SHARED = "shared"
"""The directory in the cache that holds those parts. No guest can read the whole of it."""

SANDBOX_PREFIX = "sandbox-"


def cache_directory() -> Path:
    return Path(os.environ.get("SANDBOX_RLM_CACHE") or platformdirs.user_cache_dir("sandbox-rlm")).resolve()


def site_directories() -> list[str]:
    """Of `sys.path`, what an installer filled. The rest is the project and the sources of editable installs."""
    return [path for path in map(str, sys.path) if os.path.basename(path) in ("site-packages", "dist-packages")]


def module_directories() -> list[str]:
    return [*site_directories(), sysconfig.get_path("stdlib")]


def bytecode_directory() -> str | None:
    """For the modules in `module_directories`. None if it cannot be made.

    Its name changes with what is installed, so it holds no package that was removed, or that another container has at
    the same path.
    """
    directories, installed = module_directories(), []
    for directory in site_directories():
        with contextlib.suppress(OSError):
            installed += sorted(set(os.listdir(directory)) - {"__pycache__"})
    path = cache_directory() / SHARED / f"{_digest(directories)}-bytecode" / _digest(installed)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return str(path)


def new_layer_directory(name: str) -> str | None:
    """For one sandbox. It is in the cache so that layers can be linked and moved into it. None if it cannot be made."""
    path = cache_directory() / SHARED / f"{SANDBOX_PREFIX}{name}"
    try:
        path.mkdir(0o700, parents=True)
    except OSError:
        return None
    return str(path)


def _digest(names: list[str]) -> str:
    return hashlib.sha256(os.fsencode("\0".join(names))).hexdigest()[:32]
