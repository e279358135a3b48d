"""Docker and Podman, whose command lines are nearly the same.

`run` starts a watchdog as process 1, and stays attached to it to renew the lease. The watchdog has another user than
the guest, which therefore can neither stop it nor renew. The guest comes in through `exec`.
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import json
import re
import threading
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import ClassVar

from ...log import logger
from ..base import BackendError, Listing, Sandbox, SandboxGone, Spec, Throttled, TryAgain
from . import scripts
from .base import CHECK_THE_IMAGE, NEEDS_PYTHON, SCRATCH, ContainerBackend, ContainerSandbox, check_name
from .program import PATIENCE, Diagnosis, Process, Program, ignore

_GUEST_USER, _WATCHDOG_USER = "65534:65534", "65533:65533"
_CPU_PERIOD = 100_000
_GONE = "no such (container|object)|no container with|already in progress"
_QUIET_PULL_SECONDS = 2


class _ImageMissing(BackendError):
    pass


_DIAGNOSES: Sequence[Diagnosis] = [
    ("no such image|image not known", _ImageMissing, ""),
    ("executable file.* not found|error finding executable", BackendError, NEEDS_PYTHON),
    ("permission denied while trying to connect", BackendError, "Get access to its socket, or use rootless Podman."),
    ("(cannot|unable to|failed to|error during) connect", BackendError, "Start the engine, or point to one that runs."),
    ("(unknown|invalid) runtime|runtime .* not found", BackendError, "Install that runtime, or leave `runtime` out."),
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
        command = ["run", f"--name={container.id}", *self._options(spec), "--", container.image]
        try:
            await container.start(command, spec.lease)
        except _ImageMissing:
            await _pull(self._program, container.image)
            await container.start(command, spec.lease)
        return container

    def _options(self, spec: Spec) -> list[str]:
        options = [
            *("--rm", "--interactive", "--sig-proxy=false", "--pull=never", "--no-healthcheck", "--log-driver=none"),
            *(f"--entrypoint={scripts.PYTHON[0]}", "--init=false", "--workdir=/", f"--user={_WATCHDOG_USER}"),
            *("--cap-drop=ALL", "--security-opt=no-new-privileges", "--read-only"),
            f"--tmpfs={SCRATCH}:rw,exec,nosuid,nodev,mode=1777,size={self.scratch_size_mb}m",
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
    why_sockets_open = "Sockets open in a container, which has no interface but its own loopback."
    _watchdog: Process

    async def start(self, command: Sequence[str], lease: int) -> None:
        self._granted = asyncio.Event()
        watchdog = [*scripts.PYTHON[1:], scripts.source("watchdog"), str(lease)]
        self._watchdog = await self._program.start([*command, *watchdog], lambda _: self._granted.set(), ignore)
        try:
            if not await self._is_granted():
                raise self._program.error(self._watchdog.complaint)
        except BaseException:
            await self._watchdog.kill()
            raise
        if warning := self._watchdog.complaint:
            _warn_once(self._program.name, warning)

    async def renew(self, seconds: int) -> None:
        self._granted.clear()
        await self._watchdog.write(b"%d\n" % seconds)
        if not await self._is_granted():
            last_words = self._watchdog.complaint.rpartition("\n")[2]
            raise SandboxGone(f"The container ended (exit status {await self._watchdog.wait()}). {last_words}".strip())

    async def close(self) -> None:
        try:
            self._watchdog.close_stdin()
            await self._disconnect()
            if await self._watchdog.wait():  # it exits with 0 once the container is removed
                raise TryAgain(f"{self._program.name} did not see the container end. {self._watchdog.complaint}")
        finally:
            await self._watchdog.kill()

    async def _is_granted(self) -> bool:
        """Wait until the watchdog answers or ends."""
        outcomes = [asyncio.ensure_future(each) for each in (self._granted.wait(), self._watchdog.wait())]
        try:
            done, _ = await asyncio.wait(outcomes, timeout=PATIENCE, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for outcome in outcomes:
                outcome.cancel()
        if not done:
            raise self._program.silence()
        return self._granted.is_set()

    async def _exec_python(self) -> list[str]:
        return ["exec", "--interactive", f"--user={_GUEST_USER}", self.id, scripts.PYTHON[0]]

    def _exit_status(self, status: int, complaint: str) -> int:
        return status


@functools.cache
def _warn_once(engine: str, warning: str) -> None:
    if re.search("limit|cgroup|discard|ignor", warning, re.IGNORECASE):
        logger.warning("%s does not enforce every cap on a sandbox. It says: %s", engine, warning)
    else:
        logger.warning("%s says: %s", engine, warning)


_pulls: dict[tuple[str, str], concurrent.futures.Future[None]] = {}
_pulls_lock = threading.Lock()


async def _pull(program: Program, image: str) -> None:
    """All starts share one pull. A slow one goes on by itself, so that each can time out or be cancelled."""

    def pull(outcome: concurrent.futures.Future[None]) -> None:
        try:
            program.ask_blocking("pull", "--quiet", "--", image, timeout=None)
            outcome.set_result(None)
        except BackendError as error:
            outcome.set_exception(BackendError(f"Could not pull {image}. {error} {CHECK_THE_IMAGE}"))

    key = program.name, image
    with _pulls_lock:
        if not (outcome := _pulls.get(key)):
            outcome = _pulls[key] = concurrent.futures.Future()
            threading.Thread(target=pull, args=[outcome], name="sandbox-rlm-pull", daemon=True).start()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_QUIET_PULL_SECONDS):
            while not outcome.done():
                await asyncio.sleep(0.05)
    if not outcome.done():
        raise Throttled(f"{program.name} is pulling the image {image}.")
    _pulls.pop(key, None)
    outcome.result()
