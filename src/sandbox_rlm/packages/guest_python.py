"""A guest's Python as the guest describes it: which wheels fit it, and which requirements it already meets."""

import contextlib
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

import pydantic
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from ..protocol.stream import ProtocolError

_MANYLINUX = (17, 28, *range(31, 41))  # the glibc 2.x versions that uv has a name for


class GuestPython(pydantic.BaseModel):
    """Each field is checked strictly, since model code can forge a description and parts go on uv's command line."""

    python: Annotated[str, pydantic.Field(pattern=r"^3\.\d{1,2}\.\d{1,3}$")]
    system: Literal["linux", "darwin"]
    machine: Annotated[str, pydantic.Field(pattern=r"^[a-z][a-z0-9_]{1,15}$")]
    glibc: Annotated[str, pydantic.Field(pattern=r"^(2\.\d{1,3}[.\d]*)?$")]
    macos: Annotated[str, pydantic.Field(pattern=r"^(\d{1,3}(\.\d{1,3}){0,2})?$")] = ""
    distributions: dict[str, tuple[str, list[str]]]  # by name: the version, and what it requires
    imported: list[str] = []  # the names of the distributions that running code has imported
    looked_for: list[str] = []  # the top-level modules that code has tried to import, and that are not loaded
    layers: list[str] = []  # the names of those that it has installed

    @classmethod
    def read(cls, description: Any) -> Self:
        try:
            return cls.model_validate(description)
        except pydantic.ValidationError:
            raise ProtocolError("a malformed description of its Python") from None

    @property
    def uv_arguments(self) -> list[str]:
        return ["--python-version", self.python, "--python-platform", self.uv_platform]

    @property
    def uv_platform(self) -> str:
        machine = self.machine.replace("arm64", "aarch64")
        if self.system == "darwin":
            return f"{machine}-apple-darwin"
        if self.glibc:
            minor = int(self.glibc.split(".")[1])
            return f"{machine}-manylinux_2_{max((known for known in _MANYLINUX if known <= minor), default=17)}"
        return f"{machine}-unknown-linux-musl"

    @property
    def uv_environment(self) -> dict[str, str]:
        # Left alone, uv assumes macOS 13. A Python built for macOS 10 is told "10.16" by every later system.
        if self.macos in ("", "10.16"):
            return {}
        return {"MACOSX_DEPLOYMENT_TARGET": ".".join([*self.macos.split("."), "0"][:2])}

    @property
    def pins(self) -> dict[str, str]:
        return pins_of((name, version) for name, (version, _) in self.distributions.items())

    def version_of(self, name: str) -> str | None:
        return self.distributions.get(canonicalize_name(name), (None,))[0]

    def satisfies(self, requirements: Iterable[str]) -> bool:
        return self.providers_of(requirements) is not None

    def providers_of(self, requirements: Iterable[str]) -> list[str] | None:
        """The distributions that meet `requirements`, and all that they require in turn. None if one is missing."""
        pending = [(text, "") for text in requirements]
        seen = set()
        with contextlib.suppress(ValueError):  # metadata that cannot be parsed
            while pending:
                text, extra = pending.pop()
                if not extra and re.search(r"""; *extra == ['"][\w.-]+['"]$""", text):
                    continue  # most requirements are for an extra, and parsing them all is slow
                wanted = Requirement(text)
                if wanted.marker and not wanted.marker.evaluate(self._markers | {"extra": extra}):
                    continue
                name = canonicalize_name(wanted.name)
                version, requires = self.distributions.get(name, (None, []))
                if version is None or wanted.url:
                    return None
                if wanted.specifier and not wanted.specifier.contains(version, prereleases=True):
                    return None
                for extra in {"", *wanted.extras}:
                    if (name, extra) not in seen:
                        seen.add((name, extra))
                        pending += [(text, extra) for text in requires]
            return sorted({name for name, _ in seen})
        return None

    @property
    def _markers(self) -> dict[str, str]:
        return {
            "python_version": self.python.rpartition(".")[0],
            "python_full_version": self.python,
            "implementation_version": self.python,
            "os_name": "posix",
            "sys_platform": self.system,
            "platform_system": self.system.title(),
            "platform_machine": self.machine,
        }


def pins_of(versions: Iterable[tuple[str, str]]) -> dict[str, str]:
    """`name==version` by name. uv rejects a whole file for one bad line, so the likes of `1.1build1` are left out."""
    pins: dict[str, str] = {}
    for name, version in versions:
        with contextlib.suppress(ValueError):
            name = canonicalize_name(name.strip(), validate=True)
            pins[name] = f"{name}=={Version(version)}"
    return pins
