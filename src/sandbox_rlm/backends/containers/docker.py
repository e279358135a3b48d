"""Docker and Podman, whose command lines are nearly the same.

`run` starts a watchdog as process 1, and stays attached to it for leases and uploads. The watchdog has another user
than the guest, which therefore can neither stop it nor renew. The guest comes in through `exec`.

Mounts are read-only binds, and so is a directory of the container's own, into which the cache lends packages. An engine
on another machine, or outside the container that the host runs in, would bind its own files of the same name, or make
an empty directory. So the host puts a file in that new directory, as proof, and the watchdog looks for it. If it is
missing, or the engine refuses a bind, the guest gets copies of the mounts and uploads of the packages.
"""

import asyncio
import concurrent.futures
import contextlib
import csv
import importlib.util
import io
import json
import os
import re
import shutil
import sys
import tempfile
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import ClassVar

from ...cache import BYTECODE_VARIABLE, kept_while_alive, new_layer_directory, take_back
from ...telemetry import logger
from ..base import BackendError, DiskFull, Listing, Mount, Sandbox, Spec, Throttled, TryAgain
from . import bytecode, images, scripts
from .base import (
    CHECK_THE_IMAGE,
    MOUNTS,
    NEEDS_PYTHON,
    SCRATCH,
    SHARED_MEMORY,
    ContainerBackend,
    ContainerSandbox,
    check_name,
)
from .program import Diagnosis, Program
from .watchdog import Watchdog

_GUEST_USER, _WATCHDOG_USER = "65534:65534", "65533:65534"
_CPU_PERIOD = 100_000
_GONE = "no such (container|object)|no container with|already in progress"
_QUIET_PULL_SECONDS = 2
_MOST_HIDDEN = 200  # each is a bind of its own, and an argument
_LAYERS, _PROOF = "/sandbox-rlm-layers", ".proof"
_REMOTE_RUNTIME = (
    "Podman's remote client, which macOS and Windows use, cannot choose a runtime. "
    "Leave `runtime` out, and set it in containers.conf on the machine that runs the containers."
)


class _ImageMissing(BackendError):
    pass


class _BindFailed(BackendError):
    pass


_refuse_binds: set[str] = set()  # engines that need not be offered layers again, which would cost each start an attempt


_DIAGNOSES: Sequence[Diagnosis] = [
    *images.DIAGNOSES,
    ("no such image|image not known", _ImageMissing, ""),
    ("executable file.* not found|error finding executable", BackendError, NEEDS_PYTHON),
    ("permission denied while trying to connect", BackendError, "Get access to its socket, or use rootless Podman."),
    ("(cannot|unable to|failed to|error during) connect", BackendError, "Start the engine, or point to one that runs."),
    ("(unknown|invalid) runtime|runtime .* not found", BackendError, "Install that runtime, or leave `runtime` out."),
    ("unknown flag: --runtime", BackendError, _REMOTE_RUNTIME),
    ("controller .* not available", BackendError, "Delegate that cgroup controller to your user, or drop its cap."),
    ("invalid reference format", BackendError, CHECK_THE_IMAGE),
    ("authorization denied", BackendError, "Ask the engine's administrator to allow it."),
]


