"""Makes the packages that the host sent usable, in this process and in those that it starts.

A layer is a directory of installed wheels. It holds no path of this machine, so it can be moved, or shared read-only.
Later layers go ahead of earlier ones, and all go ahead of the guest's own packages. For other processes there is a
small virtual environment, first on PATH, that sees the same. Unlike PYTHONPATH, no command line overrides that.

A project in a layer may also have been sent as a directory, which the model edits. As in an editable install, a finder
then takes the project's modules from there. The virtual environment has the same finder.

The record of what is installed is written last, and the archive's pieces outlast a failure. So an install can be
repeated after any interruption, and a new worker needs only the record.
"""

import contextlib
import importlib
import json
import os
import re
import site
import sys
from collections.abc import Iterator
from typing import Any

from ..inbox import Inbox

COMPLETE = ".complete"  # the last member of every layer's archive

_LONGEST_SHEBANG = 127
_PYTHON_SCRIPT = rb"#!.*python|#!/bin/sh\n'''exec' "

# Source text, since other processes load it too. They have none of our modules.
_FINDER = """
import sys

class ProjectCopies:
    files = {files!a}

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name in cls.files:
            from importlib.util import spec_from_file_location
            return spec_from_file_location(name, cls.files[name])

# Just ahead of the search of sys.path, so that import hooks still come first.
sys.meta_path[:] = [finder for finder in sys.meta_path if getattr(finder, "__name__", "") != "ProjectCopies"]
sys.meta_path.insert([getattr(finder, "__name__", "") for finder in sys.meta_path].index("PathFinder"), ProjectCopies)
"""
_FINDER_MODULE = "_project_copies"


class Layers:
    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._root = os.path.join(inbox.directory, "packages")
        self._lent = os.environ.get("SANDBOX_RLM_LAYERS")  # a path for lent layers that every sandbox has alike
        self._bin = f"{self._root}/env/bin"
        self._site = f"{self._root}/env/lib/python3.{sys.version_info[1]}{'t' * ('t' in sys.abiflags)}/site-packages"
        self._own_sites = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
        self._names: list[str] = []
        self._with_commands: list[str] = []
        self._added_to_path: list[str] = []
        self._copies: dict[str, str] = {}  # by module: the file to import in place of a layer's

    def restore(self) -> None:
        """Take up what earlier workers installed, even if the directory has moved since."""
        with contextlib.suppress(OSError, ValueError):
            with open(f"{self._root}/installed.json", "rb") as file:
                root, names, with_commands = json.load(file)
            if root != self._root:
                self._save(names, with_commands)
            self._activate(names, with_commands)
            with open(f"{self._site}/{_FINDER_MODULE}.py", "rb") as file:
                self._start_finder(file.read())

    def install(self, name: str | None, pieces: list[str], with_commands: list[str]) -> None:
        """Add a layer, and put the commands of the distributions named in `with_commands` on PATH.

        The name of a layer that the host lends is its absolute path.
        """
        names = self._names
        if name and name not in names:
            self._unpack(pieces, self._path(name))
            _forget_modules_in(self._path(name))
            names = [*names, name]
        with_commands = sorted({*self._with_commands, *with_commands})
        if (names, with_commands) != (self._names, self._with_commands):
            self._save(names, with_commands)
            self._activate(names, with_commands)

    def import_from_copies(self, copies: dict[str, str]) -> None:
        """`copies` maps a file of a layer, such as "mine/__init__.py", to the absolute path of its editable copy."""
        files: dict[str, str] = {}
        for member, copy in copies.items():
            layers = [layer for layer in map(self._path, self._names) if os.path.exists(f"{layer}/{member}")]
            if layers and os.path.exists(copy):  # `exclude` may have kept it back
                files |= {_module_name(member): copy, **_made_by_the_build(layers[-1], member, copy)}
        if changed := {name.partition(".")[0] for name, _ in files.items() - self._copies.items()}:
            others = {name: file for name, file in self._copies.items() if name.partition(".")[0] not in changed}
            source = _FINDER.format(files=others | files)
            _write(f"{self._site}/{_FINDER_MODULE}.py", source)
            _write(f"{self._site}/{_FINDER_MODULE}.pth", f"import {_FINDER_MODULE}\n")
            self._start_finder(source)
            forget_modules(changed)

    def _start_finder(self, source: str | bytes) -> None:
        exec(source, names := dict[str, Any]())
        self._copies = names["ProjectCopies"].files

    def keep_on_path(self) -> None:
        """After a crash, `sys.path` is put back as it was before, which may be before the last install."""
        for entry in self._added_to_path:
            if entry not in sys.path:
                sys.path.insert(0, entry)

    def _path(self, name: str) -> str:
        if self._lent and os.path.isabs(name):
            return os.path.join(self._lent, os.path.basename(name))
        return os.path.join(self._root, name)

    def _unpack(self, pieces: list[str], layer: str) -> None:
        if os.path.exists(f"{layer}/{COMPLETE}"):
            return
        import shutil

        shutil.rmtree(layer, ignore_errors=True)
        try:
            self._inbox.unpack(pieces, layer)
            self._inbox.discard(pieces)
        finally:
            if not os.path.exists(f"{layer}/{COMPLETE}"):
                shutil.rmtree(layer, ignore_errors=True)  # half a layer may be what filled the disk

    def _save(self, names: list[str], with_commands: list[str]) -> None:
        from importlib import metadata

        sites = [*map(self._path, reversed(names)), *self._own_sites]
        python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
        os.makedirs(self._site, exist_ok=True)
        os.makedirs(self._bin, exist_ok=True)
        settings = f"home = {os.path.dirname(python)}\ninclude-system-site-packages = false\n"
        _write(f"{self._root}/env/pyvenv.cfg", settings)
        _write(f"{self._site}/layers.pth", "".join(f"import site; site.addsitedir({path!a})\n" for path in sites))
        for name in with_commands:
            if distribution := next(iter(metadata.distributions(name=name, path=[*sites, *sys.path])), None):
                self._add_commands(distribution)
        for name in ("python", "python3", f"python3.{sys.version_info[1]}"):
            _link(f"{self._bin}/{name}", python)
        _write(f"{self._root}/installed.json", json.dumps([self._root, names, with_commands]))

    def _add_commands(self, distribution: Any) -> None:
        """Scripts get a launcher of ours, since their own first line names some other Python."""
        for path in _programs_of(distribution):
            with open(path, "rb") as file:
                is_python = re.match(_PYTHON_SCRIPT, file.read(4096))
            if is_python:
                self._add_launcher(os.path.basename(path), f"import runpy\nrunpy.run_path({path!a}, None, '__main__')")
            else:
                _link(f"{self._bin}/{os.path.basename(path)}", path)
        for entry in distribution.entry_points:
            if entry.group in ("console_scripts", "gui_scripts") and entry.attr:
                load = f"import sys\nfrom {entry.module} import {entry.attr.partition('.')[0]}"
                self._add_launcher(entry.name, f"{load}\nif __name__ == '__main__':\n    sys.exit({entry.attr}())")

    def _add_launcher(self, command: str, code: str) -> None:
        shebang = f"#!{self._bin}/python"
        if len(shebang) > _LONGEST_SHEBANG or not re.fullmatch(r"[!-~]+", shebang):
            shebang = "#!/usr/bin/env python3"
        _write(f"{self._bin}/{os.path.basename(command)}", f"{shebang}\n{code}\n", 0o755)

    def _activate(self, names: list[str], with_commands: list[str]) -> None:
        before = set(sys.path)
        if sys.executable != f"{self._bin}/python":
            os.environ["PATH"] = os.pathsep.join([self._bin, os.environ.get("PATH", os.defpath)])
            sys.path.insert(0, self._site)  # where `python -m pip install` now puts things
            sys.executable = f"{self._bin}/python"
        for name in names[len(self._names) :]:
            sys.path.insert(0, self._path(name))
            importlib.invalidate_caches()
            site.addsitedir(self._path(name))  # runs its .pth files
        self._added_to_path += [entry for entry in reversed(sys.path) if entry not in before]
        self._names, self._with_commands = names, with_commands


