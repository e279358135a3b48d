"""The local backend's settings."""

import os
import sys
from dataclasses import dataclass, field

from sandbox_rlm.backends.base import BackendError, Sandbox, Spec
from sandbox_rlm.backends.local import landlock, sandbox
from sandbox_rlm.backends.local.proof import refusal

_DEFAULT_MEMORY_MB = 4096
_LEAST_MEMORY_MB = 64
_DEFAULT_SCRATCH_MB = 32768
_LEAST_SCRATCH_MB = 8
_MOST_MB = 2**30


@dataclass(kw_only=True, unsafe_hash=True)
class LocalBackend:
    """Runs the host's Python, with its installed packages, confined by the operating system.

    Args:
        memory_mb: The cap on a sandbox's memory, in MiB. By default 4096, or half the machine's memory if that is less.
        scratch_mb: The cap on a sandbox's files, in MiB. By default 32768. The host's disk is never filled either way.
    """

    memory_mb: int | None = None
    scratch_mb: int | None = None  # An older pickle lacks it, and so gets this default from the class.
    name: str = field(default="local", init=False, repr=False)

    def __post_init__(self) -> None:
        _check_size("memory_mb", self.memory_mb, _LEAST_MEMORY_MB)
        _check_size("scratch_mb", self.scratch_mb, _LEAST_SCRATCH_MB)

    async def create(self, spec: Spec) -> Sandbox:
        if spec.template is not None:
            raise BackendError(
                f"The local backend runs this machine's Python and has no template {spec.template!r}. "
                'Leave `template` out, or use backend="docker", backend="e2b" or backend="superserve".'
            )
        try:
            _check_system()
        except OSError as error:
            raise BackendError(refusal(error)) from error
        try:
            usual_mb = _default_memory_mb()
            return await sandbox.start(
                spec, self.memory_mb or usual_mb, self.scratch_mb or _DEFAULT_SCRATCH_MB, usual_mb
            )
        except OSError as error:
            raise BackendError(f"Cannot start the local sandbox: {sandbox.explain(error)}") from error


def _check_size(name: str, size: object, least: int) -> None:
    if size is None:
        return
    if isinstance(size, bool) or not isinstance(size, int):
        raise TypeError(f"{name} must be a whole number of MiB, not {size!r}")
    if not least <= size <= _MOST_MB:
        raise ValueError(f"{name} must be from {least} to {_MOST_MB}, not {size}")


def _check_system() -> None:
    """A kernel without Landlock lacks other things too, which would fail first and hide the cause."""
    if sys.platform == "linux":
        landlock.version()
    elif sys.platform == "win32":
        raise OSError("it needs Linux or macOS, and this is Windows, where it works only inside WSL 2")
    elif sys.platform != "darwin":
        raise OSError(f"it needs Linux or macOS, and this is {sys.platform}")


def _default_memory_mb() -> int:
    installed_mb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
    return min(_DEFAULT_MEMORY_MB, installed_mb // 2)
