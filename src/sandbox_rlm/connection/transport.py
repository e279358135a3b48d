"""Carries one stream of messages over as many connections as it takes.

Theory of operation. To attach is to run the loader, send it the guest's code, and wait for the relay's `Ready`. On a
backend that can re-attach, the relay lives on when a connection ends, and the next loader finds it. A connection is
given up when the backend reports a fault, when its process ends, or when it goes silent. `Stream` then makes good
whatever was on its way.
"""

import asyncio
import math
import time
import uuid
from collections.abc import Callable

import anyio

from ..backends.base import Sandbox, TryAgain
from ..errors import ConnectionLost, Ended
from ..lifecycle import SandboxManager, retrying, until_one_ends
from ..lifecycle.retry import GaveUp
from ..protocol.clip import Clip
from ..protocol.limits import HEARTBEAT_SECONDS, MAX_LINE
from ..protocol.messages import Ready
from ..protocol.stream import ProtocolError, Stream
from ..telemetry import Span, logger
from . import loader

_MAX_BACKLOG = 2 * MAX_LINE
_LAST_WORDS = 4000
_ATTACH_SECONDS = 30
_EXIT_SECONDS = 1  # for the news that a process has ended to follow the failure to write to it


class Transport:
    """It belongs to the loop's thread."""

    def __init__(
        self,
        manager: SandboxManager,
        sandbox: Sandbox,
        on_ready: Callable[[Ready], None],
        on_line: Callable[[bytes], None],
        sealed_directory: str | None = None,
    ) -> None:
        """`on_ready` is called for each new relay. The stream starts afresh with it."""
        self._manager, self._sandbox = manager, sandbox
        self._on_ready, self._on_line = on_ready, on_line
        self._can_reattach: bool = getattr(sandbox, "can_reattach", False)
        self._stream = Stream()
        self._has_data = asyncio.Event()
        self._is_sealed = sealed_directory is not None
        # The name shows in tracebacks, and DSPy's cache answers a rerun only if its steps print the same.
        suffix = "" if getattr(sandbox, "has_own_disk", False) else f"-{uuid.uuid4().hex[:12]}"
        self._directory_name = sealed_directory or f".sandbox-rlm{suffix}"
        self._attempts = 0
        self._is_connected = False
        self._has_guest_loaded = False  # it has sent more than `Ready`, which comes before most of its imports
        self._relay: str | None = None
        self._outage: Span | None = None

    @property
    def is_attached(self) -> bool:
        """Whether the guest can be working on what we send. A step's time counts only while this is true."""
        return self._is_connected and self._has_guest_loaded

    def send(self, line: bytes) -> None:
        if self._stream.backlog > _MAX_BACKLOG:
            raise ProtocolError("calls without reading their answers")
        self._stream.send(line)
        self._has_data.set()

    async def run(self, start_deadline: float, patience: float) -> None:
        """Connect, and connect again after each loss. This ends only by raising."""
        try:
            await retrying(self._connect, "start the guest", start_deadline)
            while True:
                await retrying(self._connect, f"reconnect to {self._manager}", time.monotonic() + patience)
        except GaveUp as error:
            if self._relay is None:
                raise
            raise ConnectionLost(f"Lost the connection to the sandbox. {error} Raise start_timeout.") from None
        finally:
            self._is_connected = False
            self._end_outage("failed")

    async def seal(self, directory: str) -> None:
        """Once `run` has been cancelled: run seal.py, which readies the sandbox to be saved."""
        command, noise = loader.to_seal(directory), Clip(_LAST_WORDS)
        await self._sandbox.run(command.arguments, noise.write, noise.write)
        await self._sandbox.send(command.stdin)
        if (how := await self._sandbox.wait()) != "exit status 0":
            raise Ended(f"Compiling its packages failed ({how}). {noise.take().decode(errors='replace')}")

    async def _connect(self) -> None:
        """Serve one connection to its end. Raise `TryAgain` if it was of no use, so that the next one is delayed."""
        self._attempts += 1
        attempt = _Attempt(self._can_reattach)
        try:
            await until_one_ends(lambda: self._serve(attempt), lambda: self._watch(attempt))
        except TryAgain as error:
            attempt.is_over = True
            self._is_connected = False
            if attempt.has_begun or self._relay:
                await self._manager.raise_if_gone()  # first, since a sandbox that expired has lost no connection
            if attempt.has_begun and not self._can_reattach:
                raise ConnectionLost(f"Lost the connection to the sandbox: {error}") from None
            if attempt.ready.is_set():
                self._outage = self._manager.tracer.background_span("reconnect")
                logger.warning("Lost the connection to %s, and will make another: %s", self._manager, error)
            if not attempt.was_of_use:
                raise
        finally:
            attempt.is_over = True

    async def _serve(self, attempt: "_Attempt") -> None:
        def on_stdout(chunk: bytes) -> None:
            # The backend calls this, and would hide an error or take it for a lost connection.
            try:
                if not attempt.is_over:
                    self._receive(attempt, chunk)
            except Exception as error:
                attempt.fail(error)

        arguments, attempt.code = loader.to_attach(self._sandbox, self._directory_name, self._attempts, self._is_sealed)
        await self._sandbox.run(arguments, on_stdout, attempt.noise.write)
        attempt.has_begun = True
        await until_one_ends(lambda: self._write(attempt), lambda: self._wait_for_exit(attempt), attempt.until_failed)

    async def _write(self, attempt: "_Attempt") -> None:
        """The only writer, since concurrent writes may be reordered. What piles up during one goes in the next."""
        try:
            if attempt.code:
                await self._sandbox.send(attempt.code)
        except TryAgain:
            await asyncio.sleep(_EXIT_SECONDS)
            raise
        await attempt.ready.wait()
        while True:
            self._has_data.clear()
            while self._stream.has_data_to_write:
                await self._sandbox.send(self._stream.data_to_write())
            await self._has_data.wait()

    async def _wait_for_exit(self, attempt: "_Attempt") -> None:
        how = await self._sandbox.wait()
        if self._relay is None:
            not_found = how.endswith(("status 126", "status 127"))
            hint = " It needs a template with Python 3.10 or later on its PATH as python3." if not_found else ""
            raise Ended(f"The guest did not start ({how}).{hint}{attempt.last_words()}")
        raise TryAgain(f"The guest's first process ended ({how}).{attempt.last_words()}")

    async def _watch(self, attempt: "_Attempt") -> None:
        with anyio.move_on_after(_ATTACH_SECONDS if self._can_reattach else math.inf):
            await attempt.ready.wait()
        if not attempt.ready.is_set():
            raise TryAgain(f"There was no answer in {_ATTACH_SECONDS} s. {advice_on_silence(self._sandbox)}".strip())
        while not attempt.silence.is_too_long(self._stream.acknowledged, self._stream.backlog > 0):
            await asyncio.sleep(HEARTBEAT_SECONDS)
            attempt.was_of_use = True
        raise TryAgain(f"It went silent for {attempt.silence.limit * HEARTBEAT_SECONDS:g} s.")

    def _receive(self, attempt: "_Attempt", chunk: bytes) -> None:
        if not attempt.ready.is_set():
            ready, chunk = attempt.find_ready(chunk)
            if ready is None:
                return
            attempt.ready.set()
            self._attach(ready)
        attempt.silence.heard()
        self._has_guest_loaded |= bool(chunk)
        for line in self._stream.receive(chunk):
            attempt.was_of_use = True
            self._on_line(line)
        if self._stream.has_data_to_write:
            self._has_data.set()

    def _end_outage(self, outcome: str) -> None:
        if self._outage:
            self._outage.end(outcome=outcome)

    def _attach(self, ready: Ready) -> None:
        self._is_connected = True
        self._end_outage("ok")
        if ready.relay == self._relay:
            self._stream.reconnect()
            logger.info("Reconnected to %s", self._manager)
        else:
            self._relay, self._stream = ready.relay, Stream()
            self._on_ready(ready)


