"""Superserve, through its SDK."""

import asyncio
import math
import shlex
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .base import BackendError, Listing, Receiver, Sandbox, SandboxGone, Spec, Throttled, TryAgain
from .cloud import EVERYWHERE, CloudBackend

if TYPE_CHECKING:
    import superserve

_DEFAULT_TEMPLATE = "superserve/python-3.11"  # Superserve's own default may have no Python
_LONGEST_TIMEOUT = 7 * 24 * 3600
_PAGE = 100


class SuperserveBackend(CloudBackend):
    """`snapshot` is an id to start from, in place of a template. `allow_out` needs `network=True`."""

    name = "superserve"
    key_variable = "SUPERSERVE_API_KEY"

    def __init__(
        self, *, api_key: str | None = None, snapshot: str | None = None, allow_out: Sequence[str] | None = None
    ) -> None:
        super().__init__(api_key, allow_out)
        self.snapshot = snapshot

    async def create(self, spec: Spec) -> Sandbox:
        sdk, began = self._sdk(), time.monotonic()
        is_open = spec.network and not self.allow_out
        rules = None if is_open else sdk.NetworkConfig(allow_out=self.allow_out, deny_out=[EVERYWHERE])
        with self.translating():
            try:
                sandbox = await sdk.AsyncSandbox.create(
                    name="sandbox-rlm",
                    from_template=None if self.snapshot else spec.template or _DEFAULT_TEMPLATE,
                    from_snapshot=self.snapshot,
                    timeout_seconds=spec.lease,  # this only pauses the sandbox,
                    auto_delete_seconds=0,  # and this deletes it once paused
                    metadata=dict(spec.tags),
                    network=rules,
                    preview_access="private",
                    api_key=self._key(),
                )
            except sdk.NotFoundError as error:
                raise sdk.ValidationError(str(error)) from None  # it is the template that is missing
        return _SuperserveSandbox(self, sandbox, spec, rules, began)

    def list(self, tags: Mapping[str, str]) -> Sequence[Listing]:
        found: list[Any] = []
        with self.translating():
            while page := self._sdk().Sandbox.list(
                metadata=dict(tags), limit=_PAGE, offset=len(found), api_key=self._key()
            ):
                found += page
        # Offsets shift when a sandbox is made meanwhile, so one can be seen twice.
        return list({info.id: Listing(info.id, info.metadata, info.created_at) for info in found}.values())

    def delete(self, sandbox_id: str) -> None:
        with self.translating():
            self._sdk().Sandbox.kill_by_id(sandbox_id, api_key=self._key())

    def _classify(self, error: Exception) -> tuple[type[BackendError], str]:
        sdk, status = self._sdk(), getattr(error, "status_code", None)
        if isinstance(error, sdk.NotFoundError):
            return SandboxGone, "Superserve ends a session after 12 hours."
        if isinstance(error, sdk.AuthenticationError):
            return BackendError, f"Check the API key ({self.key_variable})."
        if isinstance(error, sdk.RateLimitError):
            return Throttled, "Run fewer calls at once, or look for leftovers: `sandbox-rlm list --backend superserve`."
        if status == 507:
            return BackendError, "Send less, or use a template with a larger disk."
        if status in (400, 402, 422):
            return BackendError, "Check the name of the template or snapshot, and the options."
        return TryAgain, ""


class _SuperserveSandbox(Sandbox):
    def __init__(
        self, backend: SuperserveBackend, sandbox: "superserve.AsyncSandbox", spec: Spec, rules: Any, began: float
    ) -> None:
        self.id = sandbox.id
        self.must_shut_sockets = not spec.network  # the deny rule covers no TCP port but 80 and 443
        self._backend = backend
        self._sandbox = sandbox
        self._env = dict(spec.env)
        self._unconfirmed_rules = rules
        self._began = began
        self._process: Any = None

    async def run(self, arguments: Sequence[str], on_stdout: Receiver, on_stderr: Receiver) -> None:
        def forgetting(receiver: Receiver) -> Any:
            def on_text(text: str) -> None:
                # The SDK keeps all output in these lists until the process ends, and has no setting against it.
                for kept in ("_stdout", "_stderr"):
                    getattr(self._process, kept, []).clear()
                receiver(text.encode())

            return on_text

        async def spawn() -> None:
            self._process = self._process or await self._sandbox.commands.spawn(
                f"exec python3 {shlex.join(arguments)}",
                env=self._env,
                on_stdout=forgetting(on_stdout),
                on_stderr=forgetting(on_stderr),
            )

        async def confirm_rules() -> None:
            # Create succeeds even if its network rules could not be applied. An update does not.
            if self._unconfirmed_rules:
                await self._sandbox.update(network=self._unconfirmed_rules)
                self._unconfirmed_rules = None

        with self._backend.translating():
            for failure in await asyncio.gather(spawn(), confirm_rules(), return_exceptions=True):
                if failure:
                    raise failure

    async def send(self, data: bytes) -> None:
        with self._backend.translating():
            await self._process.stdin.write(data)

    async def wait(self) -> str:
        with self._backend.translating():
            try:
                result = await self._process.wait()
            except Exception as error:
                raise TryAgain(f"{error}. Superserve's lifetime cap for a session is 12 hours.") from None
        if result.exit_code == 0:  # which the SDK also reports when the machine went away
            raise TryAgain(f"The session closed. {result.stderr[-500:]}")
        return f"exit status {result.exit_code}"

    async def upload(self, path: str, data: bytes) -> None:
        with self._backend.translating():
            await self._sandbox.files.write(path, data)

    async def renew(self, seconds: int) -> None:
        # An update does not restart the clock, which has run since create.
        timeout = min(math.ceil(time.monotonic() - self._began) + seconds, _LONGEST_TIMEOUT)
        with self._backend.translating():
            await self._sandbox.update(timeout_seconds=timeout)

    async def close(self) -> None:
        with self._backend.translating():
            # Together, because closing a dead connection can take 10 s.
            closing = [self._process.close()] if self._process else []
            failure, *_ = await asyncio.gather(self._sandbox.kill(), *closing, return_exceptions=True)
            if failure:
                raise failure