@dataclass(kw_only=True)
class _EngineBackend(ContainerBackend):
    runtime: str | None = None

    name = ""
    _own_options: ClassVar[Sequence[str]]
    _remove: ClassVar[Sequence[str]]

    def __post_init__(self) -> None:
        super().__post_init__()
        check_name("runtime", self.runtime)

    async def create(self, spec: Spec) -> Sandbox:
        container = _Container(self, self._program, f"sandbox-rlm-{uuid.uuid4().hex[:16]}", spec)
        try:
            # Windows has no lock that would tell a live container's layers from those that a killed host left.
            lends = spec.may_borrow_layers and sys.platform != "win32" and self.name not in _refuse_binds
            try:
                await self._start(container, spec, container.bind(spec.mounts, lends))
            except _BindFailed as error:
                had_mounts = bool(container.mounted)
                container.unbind()
                await self._start(container, spec, [])
                logger.info("The engine does not see the host's disk. %s", error)
                if not had_mounts:
                    _refuse_binds.add(self.name)
        except BaseException:
            container.unbind()
            raise
        return container

    async def _start(self, container: "_Container", spec: Spec, binds: Sequence[str]) -> None:
        options = [f"--name={container.id}", *self._options(spec), *binds]
        command = ["run", *options, "--", spec.snapshot or container.image]
        try:
            await container.start(command, spec.lease)
        except _ImageMissing:
            if spec.snapshot:
                raise BackendError(f"The image that prepare() made, {spec.snapshot}, has been deleted.") from None
            await _pull(self._program, container.image)
            await container.start(command, spec.lease)
        await container.borrow_bytecode(self._options(replace(spec, network=False, tags={})))

    def _options(self, spec: Spec) -> list[str]:
        options = [
            *("--rm", "--interactive", "--sig-proxy=false", "--pull=never", "--no-healthcheck", "--log-driver=none"),
            *(f"--entrypoint={scripts.PYTHON[0]}", "--init=false", "--workdir=/", f"--user={_WATCHDOG_USER}"),
            *("--cap-drop=ALL", "--security-opt=no-new-privileges", "--read-only"),
            f"--tmpfs={SCRATCH}:rw,exec,nosuid,nodev,mode=1777,size={self.scratch_size_mb}m",
            # Not --shm-size: Podman 5 would still mount it read-only.
            f"--tmpfs={SHARED_MEMORY}:rw,noexec,nosuid,nodev,mode=1777,size={self.shared_memory_size_mb}m",
            *(f"--memory={self.memory_mb}m", f"--memory-swap={self.memory_mb}m"),
            f"--pids-limit={self.processes or -1}",
            *(f"--label={name}={value}" for name, value in spec.tags.items()),
            *self._own_options,
        ]
        if self.cpus:  # Docker refuses a --cpus that is more than the machine has
            options += [f"--cpu-period={_CPU_PERIOD}", f"--cpu-quota={round(self.cpus * _CPU_PERIOD)}"]
        if self.runtime:
            options.append(f"--runtime={self.runtime}")
        if not spec.network:
            options.append("--network=none")
        return options

    def list(self, tags: Mapping[str, str]) -> Sequence[Listing]:
        filters = [f"--filter=label={name}={value}" for name, value in tags.items()]
        if not (ids := self._program.ask_blocking("ps", "--all", "--quiet", *filters).split()):
            return []
        found = json.loads(self._program.ask_blocking("container", "inspect", *ids, harmless=_GONE) or "[]")
        return [
            Listing(each["Name"].lstrip("/"), each["Config"]["Labels"] or {}, datetime.fromisoformat(each["Created"]))
            for each in found
        ]

    def delete(self, sandbox_id: str) -> None:
        self._program.ask_blocking(*self._remove, "--", sandbox_id, harmless=_GONE)

    def take_snapshot(self, sandbox_id: str, name: str, read_only: Sequence[str], timeout: float) -> str:
        try:
            return images.make(self._program, sandbox_id, _GUEST_USER, name, read_only, self._own_options, timeout)
        finally:
            self.delete(name)

    def list_snapshots(self) -> Sequence[str]:
        return images.names(self._program)

    def delete_snapshot(self, name: str) -> None:
        self.delete(name)
        images.delete(self._program, name)

    @property
    def _program(self) -> Program:
        return Program(self.name, _DIAGNOSES)


class DockerBackend(_EngineBackend):
    """A container for each sandbox. `runtime` names one that the daemon knows, such as "runsc" for gVisor."""

    name = "docker"
    # The client would copy in the proxies of its own configuration, passwords and all.
    _own_options = tuple(
        f"--env={spell(f'{kind}_proxy')}="
        for kind in ("http", "https", "ftp", "all", "no")
        for spell in (str.lower, str.upper)
    )
    _remove = ("rm", "--force", "--volumes")