def advice_on_silence(sandbox: Sandbox | None) -> str:
    """What may keep a new command from answering, if the backend knows of something."""
    return getattr(sandbox, "silence_advice", "")


class Silence:
    """Counts the heartbeats that were missed in a row. A clock would take the host's own sleep for silence."""

    def __init__(self, can_reattach: bool) -> None:
        # A false alarm costs only a new connection if the backend can re-attach, and otherwise the whole session.
        self.limit = 5 if can_reattach else 15
        self._missed = 0
        self._has_heard = False
        self._unacknowledged_from: int | None = None

    def heard(self) -> None:
        self._has_heard = True

    def is_too_long(self, acknowledged: int, has_backlog: bool) -> bool:
        """Ask once for each heartbeat. It is also missed if we had data waiting and the guest acknowledged none."""
        is_healthy = self._has_heard and acknowledged != self._unacknowledged_from
        self._missed = 0 if is_healthy else self._missed + 1
        self._has_heard = False
        self._unacknowledged_from = acknowledged if has_backlog else None
        return self._missed >= self.limit


class _Attempt:
    """What lasts only as long as one connection."""

    def __init__(self, can_reattach: bool) -> None:
        self.has_begun = False  # the backend has started the loader
        self.was_of_use = False  # it carried a message, or lasted for a heartbeat
        self.is_over = False  # output that still comes is ignored
        self.code = b""  # for the loader to read
        self.ready = asyncio.Event()
        self.silence = Silence(can_reattach)
        self.noise = Clip(_LAST_WORDS)  # stderr, and what a template's login scripts print
        self._partial_line = b""
        self._failure: asyncio.Queue[Exception] = asyncio.Queue()

    def fail(self, error: Exception) -> None:
        self.is_over = True
        self._failure.put_nowait(error)

    async def until_failed(self) -> None:
        raise await self._failure.get()

    def find_ready(self, chunk: bytes) -> tuple[Ready | None, bytes]:
        """The relay's first line, if it has come, and what follows it."""
        rest = self._partial_line + chunk
        while b"\n" in rest:
            line, _, rest = rest.partition(b"\n")
            if ready := Ready.decode(line):
                return ready, rest
            self.noise.write(line + b"\n")
        self._partial_line = rest[-2 * _LAST_WORDS :]
        return None, b""

    def last_words(self) -> str:
        text = self.noise.take().decode(errors="replace").strip()
        return f" Its last output:\n{text}\n" if text else ""
