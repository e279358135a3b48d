"""Gets DSPy from the host when an import first needs it, and adjusts a few modules as they load."""

import contextlib
import importlib
import os
import re
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from ..protocol import errors, values
from ..protocol.messages import Need, Resume
from . import dspy_internals
from .inbox import Inbox
from .link import Link
from .stubs import Stubs


class Importer:
    """A finder. It goes first on `sys.meta_path` at start, which puts it just behind the hook that DSPy adds."""

    def __init__(self, link: Link, inbox: Inbox, stubs: Stubs) -> None:
        self._link = link
        self._inbox = inbox
        # Classes made with pydantic are handed to DSPy, so both must see the same one.
        self._unasked = {"dspy": "dspy", "pydantic": "pydantic", "pydantic_core": "pydantic"}
        self._installed: set[str] = set()
        self._dspy_spec: ModuleSpec | None = None
        self._dspy_hook = dspy_internals.ImportHook()
        self._adjustments: dict[str, Callable[[Any], None]] = {
            "multiprocessing": _start_by_fork,
            dspy_internals.BRIDGE: lambda bridge: dspy_internals.keep_value_rules(bridge, stubs),
        }
        for name in self._adjustments.keys() & sys.modules.keys():
            self._adjustments[name](sys.modules[name])
        sys.meta_path.insert(0, self)

    def between_steps(self) -> None:
        if self._dspy_spec is None:
            self._dspy_hook.keep_in_place()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in self._unasked:
            self._ask_for(self._unasked[name])
        if name == "dspy":
            # DSPy's hook fires once and patches the spec that it gets, even if the caller was only looking.
            self._dspy_spec = self._dspy_spec or self._find_elsewhere(name, path)
            if name not in sys.modules:
                _forget({name})  # what an interrupted import left
            return self._dspy_spec
        if name in self._adjustments and (spec := self._find_elsewhere(name, path)):
            _after_loading(spec, self._adjustments[name])
            return spec
        return None

    def install(self, name: str, pieces: list[str]) -> None:
        """Unpack a layer of packages, ahead of the guest's own."""
        if name in self._installed:
            return
        from importlib import metadata

        layer = os.path.join(self._inbox.directory, name)
        before = _distributions()
        self._inbox.unpack(pieces, layer)
        for new in metadata.distributions(path=[layer]):
            old = before.get(_normal(new.name))
            if old and old[0] != new.version:
                _forget({file.parts[0].partition(".")[0] for file in new.files or ()})
        sys.path.insert(0, layer)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [layer, os.environ.get("PYTHONPATH")]))
        importlib.invalidate_caches()
        self._installed.add(name)

    def _ask_for(self, module: str) -> None:
        if self._link.is_forked and PathFinder.find_spec(module):
            return
        try:
            answer, body = self._link.ask(lambda id: Need(id, module), values.dumps(describe_guest()))
            result = self._inbox.value(body, answer.pieces)
            if not answer.failed:
                for name, pieces in result:
                    self.install(name, pieces)
            elif module == "dspy" or not PathFinder.find_spec(module):
                raise errors.rebuild(**result)
        finally:
            if not self._link.is_forked:
                self._link.send(Resume())
        self._unasked = {name: need for name, need in self._unasked.items() if module not in ("dspy", need)}

    def _find_elsewhere(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        return next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)


def describe_guest() -> dict[str, Any]:
    """What the host must know to choose packages for this machine."""
    import platform

    return {
        "python": ".".join(map(str, sys.version_info[:3])),
        "system": sys.platform,
        "machine": platform.machine(),
        "glibc": platform.libc_ver()[1],
        "distributions": _distributions(),
    }


def _distributions() -> dict[str, tuple[str, list[str]]]:
    """The version and requirements of each that can be imported."""
    from importlib import metadata

    found = {}
    for distribution in reversed(list(metadata.distributions())):  # the first on the path wins
        with contextlib.suppress(Exception):  # broken metadata
            about = distribution.metadata
            # An editable install points into the user's project, which a local guest cannot read.
            if not re.search(r'"editable":\s*true', distribution.read_text("direct_url.json") or ""):
                found[_normal(about["Name"])] = about["Version"], about.get_all("Requires-Dist") or []
    return found


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _forget(packages: set[str]) -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]


def _after_loading(spec: Any, adjust: Callable[[ModuleType], None]) -> None:
    load = spec.loader.exec_module

    def load_and_adjust(module: ModuleType) -> None:
        load(module)
        adjust(module)

    spec.loader.exec_module = load_and_adjust


def _start_by_fork(multiprocessing: Any) -> None:
    """Only a forked child has the functions that steps defined. Code can still choose another method."""
    multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")
