"""Compiles, once and in the background, the installed modules that a local guest found no bytecode for."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from .. import cache
from ..cache import bytecode_directory, module_directories

# In a process of its own, because compiling holds the GIL. It runs none of the code.
# It reads one line, since a fork of the host may hold its stdin open.
_COMPILE = """
import contextlib, json, os, py_compile, sys, zlib
for source, target in json.loads(sys.stdin.readline()):
    with contextlib.suppress(OSError, py_compile.PyCompileError):
        draft = f"{target}.{os.getpid()}"
        py_compile.compile(source, draft, doraise=True, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
        with open(draft, "rb+") as file:
            file.write(zlib.crc32(file.read()).to_bytes(4, "big"))
        os.replace(draft, target)
"""

_waiting: set[str] = set()
# By process, since a forked child has no thread to release its parent's lock.
_one_at_a_time: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)


def compile_later(sources: Sequence[str]) -> None:
    if (installed := _installed(sources)) and (directory := bytecode_directory()):
        _waiting.update(installed)
        # Not a daemon, or a script that makes one call would never get to the end.
        thread = threading.Thread(target=_compile_waiting, args=[directory], name="sandbox-rlm-bytecode", daemon=False)
        with contextlib.suppress(RuntimeError):  # the process is exiting
            thread.start()


def _compile_waiting(directory: str) -> None:
    with _one_at_a_time[os.getpid()], contextlib.suppress(OSError):
        sources = [_waiting.pop() for _ in range(len(_waiting))]
        ending = f".{sys.implementation.cache_tag}.pyc"
        if jobs := [(source, f"{directory}{source}{ending}") for source in sources]:
            command = [sys.executable, "-I", "-S", "-c", _COMPILE]
            subprocess.run(command, input=f"{json.dumps(jobs)}\n".encode(), capture_output=True)
            entry = Path(directory).parent
            for outdated in set(entry.iterdir()) - {Path(directory)}:  # from before something was installed
                shutil.rmtree(outdated, ignore_errors=True)
            os.utime(entry)
            cache.trim()


def _installed(sources: Sequence[str]) -> list[str]:
    """The guest wrote the list, and can read the results. So only modules that it can read anyway are compiled."""
    roots = module_directories()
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
