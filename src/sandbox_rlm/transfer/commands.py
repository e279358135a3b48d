"""Runs the host's build tools, for no longer than the sandbox is willing to wait."""

import contextlib
import os
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import uv

from ..keys import redact_downloads


@dataclass(frozen=True)
class Commands:
    until: float
    raise_if_cancelled: Callable[[], None]

    def uv(self, arguments: Sequence[str], env: Mapping[str, str]) -> str | None:
        return self.run([uv.find_uv_bin(), *arguments, "--no-python-downloads", "--quiet", "--color", "never"], env)

    def run(self, command: Sequence[str], env: Mapping[str, str]) -> str | None:
        """The command's complaint if it fails, and otherwise None."""
        with subprocess.Popen(
            command,
            env={**os.environ, **env},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        ) as process:
            try:
                complaint = self._wait(process)
            finally:
                process.kill()
        return redact_downloads(complaint).strip()[-2000:] if process.returncode else None

    def _wait(self, process: "subprocess.Popen[str]") -> str:
        while time.monotonic() < self.until:
            self.raise_if_cancelled()
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.communicate(timeout=0.2)[1]
        raise TimeoutError("Fetching packages took too long. Check the host's connection, or raise start_timeout.")
