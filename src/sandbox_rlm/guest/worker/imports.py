"""Gets packages from the host when they are first needed, and adjusts a few modules as they load.

Theory of operation. `Importer` is first on `sys.meta_path`, and sees every import. The host is asked in three cases:

- The model's own code imports a module that is missing. The host sends it if it is in `installable`, and the import
  goes on. A library's import never asks, since libraries try many modules that they can do without.
- Anything imports `dspy` or `pydantic`, which have to be the host's versions even if the guest has its own. Libraries
  often look for these and never import them. So a look gets a spec at once, and the host is asked when it is loaded.
- A value such as a table arrives, and its codec calls `require`.

The host answers with layers, which layers.py installs. The step's clock stands still from `Need` until `Resume`.
"""

import _imp
import contextlib
import functools
import opcode
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType, ModuleType
from typing import Any

from ...protocol.messages import Need, Resume
from ...values import codec, errors
from .. import bytecode, preloaded
from ..inbox import Inbox
from . import dspy_internals, local_limits, origin
from .layers import Layers, active_layers, forget_modules
from .link import Link
from .stubs import Stubs

_MOST_UNCOMPILED = 3000
_IMPORT_MACHINERY = (
    "importlib", "importlib.util", "importlib._bootstrap", "importlib._bootstrap_external",
    "_frozen_importlib", "_frozen_importlib_external",
)  # fmt: skip

_looked_for: set[str] = set()  # the top-level modules that any code has tried to import


