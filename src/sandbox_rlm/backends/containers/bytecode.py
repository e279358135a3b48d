"""Bytecode for the standard library of an image that has none, such as the official ones.

Without it every start compiles what it imports. So the first start sets a container of that image to compile it all, in
the background, and the cache lends the result to later ones. That container is new and runs no model code.
"""

import contextlib
import os
import tempfile
import threading
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from ... import cache
from ...telemetry import logger
from ..base import BackendError
from . import scripts
from .program import Program

_NAME = "image-bytecode"
_SECONDS_TO_COMPILE = 60

_tried: set[tuple[int, Path, object]] = set()  # by process, cache and image


def lend(program: Program, run: Sequence[str], image: tuple[str, ...], directory: Path) -> str | None:
    """The name of a copy in `directory`, or None while the cache has none.

    `run` are the arguments that start Python in a new container, and `image` tells that Python from any other.
    """

    def build(target: Path) -> None:
        with tempfile.TemporaryFile(dir=target.parent) as archive:
            command = [*run, *scripts.PYTHON[1:], scripts.source("compile")]
            program.ask_blocking(*command, stdout=archive, timeout=_SECONDS_TO_COMPILE)
            zipfile.ZipFile(archive).extractall(target)
        for path in target.rglob("*.pyc"):
            path.chmod(0o644)  # whatever the umask, since a container's user is not the host's

    def build_for_later() -> None:
        with _logging_failure(image[0]), cache.cached(_NAME, image, build):
            logger.info("Compiled the standard library of %s, for faster starts", image[0])

    with _logging_failure(image[0]):
        if cache.has(_NAME, image):
            return cache.lend(_NAME, image, build, directory).name
        if (attempt := (os.getpid(), cache.cache_directory(), image)) not in _tried:
            _tried.add(attempt)
            # Not a daemon: a script that makes one call would always exit before the compiling was done.
            threading.Thread(target=build_for_later, name="sandbox-rlm-bytecode", daemon=False).start()
    return None


@contextlib.contextmanager
def _logging_failure(image: str) -> Iterator[None]:
    """It costs only speed. `RuntimeError` is for a thread that cannot start, because the process is exiting."""
    try:
        yield
    except (OSError, BackendError, RuntimeError, zipfile.BadZipFile) as error:
        logger.info("There is no bytecode for the standard library of %s: %s", image, error)
