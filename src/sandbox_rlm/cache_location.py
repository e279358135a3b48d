"""Where the host's cache is. The local backend needs to know, since its guests read a part of it."""

import os
from pathlib import Path

import platformdirs

SHARED_VARIABLE = "SANDBOX_RLM_SHARED"
"""Set in a guest that can read the shared directory, to its path."""


def cache_directory() -> Path:
    return Path(os.environ.get("SANDBOX_RLM_CACHE") or platformdirs.user_cache_dir("sandbox-rlm")).resolve()


def shared_directory() -> str | None:
    """The part that local guests may read and run, and never write. None if it cannot be made."""
    path = cache_directory() / "shared"
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return str(path)
