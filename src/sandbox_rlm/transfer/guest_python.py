"""A guest's Python as the guest describes it: which wheels fit it, and which requirements it already meets."""

import contextlib
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

import pydantic
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..protocol.lines import ProtocolError

_MANYLINUX = (17, 28, *range(31, 41))  # the glibc 2.x versions that uv has a name for


class GuestPython(pydantic.BaseModel):
    """The patterns matter: model code can forge a description, and parts of it go on uv's command line."""

    python: Annotated[str, pydantic.Field(pattern=r"^3\.\d{1,2}\.\d{1,3}$")]
    system: Literal["linux", "darwin"]
    machine: Annotated[str, pydantic.Field(pattern=r"^[a-z][a-z0-9_]{1,15}$")]
    glibc: Annotated[str, pydantic.Field(pattern=r"^(2\.\d{1,3}[.\d]*)?$")]
    distributions: dict[str, tuple[str, list[str]]]

    @classmethod
    def read(cls, description: Any) -> Self:
        try:
            return cls.model_validate(description)
        except pydantic.ValidationError:
            raise ProtocolError("a malformed description of its Python") from None

    @property
    def uv_arguments(self) -> list[str]:
        machine = self.machine.replace("arm64", "aarch64")
        if self.system == "darwin":
            platform = f"{machine}-apple-darwin"
        elif self.glibc:
            minor = int(self.glibc.split(".")[1])
            platform = f"{machine}-manylinux_2_{max((known for known in _MANYLINUX if known <= minor), default=17)}"
        else:
            platform = f"{machine}-unknown-linux-musl"
        return ["--python-version", self.python, "--python-platform", platform]

    def version_of(self, name: str) -> str | None:
        return self.distributions.get(canonicalize_name(name), (None,))[0]

    def satisfies(self, requirements: Iterable[str]) -> bool:
        """Whether it has all of `requirements`, and all that they require in turn."""
        pending = [(text, "") for text in requirements]
        seen = set()
        with contextlib.suppress(ValueError):  # metadata that cannot be parsed
            while pending:
                text, extra = pending.pop()
                wanted = Requirement(text)
                if wanted.marker and not wanted.marker.evaluate(self._markers | {"extra": extra}):
                    continue
                name = canonicalize_name(wanted.name)
                version, requires = self.distributions.get(name, (None, []))
                if version is None or wanted.url or not wanted.specifier.contains(version, prereleases=True):
                    return False
                for extra in {"", *wanted.extras}:
                    if (name, extra) not in seen:
                        seen.add((name, extra))
                        pending += [(text, extra) for text in requires]
            return True
        return False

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
