"""Snapshots on Docker and Podman: the sandbox's image, with one more layer that holds its scratch space.

`commit` does not see a tmpfs. So the files are copied into a second container, which never runs, and that is committed.
It has the snapshot's name, so that one left by a killed host is found too.
"""

import tempfile
from collections.abc import Sequence

from ..base import TryAgain
from . import scripts
from .program import Diagnosis, Program

DIAGNOSES: Sequence[Diagnosis] = [
    ("is using its referenced image|image is (being used|in use)", TryAgain, "Delete that sandbox first.")
]
_REGISTRY = "localhost/"  # the name must never be looked up on a public one
_IS_ABSENT = "no such image|image not known"


def make(
    program: Program,
    container: str,
    user: str,
    name: str,
    read_only: Sequence[str],
    options: Sequence[str],
    timeout: float,
) -> str:
    """The caller removes the container called `name`."""
    base = program.ask_blocking("container", "inspect", "--format={{.Image}}", container).strip()
    program.ask_blocking("create", f"--name={name}", "--pull=never", "--network=none", *options, base, "python3")
    with tempfile.TemporaryFile() as archive:
        pack = [*scripts.PYTHON, scripts.source("pack"), *read_only]
        program.ask_blocking("exec", f"--user={user}", container, *pack, stdout=archive, timeout=timeout)
        archive.seek(0)
        program.ask_blocking("cp", "-", f"{name}:/", stdin=archive, timeout=timeout)
    program.ask_blocking("commit", name, _REGISTRY + name, timeout=timeout)
    return _REGISTRY + name


def names(program: Program) -> list[str]:
    images = program.ask_blocking("images", "--format={{.Repository}}").split()
    containers = program.ask_blocking("ps", "--all", "--format={{.Names}}").split()
    return [image.removeprefix(_REGISTRY) for image in images if image.startswith(_REGISTRY)] + containers


def delete(program: Program, name: str) -> None:
    program.ask_blocking("rmi", "--no-prune", _REGISTRY + name, harmless=_IS_ABSENT)  # or a base with no tag goes too