class PodmanBackend(_EngineBackend):
    """A container for each sandbox. `runtime` is the name or path of an OCI runtime."""

    name = "podman"
    _own_options = ("--http-proxy=false", "--read-only-tmpfs=false", "--image-volume=ignore")
    _remove = ("rm", "--force", "--volumes", "--time=0")


class _Container(ContainerSandbox):
    is_nearby = True
    layers_seen_at = _LAYERS
    why_sockets_open = "Sockets open in a container, which has no interface but its own loopback."
    _on_host: Path | None = None  # an empty file and directory, to cover what is hidden, and the layers

    def bind(self, mounts: Sequence[Mount], lends: bool) -> list[str]:
        """Gives the options for `run`."""
        has_mounts = any(isinstance(mount.source, str) for mount in mounts)
        # The cache is in the home directory, which an engine in a virtual machine is the most likely to share.
        in_cache = new_layer_directory(self.id) if lends or has_mounts else None
        if not (in_cache or has_mounts):
            return []
        self._held = contextlib.ExitStack()
        self._on_host = self._held.enter_context(_laid_out(Path(in_cache or tempfile.mkdtemp(prefix="sandbox-rlm-"))))
        options, mounted = [_bind(self._on_host / "layers", _LAYERS)], {}
        for number, mount in enumerate(mounts):
            if isinstance(mount.source, str):
                # It keeps its name, since programs go by a file's suffix.
                target = mounted[mount.name] = f"{MOUNTS}/{number}/{os.path.basename(mount.source)}"
                options += _binds_for(mount, mount.source, target, self._on_host)
        self.mounted = mounted
        self.layer_directory = str(self._on_host / "layers") if lends and in_cache else None
        return options

    def unbind(self) -> None:
        if self._on_host:
            self._held.close()
        self._on_host, self.layer_directory, self.mounted = None, None, {}

    async def start(self, command: Sequence[str], lease: int) -> None:
        self._watchdog = Watchdog()
        try:
            greeting = await self._watchdog.start(self._program, command, lease, f"{_LAYERS}/{_PROOF}")
        except BackendError as error:
            # Engines and their policies refuse a bind in many words. Any other fault shows again without the binds.
            if self._on_host and not isinstance(error, (_ImageMissing, TryAgain)):
                raise _BindFailed(str(error)) from None
            raise
        magic_number, _, rest = greeting.partition(" ")
        proof, _, standard_library = rest.partition(" ")
        if proof == "missing" and self._on_host:
            await self._watchdog.stop()
            raise _BindFailed("It bound an empty directory in place of the host's.")
        self.runs_host_bytecode = magic_number == importlib.util.MAGIC_NUMBER.hex()
        # Another Python could keep no bytecode in a lent layer, so each of its processes would compile it again.
        if proof != "usable" or not self.runs_host_bytecode:
            self.layer_directory = None
        self._uncompiled = standard_library if proof == "usable" and standard_library != "compiled" else None

    async def borrow_bytecode(self, options: Sequence[str]) -> None:
        """`options` are for another container of its image, which may be needed to compile it."""
        if self._on_host and self._uncompiled:
            run, image = ["run", *options, "--", self.image], (self.image, self._uncompiled)
            if name := await asyncio.to_thread(bytecode.lend, self._program, run, image, self._on_host / "layers"):
                self._env[BYTECODE_VARIABLE] = f"{_LAYERS}/{name}"

    async def upload(self, path: str, data: bytes) -> None:
        """The watchdog's stdin takes bytes as they are, at half the cost of the guest's stream of text."""
        if failure := await self._watchdog.ask(f"file {len(data)} {path.encode(errors='replace').hex()}", data):
            raise DiskFull(f"{failure} in {SCRATCH}, whose size is scratch_mb.")

    async def renew(self, seconds: int) -> None:
        await self._watchdog.ask(f"lease {seconds}")

    async def close(self) -> None:
        try:
            await self._watchdog.stop()
        finally:
            self.unbind()
            await self._disconnect()

    async def _exec_python(self) -> list[str]:
        return ["exec", "--interactive", f"--user={_GUEST_USER}", self.id, scripts.PYTHON[0]]

    def _exit_status(self, status: int, complaint: str) -> int:
        return status


