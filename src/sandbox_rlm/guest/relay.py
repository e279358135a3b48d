"""The guest's first process. It forks the worker and stands between it and the host.

It runs no model code, so whatever the worker does (hold the GIL, print for ever, crash), something still drains stdin,
caps the output, delivers interrupts and reports the death.
"""

import codecs
import contextlib
import os
import select
import signal
import sys
import time

from ..protocol.clip import Clip
from ..protocol.limits import HEARTBEAT_SECONDS, MAX_LINE, MAX_PRINTED, KiB
from ..protocol.lines import LineBuffer, ProtocolError
from ..protocol.messages import Alive, Died, Done, Execute, Interrupt, Output, Ready, decode, encode, opening
from .worker import Worker

_PIPE_SIZE = 16 * os.sysconf("SC_PAGESIZE")
_BATCH_SECONDS = 0.05
_DONE = opening(Done)


def main(inbox: str, shut_sockets: bool) -> None:
    if shut_sockets:
        try:
            from . import seccomp

            seccomp.shut_sockets()
        except (OSError, ImportError) as error:
            sys.exit(f"Cannot turn the network off ({error}). Use another template or backend, or set network=True.")
    worker_reads, to_worker = os.pipe()
    from_worker, worker_writes = os.pipe()
    printed, worker_prints = os.pipe()
    pid = os.fork()
    for fd in (worker_reads, worker_writes, worker_prints) if pid else (to_worker, from_worker, printed):
        os.close(fd)
    if pid == 0:
        os.setpgid(0, 0)
        Worker(inbox, worker_reads, worker_writes, worker_prints).serve()
    try:
        _Relay(pid, to_worker, from_worker, printed).serve(inbox)
    except ProtocolError as error:
        os.write(1, encode(Died(f"it broke the protocol with {error}", "")))
    finally:
        _signal_group(pid, signal.SIGKILL)
    os._exit(0)


class _Relay:
    def __init__(self, pid: int, to_worker: int, from_worker: int, printed: int) -> None:
        self._pid = pid
        self._to_worker, self._from_worker, self._printed = to_worker, from_worker, printed
        self._to_host = open(1, "wb")  # noqa: SIM115
        self._host_lines, self._worker_lines = LineBuffer(MAX_LINE), LineBuffer(MAX_LINE)
        self._unsent = bytearray()
        self._output = Clip()
        self._live: _LiveOutput | None = None
        self._step: int | None = None
        self._spoke_at = 0.0

    def serve(self, inbox: str) -> None:
        child_ended, wake = os.pipe()
        for fd in (wake, self._to_worker, self._from_worker, self._printed):
            os.set_blocking(fd, False)
        signal.set_wakeup_fd(wake)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        os.write(wake, b"\0")  # in case it ended before the handler was in place
        self._send(b"\n" + encode(Ready(inbox)))  # a login script may have left half a line
        sources = [0, self._printed, self._from_worker, child_ended]
        while True:
            readable, _, _ = select.select(sources, [self._to_worker] if self._unsent else [], [], self._speak_up())
            for fd in readable:
                data = _read(fd)
                if fd == 0:
                    if not data:
                        return
                    self._on_host_data(data)
                elif fd == child_ended:
                    if self._report_death():
                        return
                elif data == b"":
                    sources.remove(fd)
                elif data:
                    (self._on_printed if fd == self._printed else self._on_worker_data)(data)
            self._feed_worker()

    def _feed_worker(self) -> None:
        if self._unsent:
            with contextlib.suppress(BlockingIOError, BrokenPipeError):
                del self._unsent[: os.write(self._to_worker, self._unsent)]

    def _on_host_data(self, data: bytes) -> None:
        self._unsent += data
        self._feed_worker()  # first, so that it works while we read along
        for line in self._host_lines.feed(data):
            message, _ = decode(line)
            if isinstance(message, Interrupt) and message.step == self._step:
                _signal_group(self._pid, signal.SIGINT)
            elif isinstance(message, Execute):
                self._step, self._spoke_at = message.step, time.monotonic()
                self._live = _LiveOutput() if message.stream else None

    def _on_worker_data(self, data: bytes) -> None:
        for line in self._worker_lines.feed(data):
            self._send(self._with_output(line) if line.startswith(_DONE) else line + b"\n")

    def _on_printed(self, data: bytes) -> None:
        self._output.write(data)
        if self._live:
            self._live.batch.write(data)

    def _with_output(self, line: bytes) -> bytes:
        self._end_step()
        if not self._output:
            return line + b"\n"
        done, body = decode(line)
        assert isinstance(done, Done)
        if done.text:
            self._output.end_line()
            self._output.write(done.text.encode(errors="replace"))
        return encode(done._replace(text=self._output.take().decode(errors="replace")), body)

    def _end_step(self) -> None:
        # One read empties a pipe. More could go on for ever beside a thread that never stops printing.
        self._on_printed(_read(self._printed) or b"")
        if self._live and self._live.batch:
            self._send(self._live.take())
        self._step = self._live = None

    def _report_death(self) -> bool:
        pid, status = os.waitpid(self._pid, os.WNOHANG)
        if pid:
            self._on_worker_data(_read(self._from_worker) or b"")
            code = os.waitstatus_to_exitcode(status)
            names = {number.value: number.name for number in signal.Signals}
            how = f"exit status {code}" if code >= 0 else f"killed by {names.get(-code, f'signal {-code}')}"
            self._end_step()
            self._send(encode(Died(how, self._output.take().decode(errors="replace"))))
        return bool(pid)

    def _speak_up(self) -> float | None:
        """Send live output or a heartbeat if one is due, and say how long to wait for the next."""
        if self._step is None:
            return None
        live = self._live if self._live and self._live.batch else None
        wait = self._spoke_at + (_BATCH_SECONDS if live else HEARTBEAT_SECONDS) - time.monotonic()
        if wait > 0:
            return wait
        self._send(live.take() if live else encode(Alive()))
        return HEARTBEAT_SECONDS

    def _send(self, data: bytes) -> None:
        self._to_host.write(data)
        self._to_host.flush()
        self._spoke_at = time.monotonic()


class _LiveOutput:
    """A step's output in batches. After the first MiB they shrink, so an endless print becomes a trickle."""

    def __init__(self) -> None:
        self.batch = Clip()
        self._sent = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def take(self) -> bytes:
        data = self.batch.take()
        self._sent += len(data)
        if self._sent > MAX_PRINTED:
            self.batch = Clip(4 * KiB)
        return encode(Output(self._decoder.decode(data)))


def _read(fd: int) -> bytes | None:
    try:
        return os.read(fd, _PIPE_SIZE)
    except BlockingIOError:
        return None


def _signal_group(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)
