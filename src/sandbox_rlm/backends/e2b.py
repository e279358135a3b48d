"""E2B, through its SDK.

Theory of operation. Each connection is one command, with two long HTTP requests: one streams its output, and the other
its input. When either drops, E2B keeps the command running and throws its output away. So `run` starts a new command
each time, and then kills the earlier ones.
"""

import asyncio
import contextlib
import os
import shlex
import sys
import uuid
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .base import BackendError, DiskFull, Listing, Receiver, Sandbox, SandboxGone, Spec, Throttled, TryAgain
from .cloud import EVERYWHERE, CloudBackend, cancel

if TYPE_CHECKING:
    import e2b

_MAX_QUEUED_BYTES = 2**20
_EXIT_REPORT_SECONDS = 2
_UPLOAD_SECONDS = 30
_SLOWEST_BYTES_PER_SECOND = 10_000

_forked_after_use = False


def _note_fork() -> None:
    """The SDK's connections run on native threads. Once those have started, a forked child waits for them in vain."""
    global _forked_after_use
    clients = [sys.modules.get(f"e2b.api.client_{kind}") for kind in ("async", "sync")]
    _forked_after_use = any(getattr(client, "_transports", None) for client in clients)


if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(after_in_child=_note_fork)


class E2BBackend(CloudBackend):
    """`cpu_count` and `memory_mb` need a template built to allow them. `allow_out` needs `network=True`."""

    name = "e2b"
    key_variable = "E2B_API_KEY"
    tested_sdk_version = "2.68.0"

    def __init__(
        self,
        *,
        api_key: str | None = None,
        cpu_count: int | None = None,
        memory_mb: int | None = None,
        allow_out: Sequence[str] | None = None,
    ) -> None:
        super().__init__(api_key, allow_out)
        for name, value in (("cpu_count", cpu_count), ("memory_mb", memory_mb)):
            if value is not None and (type(value) is not int or value < 1):
                raise ValueError(f"{name} must be a positive whole number, not {value!r}.")
        self.cpu_count = cpu_count
        self.memory_mb = memory_mb

    async def create(self, spec: Spec) -> Sandbox:
        network: dict[str, Any] = {"allow_public_traffic": False}  # inbound ports are public unless closed
        if self.allow_out:
            network |= {"allow_out": self.allow_out, "deny_out": [EVERYWHERE]}
        with self.translating():
            sandbox = await self._sdk().AsyncSandbox.create(
                template=spec.snapshot or spec.template or "base",
                timeout=spec.lease,
                metadata=dict(spec.tags),
                envs=dict(spec.env),
                allow_internet_access=spec.network,
                network=network,
                lifecycle={"on_timeout": "kill"},
                idempotency_key=spec.idempotency_key or uuid.uuid4().hex,
                cpu_count=None if spec.snapshot else self.cpu_count,  # a snapshot has its size already
                memory_mb=None if spec.snapshot else self.memory_mb,
                **self._connection(),
            )
        return _E2BSandbox(self, sandbox)

    def list(self, tags: Mapping[str, str]) -> Sequence[Listing]:
        with self.translating():
            sdk = self._sdk()
            found = _every(sdk.Sandbox.list(sdk.SandboxQuery(metadata=dict(tags)), **self._connection(retries=3)))
        return [Listing(info.sandbox_id, info.metadata, info.started_at) for info in found]

    def delete(self, sandbox_id: str) -> None:
        with self.translating():
            self._sdk().Sandbox.kill(sandbox_id, **self._connection())

    def take_snapshot(self, sandbox_id: str, name: str, read_only: Sequence[str], timeout: float) -> str:
        with self.translating():
            made = self._sdk().Sandbox.create_snapshot(sandbox_id, name, request_timeout=timeout, **self._connection())
        return str(made.snapshot_id)

    def list_snapshots(self) -> Sequence[str]:
        with self.translating():
            found = _every(self._sdk().Sandbox.list_snapshots(**self._connection(retries=3)))
        return [name.rpartition("/")[2].partition(":")[0] for info in found for name in info.names]  # team/name:tag

    def delete_snapshot(self, name: str) -> None:
        with self.translating():
            self._sdk().Sandbox.delete_snapshot(name, **self._connection())

    def _connection(self, retries: int = 0) -> dict[str, Any]:
        if _forked_after_use:
            raise BackendError(
                "E2B's SDK cannot work in a process that was forked after the SDK was used. "
                'Use threads, or start processes with multiprocessing.get_context("spawn").'
            )
        # The SDK's own retry of a create can make a second sandbox, and its debug mode deletes none.
        return {"api_key": self._key(), "retries": retries, "debug": False}

    def _classify(self, error: Exception) -> tuple[type[BackendError], str]:
        sdk, status = self._sdk().exceptions, getattr(error, "status_code", None) or 0
        if isinstance(error, (sdk.SandboxNotFoundException, sdk.SandboxNotRunningException)):
            return SandboxGone, "E2B caps a sandbox's life at 1 hour on Hobby and 24 hours on Pro."
        if isinstance(error, sdk.AuthenticationException) or status == 403:
            return BackendError, f"Check the API key ({self.key_variable})."
        if isinstance(error, sdk.RateLimitException):
            return Throttled, "Run fewer calls at once, or look for leftovers with `sandbox-rlm list --backend e2b`."
        if isinstance(error, sdk.NotEnoughSpaceException):
            return DiskFull, "Send less, or use a template with a larger disk."
        if "sandboxes using it" in str(error):
            return TryAgain, "Delete those sandboxes first."
        if isinstance(error, (sdk.InvalidArgumentException, sdk.TemplateException)) or status in (400, 402, 404, 422):
            return BackendError, "Check the template's name, and that the plan allows this sandbox_timeout."
        return TryAgain, ""


