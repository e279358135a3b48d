"""Resolves and fetches packages for a guest's Python, with uv. Wheels only, so no package's code runs on the host."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..log import logger
from .cache import cached
from .commands import Commands
from .guest_python import GuestPython
from .layers import Recipe

Pins = Mapping[str, str]  # by name: "name==version", or "name @ url"


class Wheels:
    def __init__(self, guest: GuestPython, commands: Commands, index_options: Sequence[str] = ()) -> None:
        self._guest = guest
        self._commands = commands
        self._index_options = index_options
        self._target = [guest.uv_arguments, guest.uv_environment, index_options]

    def resolve(self, requirements: Sequence[str], constraints: Sequence[str], preferred: Pins) -> dict[str, str]:
        """Exact versions of `requirements` and all that they need: the `preferred` ones wherever they fit the guest."""

        def build(pins: Path) -> None:
            _write(pins, preferred.values())  # uv keeps the versions that it finds in its output file, if it can
            wanted = _write(pins.with_name("wanted.in"), [*self._index_options, *requirements])
            limits = _write(pins.with_name("limits.txt"), constraints)
            self._uv("compile", wanted, "-c", limits, "-o", str(pins), "--no-header", "--no-annotate")

        key = [self._target, sorted(requirements), sorted(constraints), sorted(preferred.values())]
        with cached("pins.txt", key, build) as path:
            # uv's settings can add options and hashes.
            lines = [line.rstrip(" \\") for line in path.read_text(encoding="utf-8").splitlines() if line[:1].isalnum()]
        return {canonicalize_name(Requirement(line).name): line for line in lines}

    def recipe(self, pins: Pins, constraints: Sequence[str]) -> Recipe:
        """For a layer of exactly `pins`. uv checks the hashes that `constraints` give."""

        def fill(layer: Path) -> None:
            logger.warning("Building packages for the guest's Python %s, once: %s", self._guest.python, ", ".join(pins))
            wanted = _write(layer.with_name("wanted.txt"), [*self._index_options, *pins.values()])
            limits = _write(layer.with_name("limits.txt"), constraints)
            # Copies, because a hard link would change along with any environment that has the same file.
            self._uv("install", "--target", str(layer), "--link-mode", "copy", "--no-deps", "-r", wanted, "-c", limits)
            for origin in layer.glob("*.dist-info/direct_url.json"):
                origin.unlink()  # a path on the host, or a URL that may be secret

        return Recipe([self._target, sorted(pins.values()), sorted(constraints)], fill)

    def _uv(self, *arguments: str) -> None:
        guest = self._guest
        command = ["pip", *arguments, *guest.uv_arguments, "--only-binary", ":all:", "--python", sys.executable]
        if (complaint := self._commands.uv(command, guest.uv_environment)) is not None:
            raise ImportError(
                f"uv found no set of wheels for the guest (Python {guest.python}, {guest.uv_arguments[-1]}):\n"
                f"{complaint}\nCheck the names and versions in packages=, and that the host can reach a package index "
                "(UV_DEFAULT_INDEX names a mirror). Or use a template that has them installed."
            )


def _write(path: Path, lines: Iterable[str]) -> str:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return str(path)
