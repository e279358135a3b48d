"""What the container backends share: the caps, the guest's variables, and Python started with the engine's `exec`."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from ..base import Receiver, Sandbox, Spec
from . import scripts
from .program import Process, Program

DEFAULT_IMAGE = f"docker.io/library/python:{sys.version_info.major}.{sys.version_info.minor}-slim"
NEEDS_PYTHON = "Set template to an image that has Python 3.10 or later on its PATH as python3."
CHECK_THE_IMAGE = "Check the image's name in template, and that you may pull it."
SCRATCH, SHARED_MEMORY = "/tmp", "/dev/shm"
MOUNTS = "/sandbox-rlm-mounts"


@dataclass(kw_only=True)
class ContainerBackend:
    """The caps on each sandbox. Saved programs hold a pickle of these attributes, so their names must not change.

    Args:
        memory_mb: In MiB. The guest's files are in memory, and count.
        cpus: How many cores' time it may use, or `None` for all.
        processes: How many processes and threads it may have, or `None` for any number.
        scratch_mb: The room for files, in MiB. By default half of `memory_mb`.
    """

    memory_mb: int = 4096
    cpus: float | None = 2
    processes: int | None = 512
    scratch_mb: int | None = None

    def __post_init__(self) -> None:
        _check_number("memory_mb", self.memory_mb, 64, 2**30)
        if self.cpus is not None:
            _check_number("cpus", self.cpus, 0.01, 2**16)
        if self.processes is not None:
            _check_number("processes", self.processes, 32, 2**22)
        if self.scratch_mb is not None:  # any more, and full scratch space would leave no memory to run in
            _check_number("scratch_mb, which is part of memory_mb,", self.scratch_mb, 8, self.memory_mb - 32)

    @property
    def scratch_size_mb(self) -> int:
        return self.scratch_mb or self.memory_mb // 2

    @property
    def shared_memory_size_mb(self) -> int:
        """The size of /dev/shm. Files outlive a worker, so it and the scratch space must leave room for a new one."""
        return (self.memory_mb - self.scratch_size_mb) * 3 // 4


class ContainerSandbox(Sandbox):
    can_reattach = True
    has_own_disk = True

    def __init__(self, backend: ContainerBackend, program: Program, name: str, spec: Spec) -> None:
        self.id = name
        self.image = spec.template or DEFAULT_IMAGE
        self.memory_advice = f"Raise {type(backend).__name__}(memory_mb={backend.memory_mb})."
        self._program = program
        self._process: Process | None = None
        env = {"HOME": f"{SCRATCH}/home", "TMPDIR": SCRATCH, "USER": "sandbox"}
        if backend.cpus:  # numeric libraries would start a thread for each of the machine's cores
            env["OMP_NUM_THREADS"] = str(math.ceil(backend.cpus))
        self._env = {**env, **spec.env}

    async def run(self, arguments: Sequence[str], on_stdout: Receiver, on_stderr: Receiver) -> None:
        await self._disconnect()
        # The variables go over stdin, since a command line shows in `ps` and in the engine's records.
        env = "\0".join(map("=".join, self._env.items())).encode(errors="surrogateescape")
        launch = [*scripts.PYTHON[1:], scripts.source("launch"), str(len(env)), *arguments]
        self._process = await self._program.start([*await self._exec_python(), *launch], on_stdout, on_stderr)
        await self._process.write(env)

    async def send(self, data: bytes) -> None:
        assert self._process
        await self._process.write(data)

    async def wait(self) -> str:
        process = self._process
        assert process
        return f"exit status {self._exit_status(await process.wait(), process.complaint)}"

    async def _disconnect(self) -> None:
        if self._process:
            await self._process.kill()

    async def _exec_python(self) -> list[str]:
        """The program's arguments that start Python in the sandbox, as the guest's user."""
        raise NotImplementedError

    def _exit_status(self, status: int, complaint: str) -> int:
        """Python's exit status, given that of the engine's program. Raise if it was that program that failed."""
        raise NotImplementedError


def check_name(name: str, value: object) -> None:
    if not isinstance(value, str | None):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}.")
    if value is not None and not (value.strip() and value.isprintable()):
        raise ValueError(f"{name} must be a name, not {value!r}.")


def _check_number(name: str, value: object, least: float, most: int) -> None:
    is_whole = isinstance(least, int)
    if isinstance(value, bool) or not isinstance(value, int | float) or (is_whole and not isinstance(value, int)):
        raise TypeError(f"{name} must be a {'whole ' * is_whole}number, not {value!r}.")
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}.")