def active_layers() -> list[str]:
    return [os.path.basename(path) for path in sys.path if os.path.exists(f"{path}/{COMPLETE}")]


def forget_modules(packages: set[str]) -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]


def _forget_modules_in(layer: str) -> None:
    """A layer holds only what the guest lacked, so a module that is already loaded is another version."""
    loaded = {name.partition(".")[0] for name in list(sys.modules)} - sys.stdlib_module_names - {"__main__"}
    endings = (".py", "/__init__.py")
    forget_modules({name for name in loaded if any(os.path.exists(f"{layer}/{name}{end}") for end in endings)})


def _made_by_the_build(layer: str, member: str, copy: str) -> dict[str, str]:
    """The modules of a package that only its wheel has, such as `_version.py` or a compiled one, with their files."""
    package, name = os.path.split(member)
    found = {}
    for folder, _, files in os.walk(f"{layer}/{package}") if name == "__init__.py" else ():
        for file in (f"{folder}/{each}" for each in files if each.endswith((".py", ".so"))):
            if not os.path.exists(os.path.join(os.path.dirname(copy), os.path.relpath(file, f"{layer}/{package}"))):
                found[_module_name(os.path.relpath(file, layer))] = file
    return found


def _module_name(member: str) -> str:
    return member.partition(".")[0].removesuffix("/__init__").replace("/", ".")


def _programs_of(distribution: Any) -> Iterator[str]:
    for name in re.findall(r"^(?:\.\./)*bin/[^/,\n]+(?=,)", distribution.read_text("RECORD") or "", re.MULTILINE):
        if os.access(path := os.path.normpath(distribution.locate_file(name)), os.R_OK | os.X_OK):
            yield path


def _write(path: str, text: str, mode: int = 0o644) -> None:
    # The mode is set at creation because a confined guest may be unable to change it.
    with open(os.open(f"{path}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        file.write(os.fsencode(text))
    os.replace(f"{path}.new", path)


def _link(path: str, target: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    os.symlink(target, path)
