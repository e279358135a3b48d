"""Libraries that a local guest inherits from the warm parent, kept out of sight until code imports them.

Theory of operation. The parent imports a library and then takes its modules out of `sys.modules`. So a guest begins as
a new Python does, and whatever watches imports (the worker's adjustments, DSPy's hook, a request to the host for a
package) still sees the first import. If that import would go as it went in the parent, the modules are put back, which
takes no time.

It might go otherwise. A layer of packages may have brought another version of the library, or of something that it
looked for. Or code has set a variable that it reads as it loads, or there is a file of settings for it. The inherited
library is then given up, and imported from disk. A process cannot initialise one compiled module twice, so its compiled
modules are loaded from copies.
"""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from .worker.dspy_internals import BRIDGE, PREDICT

# Each library that the parent may load, after those that it needs, and the modules to import for it. Importing them
# starts no work on a thread that a fork would leave locked.
LIBRARIES = {
    "numpy": "numpy",
    "pyarrow": "pyarrow",
    "pandas": "pandas",
    "pydantic": "pydantic pydantic.main",
    "dspy": f"dspy {PREDICT} {BRIDGE}",
    "matplotlib": "matplotlib.pyplot matplotlib.backends.backend_agg",
}

# By package, what it also reads as it loads, unseen by the parent: variables that begin so, and these files.
_SETTINGS_PREFIXES = {"numpy": ("NPY_", "NUMPY_"), "tqdm": ("TQDM_",)}
_SETTINGS_FILES = {"matplotlib": "matplotlibrc ~/.config/matplotlib ~/.fonts ~/.local/share/fonts"}
# For each kind of BLAS that numpy comes with: the function that sets its threads, and its own variable for that.
_BLAS_THREADS = {
    "scipy_openblas_set_num_threads64_": "OPENBLAS_NUM_THREADS",
    "openblas_set_num_threads64_": "OPENBLAS_NUM_THREADS",
    "openblas_set_num_threads": "OPENBLAS_NUM_THREADS",
    "MKL_Set_Num_Threads": "MKL_NUM_THREADS",
}


def in_use() -> list[str] | None:
    """Which of `LIBRARIES` this process has imported."""
    return [name for name in LIBRARIES if name in sys.modules] or None


class _Finder:
    """It stands just ahead of Python's own finder for `sys.path`, and only in a process that has inherited modules."""

    def __init__(self) -> None:
        self.adjustments: Mapping[str, Callable[[Any], None]] = {}  # by module, what to do once it is imported
        self._hidden: dict[str, dict[str, ModuleType]] = {}  # by top-level package
        # By top-level package: each package that its import looked for, and the file found, if any.
        self._found: dict[str, dict[str, str | None]] = {}
        self._searches: dict[str, str | None] | None = None  # those of the library that the parent is loading
        self._variables: dict[str, set[str]] = {}  # by library: those that its import read
        self._given_up: dict[str | None, ModuleType] = {}  # by file
        self.first_environment: dict[str, str] | None = None  # a guest's, which the host has found to suit the parent

    def load(self, libraries: Sequence[str], variables_read: list[str]) -> None:
        """In the parent, which adds to `variables_read` whenever one is read."""
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        at_start = {*sys.stdlib_module_names, *sys.modules}
        for library in libraries:
            searches: dict[str, str | None] = {}
            self._searches, read_before = searches, len(variables_read)
            for module in LIBRARIES[library].split():
                try:
                    __import__(module)
                except ModuleNotFoundError as error:  # It came as a layer, or this version has no such module.
                    if error.name not in (library, module):
                        raise
            files = {
                name: _own_file(name) for name in sys.modules.keys() - at_start if "." not in name and _own_file(name)
            }
            found = {name: None for name, file in searches.items() if file is None and name not in at_start} | files
            for package, file in files.items():
                found |= self._found.setdefault(package, {package: file})
            self._found[library] = found
            self._variables[library] = set(variables_read[read_before:])
            for name in [name for name in sys.modules if name.partition(".")[0] in files]:
                self._hidden.setdefault(name.partition(".")[0], {})[name] = sys.modules.pop(name)
        self._searches = None

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if self._searches is not None and path is None:
            self._searches[name] = _origin(name)
        if name in self._hidden and not self._is_current(name):
            self._give_up_the_outdated()
        if not (name in self._hidden or self._given_up) or not (spec := PathFinder.find_spec(name, path)):
            return None
        if name in self._hidden:
            self._serve_from_memory(spec)
        elif isinstance(spec.loader, ExtensionFileLoader) and spec.origin in self._given_up:
            _load_from_copy(spec.loader)
        return spec

    def _is_current(self, package: str) -> bool:
        """Whether importing it would give what the parent has."""
        found, changed = self._found[package], self._changed_variables()
        prefixes = tuple(prefix for name in found for prefix in _SETTINGS_PREFIXES.get(name, ()))
        return (
            not any(name.startswith(prefixes) for name in changed)
            and all(changed.isdisjoint(self._variables[library]) for library in found.keys() & self._variables)
            and not any(os.path.exists(os.path.expanduser(path)) for path in _SETTINGS_FILES.get(package, "").split())
            and all(_origin(name) == file for name, file in found.items())
        )

    def _changed_variables(self) -> set[str]:
        """Not PATH, which each layer of packages extends. A library reads it only to run a program of the system's."""
        first = self.first_environment
        return set() if first is None else {name for name, _ in os.environ.items() ^ first.items()} - {"PATH"}

    def _give_up_the_outdated(self) -> None:
        """Only the libraries' needs are known, so any other package stays only if a current library needs it."""
        kept = {name for each in LIBRARIES.keys() & self._found if self._is_current(each) for name in self._found[each]}
        if "matplotlib" in self._hidden.keys() - kept:
            _forget_pybind11()
        if "numpy" in self._hidden.keys() - kept:  # A second import finds its BLAS loaded too.
            _set_blas_threads(self._hidden["numpy"], self._changed_variables())
        for package in self._hidden.keys() - kept:
            self._given_up |= {vars(module).get("__file__"): module for module in self._hidden.pop(package).values()}

    def _serve_from_memory(self, spec: Any) -> None:
        """Nothing changes until the spec is loaded, since many libraries look for a module and never import it."""
        name, loader = spec.name, spec.loader
        shown: dict[str, ModuleType] = {}

        def create_module(_: ModuleSpec) -> ModuleType | None:
            if name not in self._hidden:  # Another import has brought it since the spec was made.
                del loader.create_module, loader.exec_module
                return loader.create_module(spec)  # type: ignore[no-any-return]
            for package in self._found[name]:
                shown.update(self._hidden.pop(package, {}))
            if "numpy" in shown:
                _set_blas_threads(shown, self._changed_variables())
            module = shown.pop(name)
            sys.modules.update(shown)
            return module

        def exec_module(module: ModuleType) -> None:
            vars(loader).pop("create_module"), vars(loader).pop("exec_module")
            if "numpy.random" in shown:
                sys.modules["numpy.random"].seed()  # or every guest would draw the same numbers
            for each in shown.keys() & self.adjustments.keys():
                self.adjustments[each](shown[each])

        loader.create_module, loader.exec_module = create_module, exec_module


