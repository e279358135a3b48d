"""What a backend is: a way to get a machine, run Python on it and delete it. It knows nothing of steps or JSON.

`Backend` and `Sandbox` are required. The other protocols are abilities that a backend has if it has their methods.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from types import MappingProxyType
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


class DiskFull(BackendError):
    """An upload found no room. The sandbox is still usable."""


@dataclass(frozen=True)
class VolumeClaim:
    """A value for `mounts` on Kubernetes: a PersistentVolumeClaim in the sandbox's namespace, or a path inside one.

    Nothing in a claim can be hidden, so a credential in it stops the start, unless a pattern in `include` matches it.
    """

    name: str
    sub_path: str = ""
    include: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and isinstance(self.sub_path, str)):
            raise TypeError("A VolumeClaim's name and sub_path must be strings.")
        if not isinstance(self.include, (list, tuple)) or not all(isinstance(each, str) for each in self.include):
            raise TypeError('include must be a list of patterns, such as ["*.env"].')
        object.__setattr__(self, "include", tuple(self.include))
        if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", self.name):
            raise ValueError(f"{self.name!r} is not a claim's name. `kubectl get pvc` lists them.")
        if self.sub_path.startswith("/") or ".." in self.sub_path.split("/"):
            raise ValueError(f"sub_path must be a path inside the volume, such as 'data/2024', not {self.sub_path!r}.")


@dataclass(frozen=True)
class Mount:
    """Something for the guest to read in place. A backend may ignore it, and the guest then gets a copy."""

    name: str
    """Its key in the `mounts` option."""
    source: str | VolumeClaim
    """A string is the real path of a directory or a file on the host."""
    hidden: tuple[str, ...] = ()
    """Paths below `source` whose contents the guest must not get. None is a link, or lies in another."""


@dataclass(frozen=True)
class Spec:
    """The sandbox to make."""

    template: str | None
    network: bool
    env: Mapping[str, str]
    lease: int
    """Seconds after which the provider deletes the sandbox, unless it is renewed."""
    tags: Mapping[str, str]
    idempotency_key: str = ""
    """The same for attempts that may share one sandbox."""
    snapshot: str | None = None
    """What `CanSnapshot.take_snapshot` gave. The sandbox starts as a private copy of that, in place of the template."""
    mounts: tuple[Mount, ...] = ()
    has_packages: bool = False
    """The user's `packages` will follow, and may replace libraries that the machine has."""
    may_borrow_layers: bool = False
    """No snapshot will be taken of it, so its packages need not be on its own disk."""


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
    """It runs the host's own Python on the host's disk, so bytecode is portable and nothing expires."""
    is_nearby: bool = False
    """Bytes reach it faster than they can be compressed. A local sandbox always is."""
    runs_host_bytecode: bool = False
    """Its Python has the host's magic number."""
    must_shut_sockets: bool = False
    """The provider cannot turn the network off, so the guest has to."""
    can_reattach: bool = False
    """A process that detaches itself outlives its connection, and `run` may be called again to reach it."""
    has_own_disk: bool = False
    """No other sandbox sees its temporary directory, so the library's files there need no random name."""
    memory_advice: str = "Use a sandbox with more memory."
    """One sentence that tells the user how to get more."""
    mounted: Mapping[str, str] = MappingProxyType({})
    """By name, the absolute path at which the guest can read, and cannot write, each mount that was not ignored."""
    layer_directory: str | None = None
    """A directory on the host, of this sandbox alone. The guest can read what is put there later, and cannot write.

    If the guest has another path for it than the host, the sandbox gives that as `layers_seen_at`.
    """

    async def run(self, arguments: Sequence[str], on_stdout: Receiver, on_stderr: Receiver) -> None:
        """Start Python with `arguments`, an open stdin and no time limit. Output may be cut anywhere.

        A second call first lets go of the earlier process, whose connection may be dead, without waiting for it.
        """

    async def send(self, data: bytes) -> None:
        """Write to the stdin of the latest process. Calls never overlap, and `data` is UTF-8."""

    async def wait(self) -> str:
        """Wait for the latest process to end, and say how: "exit status 127". Raise if the connection is lost."""

    async def close(self) -> None:
        """Delete the sandbox and release its connections. Called once, possibly without `run`."""


@runtime_checkable
class Backend(Protocol):
    """A source of sandboxes. It holds settings only: threads share it, and saved programs pickle it."""

    name: str

    async def create(self, spec: Spec) -> Sandbox:
        """Make one sandbox, in one attempt."""


@runtime_checkable
class CanUpload(Protocol):
    """A sandbox with a way for files that is faster than stdin."""

    async def upload(self, path: str, data: bytes) -> None:
        """Write a file of at most a few MiB at an absolute path, making its parents.

        Calls may overlap. The guest has a say in the path, so it must never lead outside the sandbox.
        """


@runtime_checkable
class CanRenew(Protocol):
    """A sandbox that ends by itself when its lease runs out."""

    async def renew(self, seconds: int) -> None:
        """Make the sandbox live for `seconds` from now. Raise `SandboxGone` if it is too late."""


@runtime_checkable
class CanList(Protocol):
    """A backend whose sandboxes can outlive the host.

    These methods are synchronous because they also run at exit, when asyncio can no longer resolve host names.
    """

    def list(self, tags: Mapping[str, str]) -> Sequence[Listing]:
        """Every sandbox that carries all of `tags`."""

    def delete(self, sandbox_id: str) -> None:
        """Delete a sandbox. One that is already gone is no error."""


@runtime_checkable
class CanSnapshot(Protocol):
    """A backend that can save a sandbox's files, for others to start from. Synchronous, like `CanList`."""

    def take_snapshot(self, sandbox_id: str, name: str, read_only: Sequence[str], timeout: float) -> str:
        """Save the sandbox under `name`, and give an id for `Spec.snapshot`. A repeat must not make a second one.

        A copy has the same files at the same paths. It need not be able to change the directories in `read_only`.
        """

    def list_snapshots(self) -> Sequence[str]:
        """The names that `delete_snapshot` would find. It may include other people's."""

    def delete_snapshot(self, name: str) -> None:
        """Delete all that `take_snapshot` made, even if it failed. Finding nothing is no error."""
