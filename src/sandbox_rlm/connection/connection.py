"""How the threads that use a sandbox reach the loop that talks to it.

Theory of operation. A calling thread hands each request to the loop, and waits on a `Pending` for the answer. The loop
keeps a request until it is answered, and sends it again if the process that had it dies. Every wait also ends when the
connection does, and then raises the first reason that was given to `end`. Whatever that reason is, the loop deletes the
sandbox before it stops. Messages from the guest are checked, since model code can forge them.
"""

import asyncio
import base64
import contextlib
import errno
import itertools
import time
from collections.abc import Callable, Iterator
from types import UnionType
from typing import Any, Protocol, TypeVar

from ..backends.base import BackendError, CanUpload, DiskFull, Sandbox, SandboxGone
from ..errors import Ended
from ..lifecycle import LoopThread, Pending, SandboxManager, retrying, until_one_ends
from ..protocol.limits import MAX_FIELDS
from ..protocol.messages import (
    NO_BODY,
    Answer,
    Broken,
    Died,
    Discard,
    Done,
    Message,
    Ready,
    Request,
    Restart,
    Upload,
    decode,
    encode,
)
from ..protocol.stream import ProtocolError
from ..values import codec, errors
from .transport import Transport, advice_on_silence

T = TypeVar("T")
Question = Request | Upload | Discard
Reply = Pending[bytes | OSError]

# How many seconds a caller waits for the deletion of a sandbox that exists, and of one that is still being made.
_DELETE_PATIENCE = 8
_CREATE_PATIENCE = 3
_START = "the start"  # holds the lease until the guest is ready


class Listener(Protocol):
    def on_message(self, message: Message, body: bytes) -> None:
        """Called on the loop's thread, with everything but the answers to requests."""


