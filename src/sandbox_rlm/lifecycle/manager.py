"""One sandbox, from the request for it to its deletion. Whatever happens in between, it is deleted.

Theory of operation. A request to create is never cancelled, because the provider would make the sandbox all the same
and we would not learn its id. An answer can still be lost, which leaves a *stray*. So every attempt carries the same
unique tag, and after a lost answer, all other sandboxes with that tag are deleted. Deletion first asks the sandbox to
close, and then asks the backend to delete it by id. If both fail, the lease ends it.
"""

import asyncio
import contextlib
import dataclasses
import logging
import time
import uuid

import anyio

from ..backends.base import Backend, BackendError, CanList, CanRenew, Sandbox, Spec, Throttled, TryAgain
from ..telemetry import Tracer, Value, logger
from .lease import Lease
from .retry import retrying

OURS = {"sandbox_rlm": "1"}
SESSION_TAG = "dspy_session"
_START_TAG = "sandbox_rlm_start"

_CLOSE_SECONDS = 4
_DELETE_SECONDS = 20
_PROBE_SECONDS = 3


class SandboxManager:
    """It belongs to the loop's thread. Others may read `sandbox`."""

    def __init__(self, backend: Backend, spec: Spec, lease_seconds: float) -> None:
        self.sandbox: Sandbox | None = None
        self.lease = Lease(lease_seconds)
        self.tracer = Tracer(self._identity)
        self._backend = backend
        tags = {**spec.tags, **OURS, _START_TAG: uuid.uuid4().hex}
        self._spec = dataclasses.replace(spec, tags=tags, idempotency_key=uuid.uuid4().hex)
        self._creating: asyncio.Task[Sandbox] | None = None
        self._may_have_strays = False  # sandboxes that a create made although its answer was lost

    async def create(self, until: float) -> Sandbox:
        async def attempt() -> Sandbox:
            self._creating = asyncio.create_task(self._create_once())
            return await asyncio.shield(self._creating)

        sandbox = await retrying(attempt, f"get a sandbox from {self._backend.name}", until)
        logger.info("Started %s", self)
        await self._try_to_delete_strays()
        return sandbox

    async def keep_alive(self) -> None:
        if isinstance(self.sandbox, CanRenew):
            await self.lease.keep(self.sandbox)
        await anyio.sleep_forever()

    async def raise_if_gone(self) -> None:
        """An expired sandbox looks like a broken connection, until the provider is asked."""
        if isinstance(self.sandbox, CanRenew):
            await self.lease.renew(self.sandbox, timeout=_PROBE_SECONDS)

    async def delete(self) -> None:
        if self._creating:
            await asyncio.gather(self._creating, return_exceptions=True)
        try:
            is_closed = await self._close()
            if self._may_have_strays or not is_closed:
                until = time.monotonic() + _DELETE_SECONDS
                await retrying(lambda: self._delete_by_id(is_closed), "delete it", until, logging.INFO)
        except Exception as error:
            logger.error(
                "Could not delete %s: %s It ends with its lease, or with: sandbox-rlm reap --backend %s --session %s",
                *(self, error, self._backend.name, self._spec.tags[SESSION_TAG]),
            )
        else:
            if self.sandbox:
                logger.info("Deleted %s", self)

    async def _create_once(self) -> Sandbox:
        self.lease.begin()
        try:
            self.sandbox = await self._backend.create(self._spec)
        except Throttled:
            if self._may_have_strays:  # one of them may be what fills the quota
                await self._try_to_delete_strays()
                self._spec = dataclasses.replace(self._spec, idempotency_key=uuid.uuid4().hex)
            raise
        except TryAgain:
            self._may_have_strays = isinstance(self._backend, CanList)
            raise
        return self.sandbox

    async def _close(self) -> bool:
        try:
            if self.sandbox:
                # A local sandbox has no request that could hang, and takes as long as its files take to delete.
                with anyio.fail_after(None if self.sandbox.is_local else _CLOSE_SECONDS):
                    await self.sandbox.close()
        except Exception as error:
            logger.debug("Could not delete %s at the first try: %r", self, error)
            if not isinstance(self._backend, CanList):
                raise
            return False
        return True

    async def _delete_by_id(self, is_closed: bool) -> None:
        """This blocks the loop on purpose: it has nothing else to do, and Python starts no thread at exit."""
        assert isinstance(self._backend, CanList)
        try:
            if self.sandbox and not is_closed:
                self._backend.delete(self.sandbox.id)
            self._delete_strays()
        except Exception as error:
            raise TryAgain(error) from None  # no failure is a reason to leave a sandbox running

    async def _try_to_delete_strays(self) -> None:
        if self._may_have_strays:
            with contextlib.suppress(BackendError):  # there is another look at the end
                await asyncio.to_thread(self._delete_strays)

    def _delete_strays(self) -> None:
        if self._may_have_strays and isinstance(self._backend, CanList):
            for found in self._backend.list({_START_TAG: self._spec.tags[_START_TAG]}):
                if not (self.sandbox and found.id == self.sandbox.id):
                    self._backend.delete(found.id)

    def _identity(self) -> dict[str, Value]:
        sandbox_id = self.sandbox.id if self.sandbox else None
        return {"backend": self._backend.name, "sandbox_id": sandbox_id, "session_id": self._spec.tags[SESSION_TAG]}

    def __str__(self) -> str:
        ids = f"sandbox_id={self.sandbox.id if self.sandbox else None}, session_id={self._spec.tags[SESSION_TAG]}"
        return f"the {self._backend.name} sandbox ({ids})"
