"""Keeps scikit-learn working in a local guest that can see /proc but not read it, which libraries do not expect."""

import os
from collections.abc import Callable
from typing import Any


def adjustments() -> dict[str, Callable[[Any], None]]:
    """For the modules that need one, once they have loaded."""
    return {"threadpoolctl": _ask_the_linker} if _is_hidden() else {}


def keep_joblib_to_threads() -> None:
    """Its processes are new Pythons, which have no adjustments. With psutil they would die after their first task."""
    if _is_hidden():
        os.environ.setdefault("JOBLIB_MULTIPROCESSING", "0")


def _is_hidden() -> bool:
    try:
        os.close(os.open("/proc/self/maps", os.O_RDONLY))
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def _ask_the_linker(threadpoolctl: Any) -> None:
    """That is its other way to list the libraries that are loaded."""
    threadpoolctl._HAS_PROCFS = False
