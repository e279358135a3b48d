"""Runs an engine's command-line program, and turns its complaints into our errors."""

import asyncio
import contextlib
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..base import BackendError, Receiver, TryAgain

PATIENCE = 60
_KEPT_BYTES = 8192
# Lines that come with an error and are no part of it: kubectl's and Podman's logs, and a pointer to --help.
_ASIDE = r"[EW]\d{4} |time=\S+ level=warning |(Run|See) '.* --help'"
# Ctrl-C in a terminal goes to a whole group of processes, and is for the host alone to act on.
_OPTIONS: dict[str, Any] = {
    **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE),
    "start_new_session": True,
    "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
}

# A pattern to look for in a complaint, the error that it means, and what the user can do.
Diagnosis = tuple[str, type[BackendError], str]


class Process(asyncio.SubprocessProtocol):
    """A running command whose output goes to receivers."""

    _transport: asyncio.SubprocessTransport
    _stdin: asyncio.WriteTransport

    def __init__(self, on_stdout: Receiver, on_stderr: Receiver) -> None:
        self._receivers = {1: on_stdout, 2: on_stderr}
        self._stderr = b""
        self._has_room = asyncio.Event()
        self._has_room.set()
        self._has_exited = asyncio.Event()
        self._is_over = asyncio.Event()

    @property
    def complaint(self) -> str:
        """The end of stderr so far."""
        return self._stderr.decode(errors="replace").strip()

    async def write(self, *chunks: bytes) -> None:
        """Writing to a command that has ended is no error, since `wait` says more."""
        if not self._stdin.is_closing():
            for chunk in chunks:
                self._stdin.write(chunk)
            await self._has_room.wait()

    def close_stdin(self) -> None:
        self._stdin.close()

    async def wait(self) -> int:
        await self._is_over.wait()
        return self._transport.get_returncode() or 0

    async def kill(self) -> None:
        self._receivers.clear()
        if self._transport.get_returncode() is None:
            with contextlib.suppress(OSError):  # the transport's own `kill` races with asyncio to reap the process
                os.kill(self._transport.get_pid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        await self._has_exited.wait()
        self._transport.close()

    # The rest is for asyncio to call.

    def connection_made(self, transport: Any) -> None:
        self._transport, self._stdin = transport, transport.get_pipe_transport(0)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 2:
            self._stderr = (self._stderr + data)[-_KEPT_BYTES:]
        self._receivers.get(fd, ignore)(data)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 0:
            self._has_room.set()

    def pause_writing(self) -> None:
        self._has_room.clear()

    def resume_writing(self) -> None:
        self._has_room.set()

    def process_exited(self) -> None:
        self._has_exited.set()
        # A child of the program, such as ssh, may keep its pipes open.
        asyncio.get_running_loop().call_later(1, self._transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_over.set()


@dataclass(frozen=True)
class Program:
    name: str
    diagnoses: Sequence[Diagnosis]
    """The first that matches is taken."""
    options: Sequence[str] = ()
    """Arguments that come first in every command."""

    async def start(self, arguments: Sequence[str], on_stdout: Receiver, on_stderr: Receiver) -> Process:
        process = Process(on_stdout, on_stderr)
        try:
            await asyncio.get_running_loop().subprocess_exec(lambda: process, *self._command(arguments), **_OPTIONS)
        except OSError as error:
            raise BackendError(f"Could not run {self.name}: {error}") from None
        return process

    async def ask(self, *arguments: str, stdin: str = "") -> str:
        """The output of a command that has to succeed."""
        output = bytearray()
        process = await self.start(arguments, output.extend, ignore)
        try:
            async with asyncio.timeout(PATIENCE):
                await process.write(stdin.encode())
                process.close_stdin()
                if await process.wait():
                    raise self.error(process.complaint)
        except TimeoutError:
            raise self.silence() from None
        finally:
            await process.kill()
        return output.decode()

    def ask_blocking(
        self, *arguments: str, harmless: str | None = None, timeout: float | None = PATIENCE, **files: Any
    ) -> str:
        """Like `ask`, but ignores a failure whose complaint matches `harmless`. `files` may be stdin and stdout."""
        try:
            done = subprocess.run(self._command(arguments), timeout=timeout, **(_OPTIONS | files))
        except subprocess.TimeoutExpired:
            raise self.silence() from None
        except OSError as error:
            raise BackendError(f"Could not run {self.name}: {error}") from None
        complaint = done.stderr.decode(errors="replace")
        if done.returncode and not (harmless and re.search(harmless, complaint, re.IGNORECASE)):
            raise self.error(complaint)
        return str((done.stdout or b"").decode())

    def error(self, complaint: str, otherwise: type[BackendError] = BackendError) -> BackendError:
        """The error for what a failed command wrote to stderr. Its kind is `otherwise` if no diagnosis matches."""
        lines = [line for line in complaint.splitlines() if not re.match(_ASIDE, line)]
        whole = " ".join(" ".join(lines).split()).removeprefix(f"{self.name}: ").rstrip(".")
        said = whole[-1000:]
        for pattern, kind, advice in self.diagnoses:
            if re.search(pattern, whole, re.IGNORECASE):
                return kind(f"{self.name}: {said}. {advice}".strip())
        return otherwise(f"{self.name}: {said or 'it ended without saying why'}.")

    def silence(self) -> TryAgain:
        return TryAgain(f"{self.name} gave no answer in {PATIENCE} s. Check that `{self.name} version` works.")

    def _command(self, arguments: Sequence[str]) -> list[str]:
        if not (path := shutil.which(self.name)):
            raise BackendError(f"There is no `{self.name}` on the PATH. Install it, or choose another backend.")
        return [path, *self.options, *arguments]


def ignore(data: bytes) -> None:
    """A receiver for output that nobody needs."""
