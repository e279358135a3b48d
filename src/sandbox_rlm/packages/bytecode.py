"""All the compiling that the host does for guests, which cannot write bytecode where they read packages.

- A layer that is lent to a guest is compiled as it is built, by `compile_layer`.
- The host's own environment is often without bytecode, since uv installs none. It is too large to compile whole. So a
  local guest reports each module that it had to compile, and `compile_later` puts those in the cache for later guests.
  Each such file ends with a checksum, which guest/bytecode.py checks before it uses the file.

An image's standard library is compiled by its own Python: see backends/containers/bytecode.py.
A guest that is sent an archive compiles for itself: as it imports, or under `prepare()` in connection/seal.py.
"""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from .. import cache
from ..cache import bytecode_directory, module_directories
from .commands import Commands

# This script runs in a process of its own, because compiling holds the GIL. It runs none of the modules.
# It reads one line and does not wait for the end of its input, since a fork of the host may hold the pipe open.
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
# One lock for each process: a forked child may inherit a held lock, and has no thread that would release it.
_one_at_a_time: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)


def compile_layer(layer: Path, commands: Commands) -> None:
    """As much as there is time for. The test suites that packages bring along, most of pandas, are left out."""
    tests = f"^{re.escape(str(layer))}/.+/tests/"
    with contextlib.suppress(TimeoutError):
        commands.run([sys.executable, "-I", "-S", "-m", "compileall", "-qq", "-x", tests, str(layer)], {})


def compile_later(sources: Sequence[str]) -> None:
    if (installed := _installed(sources)) and (directory := bytecode_directory()):
        _waiting.update(installed)
        # Not a daemon: a script that makes one call would always exit before the compiling was done.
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
