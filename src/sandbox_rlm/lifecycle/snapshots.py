"""One snapshot, from the request for it to its deletion. No lease ends a snapshot, so it has to be found again.

Its name is chosen before it is asked for, so it can be deleted even if the answer is lost. Not every provider keeps
tags or a date for a snapshot, so the name holds those.
"""

import logging
import re
import time
from collections.abc import Sequence
from datetime import UTC, datetime

import anyio

from ..backends.base import BackendError, CanSnapshot, Listing, TryAgain
from ..telemetry import logger
from .loop import LoopThread, Pending
from .manager import OURS, SESSION_TAG
from .retry import retrying

_NAME = re.compile(r"sandbox-rlm-(?P<created>\d{10})-(?P<session>[0-9a-f]{32})")
_DELETE_SECONDS = 20


class SnapshotManager:
    """Makes its requests on a thread of its own, so Ctrl-C cannot cut one short and the deletion runs at exit too."""

    def __init__(self, backend: CanSnapshot, session_id: str) -> None:
        self._backend = backend
        self._name = f"sandbox-rlm-{time.time():010.0f}-{session_id}"
        self._session_id = session_id
        self._outcome: Pending[str | Exception] = Pending()
        self._loop: LoopThread | None = None

    def take(self, sandbox_id: str, read_only: Sequence[str], until: float) -> str:
        async def attempt() -> str:
            return self._backend.take_snapshot(sandbox_id, self._name, read_only, max(until - time.monotonic(), 1))

        async def take_and_keep() -> None:
            self._outcome.finish(await retrying(attempt, "take a snapshot", until))
            await anyio.sleep_forever()

        self._loop = LoopThread(take_and_keep, self._clean_up, self._outcome.finish)
        self._loop.start()
        while not self._outcome.is_finished:
            self._outcome.sleep(1)
        if isinstance(outcome := self._outcome.result, Exception):
            raise outcome
        logger.info("Took the snapshot %s", self._name)
        return outcome

    def delete(self) -> None:
        """A slow deletion goes on in the background, and the process waits for it at exit."""
        if self._loop:
            self._loop.stop()
            self._loop.join(_DELETE_SECONDS)

    async def _clean_up(self) -> None:
        async def attempt() -> None:
            try:
                self._backend.delete_snapshot(self._name)
            except Exception as error:
                raise TryAgain(error) from None  # such as a sandbox that still uses it, and is being deleted

        self._outcome.finish(BackendError("The process is exiting."))
        try:
            await retrying(attempt, "delete it", time.monotonic() + _DELETE_SECONDS, logging.INFO)
        except BackendError as error:
            logger.error(
                "Could not delete the snapshot %s: %s It stays until: sandbox-rlm reap --backend %s --session %s",
                *(self._name, error, getattr(self._backend, "name", ""), self._session_id),
            )
        else:
            logger.info("Deleted the snapshot %s", self._name)


def our_snapshots(backend: CanSnapshot) -> list[Listing]:
    return [
        Listing(ours[0], {**OURS, SESSION_TAG: ours["session"]}, datetime.fromtimestamp(int(ours["created"]), UTC))
        for name in sorted(set(backend.list_snapshots()))
        if (ours := _NAME.fullmatch(name))
    ]