class Importer:
    """A finder. It goes first on `sys.meta_path` at start, which puts it just behind the hook that DSPy adds."""

    def __init__(self, link: Link, inbox: Inbox, stubs: Stubs, adjustments: dict[str, Callable[[Any], None]]) -> None:
        self._link = link
        self._inbox = inbox
        self._layers = Layers(inbox)
        self._layers.restore()
        local_limits.keep_joblib_to_threads()
        self._install_lock = threading.Lock()
        self._installing_thread: int | None = None
        # Classes made with pydantic are handed to DSPy, so both must see the same one.
        self._unasked = {"dspy": "dspy", "pydantic": "pydantic", "pydantic_core": "pydantic"}
        self._asked: set[str] = set()  # the top-level modules for which the model's own import has had its answer
        self._working_directory = os.getcwd()
        self._dspy_hook = dspy_internals.ImportHook()
        self._adjustments: dict[str, Callable[[Any], None]] = {
            **adjustments,
            **local_limits.adjustments(),
            "multiprocessing": _start_by_fork,
            "concurrent.futures.thread": origin.follow_pooled_work,
            **dspy_internals.adjustments(stubs),
        }
        for name in self._adjustments.keys() & sys.modules.keys():
            self._adjustments[name](sys.modules[name])
        preloaded.finder.adjustments = self._adjustments
        sys.meta_path.insert(0, self)

    def enter_turn(self, turn: int) -> None:
        self._dspy_hook.enter_turn(turn)

    def between_steps(self) -> None:
        self._layers.keep_on_path()

    def take_uncompiled(self) -> list[str] | None:
        """The modules that had no bytecode, since this was last asked."""
        taken = bytecode.uncompiled[:_MOST_UNCOMPILED]
        del bytecode.uncompiled[: len(taken)]
        return taken or None

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if path is None:
            _looked_for.add(name)
        if name == "dspy":
            return self._dspy_hook.spec(lambda: self._promise(name))
        if name in self._unasked and target is None:
            return self._promise(name)
        if target is None and self._is_missed_by_the_model(name, path, sys._getframe(1)):
            self._get_installable(name, path)
        if name in self._adjustments and (spec := self._find_elsewhere(name, path)):
            _after_loading(spec, self._adjustments[name])
            return spec
        return None

    def install(self, name: str | None, pieces: list[str], with_commands: Sequence[str] = ()) -> None:
        """Add a layer of packages. Doing so again changes nothing."""
        with self._install_lock:
            try:
                self._installing_thread = threading.get_ident()
                self._layers.install(name, pieces, list(with_commands))
            finally:
                self._installing_thread = None

    def import_from_copies(self, copies: dict[str, str]) -> None:
        """The paths of the copies are relative to the directory where the worker began."""
        absolute = {member: os.path.join(self._working_directory, copy) for member, copy in copies.items()}
        with self._install_lock:
            self._layers.import_from_copies({member: os.path.normpath(copy) for member, copy in absolute.items()})

    def require(self, *modules: str) -> None:
        """During a step: make the libraries of tables and arrays importable, or raise `ImportError`."""
        for module in modules:
            if module not in sys.modules and not self._find_elsewhere(module, None):
                self._ask_for(module)

    def _is_missed_by_the_model(self, name: str, path: Sequence[str] | None, caller: FrameType) -> bool:
        is_in_plain_package = isinstance(path, list)  # a namespace package, which a new layer can add to, has no list
        top = name.partition(".")[0]
        if is_in_plain_package or top in sys.stdlib_module_names or top in self._asked:
            return False
        if not (importer := _importing_frame(caller)) or not self._is_models_code(importer):
            return False
        # Any folder counts as a namespace package, even one of Word files that is named docx.
        return (spec := self._find_elsewhere(name, path)) is None or spec.origin is None

    def _is_models_code(self, frame: FrameType) -> bool:
        """A step, a script that a step runs in this process, or a module in the working directory."""
        file = frame.f_code.co_filename
        is_installed = "/site-packages/" in file or file.startswith(self._inbox.directory)
        is_in_working_directory = file.startswith(f"{self._working_directory}/") and not is_installed
        return is_in_working_directory or frame.f_globals.get("__name__") == "__main__"

    def _get_installable(self, name: str, path: Sequence[str] | None) -> None:
        if self._link.is_forked:
            return  # the host sends the module once the step's output has reported it missing
        top = name.partition(".")[0]
        try:
            with _import_lock_released():
                self._ask_for(top, is_for_values=False)
        except ImportError:
            if not self._find_elsewhere(name, path):
                raise
        self._asked.add(top)

    def _promise(self, name: str) -> ModuleSpec:
        """A spec that asks the host only when it is loaded. Many libraries look for a module and never import it."""
        spec = self._find_elsewhere(name, None) or ModuleSpec(name, None, is_package=True)
        loader: Any = _LateLoader(spec.loader, self._fetch)
        spec.loader = loader
        return spec

    def _fetch(self, name: str) -> ModuleSpec:
        # A .pth file may import it, in the middle of an install.
        if (need := self._unasked.get(name)) and self._installing_thread != threading.get_ident():
            self._ask_for(need)
        if name == "dspy":
            forget_modules({name})  # what an interrupted import left
        if spec := self._find_elsewhere(name, None):
            return spec
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    def _ask_for(self, module: str, is_for_values: bool = True) -> None:
        if self._link.is_forked:
            if PathFinder.find_spec(module):
                return
            raise ImportError(f"A child process cannot get {module} from the host. Import it before starting one.")
        try:
            answer, body = self._link.ask(lambda id: Need(id, module), codec.dumps([describe_guest(), is_for_values]))
            result = self._inbox.value(body, answer.pieces)
            if not answer.failed:
                for layer in result:
                    self.install(*layer)
            elif module != "pydantic" or not PathFinder.find_spec(module):  # the guest's own is better than none
                raise errors.rebuild(**result)
        finally:
            self._link.send(Resume())
        self._unasked = {name: need for name, need in self._unasked.items() if module not in ("dspy", need)}

    def _find_elsewhere(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        return next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)


def _importing_frame(frame: FrameType | None) -> FrameType | None:
    """The code that asked for the import under way, given the frame that called a finder.

    None if that is compiled code. It has no frame, so its imports would seem to come from whoever called or loaded it.
    """
    is_through_importlib = False
    while frame and (module := frame.f_globals.get("__name__")) in _IMPORT_MACHINERY:
        if frame.f_code.co_name in ("create_module", "exec_module"):
            return None
        is_through_importlib |= module in ("importlib", "importlib.util")
        frame = frame.f_back
    if frame is None:
        return None
    is_statement = frame.f_code.co_code[frame.f_lasti] == opcode.opmap["IMPORT_NAME"]
    return frame if is_statement or is_through_importlib or "__import__" in frame.f_code.co_names else None


