"""The host's own DSPy, which may be a checkout that no index has."""

import functools
import io
import tarfile
from importlib import metadata
from pathlib import Path

import dspy
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from .cache import cached
from .wheels import anonymous

_SOURCE = Path(dspy.__file__).parent


@functools.cache
def requirements() -> list[str]:
    return [text for text in metadata.requires("dspy") or [] if "extra ==" not in str(Requirement(text).marker)]


@functools.cache
def released_version() -> str | None:
    """None if the version number does not tell which code this is."""
    distribution = metadata.distribution("dspy")
    is_the_imported_one = Path(str(distribution.locate_file("dspy"))).resolve() == _SOURCE.resolve()
    return distribution.version if is_the_imported_one and not distribution.read_text("direct_url.json") else None


@functools.cache
def installed_versions() -> dict[str, str]:
    """Of every distribution on the host. The guest gets the same versions where they fit it."""
    found = reversed(list(metadata.distributions()))  # the first on the path wins
    return {canonicalize_name(about["Name"]): about["Version"] for each in found if (about := each.metadata)["Name"]}


def archive() -> Path:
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

    def build(path: Path) -> None:
        with tarfile.open(path, "w:gz", compresslevel=6, dereference=True) as tar:
            for name, file in files.items():
                tar.add(file, name, filter=anonymous)
            for name, text in about.items():
                member = tarfile.TarInfo(f"dspy-{distribution.version}.dist-info/{name}")
                member.size = len(text.encode())
                tar.addfile(member, io.BytesIO(text.encode()))

    stamps = [(str(file), (status := file.stat()).st_size, status.st_mtime_ns) for file in files.values()]
    return cached("dspy.tar.gz", [about, stamps], build)
