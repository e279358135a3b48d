"""The host's end of the channel. It trusts nothing that it reads, and everything that it holds is bounded."""

import asyncio
import contextlib
import itertools
import threading
import time
from collections.abc import Awaitable, Callable
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from ..protocol import values
from ..protocol.clip import Clip
from ..protocol.limits import MAX_FIELDS, MAX_LINE, KiB
from ..protocol.lines import LineBuffer, ProtocolError
from ..protocol.messages import (
    Alive,
    Answer,
    Call,
    Died,
    Done,
    Need,
    Output,
    Ready,
    Request,
    Resume,
    decode,
    encode,
    opening,
)
from .loop import Loop

T = TypeVar("T")
Event = tuple[Call | Need | Resume | Output, bytes]

_MAX_QUEUED = 2 * MAX_LINE
_QUEUE_OVERHEAD = 4 * KiB  # counted for each message, so that a flood of small ones reaches the limit too
_LAST_WORDS = 4000


class Ended(Exception):
    """The session is over. The message says why."""


class Pending(Generic[T]):
    """A result for one waiting thread. A `Future` has a lock, which Ctrl-C can leave held against the loop."""

    def __init__(self) -> None:
        self.results: list[T] = []
        self._wake: SimpleQueue[None] = SimpleQueue()

    def finish(self, result: T) -> None:
        self.results.append(result)
        self.wake()

    def wake(self) -> None:
        self._wake.put(None)

    def sleep(self, timeout: float) -> None:
        with contextlib.suppress(Empty):
            self._wake.get(timeout=min(max(timeout, 0), threading.TIMEOUT_MAX))


class Channel:
    """`receive`, `receive_noise` and `write_forever` run on the loop. The rest is for other threads."""

    def __init__(self, loop: Loop) -> None:
        self.inbox: str | None = None  # known once the worker is ready
        self.ready = asyncio.Event()
        self.ended: Ended | None = None
        self.chunks_heard = 0
        self._loop = loop
        self._lines = LineBuffer(MAX_LINE)
        self._noise = Clip(_LAST_WORDS)
        self._last_step = 0
        self._done: tuple[Done, bytes] | None = None
        self._events: SimpleQueue[tuple[Event | None, int]] = SimpleQueue()
        self._queued = self._taken = 0
        self._unsent = bytearray()
        self._has_unsent = asyncio.Event()
        self._request_ids = itertools.count()
        self._requests: dict[int, Pending[tuple[bool, bytes]]] = {}
        self._awaited: set[Pending[Any]] = set()

    def end(self, reason: Ended) -> None:
        """The first reason stands. It never blocks, so a finalizer may call it."""
        self.ended = self.ended or reason
        self.wake()
        for pending in list(self._awaited):
            pending.wake()
        self._loop.stop()

    def raise_if_ended(self) -> None:
        if self.ended:
            raise self.ended

    def finishes_by(self, pending: Pending[Any], until: float) -> bool:
        try:
            self._awaited.add(pending)
            if not (pending.results or self.ended):
                pending.sleep(until - time.monotonic())
        finally:
            self._awaited.discard(pending)
        self.raise_if_ended()
        return bool(pending.results)

    def send(self, line: bytes) -> None:
        self._loop.call(self._enqueue, line)

    def begin_step(self, step: int, line: bytes) -> None:
        """Safe to repeat, so a caller that was interrupted can make sure. The step is sent once."""
        self._loop.call(self._begin_step, step, line)

    def result_of(self, step: int) -> tuple[Done, bytes] | None:
        done = self._done
        return done if done and done[0].step == step else None

    def next_event(self, timeout: float) -> Event | None:
        """None if the time passed, or if something else needs a look: a result, the end, or whatever called `wake`."""
        try:
            event, size = self._events.get(timeout=timeout)
        except Empty:
            return None
        self._taken += size
        return event

    def events_before_done(self) -> list[Event]:
        """A result overtakes the queue, so that a Ctrl-C at the wrong moment cannot lose it."""
        return [event for _ in range(self._events.qsize()) if (event := self.next_event(0))]

    def wake(self) -> None:
        self._events.put((None, 0))

    def request(self, job: str, *args: Any) -> Pending[tuple[bool, bytes]]:
        """Gives whether the job failed, and the answer's body."""
        id = next(self._request_ids)
        answer = self._requests[id] = Pending()
        self.send(encode(Request(id, job), values.dumps(args)))
        return answer

    def receive(self, chunk: bytes) -> None:
        self.chunks_heard += 1
        if self.ended:
            return
        try:
            for line in self._lines.feed(chunk):
                if self.inbox or line.startswith(opening(Ready)):
                    self._route(line)
                else:
                    self.receive_noise(line + b"\n")  # from the template's login scripts
        except ProtocolError as error:
            self.end(broken_protocol(error))

    def receive_noise(self, chunk: bytes) -> None:
        self._noise.write(chunk)

    def last_words(self, text: str = "") -> str:
        text = (text or self._noise.take().decode(errors="replace")).strip()
        return f" Its last output:\n{text[-_LAST_WORDS:]}\n" if text else ""

    async def write_forever(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        """The only writer, since concurrent writes may be reordered. What piles up during one goes in the next."""
        while True:
            await self._has_unsent.wait()
            self._has_unsent.clear()
            data, self._unsent = bytes(self._unsent), bytearray()
            await write(data)

    def _begin_step(self, step: int, line: bytes) -> None:
        if step > self._last_step:
            self._last_step, self._done = step, None
            self._enqueue(line)

    def _enqueue(self, line: bytes) -> None:
        if len(self._unsent) > _MAX_QUEUED:
            self.end(broken_protocol("calls without reading their answers"))
        else:
            self._unsent += line
            self._has_unsent.set()

    def _route(self, line: bytes) -> None:
        message, body = decode(line, MAX_FIELDS)
        match message:
            case Done() if self._last_step and message.step == self._last_step and not self.result_of(message.step):
                self._done = message, body
                self.wake()
            case Call() | Need() | Resume() | Output():
                size = len(line) + _QUEUE_OVERHEAD
                self._queued += size
                if self._queued - self._taken > _MAX_QUEUED:
                    raise ProtocolError("a flood of messages")
                self._events.put(((message, body), size))
            case Answer() if message.id in self._requests:
                self._requests.pop(message.id).finish((message.failed, body))
            case Alive():
                pass
            case Ready() if not self.inbox:
                self.inbox = message.inbox
                self.ready.set()
            case Died():
                cause = " (most likely it ran out of memory)" if message.how == "killed by SIGKILL" else ""
                self.end(Ended(f"The worker died: {message.how[:80]}{cause}.{self.last_words(message.text)}"))
            case _:
                raise ProtocolError(f"a message that answers nothing: {line[:80]!r}")


def broken_protocol(what: object) -> Ended:
    return Ended(f"The guest broke the protocol: it sent {what}.")