@contextlib.contextmanager
def _import_lock_released() -> Iterator[None]:
    """Python calls a finder with the lock that every import takes. Waiting with it could deadlock other threads."""
    _imp.release_lock()
    try:
        yield
    finally:
        _imp.acquire_lock()


class _LateLoader:
    """Learns where its module really is at the moment of loading, and from then on acts as the real loader."""

    def __init__(self, loader: Any, fetch: Callable[[str], ModuleSpec]) -> None:
        self._loader = loader
        self._fetch = fetch

    def create_module(self, spec: ModuleSpec) -> Any:
        real = self._fetch(spec.name)
        self._loader = real.loader
        vars(spec).update(vars(real), loader=self)
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)


def describe_guest() -> dict[str, Any]:
    """What the host must know to choose packages for this machine."""
    import platform

    libc, libc_version = platform.libc_ver() if sys.platform == "linux" else ("", "")
    distributions, imported = _distributions()
    return {
        "python": ".".join(map(str, sys.version_info[:3])),
        "system": sys.platform,
        "machine": platform.machine(),
        "glibc": libc_version if libc == "glibc" else "",
        "macos": platform.mac_ver()[0] if sys.platform == "darwin" else "",
        "distributions": distributions,
        "imported": imported,
        "looked_for": sorted(_looked_for - sys.modules.keys()),
        "layers": active_layers(),
    }


def _distributions() -> tuple[dict[str, tuple[str, list[str]]], list[str]]:
    """The version and requirements of each that can be imported, and the names of those that have been."""
    found, imported = {}, set()
    modules = {name.partition(".")[0] for name in list(sys.modules)} - sys.stdlib_module_names
    for entry in reversed(sys.path):  # the first on the path wins
        with contextlib.suppress(OSError):
            path = os.path.abspath(entry)
            for name, version, requirements, packages in _installed_in(path, os.stat(path).st_mtime_ns):
                found[name] = version, requirements
                if not modules.isdisjoint(packages):
                    imported.add(name)
    return found, sorted(imported)


@functools.cache
def _installed_in(directory: str, _changed_at: int) -> list[tuple[str, str, list[str], set[str]]]:
    """Each distribution's name, version, requirements and packages. A warm parent reads these once for all guests."""
    from importlib import metadata

    found = []
    for distribution in reversed(list(metadata.distributions(path=[directory]))):
        with contextlib.suppress(Exception):  # broken metadata
            # An editable install points into the user's project, which a local guest cannot read.
            if not re.search(r'"editable":\s*true', distribution.read_text("direct_url.json") or ""):
                # `distribution.metadata` parses each README too, which takes several times as long.
                text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
                head = text.partition("\n\n")[0]
                name = re.sub(r"[-_.]+", "-", _fields("Name", head)[0]).lower()
                packages = set(_top_level_names(distribution))
                found.append((name, _fields("Version", head)[0], _fields("Requires-Dist", head), packages))
    return found


def _top_level_names(distribution: Any) -> list[str]:
    if listed := distribution.read_text("top_level.txt"):
        return list(listed.split())
    return re.findall(r"\n(\w+)[/.]", f"\n{distribution.read_text('RECORD')}")


def _fields(name: str, head: str) -> list[str]:
    return re.findall(rf"\n{name}: *(.*)", f"\n{head}")


def _after_loading(spec: Any, adjust: Callable[[ModuleType], None]) -> None:
    load = spec.loader.exec_module

    def load_and_adjust(module: ModuleType) -> None:
        load(module)
        adjust(module)

    spec.loader.exec_module = load_and_adjust


def _start_by_fork(multiprocessing: Any) -> None:
    """Only a forked child has the functions that steps defined. Code can still choose another method."""
    multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")