class Connection:
    """The way to one sandbox, for as long as that lives. Its `Transport` attaches again whenever the network drops.

    Any thread may use it, except where a method says otherwise.
    """

    def __init__(self, manager: SandboxManager, patience: float, sealed_directory: str | None = None) -> None:
        """The start, each transfer and each reconnection may take `patience` seconds.

        For a copy of a sealed sandbox, `sealed_directory` is what `seal` gave.
        """
        self.patience = patience
        self.start_deadline = self.deadline()
        self.tracer = manager.tracer
        self._manager = manager
        self._loop = LoopThread(self._live, self._clean_up, self.fail)
        self._ready: Pending[Ready] = Pending()
        self._end: Pending[Ended] = Pending()
        self._request_ids = itertools.count()
        self._deleted_by: float | None = None
        self._sealed_directory = sealed_directory
        self._sealed: Pending[str] = Pending()
        self._last_discard: Reply | None = None
        # These belong to the loop's thread.
        self._transport: Transport
        self._must_seal = asyncio.Event()
        self._unanswered: dict[int, tuple[Question, bytes, Reply]] = {}

    @property
    def sandbox(self) -> Sandbox | None:
        return self._manager.sandbox

    @property
    def memory(self) -> int | None:
        """The most bytes that the guest says it can use."""
        return self._ready.result.memory

    @property
    def ended(self) -> Ended | None:
        return self._end.result if self._end.is_finished else None

    def start(self, listener: Listener, quota_wait: float) -> None:
        self._listener = listener
        self._quota_deadline = min(self.start_deadline, time.monotonic() + quota_wait)
        self._manager.lease.hold(_START)
        self._loop.start()
        # Retries stop at the deadline by themselves, and can say more than a time-out can.
        if not self.finishes_by(self._ready, self.start_deadline + 0.5):
            raise Ended(f"{_too_slow('start the sandbox')} {advice_on_silence(self.sandbox)}".strip())
        self.call(self._manager.lease.release, _START)

    def end(self, reason: Ended) -> None:
        """Have the sandbox deleted. The first reason stands. It never blocks, so a finalizer may call it."""
        self._end.finish(reason)
        self._loop.stop()

    def fail(self, error: Exception) -> None:
        self.end(self._explain(error))

    def raise_if_ended(self) -> None:
        if self.ended:
            raise self.ended

    def wait_until_deleted(self) -> None:
        """After `end`. A slow deletion goes on in the background, and the process waits for it at exit."""
        if self._deleted_by is None:
            self._deleted_by = time.monotonic() + (_DELETE_PATIENCE if self.sandbox else _CREATE_PATIENCE)
        self._loop.join(max(self._deleted_by - time.monotonic(), 0))

    def keep_alive_until_the_end(self) -> None:
        self.call(self._manager.lease.hold, self)

    def kept_alive(self) -> contextlib.AbstractContextManager[None]:
        if (sandbox := self.sandbox) and sandbox.is_local:  # it has no lease, and waking the loop would slow each step
            return contextlib.nullcontext()
        return self._holding_the_lease()

    @contextlib.contextmanager
    def _holding_the_lease(self) -> Iterator[None]:
        holder = object()
        try:
            self.call(self._manager.lease.hold, holder)
            yield
        finally:
            self.call(self._manager.lease.release, holder)

    def deadline(self) -> float:
        """When a transfer that begins now has to be finished."""
        return time.monotonic() + self.patience

    def call(self, function: Callable[..., object], *args: object) -> None:
        self._loop.call(function, *args)

    def finishes_by(self, pending: Pending[Any], until: float) -> bool:
        pending.sleep(until - time.monotonic(), unless=self._end)
        if not pending.is_finished:
            self.raise_if_ended()
        return pending.is_finished

    def wait(self, pending: Pending[T], until: float, goal: str) -> T:
        if not self.finishes_by(pending, until):
            raise Ended(_too_slow(goal))
        return pending.result

    def ask(self, operation: str, *args: Any, until: float) -> Any:
        """Have the worker do something. If it cannot, this raises `OSError`."""
        reply = self._request(Request(next(self._request_ids), operation), codec.dumps(args))
        result = self.wait(reply, until, "get an answer from the sandbox")
        if isinstance(result, OSError):
            raise result
        return codec.loads(result)

    def upload(self, name: str, data: bytes, until: float) -> Reply:
        """Put a piece in the guest's inbox. The reply is an `OSError` if there is no room."""
        sandbox, reply = self.sandbox, Reply()
        if not isinstance(sandbox, CanUpload):
            return self._request(Upload(next(self._request_ids), name), b'"%b"' % base64.b64encode(data))

        async def upload() -> None:
            try:
                path = f"{self._ready.result.inbox}/{name}"
                await retrying(lambda: sandbox.upload(path, data), "upload a file", until)
                reply.finish(b"")
            except DiskFull as error:
                reply.finish(OSError(errno.ENOSPC, f"The sandbox's disk is full. {error}"))
            except Exception as error:
                self.fail(error)

        self._wait_for_discards(until)
        self._loop.spawn(upload)
        return reply

    def discard(self, pieces: list[str]) -> None:
        if pieces:
            self._last_discard = self._request(Discard(next(self._request_ids), pieces), NO_BODY)

    def seal(self) -> str:
        """End the guest's processes for good, so that the sandbox can be saved. Gives the guest's private directory."""
        self._wait_for_discards(self.deadline())
        self.call(self._must_seal.set)
        return self.wait(self._sealed, self.deadline(), "compile the packages")

    def _wait_for_discards(self, until: float) -> None:
        """An upload or a seal bypasses the stream, so it could arrive before a discard has freed the disk."""
        if reply := self._last_discard:
            self.finishes_by(reply, until)

    def _request(self, request: Question, body: bytes) -> Reply:
        reply = Reply()
        self.call(self._send_request, request, encode(request, body), reply)
        return reply

    # The rest is for the loop's thread.

    @property
    def is_attached(self) -> bool:
        return self._transport.is_attached

    def send(self, line: bytes) -> None:
        self._transport.send(line)

    async def _live(self) -> None:
        sandbox = await self._manager.create(self._quota_deadline)
        self._transport = Transport(self._manager, sandbox, self._on_new_relay, self._on_line, self._sealed_directory)
        await until_one_ends(self._talk, self._manager.keep_alive)

    async def _talk(self) -> None:
        """Carry messages until the loop stops, or until `seal` is called."""
        await until_one_ends(lambda: self._transport.run(self.start_deadline, self.patience), self._must_seal.wait)
        directory = self._ready.result.inbox
        await retrying(lambda: self._transport.seal(directory), "compile the packages", self.deadline())
        self._sealed.finish(directory)
        await asyncio.Event().wait()

    async def _clean_up(self) -> None:
        self.end(Ended("The process is exiting."))  # the only other reason for the loop to stop
        self._unanswered.clear()
        await self._manager.delete()

    def _send_request(self, request: Question, line: bytes, reply: Reply) -> None:
        self._unanswered[request.id] = request, line, reply
        self.send(line)

    def _on_new_relay(self, ready: Ready) -> None:
        if self._ready.is_finished:
            self._on_death(Died("it was killed along with the process that watches it", "", True), Question)
        self._ready.finish(ready)

    def _on_line(self, line: bytes) -> None:
        if self.ended:
            return
        message, body = decode(line, MAX_FIELDS)
        match message:
            case Answer() if message.id in self._unanswered:
                *_, reply = self._unanswered.pop(message.id)
                reply.finish(errors.loads_os_error(body) if message.failed else body)
            case Died():
                self._on_death(message, Request)
            case Done() if message.libraries and (note_imports := getattr(self.sandbox, "note_imports", None)):
                note_imports(message.libraries)  # for the local backend's warm parent
                self._listener.on_message(message, body)
            case Broken():
                raise ProtocolError(message.what[:200])
            case _:
                self._listener.on_message(message, body)

    def _on_death(self, died: Died, lost_kinds: type | UnionType) -> None:
        """Ask for a new worker, and repeat the unanswered requests of the kinds that the dead process handled."""
        self._listener.on_message(died, b"")
        self.send(encode(Restart()))
        for request, line, _ in self._unanswered.values():
            if isinstance(request, lost_kinds):
                self.send(line)

    def _explain(self, error: Exception) -> Ended:
        if isinstance(error, Ended):
            return error
        if isinstance(error, ProtocolError):
            return Ended(error.explanation())
        if isinstance(error, SandboxGone):
            return self._manager.lease.explain(error)
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            reason = Ended("The host has too many open files. Raise the limit (ulimit -n), or run fewer calls at once.")
        else:
            reason = Ended(str(error) if isinstance(error, BackendError) else f"The backend failed: {error!r}")
        reason.__cause__ = error
        return reason

    def __str__(self) -> str:
        return str(self._manager)


def _too_slow(goal: str) -> str:
    return f"It took too long to {goal}. Try again, or raise start_timeout."
