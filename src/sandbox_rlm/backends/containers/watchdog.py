"""The host's end of scripts/watchdog.py, which is a `docker run` that lasts as long as its container."""

import asyncio
import collections
import functools
import re
from collections.abc import Sequence

from ...protocol.stream import LineBuffer
from ...telemetry import logger
from ..base import SandboxGone, TryAgain
from . import scripts
from .program import PATIENCE, Process, Program, ignore


class Watchdog:
    _process: Process

    def __init__(self) -> None:
        self._lines = LineBuffer(2**16)
        # Answers come in order, even those that nobody waits for any more. `None` means that the container has ended.
        self._answers: collections.deque[asyncio.Future[str | None]] = collections.deque()

    async def start(self, program: Program, command: Sequence[str], lease: int, proof: str) -> str:
        """Start the container, and return the script's first line."""
        greeting = self._expect_answer()
        script = [*scripts.PYTHON[1:], scripts.source("watchdog"), str(lease), proof]
        self._process = await program.start([*command, *script], self._receive, ignore)
        self._ending = asyncio.create_task(self._wait_for_end())
        try:
            if not (await asyncio.wait([greeting], timeout=PATIENCE))[0]:
                raise program.silence()
            if (line := greeting.result()) is None:
                raise program.error(self._process.complaint)
        except BaseException:
            await self._process.kill()
            raise
        for notice in self._process.complaint.splitlines():
            _log_once(program.name, notice)
        return line

    async def ask(self, request: str, data: bytes = b"") -> str:
        if not self._ending.done():
            answer = self._expect_answer()
            await self._process.write(f"{request}\n".encode(), data)
            if (line := await asyncio.shield(answer)) is not None:
                return line
        last_words = self._process.complaint.rpartition("\n")[2]
        raise SandboxGone(f"The container ended (exit status {await self._process.wait()}). {last_words}".strip())

    async def stop(self) -> None:
        try:
            self._process.close_stdin()
            if await self._process.wait():  # it exits with 0 once the container is removed
                raise TryAgain(f"The container was not seen to end. {self._process.complaint}")
        finally:
            await self._process.kill()

    def _expect_answer(self) -> asyncio.Future[str | None]:
        self._answers.append(asyncio.get_running_loop().create_future())
        return self._answers[-1]

    def _receive(self, chunk: bytes) -> None:
        for line in self._lines.feed(chunk):
            if self._answers:
                self._answers.popleft().set_result(line.decode(errors="replace"))

    async def _wait_for_end(self) -> None:
        await self._process.wait()
        while self._answers:
            self._answers.popleft().set_result(None)


@functools.cache
def _log_once(engine: str, notice: str) -> None:
    """The container did start, so only a cap that is not enforced deserves a warning."""
    if re.search("limit|discarded", notice, re.IGNORECASE):
        logger.warning("%s does not enforce every cap on a sandbox. It says: %s", engine, notice)
    else:
        logger.info("%s says: %s", engine, notice)
