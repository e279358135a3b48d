"""Resolves and fetches packages for a guest's Python, with uv. Wheels only, so no package's code runs on the host."""

import contextlib
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import uv
from packaging.requirements import Requirement

from ..log import logger
from .cache import cached
from .guest_python import GuestPython


class Wheels:
    def __init__(self, guest: GuestPython, until: float, raise_if_cancelled: Callable[[], None]) -> None:
        self._guest = guest
        self._until = until
        self._raise_if_cancelled = raise_if_cancelled

    def resolve(self, requirements: Sequence[str], constraints: Sequence[str], preferred: Mapping[str, str]) -> str:
        """Exact versions, as a requirements file: the `preferred` ones wherever they fit the guest."""

        def build(pins: Path) -> None:
            # uv keeps the versions that it finds in its output file, if it can.
            _write(pins, [f"{name}=={version}" for name, version in preferred.items()])
            wanted = _write(pins.with_name("wanted.in"), requirements)
            limits = _write(pins.with_name("limits.txt"), constraints)
            self._uv("compile", wanted, "-c", limits, "-o", str(pins), "--no-header", "--no-annotate")

        key = [self._guest.uv_arguments, sorted(requirements), sorted(constraints), sorted(preferred.items())]
        return cached("pins.txt", key, build).read_text(encoding="utf-8")

    def archive(self, requirements: Sequence[str], pins: str) -> Path:
        def build(path: Path) -> None:
            names = ", ".join(Requirement(text).name for text in requirements)
            logger.warning("Building packages for the guest's Python %s, once: %s", self._guest.python, names)
            target = path.with_name("target")
            target.mkdir()
            wanted, limits = _write(path.with_name("wanted.txt"), requirements), _write(path.with_name("pins"), [pins])
            self._uv("install", "--target", str(target), "-r", wanted, "-c", limits)
            with tarfile.open(path, "w:gz", compresslevel=4, dereference=True) as archive:
                for entry in sorted(target.iterdir()):
                    archive.add(entry, entry.name, filter=anonymous)

        return cached("wheels.tar.gz", [self._guest.uv_arguments, sorted(requirements), pins], build)

    def _uv(self, *arguments: str) -> None:
        command = [uv.find_uv_bin(), "pip", *arguments, *self._guest.uv_arguments, "--only-binary", ":all:"]
        command += ["--python", sys.executable, "--no-python-downloads", "--quiet", "--color", "never"]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, **pipes, encoding="utf-8", errors="replace") as process:  # type: ignore[call-overload]
            try:
                complaint = self._wait(process)
            finally:
                process.kill()
        if process.returncode:
            raise ImportError(
                f"uv found no set of wheels for the guest (Python {self._guest.python}, {self._guest.uv_arguments[-1]})"
                f":\n{complaint.strip()[-2000:]}\nCheck the names and versions in packages=, and that the host can "
                "reach a package index (UV_DEFAULT_INDEX names a mirror). Or use a template that has them installed."
            )

    def _wait(self, process: "subprocess.Popen[str]") -> str:
        while time.monotonic() < self._until:
            self._raise_if_cancelled()
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.communicate(timeout=0.2)[1]
        raise ImportError("Fetching packages took too long. Check the host's connection, or raise start_timeout.")


def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    member.mtime = int(member.mtime)  # a fraction would cost an extra header for each file
    return member


def _write(path: Path, lines: Sequence[str]) -> str:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return str(path)
