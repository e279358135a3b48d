"""The guest's lasting process. It stands between the host and one worker after another.

Theory of operation. The relay runs no model code, so whatever a worker does (hold the GIL, print for ever, crash),
something still drains stdin, caps the output, delivers interrupts and reports the death. Messages may be on their way
to a worker as it dies, and must not reach its successor. So the relay drops them until the host, having seen `Died`,
says `Restart`.
"""

import binascii
import contextlib
import gc
import math
import os
import select
import signal
import time
from typing import TYPE_CHECKING, NoReturn

from ...protocol.messages import (
    Answer,
    Broken,
    Died,
    Discard,
    Done,
    Execute,
    Interrupt,
    Output,
    Restart,
    Upload,
    decode,
    decode_trusted,
    encode,
    opening,
)
from ...protocol.stream import ProtocolError
from ...values import errors
from .. import memory, phase
from ..inbox import Inbox
from ..memory import Gauge
from .host_end import HostEnd
from .printed import Printed
from .worker_process import SIGNALS_THAT_THE_RELAY_CATCHES, WorkerProcess

if TYPE_CHECKING:
    from socket import socket

_EXECUTE, _DONE = opening(Execute), opening(Done)
_FOR_THE_RELAY = tuple(map(opening, (Interrupt, Restart, Upload, Discard)))
_REPEAT_SECONDS = 1
_LOOK_AGAIN_SECONDS = 0.01
_SHORTEST_RESTART_SECONDS = 0.05  # so that workers which die at once do not keep a processor busy


def serve(directory: str, ready: bytes, listener: "socket | None" = None) -> NoReturn:
    """Each connection is sent `ready` first. Without a `listener` to bring more, stdin and stdout are the only one."""
    gc.freeze()  # or a worker's first collection would copy every page that it shares with the relay
    gc.enable()
    _Relay(directory, listener, ready).serve()
    os._exit(0)


def _reap_children() -> dict[int, int]:
    """The status of each that has ended. As process 1 of a local sandbox, the relay is also the parent of orphans."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = child[1]
    return ended


class _Step:
    """The step that the worker has been given, and how far the relay is with stopping it."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.was_interrupted = False
        self.interrupt_at = self.kill_at = math.inf


