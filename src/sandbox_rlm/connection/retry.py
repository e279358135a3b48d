"""Tries again, with jittered back-off, while a provider's fault may pass."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from ..backends.base import BackendError, TryAgain
from ..log import logger

T = TypeVar("T")

_random = random.SystemRandom()  # leaves the user's seeded generator alone
_REMINDER_SECONDS = 15


def pauses(first: float, longest: float) -> Iterator[float]:
    while True:
        yield _random.uniform(first / 2, first)
        first = min(first * 2, longest)


async def retrying(attempt: Callable[[], Awaitable[T]], goal: str, until: float) -> T:
    """`goal` completes "Waiting to ...". `until` is on the monotonic clock."""
    began, next_reminder = time.monotonic(), 0.0
    waits = pauses(0.25, 4)
    while True:
        try:
            return await attempt()
        except TryAgain as error:
            now, pause = time.monotonic(), next(waits)
            if now + 0.2 >= until:
                raise BackendError(f"Gave up after {now - began:.0f} s of trying to {goal}: {error}") from None
            if now >= next_reminder:
                logger.warning("Waiting up to %.0f s to %s: %s", until - now, goal, error)
                next_reminder = now + _REMINDER_SECONDS
            await asyncio.sleep(min(pause, until - now - 0.2))
