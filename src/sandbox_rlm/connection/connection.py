"""One sandbox, from the request for it to its deletion. Whatever happens in between, it is deleted."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import time
import uuid
from typing import Any, TypeVar

from ..backends.base import Backend, BackendError, Sandbox, SandboxGone, Spec, Throttled, TryAgain
from ..log import logger
from ..protocol import values
from ..protocol.lines import ProtocolError
from . import command
from .channel import Channel, Ended, Pending
from .lease import Lease
from .loop import Loop, until_one_ends
from .retry import pauses, retrying

T = TypeVar("T")

OURS = {"sandbox_rlm": "1"}
SESSION_TAG = "dspy_session"
_START_TAG = "sandbox_rlm_start"

_DELETE_ATTEMPTS = 6
_DELETE_PATIENCE = 8
_PROBE_SECONDS = 3


class Connection:
    def __init__(self, backend: Backend, spec: Spec, lease_seconds: float, patience: float, quota_wait: float) -> None:
        """The start and each later transfer may take `patience` seconds, and the wait for a sandbox `quota_wait`."""
        self.sandbox: Sandbox | None = None
        self._loop = Loop(self._live, self._unwind, self._delete_what_is_left)
        self.channel = Channel(self._loop)
        self.lease = Lease(lease_seconds, self._loop)
        self._backend = backend
        self._spec = dataclasses.replace(spec, tags={**spec.tags, **OURS, _START_TAG: uuid.uuid4().hex})
        self._patience = patience
        self.start_deadline = self.deadline()
        self._quota_until = min(self.start_deadline, time.monotonic() + quota_wait)
        self._started: Pending[None] = Pending()
        self._creating: asyncio.Task[Sandbox] | None = None
        self._may_have_strays = False
        self._is_deleted = False
        self._deleted_by: float | None = None

    def deadline(self) -> float:
        """For a transfer that begins now."""
        return time.monotonic() + self._patience

    def start(self) -> None:
        self._loop.start()
        # Retries stop at the deadline by themselves, and can say more than a time-out can.
        self.wait(self._started, self.start_deadline + 0.5, "start the sandbox")

    def wait_until_deleted(self) -> None:
        """Once the channel has ended. A slow deletion goes on in the background, and the process waits at exit."""
        self._deleted_by = self._deleted_by or time.monotonic() + (_DELETE_PATIENCE if self.sandbox else _PROBE_SECONDS)
        self._loop.join(max(self._deleted_by - time.monotonic(), 0))

    def wait(self, pending: Pending[T], until: float, goal: str) -> T:
        if not self.channel.finishes_by(pending, until):
            raise Ended(f"It took too long to {goal}. Try again, or raise start_timeout.")
        return pending.results[0]

    def ask(self, job: str, *args: Any, until: float) -> Any:
        """Have the worker do a job. Its failure is an `OSError`, since most jobs are about files."""
        failed, body = self.wait(self.channel.request(job, *args), until, "get an answer from the sandbox")
        match values.loads(body):
            case [int(number), str(reason)] if failed:
                raise OSError(number, reason)
            case [None, str(reason)] if failed:
                raise OSError(reason)
            case result if not failed:
                return result
        raise ProtocolError("a malformed error")

    def upload(self, name: str, data: bytes, until: float) -> Pending[None]:
        sandbox, uploaded = self.sandbox, Pending[None]()
        assert sandbox

        async def upload() -> None:
            try:
                await retrying(lambda: sandbox.upload(f"{self.channel.inbox}/{name}", data), "upload a file", until)
                uploaded.finish(None)
            except Exception as error:
                self.channel.end(await self._explain(error))

        self._loop.spawn(upload)
        return uploaded

    async def _live(self) -> None:
        try:
            sandbox = await retrying(self._create, f"get a sandbox from {self._backend.name}", self._quota_until)
            await until_one_ends(self._run_worker(sandbox), *([] if sandbox.is_local else [self.lease.keep(sandbox)]))
        except Exception as error:
            self.channel.end(await self._explain(error))

    async def _create(self) -> Sandbox:
        async def create() -> Sandbox:
            self.lease.begin()
            try:
                self.sandbox = await self._backend.create(self._spec)
            except TryAgain as error:
                self._may_have_strays |= not isinstance(error, Throttled)
                raise
            logger.info("Started %s", self)
            return self.sandbox

        if self._may_have_strays:
            with contextlib.suppress(BackendError):  # there is another look at the end
                await asyncio.to_thread(self._delete_strays)
        # Cancelling the request would not cancel the sandbox, and we would never learn its id.
        self._creating = asyncio.create_task(create())
        return await asyncio.shield(self._creating)

    async def _run_worker(self, sandbox: Sandbox) -> None:
        async def talk() -> None:
            await channel.ready.wait()
            self._started.finish(None)
            await channel.write_forever(sandbox.send)

        channel, arguments = self.channel, command.arguments(sandbox)
        run = functools.partial(sandbox.run, arguments, channel.receive, channel.receive_noise)
        await retrying(run, "start the worker", self.start_deadline)
        how = await until_one_ends(sandbox.wait(), talk())
        if channel.inbox:
            ended = f"The worker's process ended ({how}).{channel.last_words()}"
            raise Ended(ended) if sandbox.is_local else TryAgain(ended)
        hint = "" if sandbox.is_local else " It needs a template with Python 3.10 or later on its PATH as python3."
        raise Ended(f"The worker did not start ({how}).{hint}{channel.last_words()}")

    async def _explain(self, error: Exception) -> Ended:
        if isinstance(error, Ended):
            return error
        if isinstance(error, SandboxGone):
            return self.lease.expired(error)
        if isinstance(error, TryAgain) and self.sandbox:
            expired = await self.lease.explain_loss(self.sandbox, timeout=_PROBE_SECONDS)
            return expired or Ended(f"Lost the connection to the sandbox: {error}")
        reason = Ended(str(error) if isinstance(error, BackendError) else f"The backend failed: {error!r}")
        reason.__cause__ = error
        return reason

    async def _unwind(self) -> None:
        self.channel.end(Ended("The process is exiting."))  # the only other reason for the loop to stop
        if self._creating:
            await asyncio.gather(self._creating, return_exceptions=True)
        if self.sandbox:
            try:
                async with asyncio.timeout(_DELETE_PATIENCE / 2):
                    await self.sandbox.close()
                self._is_deleted = True
            except Exception as error:
                logger.debug("Could not delete %s at the first try: %r", self, error)

    def _delete_what_is_left(self) -> None:
        failure = None
        for pause in itertools.islice(pauses(0.1, 2), _DELETE_ATTEMPTS):
            try:
                if self.sandbox and not self._is_deleted:
                    self._backend.delete(self.sandbox.id)
                    self._is_deleted = True
                if self._may_have_strays:
                    self._delete_strays()
            except Exception as error:
                failure = error
                time.sleep(pause)
            else:
                if self.sandbox:
                    logger.info("Deleted %s", self)
                return
        logger.error(
            "Could not delete %s: %s It ends with its lease, or with: sandbox-rlm reap --backend %s --session %s",
            *(self, failure, self._backend.name, self._spec.tags[SESSION_TAG]),
        )

    def _delete_strays(self) -> None:
        """Those that a create made although its answer was lost."""
        for stray in self._backend.list({_START_TAG: self._spec.tags[_START_TAG]}):
            self._backend.delete(stray.id)

    def __str__(self) -> str:
        ids = f"sandbox_id={self.sandbox.id if self.sandbox else None}, session_id={self._spec.tags[SESSION_TAG]}"
        return f"the {self._backend.name} sandbox ({ids})"

    def raise_if_ended(self) -> None:
        self.channel.raise_if_ended()

    def finishes_by(self, pending: Pending[Any], until: float) -> bool:
        return self.channel.finishes_by(pending, until)