finder = _Finder()


def _own_file(name: str) -> str | None:
    """None for what Cython puts in `sys.modules` under names that no import could find."""
    spec = getattr(sys.modules[name], "__spec__", None)
    return spec.origin if spec and spec.name == name and spec.has_location else None


def _origin(package: str) -> str | None:
    spec = PathFinder.find_spec(package)
    return spec.origin if spec else None


def _set_blas_threads(modules: Mapping[str, ModuleType], changed_variables: set[str]) -> None:
    """BLAS took its number of threads from the parent's variables, and code often sets those before it imports."""
    if changed_variables.isdisjoint(["OMP_NUM_THREADS", *_BLAS_THREADS.values()]):
        return
    import ctypes

    core = modules.get("numpy._core._multiarray_umath") or modules["numpy.core._multiarray_umath"]
    for function, variable in _BLAS_THREADS.items():
        count = os.environ.get(variable) or os.environ.get("OMP_NUM_THREADS", "")
        if count.isdecimal() and (set_threads := getattr(ctypes.CDLL(core.__file__), function, None)):
            set_threads(min(int(count), len(os.sched_getaffinity(0))))


def _forget_pybind11() -> None:
    """matplotlib's compiled modules are made with it, and it would answer their second import with the first."""
    import builtins
    import ctypes

    interpreter = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyInterpreterState_Get", ctypes.pythonapi))()
    get_state = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(("PyInterpreterState_GetDict", ctypes.pythonapi))
    for state in (ctypes.cast(get_state(interpreter), ctypes.py_object).value, vars(builtins)):  # by its version
        for key in [key for key in state if str(key).startswith("__pybind11")]:
            state[f"_given_up{key}"] = state.pop(key)


def _load_from_copy(loader: Any) -> None:
    create = loader.create_module

    def create_module(spec: ModuleSpec) -> Any:
        import ctypes
        import pathlib
        import shutil
        import tempfile

        with tempfile.TemporaryDirectory() as directory:
            if spec.name == "pyarrow.lib":  # Its helper library is still bound to the parent's numpy.
                for helper in sorted(pathlib.Path(loader.path).parent.glob("libarrow_python.so*"))[:1]:
                    ctypes.CDLL(shutil.copy(helper, directory), ctypes.RTLD_GLOBAL)
            return create(ModuleSpec(spec.name, loader, origin=shutil.copy(loader.path, directory)))

    loader.create_module = create_module
