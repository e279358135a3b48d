"""Decides which layers of packages a guest lacks, and uploads each once.

There are three: the user's `packages`, at start; DSPy's dependencies and DSPy itself, when an import needs them.
"""

import re
import shutil
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from ..connection import Connection
from ..log import logger
from ..protocol.values import loads
from . import host_dspy
from .guest_python import GuestPython
from .uploads import PIECE, ChunkedUpload
from .wheels import Wheels

Layer = tuple[str, list[str]]  # its name and its pieces


class Packages:
    def __init__(self, requested: Sequence[str], connection: Connection) -> None:
        self._requested = [str(Requirement(text)) for text in requested]
        self._connection = connection
        self._pins: str | None = None
        self._uploaded: dict[str, list[str]] = {}
        self._failure: ImportError | None = None
        self._lock = threading.Lock()

    def install_requested(self, until: float) -> None:
        if not self._requested:
            return
        guest = GuestPython.read(self._connection.ask("describe", until=until))
        if not guest.satisfies(self._requested):
            layer = self._upload("packages", lambda: self._build(self._requested, guest, until), until)
            self._connection.ask("install", *layer, until=until)

    def layers_for_import(self, module: str, description: bytes, until: float) -> list[Layer]:
        guest = GuestPython.read(loads(description))
        with self._lock:
            if self._failure:
                raise self._failure
            try:
                return self._layers_for_import(module, guest, until)
            except (ImportError, OSError) as error:
                self._failure = ImportError(f"Could not ship {module:.20} to the sandbox. {error}")
                logger.warning("%s", self._failure)
                raise self._failure from None

    def _layers_for_import(self, module: str, guest: GuestPython, until: float) -> list[Layer]:
        requirements = host_dspy.requirements()
        if guest.version_of("dspy") == host_dspy.released_version() is not None:
            return []
        needed = requirements if module == "dspy" else [r for r in requirements if Requirement(r).name == "pydantic"]
        layers = []
        if not guest.satisfies(needed):
            layers.append(self._upload("dspy-dependencies", lambda: self._build(requirements, guest, until), until))
        if module == "dspy":
            layers.append(self._upload("dspy", host_dspy.archive, until))
        return layers

    def _build(self, requirements: Sequence[str], guest: GuestPython, until: float) -> Path:
        wheels = Wheels(guest, until, self._connection.raise_if_ended)
        if self._pins is None:
            # Resolved together, once, so that the layers agree whichever is imported first.
            preferred = dict(host_dspy.installed_versions())
            if re.fullmatch(r"[\w.]+", pydantic := guest.version_of("pydantic") or ""):
                preferred["pydantic"] = pydantic  # code may have made classes with it already
            wanted, already_there = self._requested, []
            if guest.satisfies(wanted):  # they may be on no index, so they only narrow the choice
                wanted, already_there = [], [f"{r.name}{r.specifier}" for r in map(Requirement, wanted)]
            self._pins = wheels.resolve([*wanted, *host_dspy.requirements()], already_there, preferred)
        return wheels.archive(requirements, self._pins)

    def _upload(self, name: str, build: Callable[[], Path], until: float) -> Layer:
        if name not in self._uploaded:
            with build().open("rb") as archive:
                upload: Any = ChunkedUpload(self._connection, name, until)
                shutil.copyfileobj(archive, upload, PIECE)
            self._uploaded[name] = upload.finish()
        return name, self._uploaded[name]