class _E2BSandbox(Sandbox):
    can_reattach = True
    has_own_disk = True
    why_sockets_open = "Sockets open on E2B. Its firewall stops their traffic, and this check sends none."
    memory_advice = (
        "For more memory, pass the template= of one built with a larger memory_mb, "
        "or backend=E2BBackend(memory_mb=...) if your template allows resizing."
    )
    silence_advice = (
        "Input goes to E2B as one long request, so none arrives through a proxy that buffers request bodies. "
        "If you use a proxy, turn its buffering off, or add the sandboxes' domain to NO_PROXY."
    )

    def __init__(self, backend: E2BBackend, sandbox: "e2b.AsyncSandbox") -> None:
        self.id = sandbox.sandbox_id
        self._backend = backend
        self._sandbox = sandbox
        self._commands: set[str] = set()
        self._process: _Process | None = None
        self._cleanup: asyncio.Task[None] | None = None

    async def run(self, arguments: Sequence[str], on_stdout: Receiver, on_stderr: Receiver) -> None:
        await self._disconnect()
        is_first = not self._commands
        command = f"exec python3 {shlex.join(arguments)}"
        self._commands.add(command)
        with self._backend.translating():
            output = await self._sandbox.commands.run(
                command,
                background=True,
                stdin=True,
                timeout=0,  # or the process is killed after 60 s
                request_timeout=0,  # the transport has a time limit; the SDK's logs a traceback if it is cancelled
                retain_output=False,
                on_stdout=lambda text: on_stdout(text.encode()),
                on_stderr=lambda text: on_stderr(text.encode()),
            )
            # Not `send_stdin`: E2B keeps the body of each such request in its logs.
            self._process = _Process(self._backend, output, self._sandbox.commands.stream_input(output.pid, timeout=0))
        if not is_first:
            self._cleanup = asyncio.create_task(self._kill_all_but(output.pid))

    async def send(self, data: bytes) -> None:
        assert self._process
        with self._backend.translating():
            await self._process.send(data)

    async def wait(self) -> str:
        assert self._process
        with self._backend.translating():
            return await self._process.wait()

    async def upload(self, path: str, data: bytes) -> None:
        # The SDK's limit is on the whole request, and its default of 60 s is too short for a slow link.
        seconds = _UPLOAD_SECONDS + len(data) / _SLOWEST_BYTES_PER_SECOND
        with self._backend.translating():
            await self._sandbox.files.write(path, data, request_timeout=seconds)

    async def renew(self, seconds: int) -> None:
        with self._backend.translating():
            await self._sandbox.set_timeout(seconds)

    async def close(self) -> None:
        with self._backend.translating():
            await self._disconnect()
            await self._sandbox.kill()

    async def _disconnect(self) -> None:
        if self._cleanup:
            await cancel(self._cleanup)
        if self._process:
            await self._process.disconnect()

    async def _kill_all_but(self, pid: int) -> None:
        """Our earlier commands outlive their streams. We never learned the pid of one whose answer was lost."""
        with contextlib.suppress(Exception):  # the next `run` tries again, and deletion ends them all
            for process in await self._sandbox.commands.list():
                if process.pid != pid and self._commands.intersection(process.args):
                    await self._sandbox.commands.kill(process.pid)


class _Process:
    """A command's two streams, either of which can fail alone.

    The SDK's input handle only queues data, without limit, and reports a failure at some later call. It has no public
    way to learn of either sooner, so this reads its `_queue` and `_task`.
    """

    def __init__(
        self, backend: E2BBackend, output: "e2b.AsyncCommandHandle[None]", input: "e2b.AsyncCommandInputHandle"
    ) -> None:
        self._output = output
        self._input = input
        self._queue: asyncio.Queue[bytes] = backend.sdk_private(input, "_queue")
        self._writer: asyncio.Task[None] = backend.sdk_private(input, "_task")
        self._queued_bytes = 0
        self._exit = asyncio.create_task(self._read_until_exit())

    async def send(self, data: bytes) -> None:
        while self._queued_bytes > _MAX_QUEUED_BYTES and not self._queue.empty() and not self._writer.done():
            await asyncio.wait([self._writer], timeout=0.01)
        if self._writer.done():
            await self.wait()  # which raises, unless the process has simply ended
        else:
            self._queued_bytes = len(data) + (0 if self._queue.empty() else self._queued_bytes)
            await self._input.send(data)

    async def wait(self) -> str:
        await asyncio.wait([self._exit, self._writer], return_when=asyncio.FIRST_COMPLETED)
        if not self._exit.done():
            try:
                await self._input.close()  # raises the stream's failure
                raise TryAgain("E2B ended the input stream.")
            except Exception as error:
                # Input also fails because the process has ended, and then its exit status says more.
                if _is_about_an_ended_process(error):
                    await asyncio.wait([self._exit], timeout=_EXIT_REPORT_SECONDS)
                if not self._exit.done():
                    raise
        return self._exit.result()

    async def disconnect(self) -> None:
        await cancel(self._exit, self._writer)
        await self._output.disconnect()

    async def _read_until_exit(self) -> str:
        from e2b import CommandExitException

        try:
            await self._output.wait()
        except CommandExitException as exit:
            return f"exit status {exit.exit_code}" if exit.exit_code > 0 else str(exit.error)
        return "exit status 0"


def _every(pages: Any) -> list[Any]:
    found = []
    while pages.has_next:
        found += pages.next_items()
    return found


def _is_about_an_ended_process(error: Exception) -> bool:
    from e2b import NotFoundException

    return isinstance(error, NotFoundException) or "error writing to stdin" in str(error)
