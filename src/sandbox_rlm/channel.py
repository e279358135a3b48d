"""The host's end of the channel. It trusts nothing that it reads, and everything that it holds is bounded."""

import asyncio
import itertools
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any

from .loop import Loop
from .wire import values
from .wire.clip import Clip
from .wire.limits import MAX_LINE, KiB
from .wire.lines import LineBuffer, ProtocolError
from .wire.messages import Alive, Answer, Call, Died, Done, Need, Output, Ready, Request, decode, encode, opening

Event = tuple[Call | Need | Output, bytes]

_MAX_QUEUED = 2 * MAX_LINE
_QUEUE_OVERHEAD = 4 * KiB  # counted for each message, so that a flood of small ones reaches the limit too
_LAST_WORDS = 4000


class Ended(Exception):
    """The session is over. The message says why."""


class Channel:
    """`receive`, `receive_noise` and `write_forever` run on the loop. The rest is for other threads."""

    def __init__(self, loop: Loop) -> None:
        self.ready: Future[str] = Future()
        self.ended: Future[Ended] = Future()
        self.done: tuple[Done, bytes] | None = None
        self.chunks_heard = 0
        self._loop = loop
        self._lines = LineBuffer(MAX_LINE)
        self._noise = Clip(_LAST_WORDS)
        self._step: int | None = None
        self._events: SimpleQueue[tuple[Event | None, int]] = SimpleQueue()
        self._queued = self._taken = 0
        self._unsent = bytearray()
        self._has_unsent = asyncio.Event()
        self._request_ids = itertools.count()
        self._requests: dict[int, Future[tuple[bool, bytes]]] = {}
        self._end_once = threading.Lock()

    def end(self, reason: Ended) -> None:
        """The first reason stands. It never blocks, so a finalizer may call it."""
        if self._end_once.acquire(blocking=False):
            self.ended.set_result(reason)
            self.wake()
            self._loop.stop()

    def raise_if_ended(self) -> None:
        if self.ended.done():
            raise self.ended.result()

    def send(self, line: bytes) -> None:
        self._loop.call(self._enqueue, line)

    def begin_step(self, step: int, line: bytes) -> None:
        self.done, self._step = None, step
        self.send(line)

    def next_event(self, timeout: float) -> Event | None:
        """None if the time passed, or if something else needs a look: `done`, `ended` or whatever called `wake`."""
        try:
            event, size = self._events.get(timeout=timeout)
        except Empty:
            return None
        self._taken += size
        return event

    def events_before_done(self) -> list[Event]:
        """`done` overtakes the queue, so that a Ctrl-C at the wrong moment cannot lose it."""
        return [event for _ in range(self._events.qsize()) if (event := self.next_event(0))]

    def wake(self) -> None:
        self._events.put((None, 0))

    def request(self, job: str, *args: Any) -> Future[tuple[bool, bytes]]:
        """Gives whether the job failed, and the answer's body."""
        id = next(self._request_ids)
        answer = self._requests[id] = Future()
        self.send(encode(Request(id, job), values.dumps(args)))
        return answer

    def receive(self, chunk: bytes) -> None:
        self.chunks_heard += 1
        if self.ended.done():
            return
        try:
            for line in self._lines.feed(chunk):
                if self.ready.done() or line.startswith(opening(Ready)):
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

    def _enqueue(self, line: bytes) -> None:
        if len(self._unsent) > _MAX_QUEUED:
            self.end(broken_protocol("calls without reading their answers"))
        else:
            self._unsent += line
            self._has_unsent.set()

    def _route(self, line: bytes) -> None:
        message, body = decode(line)
        match message:
            case Done() if message.step == self._step:
                self.done, self._step = (message, body), None
                self.wake()
            case Call() | Need() | Output():
                size = len(line) + _QUEUE_OVERHEAD
                self._queued += size
                if self._queued - self._taken > _MAX_QUEUED:
                    raise ProtocolError("a flood of messages")
                self._events.put(((message, body), size))
            case Answer() if message.id in self._requests:
                self._requests.pop(message.id).set_result((message.failed, body))
            case Alive():
                pass
            case Ready() if not self.ready.done():
                self.ready.set_result(message.inbox)
            case Died():
                cause = " (most likely it ran out of memory)" if message.how == "killed by SIGKILL" else ""
                self.end(Ended(f"The worker died: {message.how[:80]}{cause}.{self.last_words(message.text)}"))
            case _:
                raise ProtocolError(f"a message that answers nothing: {line[:80]!r}")


def broken_protocol(what: object) -> Ended:
    return Ended(f"The guest broke the protocol: it sent {what}.")
