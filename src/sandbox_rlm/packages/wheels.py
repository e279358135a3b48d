"""Chooses and fetches packages for a guest's Python, with uv.

Only wheels are taken, since building a package from source would run its code on the host. That has a price: when a
release needs something that has no wheel, uv goes back to an older release that does not, however old. `passed_over`
finds those cases, so that the user can be told.
"""

import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from ..cache import cached
from .commands import Commands
from .guest_python import GuestPython
from .layers import Recipe

Pins = Mapping[str, str]  # by name: "name==version", or "name @ url"

_CACHE_FORMAT = 2  # entries of the first were made under all of the user's uv settings
_HOW_TO_MAKE_A_WHEEL = "If a package has no wheel, make one with `pip wheel --no-deps NAME`, and list it in packages=."


class NoWheels(ImportError):
    def __init__(self, guest: GuestPython, complaint: str) -> None:
        super().__init__(
            f"uv found no set of wheels for the guest (Python {guest.python}, {guest.uv_platform}):\n{complaint}\n"
            "Check the names and versions in packages= and installable=, and that the host can reach a package index "
            f"(UV_DEFAULT_INDEX names a mirror). {_HOW_TO_MAKE_A_WHEEL} Or use a template that has them installed."
        )
        self.complaint = complaint
        self.is_conflict = "No solution found" in complaint  # and not, say, an index that does not answer


class Wheels:
    """Every answer is kept in the cache, so that a later start needs no index."""

    def __init__(self, guest: GuestPython, commands: Commands, index_options: Sequence[str] = ()) -> None:
        self._guest = guest
        self._commands = commands
        self._index_options = index_options
        self._common_key = [_CACHE_FORMAT, guest.uv_arguments, guest.uv_environment, index_options]

    def resolve(
        self, requirements: Sequence[str], constraints: Sequence[str], preferred: Pins, *, alone: bool = False
    ) -> dict[str, str]:
        """Exact versions of `requirements`, and unless `alone` of all that they need. Raises `ImportError`.

        The `preferred` versions are chosen wherever they fit.
        """

        def build(pins: Path) -> None:
            _write(pins, preferred.values())  # uv keeps the versions that it finds in its output file, if it can
            wanted = _write(pins.with_name("wanted.in"), [*self._index_options, *requirements])
            limits = _write(pins.with_name("limits.txt"), constraints)
            command = ["compile", wanted, "-c", limits, "-o", str(pins), "--no-header", "--no-annotate"]
            self._uv_pip([*command, "--no-deps"] if alone else command, "choosing versions of packages")

        key = [self._common_key, sorted(requirements), sorted(constraints), sorted(preferred.values()), alone]
        with cached("pins.txt", key, build) as path:
            lines = path.read_text(encoding="utf-8").splitlines()
        return {canonicalize_name(Requirement(line).name): line for line in lines if line[:1].isalnum()}

    def passed_over(
        self, pins: Pins, requirements: Sequence[str], constraints: Sequence[str], preferred: Pins
    ) -> list[str]:
        """A message for each of `pins` that is older than what `resolve` would have liked, for want of a wheel.

        A package may also be old to suit another one, which is as it should be. The difference is that its newer
        release can then be installed by itself.
        """
        by_url = [pin for pin in pins.values() if is_by_url(pin)]
        from_index = [name for name, pin in pins.items() if not is_by_url(pin)]

        def build(report: Path) -> None:
            newest = self.resolve([*requirements, *from_index], constraints, preferred, alone=True)
            messages = []
            for name in from_index:
                if _version(newest[name]) > _version(pins[name]):
                    try:
                        self.resolve([newest[name]], by_url, preferred)
                    except NoWheels as failure:
                        messages.append(
                            f"The sandbox gets {pins[name]}, because {newest[name]} cannot be installed from wheels:\n"
                            f"{failure.complaint}\n{_HOW_TO_MAKE_A_WHEEL} To keep the old release, list {pins[name]!r}."
                        )
            report.write_text(json.dumps(messages), encoding="utf-8")

        key = [self._common_key, sorted(pins.values()), sorted(requirements), sorted(constraints)]
        with cached("passed-over.json", key, build) as path:
            return list(json.loads(path.read_text(encoding="utf-8")))

    def modules_of(self, requirements: Sequence[str]) -> list[str]:
        """The top-level modules of the distribution that `requirements` name. Only its own wheel is fetched."""

        def build(report: Path) -> None:
            (folder := report.with_name("installed")).mkdir()
            if pins := self.resolve(requirements, [], {}, alone=True):  # none if a marker rules it out
                self.recipe(pins, []).fill(folder)
            modules = {name.partition(".")[0] for name in os.listdir(folder) if not name.endswith((".pth", ".libs"))}
            report.write_text(json.dumps(sorted(filter(str.isidentifier, modules - {"bin"}))), encoding="utf-8")

        with cached("modules.json", [self._common_key, sorted(requirements)], build) as path:
            return list(json.loads(path.read_text(encoding="utf-8")))

    def recipe(self, pins: Pins, constraints: Sequence[str]) -> Recipe:
        """For a layer of exactly `pins`. uv checks the hashes that `constraints` give."""

        def fill(layer: Path) -> None:
            wanted = _write(layer.with_name("wanted.txt"), [*self._index_options, *pins.values()])
            limits = _write(layer.with_name("limits.txt"), constraints)
            # Copies, because a hard link would change along with any environment that has the same file.
            command = ["install", "--target", str(layer), "--link-mode", "copy", "--no-deps"]
            self._uv_pip([*command, "-r", wanted, "-c", limits], f"fetching {', '.join(pins)}")
            for origin in layer.glob("*.dist-info/direct_url.json"):
                origin.unlink()  # it has a path on the host, or a URL that may be secret

        return Recipe([self._common_key, sorted(pins.values()), sorted(constraints)], fill)

    def _uv_pip(self, arguments: Sequence[str], activity: str) -> None:
        guest = self._guest
        command = ["pip", *arguments, *guest.uv_arguments, "--only-binary", ":all:", "--python", sys.executable]
        complaint = self._commands.uv(
            command, guest.uv_environment, f"{activity} for the guest's Python {guest.python}"
        )
        if complaint is not None:
            raise NoWheels(guest, complaint)


def is_by_url(pin: str) -> bool:
    """Whether it names one file, such as a wheel of the user's, and not a version on an index."""
    return " @ " in pin


def _version(pin: str) -> Version:
    return Version(pin.partition("==")[2])


def _write(path: Path, lines: Iterable[str]) -> str:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return str(path)
