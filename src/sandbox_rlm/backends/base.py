"""What a backend is: a way to get a machine and run one Python process on it. It knows nothing of steps or JSON."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol, runtime_checkable

Receiver = Callable[[bytes], None]


class BackendError(Exception):
    """Trying again will not help. The message names the cause and the fix, and holds no credentials."""


class TryAgain(BackendError):
    """A passing fault, such as a 5xx answer or a lost connection. The request may have taken effect."""


class Throttled(TryAgain):
    """A rate limit or a quota turned the request away, so it had no effect."""


class SandboxGone(BackendError):
    """The sandbox no longer exists."""


@dataclass(frozen=True)
class Spec:
    """The sandbox to make."""

    template: str | None
    network: bool
    env: Mapping[str, str]
    lease: int
    """Seconds after which the provider deletes the sandbox, unless it is renewed."""
    tags: Mapping[str, str]


@dataclass(frozen=True)
class Listing:
    """A sandbox that exists at the provider."""

    id: str
    tags: Mapping[str, str]
    created: datetime


class Sandbox(Protocol):
    """One machine. Every method is called on the same event loop, and must not block it."""

    id: str
    is_local: bool = False
    """It runs the host's own Python on the host's disk, so bytecode is portable and compression is wasted."""
    must_shut_sockets: bool = False
    """The provider cannot turn the network off, so the worker has to."""

    async def run(self, arguments: Sequence[str], on_stdout: Receiver, on_stderr: Receiver) -> None:
        """Start Python with `arguments`, an open stdin and no time limit. Output may be cut anywhere."""

    async def send(self, data: bytes) -> None:
        """Write to the process's stdin. Calls never overlap."""

    async def wait(self) -> str:
        """Wait for the process to end, and say how it did: "exit status 127". Raise if the connection is lost."""

    async def upload(self, path: str, data: bytes) -> None:
        """Write a file of at most a few MiB at an absolute path, making its parents.

        Calls may overlap. The guest has a say in the path, so it must never lead outside the sandbox.
        """

    async def renew(self, seconds: int) -> None:
        """Make the sandbox live for `seconds` from now. Raise `SandboxGone` if it is too late."""

    async def close(self) -> None:
        """Delete the sandbox and release its connections. Called once, possibly without `run`."""


@runtime_checkable
class Backend(Protocol):
    """A source of sandboxes. It holds settings only: threads share it, and saved programs pickle it."""

    name: str

    async def create(self, spec: Spec) -> Sandbox:
        """Make one sandbox, in one attempt."""

    # These two are synchronous because they also run at exit, when asyncio can no longer resolve host names.

    def list(self, tags: Mapping[str, str]) -> Sequence[Listing]:
        """Every sandbox that carries all of `tags`."""

    def delete(self, sandbox_id: str) -> None:
        """Delete a sandbox. One that is already gone is no error."""
