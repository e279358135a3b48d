"""The host's own DSPy, which may be a checkout that no index has."""

import contextlib
import functools
import shutil
from importlib import metadata
from pathlib import Path

import dspy
from packaging.requirements import Requirement

from .guest_python import pins_of
from .layers import Recipe

_SOURCE = Path(dspy.__file__).parent


@functools.cache
def requirements() -> list[str]:
    """DSPy's dependencies, without those of its extras."""
    return [text for text in metadata.requires("dspy") or [] if "extra ==" not in str(Requirement(text).marker)]


@functools.cache
def released_version() -> str | None:
    """DSPy's version, or None if it is a checkout or the like, whose code may differ from that release's."""
    distribution = metadata.distribution("dspy")
    is_the_imported_one = Path(str(distribution.locate_file("dspy"))).resolve() == _SOURCE.resolve()
    return distribution.version if is_the_imported_one and not distribution.read_text("direct_url.json") else None


@functools.cache
def pins() -> dict[str, str]:
    """The version of every distribution on the host. The guest gets the same versions where they fit it."""
    found = []
    for distribution in reversed(list(metadata.distributions())):  # the first on the path wins
        with contextlib.suppress(Exception):  # broken metadata
            about = distribution.metadata
            found.append((about["Name"] or "", about["Version"] or ""))
    return pins_of(found)


def recipe() -> Recipe:
    """For a layer that holds a copy of DSPy's files."""
    files = {
        f"dspy/{path.relative_to(_SOURCE).as_posix()}": path
        for path in sorted(_SOURCE.rglob("*"))
        if path.is_file()
        and not any(part == "__pycache__" or part[0] == "." for part in path.relative_to(_SOURCE).parts)
    }
    distribution = metadata.distribution("dspy")
    # DSPy reads its own metadata to learn which modules a sandbox has.
    about = {
        "METADATA": distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or "",
        "RECORD": "".join(f"{name},,\n" for name in files),
    }

    def fill(layer: Path) -> None:
        for name, file in files.items():
            (layer / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, layer / name)
        (folder := layer / f"dspy-{distribution.version}.dist-info").mkdir()
        for name, text in about.items():
            (folder / name).write_bytes(text.encode())

    stamps = [(str(file), (status := file.stat()).st_size, status.st_mtime_ns) for file in files.values()]
    return Recipe([about, stamps], fill)
