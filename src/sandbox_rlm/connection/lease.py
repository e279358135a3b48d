"""Keeps a cloud sandbox alive while it is in use, and for `sandbox_timeout` afterwards."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator

from ..backends.base import BackendError, Sandbox, SandboxGone
from ..log import logger
from .channel import Ended
from .loop import Loop


class Expired(Ended):
    pass


class Lease:
    """Renewal runs on a timer, and asks for no more than is owed. So steps send nothing, and never wait for it."""

    def __init__(self, seconds: float, loop: Loop) -> None:
        self._seconds = seconds
        self._loop = loop
        self._holders: set[object] = set()
        self._began = self._released = time.monotonic()
        self._granted_until = math.inf
        self._look_now = asyncio.Event()
        self._last_failure: Exception | None = None

    def begin(self) -> None:
        """Call this just before asking for the sandbox, as the provider's clock starts some time after that."""
        self._began = time.monotonic()
        self._granted_until = self._began + self._seconds

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        holder = object()
        try:
            self._holders.add(holder)
            if self._granted_until - time.monotonic() < self._seconds / 2:
                self._loop.call(self._look_now.set)
            yield
        finally:
            self._released = time.monotonic()
            self._holders.discard(holder)

    async def keep(self, sandbox: Sandbox) -> None:
        while (owed := self._owed()) > 0:
            pause = min(self._seconds / 6, owed)
            if self._granted_until - time.monotonic() < min(owed, self._seconds * 2 / 3):
                await self._renew(sandbox, timeout=max(self._seconds / 4, 1))
                if self._last_failure:
                    logger.info("Could not renew sandbox %s, and will try again: %r", sandbox.id, self._last_failure)
                    pause = min(pause / 2, 5)
            self._look_now.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._look_now.wait()
        raise self.expired()

    async def explain_loss(self, sandbox: Sandbox, timeout: float) -> Expired | None:
        """An expired sandbox looks like a broken connection, until the provider is asked."""
        try:
            await self._renew(sandbox, timeout)
        except Expired as expired:
            return expired
        return self._not_renewed() if time.monotonic() >= self._granted_until else None

    async def _renew(self, sandbox: Sandbox, timeout: float) -> None:
        """Raises `Expired` if the sandbox is gone. Any other failure is only noted."""
        now, seconds = time.monotonic(), max(math.ceil(self._owed()), 1)
        try:
            async with asyncio.timeout(timeout):
                await sandbox.renew(seconds)
        except SandboxGone as gone:
            raise self.expired(gone) from None
        except (BackendError, TimeoutError) as error:
            self._last_failure = error
        else:
            self._granted_until, self._last_failure = now + seconds, None

    def expired(self, gone: SandboxGone | None = None) -> Expired:
        if gone is None or (time.monotonic() >= self._granted_until and not self._last_failure):
            return Expired(
                f"The sandbox expired after {self._seconds:g} s without a step. "
                "If steps can be further apart than that, raise sandbox_timeout."
            )
        if self._last_failure:
            return self._not_renewed()
        return Expired(
            f"The sandbox expired or was deleted after {time.monotonic() - self._began:.0f} s, with time left on its "
            f"lease (sandbox_timeout). {gone} If it reached the plan's lifetime cap, split the work into shorter "
            "calls or move to a plan with a longer cap."
        )

    def _not_renewed(self) -> Expired:
        return Expired(
            f"The sandbox expired because its lease could not be renewed ({self._last_failure!r}). "
            "A longer sandbox_timeout outlasts a longer outage."
        )

    def _owed(self) -> float:
        return self._seconds if self._holders else self._released + self._seconds - time.monotonic()
