"""Runs the host's build tools, for no longer than the sandbox is willing to wait."""

import contextlib
import os
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import uv

from ..keys import redact_downloads
from ..telemetry import logger
from .uv_settings import index_environment

_QUIET_SECONDS = 30  # an ordinary first download takes less, and is not worth a warning


@dataclass(frozen=True)
class Commands:
    """Each method gives the command's complaint if it fails, and otherwise None."""

    until: float
    raise_if_cancelled: Callable[[], None]

    def uv(self, arguments: Sequence[str], env: Mapping[str, str], activity: str) -> str | None:
        """`activity` completes the sentence "The host is ..."."""
        command = [uv.find_uv_bin(), *arguments, "--no-python-downloads", "--quiet", "--color", "never"]
        logger.info("The host is %s.", activity)
        with index_environment() as base:
            return self._run(command, {**base, **env}, activity)

    def run(self, command: Sequence[str], env: Mapping[str, str]) -> str | None:
        return self._run(command, {**os.environ, **env}, None)

    def _run(self, command: Sequence[str], env: Mapping[str, str], activity: str | None) -> str | None:
        with subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        ) as process:
            try:
                complaint = self._wait(process, activity)
            finally:
                process.kill()
        return redact_downloads(complaint).strip()[-2000:] if process.returncode else None

    def _wait(self, process: "subprocess.Popen[str]", activity: str | None) -> str:
        quiet_until = time.monotonic() + _QUIET_SECONDS
        while (now := time.monotonic()) < self.until:
            self.raise_if_cancelled()
            if activity and now >= quiet_until:
                logger.warning("The host is still %s. Later runs take the result from the cache.", activity)
                activity = None
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.communicate(timeout=0.2)[1]
        raise TimeoutError("Fetching packages took too long. Check the host's connection, or raise start_timeout.")
