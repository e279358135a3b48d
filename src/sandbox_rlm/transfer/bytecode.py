"""Compiles, once and in the background, the installed modules that a local guest found no bytecode for."""

import contextlib
import json
import os
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Sequence

from ..cache_location import shared_directory
from . import cache

# In a process of its own, because compiling holds the GIL. It runs none of the code.
_COMPILE = """
import contextlib, json, os, py_compile, sys, zlib
for source, target in json.load(sys.stdin):
    with contextlib.suppress(OSError, py_compile.PyCompileError):
        draft = f"{target}.{os.getpid()}"
        py_compile.compile(source, draft, doraise=True, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
        with open(draft, "rb+") as file:
            file.write(zlib.crc32(file.read()).to_bytes(4, "big"))
        os.replace(draft, target)
"""

_waiting: set[str] = set()
_one_at_a_time = threading.Lock()


def compile_later(sources: Sequence[str]) -> None:
    if (shared := shared_directory()) and (installed := _installed(sources, shared)):
        _waiting.update(installed)
        # Not a daemon, or a script that makes one call would never get to the end.
        with contextlib.suppress(RuntimeError):  # the process is exiting
            threading.Thread(target=_compile_waiting, args=[shared], name="sandbox-rlm-bytecode", daemon=False).start()


def _compile_waiting(shared: str) -> None:
    with _one_at_a_time, contextlib.suppress(OSError):
        sources = [_waiting.pop() for _ in range(len(_waiting))]
        directory, ending = f"{shared}/{cache.BYTECODE}", f".{sys.implementation.cache_tag}.pyc"
        if jobs := [(source, f"{directory}{source}{ending}") for source in sources]:
            command = [sys.executable, "-I", "-S", "-c", _COMPILE]
            subprocess.run(command, input=json.dumps(jobs).encode(), capture_output=True)
            os.utime(directory)
            cache.trim()


def _installed(sources: Sequence[str], shared: str) -> list[str]:
    """The guest wrote the list, and can read the results. So only modules that it can read anyway are compiled."""
    sites = [path for path in map(str, sys.path) if os.path.basename(path) in ("site-packages", "dist-packages")]
    roots = [*sites, sysconfig.get_path("stdlib"), shared]
    inside = tuple(f"{form}/" for root in roots for form in (os.path.abspath(root), os.path.realpath(root)))
    return [
        source
        for source in set(sources)
        if source.endswith(".py")
        and source.startswith(inside)
        and os.path.isfile(source)
        and os.path.normpath(source) == source
        and os.path.realpath(source).startswith(inside)
    ]