class _Relay:
    def __init__(self, directory: str, listener: "socket | None", ready: bytes) -> None:
        self._inbox = Inbox(directory)
        self._working_directory = os.getcwd()
        self._gauge = Gauge()
        self._printed = Printed()
        self._step: _Step | None = None
        self._pieces: list[str] = []  # of answers that were meant for the current worker
        self._signalled, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in SIGNALS_THAT_THE_RELAY_CATCHES:  # so `pkill python` costs only a worker
            signal.signal(number, lambda *_: None)
        self._worker: WorkerProcess | None = None
        self._start_worker()
        self._host = HostEnd(ready, listener)

    def serve(self) -> None:
        try:
            while True:
                timeout = min(self._do_what_is_due(), self._host.flush())
                if self._host.is_gone_for_good:
                    return
                self._handle(self._wait(timeout))
        finally:
            if self._worker:
                self._worker.kill("the host has gone")

    def _wait(self, timeout: float) -> list[int]:
        readers, writers = [self._signalled, *self._host.readers()], self._host.writers()
        if worker := self._worker:
            readers += worker.open_pipes - {worker.messages} if self._host.is_behind else worker.open_pipes
            writers += worker.writers()
        return select.select(readers, writers, [], max(timeout, 0))[0]

    def _handle(self, readable: list[int]) -> None:
        if self._signalled in readable:
            os.read(self._signalled, 4096)
            ended = _reap_children()
            if self._worker and self._worker.pid in ended:
                self._report_death(self._worker, self._worker.cause_of_death(ended[self._worker.pid]))
        if worker := self._worker:
            if worker.printed in readable:
                self._printed.write(worker.read_printed())
            if worker.messages in readable:
                self._pass_to_host(worker)
            worker.flush()
        for line in self._host.receive(readable):
            if line.startswith(_FOR_THE_RELAY):
                self._obey(line)
            else:
                self._pass_to_worker(line)

    def _start_worker(self) -> None:
        with contextlib.suppress(OSError):  # the last one may have deleted or moved it
            os.makedirs(self._working_directory, exist_ok=True)
            os.chdir(self._working_directory)
        self._worker, self._worker_started = WorkerProcess(self._inbox.directory, self._gauge), time.monotonic()
        self._memory = memory.Watch(self._gauge, self._worker.pid)

    def _obey(self, line: bytes) -> None:
        message, body = decode_trusted(line)
        match message:
            case Interrupt() if self._step and self._step.number == message.step:
                self._step.interrupt_at, self._step.kill_at = 0, time.monotonic() + message.grace
            case Restart() if self._worker is None:
                time.sleep(max(self._worker_started + _SHORTEST_RESTART_SECONDS - time.monotonic(), 0))
                self._start_worker()
            case Discard():
                self._inbox.discard(message.pieces)
                self._host.send(encode(Answer(message.id, False, [])))
            case Upload():
                try:
                    self._inbox.write(message.name, binascii.a2b_base64(memoryview(body)[1:-1]))
                    self._host.send(encode(Answer(message.id, False, [])))
                except OSError as error:
                    self._host.send(encode(Answer(message.id, True, []), errors.dumps_os_error(error)))

    def _pass_to_worker(self, line: bytes) -> None:
        if self._worker:  # forward it before decoding it, so that the worker starts sooner
            pipe = self._worker.steps if line.startswith(_EXECUTE) else self._worker.other_messages
            pipe.send(line)
        message, _ = decode_trusted(line)
        pieces = message.pieces if isinstance(message, Answer) else []
        if self._worker is None:
            self._inbox.discard(pieces)
            return
        self._pieces += pieces
        if isinstance(message, Execute):
            self._step = _Step(message.step)
            self._printed.begin_step(message.stream)
            self._memory.begin_step()

    def _pass_to_host(self, worker: WorkerProcess) -> None:
        try:
            for line in worker.read_messages():
                self._host.send(self._completed(line, worker) if line.startswith(_DONE) else line + b"\n")
        except ProtocolError as error:
            self._host.send(encode(Broken(str(error))))

    def _completed(self, line: bytes, worker: WorkerProcess) -> bytes:
        """The worker's `Done`, with what only the relay knows."""
        was_interrupted = self._end_step(worker)
        worker.phase.set(phase.WAITING)
        if not (self._printed or was_interrupted):
            self._printed.end_step()
            return line + b"\n"
        done, body = decode(line)
        assert isinstance(done, Done)
        return encode(done._replace(text=self._printed.end_step(done.text), interrupted=was_interrupted), body)

    def _end_step(self, worker: WorkerProcess) -> bool:
        """Gives whether the step was interrupted."""
        self._printed.write(worker.read_printed())
        self._send_batch()
        step, self._step = self._step, None
        return step is not None and step.was_interrupted

    def _send_batch(self) -> None:
        if text := self._printed.take_batch():
            self._host.send(encode(Output(text)))

    def _report_death(self, worker: WorkerProcess, cause: str) -> None:
        self._pass_to_host(worker)
        self._end_step(worker)
        self._host.send(encode(Died(cause, self._printed.end_step(), worker.phase.get() != phase.WAITING)))
        worker.close()
        self._inbox.discard(self._pieces)
        self._worker, self._pieces = None, []

    def _do_what_is_due(self) -> float:
        """Gives the seconds until the next thing is."""
        step, worker = self._step, self._worker
        if step is None or worker is None:
            return math.inf
        now, is_running = time.monotonic(), worker.phase.get() == phase.RUNNING
        with contextlib.suppress(ProcessLookupError):
            if now >= step.kill_at:
                worker.kill("it did not stop when asked, so it was killed")
                step.kill_at = math.inf
            elif now >= step.interrupt_at:
                step.interrupt_at = now + (_REPEAT_SECONDS if is_running else _LOOK_AGAIN_SECONDS)
                if is_running:
                    step.was_interrupted = True
                    worker.interrupt()
            if self._memory.seconds_to_next_look() <= 0 and not self._memory.look(is_running):
                worker.kill(worker.out_of_memory)
        if not self._host.is_behind and self._printed.seconds_to_next_batch() <= 0:
            self._send_batch()
        next_batch = math.inf if self._host.is_behind else self._printed.seconds_to_next_batch()
        return min(step.interrupt_at - now, step.kill_at - now, self._memory.seconds_to_next_look(), next_batch)
