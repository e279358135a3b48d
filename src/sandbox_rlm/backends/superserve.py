"""Superserve, through its SDK.

Each connection is one command behind a WebSocket, and Superserve kills the command when that drops. Superserve's
timeout only pauses a sandbox, so the lease is that timeout together with deletion on pause.

Superserve lists snapshots only by the id of the sandbox that they came from, and forgets a sandbox once it is deleted.
A snapshot whose host was killed could then never be found. So the source sandbox is kept as the snapshot's *marker*. It
is tagged with the snapshot's name, paused so that it takes none of the quota, and deleted with the snapshot.
"""

import asyncio
import contextlib
import ipaddress
import math
import shlex
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .base import BackendError, DiskFull, Listing, Receiver, Sandbox, SandboxGone, Spec, Throttled, TryAgain
from .cloud import EVERYWHERE, CloudBackend, cancel

if TYPE_CHECKING:
    import superserve

_DEFAULT_TEMPLATE = "superserve/python-3.11"  # Superserve's own default may have no Python
_LONGEST_TIMEOUT = 7 * 24 * 3600
_GRACE_SECONDS, _SWEEP_SECONDS = 60, 30
_PAGE = 100
_RESOLVERS = [ipaddress.ip_address("1.1.1.1"), ipaddress.ip_address("8.8.8.8")]
_ACTIVATION_SECONDS = 10
_ALLOWANCE_ENDS_SANDBOXES = "Superserve stops all of an account's sandboxes when its allowance is spent."
_MARKER = {"sandbox_rlm_marker": "1"}
# Process pools keep their semaphores in /dev/shm, which Superserve's guests lack.
_MAKE_SHM = "[ -d /dev/shm ] || mkdir -m 1777 /dev/shm 2>/dev/null"

_markers: set[str] = set()  # ids of the markers that this process made, which only `delete_snapshot` may delete


