"""The worker's pipes to the host, through the relay. Any thread can ask the host something and wait for its answer.

Theory of operation. Steps arrive on one pipe, which only the main thread reads. All else arrives on a second, whose
reader thread hands each answer to the thread that asked, by its id, and each request to a third thread. So the host is
served while a step runs. All threads write to one pipe, a whole line at a time.
"""

import itertools
import os
import select
import signal
import threading
from collections.abc import Callable
from queue import SimpleQueue

from ...protocol.limits import MAX_CALLS_AT_ONCE, MAX_MESSAGE
from ...protocol.messages import NO_BODY, Answer, Execute, Message, Request, decode_trusted, encode
from ..memory import LOW_MEMORY


class Link:
    def __init__(self, steps: int, reads: int, writes: int, on_unclaimed: Callable[[list[str]], None]) -> None:
        """`on_unclaimed` gets the pieces of an answer that nobody waits for any more."""
        self._steps = open(steps, "rb")  # noqa: SIM115
        self._reads, self._writes = reads, writes
        self._on_unclaimed = on_unclaimed
        self._requests: SimpleQueue[tuple[Request, bytes]] = SimpleQueue()
        self._pid = os.getpid()
        self._ids = itertools.count()
        self._write_lock = threading.Lock()
        self._room = threading.Condition()
        self._answers: dict[int, SimpleQueue[tuple[Answer, bytes]]] = {}
        self._sizes: dict[int, int] = {}

    def listen(self, on_request: Callable[[Request, bytes], None]) -> None:
        def serve_requests() -> None:
            while True:
                on_request(*self._requests.get())

        def run_or_die(job: Callable[[], None]) -> None:
            try:
                job()
            finally:
                os.killpg(0, signal.SIGKILL)  # a worker that cannot hear the host is of no use

        # Both start now, since there may be no memory for a thread later.
        for job in (self._read, serve_requests):
            threading.Thread(target=run_or_die, args=(job,), name="sandbox-link", daemon=True).start()

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    def next_step(self) -> tuple[Execute, bytes]:
        """Steps come on a pipe of their own, so that no other thread has to wake for them."""
        while True:
            try:
                self._steps.peek()  # takes nothing, so it is safe to repeat
                break
            except BaseException:  # from a signal handler that an earlier step left behind
                os.fstat(self._steps.fileno())  # raises if that step closed the pipe instead
        step, body = decode_trusted(self._steps.readline()[:-1])
        assert isinstance(step, Execute)
        return step, body

    def send(self, message: Message, body: bytes = NO_BODY) -> None:
        line = encode(message, body)
        with self._write_lock:
            if len(line) <= select.PIPE_BUF:
                os.write(self._writes, line)
                return
            # A signal would end a long write early, and its handler could raise with half a line sent.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
            try:
                signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGALRM, signal.SIGCHLD, LOW_MEMORY))
                rest = memoryview(line)
                while rest:
                    rest = rest[os.write(self._writes, rest) :]
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def ask(self, question: Callable[[int], Message], body: bytes) -> tuple[Answer, bytes]:
        if self.is_forked:
            raise RuntimeError("A child process cannot reach the host. Use threads for this, not processes.")
        id = next(self._ids)
        try:
            with self._room:
                self._room.wait_for(lambda: self._has_room_for(len(body)))
                self._sizes[id] = len(body)
            answer = self._answers[id] = SimpleQueue()
            self.send(question(id), body)
            return answer.get()
        finally:
            if (unread := self._answers.pop(id, None)) and not unread.empty():
                self._on_unclaimed(unread.get()[0].pieces)
            with self._room:
                self._sizes.pop(id, None)
                self._room.notify_all()

    def _has_room_for(self, size: int) -> bool:
        sizes = self._sizes.values()
        return not sizes or (len(sizes) < MAX_CALLS_AT_ONCE and sum(sizes) + size <= MAX_MESSAGE)

    def _read(self) -> None:
        with open(self._reads, "rb") as lines:
            for line in lines:
                message, body = decode_trusted(line[:-1])
                if isinstance(message, Request):
                    self._requests.put((message, body))
                elif isinstance(message, Answer) and (waiting := self._answers.get(message.id)):
                    waiting.put((message, body))
                elif isinstance(message, Answer):
                    self._on_unclaimed(message.pieces)