@contextlib.contextmanager
def _laid_out(top: Path) -> Iterator[Path]:
    """The parts are open to all, since the guest is another user. `top` itself keeps the host's other users out."""
    try:
        for folder in (top / "directory", top / "layers"):
            folder.mkdir()
            folder.chmod(0o755)
        for file, mode in ((top / "file", 0o644), (top / "layers" / _PROOF, 0o755)):
            file.touch()
            file.chmod(mode)
        with kept_while_alive(top):
            yield top
    finally:
        take_back(top / "layers")
        shutil.rmtree(top, ignore_errors=True)


def _binds_for(mount: Mount, source: str, target: str, blanks: Path) -> Iterator[str]:
    if len(mount.hidden) > _MOST_HIDDEN:
        raise BackendError(
            f"mounts[{mount.name!r}] has {len(mount.hidden):,} things to hide, such as {mount.hidden[0]!r}, and a "
            f"container can hide {_MOST_HIDDEN}. Mount a directory that has fewer, exclude the folders that hold "
            "them with Directory(path, exclude=[...]), or send a copy with files=."
        )
    yield _bind(source, target)
    # Before Docker 25, a file system that is mounted inside a read-only bind stays writable.
    for name in _mount_points_in(source):
        if not f"{name}/".startswith(tuple(f"{hidden}/" for hidden in mount.hidden)):
            yield _bind(f"{source}/{name}", f"{target}/{name}")
    for name in mount.hidden:
        if (path := Path(source, name)).exists():  # it may have been deleted since the host looked
            yield _bind(blanks / ("directory" if path.is_dir() else "file"), f"{target}/{name}")


def _bind(source: str | Path, target: str) -> str:
    """Both engines read the option as a line of CSV, in which a path can hold any character."""
    line = io.StringIO()
    csv.writer(line).writerow(["type=bind", f"source={source}", f"target={target}", "readonly"])
    return "--mount=" + line.getvalue().removesuffix("\r\n")


def _mount_points_in(directory: str) -> list[str]:
    """By name below it. Only Linux has this list; elsewhere the engine sees the directory as one file system."""
    try:
        lines = Path("/proc/self/mounts").read_bytes().splitlines()
    except OSError:
        return []
    escaped = (line.split(b" ")[1] for line in lines)
    points = {os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), each)) for each in escaped}
    inside = [point for point in points if point.startswith(f"{directory}/") and os.path.exists(point)]
    return sorted(point.removeprefix(f"{directory}/") for point in inside)


# By process, engine and image. A forked child has none of the threads that would finish its parent's pulls.
_pulls: dict[tuple[int, str, str], concurrent.futures.Future[None]] = {}


async def _pull(program: Program, image: str) -> None:
    """All starts share one pull, which has a thread of its own. So a start that gives up does not end the pull."""

    def pull(outcome: concurrent.futures.Future[None]) -> None:
        try:
            program.ask_blocking("pull", "--quiet", "--", image, timeout=None)
            outcome.set_result(None)
        except BackendError as error:
            outcome.set_exception(BackendError(f"Could not pull {image}. {error} {CHECK_THE_IMAGE}"))

    key, new = (os.getpid(), program.name, image), concurrent.futures.Future[None]()
    if (outcome := _pulls.setdefault(key, new)) is new:
        threading.Thread(target=pull, args=[outcome], name="sandbox-rlm-pull", daemon=True).start()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_QUIET_PULL_SECONDS):
            while not outcome.done():
                await asyncio.sleep(0.05)
    if not outcome.done():
        raise Throttled(f"{program.name} is pulling the image {image}.")
    _pulls.pop(key, None)
    outcome.result()