class SuperserveBackend(CloudBackend):
    """`snapshot` is an id to start from, in place of a template. `allow_out` needs `network=True`."""

    name = "superserve"
    key_variable = "SUPERSERVE_API_KEY"
    tested_sdk_version = "0.11.5"

    def __init__(
        self, *, api_key: str | None = None, snapshot: str | None = None, allow_out: Sequence[str] | None = None
    ) -> None:
        super().__init__(api_key, allow_out)
        self.snapshot = snapshot

    async def create(self, spec: Spec) -> Sandbox:
        sdk, began, snapshot = self._sdk(), time.time(), spec.snapshot or self.snapshot
        rules = self._network_rules(spec)
        with self.translating():
            try:
                sandbox = await sdk.AsyncSandbox.create(
                    name="sandbox-rlm",
                    from_template=None if snapshot else spec.template or _DEFAULT_TEMPLATE,
                    from_snapshot=snapshot,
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
        if sandbox_id not in _markers:
            with self.translating():
                self._sdk().Sandbox.kill_by_id(sandbox_id, api_key=self._key())

    def take_snapshot(self, sandbox_id: str, name: str, read_only: Sequence[str], timeout: float) -> str:
        sdk = self._sdk()
        if not hasattr(sdk, "Snapshot"):
            raise BackendError("This version of Superserve's SDK has no snapshots. Run `pip install -U superserve`.")
        with self.translating():
            # The marker comes first, so that no snapshot is ever without one. If the host dies, its lease pauses it.
            tags = {**_MARKER, "snapshot": name, "source": sandbox_id}
            sdk.Sandbox.update_by_id(sandbox_id, metadata=tags, auto_delete_seconds=None, api_key=self._key())
            _markers.add(sandbox_id)
            source = sdk.Sandbox.connect(sandbox_id, api_key=self._key())
            snapshot = source.snapshot(name=name, idempotency_key=name, timeout=timeout)
            source.pause(wait=True, timeout=timeout)
        return str(snapshot.id)

    def list_snapshots(self) -> Sequence[str]:
        return [marker.tags.get("snapshot", "") for marker in self.list(_MARKER)]

    def delete_snapshot(self, name: str) -> None:
        for marker in self.list({**_MARKER, "snapshot": name}):
            if marker.tags.get("snapshot") == name:  # in case the filter was ignored
                with self.translating():
                    snapshots = self._sdk().Snapshot
                    for found in snapshots.list(marker.tags["source"], api_key=self._key()):
                        snapshots.delete_by_id(found.id, api_key=self._key())
                _markers.discard(marker.id)
                self.delete(marker.id)

    def _network_rules(self, spec: Spec) -> Any:
        rules = self._sdk().NetworkConfig
        if self.allow_out:
            return rules(allow_out=self.allow_out + _resolvers_needed(self.allow_out), deny_out=[EVERYWHERE])
        if not spec.network:
            return rules(deny_out=[EVERYWHERE])
        # Without rules of its own, a sandbox takes those of its snapshot.
        return rules(allow_out=[EVERYWHERE], deny_out=[]) if spec.snapshot or self.snapshot else None

    def _classify(self, error: Exception) -> tuple[type[BackendError], str]:
        sdk, status, code = self._sdk(), getattr(error, "status_code", None), getattr(error, "code", None)
        if isinstance(error, sdk.NotFoundError):
            return SandboxGone, _ALLOWANCE_ENDS_SANDBOXES
        if status == 402:
            return BackendError, "The account's allowance is spent. Wait until it resets, or upgrade the plan."
        if code == "too_many_snapshots":  # a 429, but unlike the others it does not pass
            return BackendError, "Delete some snapshots. `sandbox-rlm list --backend superserve` shows ours."
        if isinstance(error, sdk.AuthenticationError):
            return BackendError, f"Check the API key ({self.key_variable})."
        if isinstance(error, sdk.RateLimitError):
            return Throttled, "Run fewer calls at once, or look for leftovers: `sandbox-rlm list --backend superserve`."
        if status == 507:
            return DiskFull, "Send less, or use a template with a larger disk."
        if status in (400, 422):
            return BackendError, "Check the name of the template or snapshot, and the options."
        return TryAgain, ""


def _resolvers_needed(allowed: Sequence[str]) -> list[str]:
    """The deny rule covers DNS too, so an allowed name could not be looked up. Ranges must not overlap."""
    ranges = []
    for rule in allowed:
        with contextlib.suppress(ValueError):  # it is a name
            ranges.append(ipaddress.ip_network(rule, strict=False))
    if len(ranges) == len(allowed):
        return []
    return [f"{address}/32" for address in _RESOLVERS if not any(address in each for each in ranges)]


class _SuperserveSandbox(Sandbox):
    can_reattach = True
    has_own_disk = True
    memory_advice = "For more memory, pass the template= of one built with a larger memory_mib."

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
        self._has_run = False
        self._process: Any = None
        self._websocket: Any = None
        self._exit: asyncio.Task[superserve.CommandResult] | None = None

    async def run(self, arguments: Sequence[str], on_stdout: Receiver, on_stderr: Receiver) -> None:
        # The SDK keeps all output in two lists until the process ends, and has no setting against it.
        kept_output: list[list[str]] = []

        def without_keeping(receiver: Receiver) -> Any:
            def on_text(text: str) -> None:
                for kept in kept_output:
                    kept.clear()
                receiver(text.encode())

            return on_text

        async def spawn() -> None:
            self._process = await self._sandbox.commands.spawn(
                f"{_MAKE_SHM}; exec python3 {shlex.join(arguments)}",
                env=self._env,
                on_stdout=without_keeping(on_stdout),
                on_stderr=without_keeping(on_stderr),
            )
            self._websocket = self._backend.sdk_private(self._process, "_ws")
            self._exit = asyncio.create_task(self._process.wait())
            kept_output.extend(self._backend.sdk_private(self._process, name) for name in ("_stdout", "_stderr"))

        with self._backend.translating():
            await self._disconnect()
            if self._has_run:
                await self._require_not_paused()
            self._has_run = True
            for failure in await asyncio.gather(spawn(), self._confirm_rules(), return_exceptions=True):
                if failure:
                    raise failure

    async def send(self, data: bytes) -> None:
        try:
            await self._process.stdin.write(data)
        except Exception:
            await self.wait()  # which raises, unless the process has simply ended

    async def wait(self) -> str:
        assert self._exit
        await asyncio.wait([self._exit])  # cancelling the SDK's own wait would make it drop all later input
        with self._backend.translating():
            result = self._exit.result()
        if result.exit_code == 0 and result.stderr:  # how the SDK reports a session that failed
            raise TryAgain(f"The session closed: {result.stderr[-500:]}")
        return f"exit status {result.exit_code}"

    async def upload(self, path: str, data: bytes) -> None:
        with self._backend.translating():
            await self._sandbox.files.write(path, data)

    async def renew(self, seconds: int) -> None:
        # An update does not restart the clock, which has run since create, also while the host was asleep.
        timeout = min(math.ceil(max(time.time() - self._began, 0)) + seconds, _LONGEST_TIMEOUT)
        with self._backend.translating():
            await self._sandbox.update(timeout_seconds=timeout)

    def lease_caveat(self, lease: float, seconds: float) -> str | None:
        """Why a step of `seconds` that outlived its `lease` may say nothing about renewals."""
        if seconds > max(lease, _GRACE_SECONDS) + _SWEEP_SECONDS:
            return None
        return (
            f"This does not show that they took effect: Superserve pauses no sandbox in its first {_GRACE_SECONDS} s,\n"
            f"and looks every {_SWEEP_SECONDS} s. --lease 70s shows it, in two minutes."
        )

    async def close(self) -> None:
        with self._backend.translating():
            await self._disconnect()
            if self.id in _markers:  # the SDK has no public way to close its connections without deleting it
                await self._backend.sdk_private(self._sandbox, "_close_http_client")()
            else:
                await self._sandbox.kill()

    async def _disconnect(self) -> None:
        """Close the WebSocket, which makes Superserve kill the command's process group."""
        if self._exit:
            self._websocket.transport.abort()  # or the SDK's goodbye waits 10 s or more on a dead connection
            await self._process.close()
            await cancel(self._exit)

    async def _require_not_paused(self) -> None:
        """A new command would resume a paused sandbox, and give it its whole timeout again."""
        status = (await self._sandbox.get_info()).status.value
        if status in ("pausing", "paused", "failed", "deleted"):
            raise SandboxGone(f"Superserve reports that the sandbox is {status}. {_ALLOWANCE_ENDS_SANDBOXES}")

    async def _confirm_rules(self) -> None:
        """Create succeeds even if its network rules could not be applied. An update does not."""
        until = time.monotonic() + _ACTIVATION_SECONDS
        while self._unconfirmed_rules:
            try:
                await self._sandbox.update(network=self._unconfirmed_rules)
                self._unconfirmed_rules = None
            except self._backend._sdk().ConflictError:  # create answers a moment before the sandbox is active
                if time.monotonic() > until:
                    raise
                await asyncio.sleep(0.05)
