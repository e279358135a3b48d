"""Where sandboxes come from. Importing this imports no provider's SDK."""

import functools
import os
from collections.abc import Callable

from ..telemetry import logger
from .base import (
    Backend,
    BackendError,
    DiskFull,
    Listing,
    Mount,
    Receiver,
    Sandbox,
    SandboxGone,
    Spec,
    Throttled,
    TryAgain,
    VolumeClaim,
)
from .containers import DockerBackend, KubernetesBackend, PodmanBackend
from .e2b import E2BBackend
from .local import LocalBackend
from .superserve import SuperserveBackend

__all__ = [
    "Backend",
    "BackendError",
    "DiskFull",
    "DockerBackend",
    "E2BBackend",
    "KubernetesBackend",
    "Listing",
    "LocalBackend",
    "Mount",
    "PodmanBackend",
    "Receiver",
    "Sandbox",
    "SandboxGone",
    "Spec",
    "SuperserveBackend",
    "Throttled",
    "TryAgain",
    "VolumeClaim",
]

BY_NAME: dict[str, Callable[[], Backend]] = {
    "local": LocalBackend,
    "docker": DockerBackend,
    "podman": PodmanBackend,
    "kubernetes": KubernetesBackend,
    "e2b": E2BBackend,
    "superserve": SuperserveBackend,
}
_CHOICE = "SANDBOX_RLM_BACKEND"


def name_of(choice: str | Backend | None) -> str:
    if choice is None:
        return os.environ.get(_CHOICE, "").strip().lower() or "local"
    return choice if isinstance(choice, str) else choice.name


def resolve(choice: str | Backend | None) -> Backend:
    if choice is not None and not isinstance(choice, str):
        return choice
    name = name_of(choice)
    if name not in BY_NAME:
        raise ValueError(f"{_CHOICE} is {name!r}. Set it to one of {', '.join(BY_NAME)}.")
    if choice is None and not os.environ.get(_CHOICE):
        for cloud in (E2BBackend, SuperserveBackend):
            if os.environ.get(cloud.key_variable):
                _mention_unused_key(cloud.key_variable, cloud.name)
    return BY_NAME[name]()


def check_fit(choice: str | Backend | None, template: str | None, network: bool) -> None:
    """Refuse options that the backend could only ignore."""
    if template is not None and choice is not None and name_of(choice) == "local":
        raise ValueError(f"The local backend has no templates. Remove template={template!r}, or use another backend.")
    if getattr(choice, "allow_out", None) is not None and not network:
        raise ValueError("allow_out narrows a network that is on. Set network=True as well.")
    if template is not None and getattr(choice, "snapshot", None):
        raise ValueError("A snapshot takes the place of a template. Set only one of them.")


@functools.cache
def _mention_unused_key(variable: str, name: str) -> None:
    logger.warning(
        "%s is set, but code runs on the local backend. To use %s, set %s=%s.", variable, name, _CHOICE, name
    )
