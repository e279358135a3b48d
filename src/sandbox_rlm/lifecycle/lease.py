"""Keeps a sandbox alive while it is in use, and for `sandbox_timeout` afterwards.

A call or a step *holds* the lease. The time that the sandbox is *owed* is `sandbox_timeout` while anything holds it,
and counts down from there after the last release. A timer renews the lease for what is owed, so steps send no renewal
and never wait for one. When nothing is owed the host stops asking, and the provider ends the sandbox.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable

from ..backends.base import BackendError, CanRenew, SandboxGone
from ..errors import Expired
from ..telemetry import logger


class Lease:
    """It belongs to the loop's thread. Its clock is the wall's, which runs on while the host sleeps."""

    def __init__(self, seconds: float, clock: Callable[[], float] = time.time) -> None:
        self._seconds = seconds
        self._now = clock
        self._holders: set[object] = set()
        self._began = self._released = clock()
        self._granted_until = math.inf
        self._look_now = asyncio.Event()
        self._last_failure: Exception | None = None

    def begin(self) -> None:
        """Call this just before asking for the sandbox, as the provider's clock starts some time after that."""
        self._began = self._now()
        self._granted_until = self._began + self._seconds

    def hold(self, holder: object) -> None:
        self._holders.add(holder)
        if self._granted_until - self._now() < self._seconds / 2:
            self._look_now.set()

    def release(self, holder: object) -> None:
        self._holders.discard(holder)
        self._released = self._now()

    @property
    def is_due(self) -> bool:
        owed = self._owed()
        return owed > 0 and self._granted_until - self._now() < min(owed, self._seconds * 2 / 3)

    async def keep(self, sandbox: CanRenew) -> None:
        while True:
            pause = self._seconds / 6
            if self.is_due:
                await self.renew(sandbox, timeout=max(self._seconds / 4, 1))
                if self._last_failure:
                    logger.info("Could not renew a sandbox's lease, and will try again: %r", self._last_failure)
                    pause = min(pause / 2, 5)
            self._look_now.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._look_now.wait()

    async def renew(self, sandbox: CanRenew, timeout: float) -> None:
        """Raises `Expired` if the sandbox is gone. Any other failure is only noted."""
        now, seconds = self._now(), max(math.ceil(self._owed()), 1)
        try:
            async with asyncio.timeout(timeout):
                await sandbox.renew(seconds)
        except SandboxGone as gone:
            raise self.explain(gone) from None
        except (BackendError, TimeoutError) as error:
            self._last_failure = error
        else:
            self._granted_until, self._last_failure = now + seconds, None

    def explain(self, gone: SandboxGone) -> Expired:
        if self._now() < self._granted_until:
            return Expired(
                f"The sandbox expired or was deleted after {self._now() - self._began:.0f} s, with time left on its "
                f"lease (sandbox_timeout). {gone} If it reached the plan's lifetime cap, split the work into shorter "
                "calls or move to a plan with a longer cap."
            )
        if self._last_failure and self._owed() > 0:
            return Expired(
                f"The sandbox expired because its lease could not be renewed ({self._last_failure!r}). "
                "A longer sandbox_timeout outlasts a longer outage."
            )
        return Expired(
            f"The sandbox expired after {self._seconds:g} s without a step, or with the host asleep. "
            "To keep it for longer, raise sandbox_timeout."
        )

    def _owed(self) -> float:
        return self._seconds if self._holders else self._released + self._seconds - self._now()
