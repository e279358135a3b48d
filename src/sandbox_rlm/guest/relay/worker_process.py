"""One worker as the relay sees it: a forked child in a process group of its own, and its pipes."""

import contextlib
import itertools
import os
import signal
from typing import NoReturn

from ...protocol.limits import MAX_LINE
from ...protocol.stream import LineBuffer
from ..memory import Gauge
from ..phase import Phase
from ..worker.local_limits import STILL_WRITING
from ..worker.worker import Worker

SIGNALS_THAT_THE_RELAY_CATCHES = (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_HIGHEST_DESCRIPTOR = 1024  # `select` takes none above it
_PIPE_SIZE = 16 * os.sysconf("SC_PAGESIZE")


class _PipeToWorker:
    """Keeps what the pipe has no room for, so that the relay never waits."""

    def __init__(self) -> None:
        self.theirs, self.ours = os.pipe()
        self.unwritten = bytearray()

    def send(self, line: bytes) -> None:
        self.unwritten += line + b"\n"
        self.flush()

    def flush(self) -> None:
        try:
            del self.unwritten[: os.write(self.ours, self.unwritten)]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            self.unwritten.clear()


class WorkerProcess:
    def __init__(self, directory: str, gauge: Gauge) -> None:
        self.phase = Phase()
        self.out_of_memory = "it ran out of memory" + gauge.limit_in_words
        self._why_killed: str | None = None
        self._lines = LineBuffer(MAX_LINE)
        self.steps, self.other_messages = _PipeToWorker(), _PipeToWorker()
        self.messages, writes = os.pipe()
        self.printed, prints = os.pipe()
        self._our_ends = (self.steps.ours, self.other_messages.ours, self.messages, self.printed)
        their_ends = (self.steps.theirs, self.other_messages.theirs, writes, prints)
        self.pid = os.fork()
        if self.pid == 0:
            self._become_worker(directory, gauge, *their_ends)
        with contextlib.suppress(OSError):  # the child does this too; either may come first
            os.setpgid(self.pid, self.pid)
        for theirs in their_ends:
            os.close(theirs)
        for ours in self._our_ends:
            os.set_blocking(ours, False)
        self.open_pipes = {self.messages, self.printed}

    def writers(self) -> list[int]:
        return [pipe.ours for pipe in (self.steps, self.other_messages) if pipe.unwritten]

    def flush(self) -> None:
        for pipe in (self.steps, self.other_messages):
            if pipe.unwritten:
                pipe.flush()

    def read_messages(self) -> list[bytes]:
        return self._lines.feed(self._read(self.messages))

    def read_printed(self) -> bytes:
        """One read empties a pipe. More could go on for ever beside a thread that never stops printing."""
        return self._read(self.printed)

    def interrupt(self) -> None:
        self._signal_group(signal.SIGINT)

    def kill(self, why: str) -> None:
        self._why_killed = self._why_killed or why
        self._signal_group(signal.SIGKILL)
        os.kill(self.pid, signal.SIGKILL)  # it may have left its group

    def cause_of_death(self, status: int) -> str:
        """For when it has ended, with the status that `waitpid` gave."""
        self._signal_group(signal.SIGKILL)  # its children hold memory, and have nobody to answer to
        code = os.waitstatus_to_exitcode(status)
        if self._why_killed:
            return self._why_killed
        if code >= 0:
            return f"exit status {code}"
        names = {number.value: number.name for number in signal.Signals}
        likely = {
            signal.SIGKILL: f", most likely because {self.out_of_memory}",
            signal.SIGSEGV: ", from very deep recursion or a fault in compiled code",
            STILL_WRITING: ", most likely because it went on writing with no room left for files, so delete some",
        }
        return f"killed by {names.get(-code, f'signal {-code}')}{likely.get(-code, '')}"  # type: ignore[call-overload]

    def close(self) -> None:
        for fd in self._our_ends:
            os.close(fd)

    def _read(self, pipe: int) -> bytes:
        try:
            data = os.read(pipe, _PIPE_SIZE)
        except BlockingIOError:
            return b""
        if not data:
            self.open_pipes.discard(pipe)
        return data

    def _signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def _become_worker(self, directory: str, gauge: Gauge, *pipes: int) -> NoReturn:
        try:
            os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            for number in SIGNALS_THAT_THE_RELAY_CATCHES:
                signal.signal(number, signal.SIG_DFL)
            # It must not hold the provider's pipes, which would hide the end of a connection.
            for below, above in itertools.pairwise([2, *sorted(pipes), _HIGHEST_DESCRIPTOR]):
                os.closerange(below + 1, above)
            Worker(directory, gauge, self.phase, *pipes).serve()
        except MemoryError:
            os.kill(os.getpid(), signal.SIGKILL)  # which is reported as that
        except BaseException as error:
            os.write(2, f"{error!r}\n".encode())
        finally:
            os._exit(1)
