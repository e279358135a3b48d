"""The host's cache of built archives. Any number of threads and processes can share it."""

import hashlib
import json
import os
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import platformdirs

_locks: defaultdict[Path, threading.Lock] = defaultdict(threading.Lock)


def cached(name: str, key: object, build: Callable[[Path], None]) -> Path:
    """The file for `key`. If it is missing, `build` writes it at a path in an otherwise empty, temporary directory."""
    root = Path(os.environ.get("SANDBOX_RLM_CACHE") or platformdirs.user_cache_dir("sandbox-rlm"))
    path = root / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}-{name}"
    with _locks[path]:  # only saves work: two processes may both build, and the rename keeps that safe
        if not path.exists():
            try:
                root.mkdir(parents=True, exist_ok=True)
                workshop = tempfile.TemporaryDirectory(dir=root, prefix=".building-")
            except OSError as error:
                raise OSError(f"Cannot write to the cache ({error}). Set SANDBOX_RLM_CACHE to a directory.") from None
            with workshop:
                built = Path(workshop.name, name)
                build(built)
                with built.open("rb+") as file:
                    os.fsync(file)
                built.replace(path)
    return path
