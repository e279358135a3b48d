"""The one retry loop: it tries again, with jittered back-off, while a provider's fault may pass."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ..backends.base import BackendError, TryAgain
from ..telemetry import logger

T = TypeVar("T")

_random = random.SystemRandom()  # leaves the user's seeded generator alone
_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 4.0
_SHORTEST_ATTEMPT = 0.2
_REMINDER_SECONDS = 15


class GaveUp(BackendError):
    """A passing fault did not pass in time."""


async def retrying(attempt: Callable[[], Awaitable[T]], goal: str, until: float, level: int = logging.WARNING) -> T:
    """`goal` completes "Waiting to ...". `until` is on the monotonic clock."""
    began, next_reminder, pause = time.monotonic(), 0.0, _FIRST_PAUSE
    while True:
        try:
            return await attempt()
        except TryAgain as error:
            now = time.monotonic()
            if now + _SHORTEST_ATTEMPT >= until:
                raise GaveUp(f"Gave up after {now - began:.0f} s of trying to {goal}: {error}") from None
            if now >= next_reminder:
                logger.log(level, "Waiting up to %.0f s to %s: %s", until - now, goal, error)
                next_reminder = now + _REMINDER_SECONDS
        await asyncio.sleep(min(_random.uniform(pause / 2, pause), until - now - _SHORTEST_ATTEMPT))
        pause = min(2 * pause, _LONGEST_PAUSE)
