"""E2B, through its SDK."""

import shlex
import uuid
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .base import BackendError, Listing, Receiver, Sandbox, SandboxGone, Spec, Throttled, TryAgain
from .cloud import EVERYWHERE, CloudBackend

if TYPE_CHECKING:
    import e2b


class E2BBackend(CloudBackend):
    """`cpu_count` and `memory_mb` need a template built to allow them. `allow_out` needs `network=True`."""

    name = "e2b"
    key_variable = "E2B_API_KEY"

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
                template=spec.template or "base",
                timeout=spec.lease,
                metadata=dict(spec.tags),
                envs=dict(spec.env),
                allow_internet_access=spec.network,
                network=network,
                lifecycle={"on_timeout": "kill"},
                idempotency_key=uuid.uuid4().hex,
                cpu_count=self.cpu_count,
                memory_mb=self.memory_mb,
                **self._connection(),
            )
        return _E2BSandbox(self, sandbox)

    def list(self, tags: Mapping[str, str]) -> Sequence[Listing]:
        with self.translating():
            sdk, found = self._sdk(), []
            pages = sdk.Sandbox.list(sdk.SandboxQuery(metadata=dict(tags)), **self._connection(retries=3))
            while pages.has_next:
                found += pages.next_items()
        return [Listing(info.sandbox_id, info.metadata, info.started_at) for info in found]

    def delete(self, sandbox_id: str) -> None:
        with self.translating():
            self._sdk().Sandbox.kill(sandbox_id, **self._connection())

    def _connection(self, retries: int = 0) -> dict[str, Any]:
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
            return BackendError, "Send less, or use a template with a larger disk."
        if isinstance(error, (sdk.InvalidArgumentException, sdk.TemplateException)) or status in (400, 402, 404, 422):
            return BackendError, "Check the template's name, and that the plan allows this sandbox_timeout."
        return TryAgain, ""


class _E2BSandbox(Sandbox):
    def __init__(self, backend: E2BBackend, sandbox: "e2b.AsyncSandbox") -> None:
        self.id = sandbox.sandbox_id
        self._backend = backend
        self._sandbox = sandbox
        self._process: Any = None

    async def run(self, arguments: Sequence[str], on_stdout: Receiver, on_stderr: Receiver) -> None:
        with self._backend.translating():
            self._process = await self._sandbox.commands.run(
                f"exec python3 {shlex.join(arguments)}",
                background=True,
                stdin=True,
                timeout=0,  # or the process is killed after 60 s
                retain_output=False,
                on_stdout=lambda text: on_stdout(text.encode()),
                on_stderr=lambda text: on_stderr(text.encode()),
            )

    async def send(self, data: bytes) -> None:
        with self._backend.translating():
            await self._sandbox.commands.send_stdin(self._process.pid, data)

    async def wait(self) -> str:
        from e2b import CommandExitException

        with self._backend.translating():
            try:
                await self._process.wait()
            except CommandExitException as exit:
                return f"exit status {exit.exit_code}" if exit.exit_code > 0 else str(exit.error)
        return "exit status 0"

    async def upload(self, path: str, data: bytes) -> None:
        with self._backend.translating():
            await self._sandbox.files.write(path, data)

    async def renew(self, seconds: int) -> None:
        with self._backend.translating():
            await self._sandbox.set_timeout(seconds)

    async def close(self) -> None:
        with self._backend.translating():
            if self._process:
                await self._process.disconnect()
            await self._sandbox.kill()
