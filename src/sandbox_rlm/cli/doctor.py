"""Checks a backend from end to end with one sandbox, through the interpreter's public methods."""

import asyncio
import contextlib
import copy
import dataclasses
import hashlib
import logging
import os
import platform
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any, Literal

import dspy
from dspy import CodeExecutionError, CodeInterpreterError

from ..backends.base import Backend, BackendError, CanList, CanRenew, Sandbox, Spec, TryAgain
from ..interpreter import SandboxInterpreter
from ..keys import redact
from ..lifecycle import SESSION_TAG, until_one_ends
from ..protocol.limits import MiB
from ..telemetry import logger

Status = Literal["passed", "failed", "skipped", "n/a"]

_REPORT_IT = "Run this again. If it fails again, put the output of --json in a bug report."
_SLOW_LINK = "Check that no proxy blocks uploads and that the guest's disk has room. On a slow link, raise --timeout."
_ADVICE = {
    "start": "Fix what the error names, and run this again. If the provider is only slow, raise --timeout.",
    "large input": _SLOW_LINK,
    "files": _SLOW_LINK,
    "process pool": "Process pools need a /dev/shm that the guest can write to, and room for more processes.",
    "import dspy": "Check that uv can reach your package index from this machine, or use a template that has your "
    "version of DSPy. The first run downloads packages, so on a slow link raise --timeout.",
    "network": "Do not rely on network=False with this backend and template. Put the output of --json in a bug report.",
    "lease renewal": "Until renewal works, set sandbox_timeout to more than your longest RLM call takes.",
    "deletion": "Look for what is left with `sandbox-rlm list --backend {backend}`, and delete it with "
    "`sandbox-rlm reap --backend {backend} --session {session}`.",
}
_OPEN_SOCKETS = """
import socket
opened = []
for family in socket.AF_INET, socket.AF_INET6:
    for kind in socket.SOCK_STREAM, socket.SOCK_DGRAM:
        try:
            socket.socket(family, kind).close()
            opened.append(f"{family.name} {kind.name}")
        except OSError:
            pass
opened
"""
_LAST_LEASE = 120


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    status: Status
    detail: str
    seconds: float | None = None
    advice: str | None = None


class _Failed(Exception):
    pass


class _NotApplicable(Exception):
    pass


class Examination:
    """Each check returns what it showed, or raises. `lease` is the sandbox's `sandbox_timeout`."""

    def __init__(self, backend: Backend, template: str | None, lease: float, timeout: float) -> None:
        self._watcher = _Watcher(backend)
        self._backend = self._watcher.backend
        self._template, self._lease, self._timeout = template, lease, timeout
        self._box = SandboxInterpreter(
            backend=self._backend,
            template=template,
            sandbox_timeout=lease,
            start_timeout=timeout,
            execution_timeout=timeout,
        )
        self._results: list[Result] = []
        self._has_ended = False
        self._directory: str | None = None
        self.checks = {
            "start": self._start,
            "python": self._python,
            "state": self._state,
            "tool call": self._tool_call,
            "large input": self._large_input,
            "files": self._files,
            "process pool": self._process_pool,
            "import dspy": self._import_dspy,
            "network": self._network,
            "reconnection": self._reconnection,
            "restart": self._restart,
            "lease renewal": self._lease_renewal,
            "deletion": self._deletion,
        }

    def run(self, show: Callable[[Result], object]) -> bool:
        """Whether all that apply passed. `show` gets each result as soon as it is known."""
        try:
            for name, check in self.checks.items():
                can_run = not self._has_ended or (name == "deletion" and self._box.sandbox_id)
                result = self._try(name, check) if can_run else Result(name, "skipped", "There is no sandbox to check.")
                self._results.append(result)
                show(result)
        finally:
            self._box.shutdown()
        return self._passed

    def report(self) -> dict[str, Any]:
        """For a bug report."""
        versions = {"python": platform.python_version(), "system": platform.platform()}
        for package in ("sandbox-rlm", "dspy", "uv", "e2b", "superserve", "websockets"):
            with contextlib.suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        return {
            "passed": self._passed,
            "backend": self._backend.name,
            "template": self._template and redact(self._template),
            "sandbox_id": self._box.sandbox_id,
            "session_id": self._box.session_id,
            "versions": versions,
            "checks": [dataclasses.asdict(each) | {"detail": _without_paths(each.detail)} for each in self._results],
        }

    @property
    def _passed(self) -> bool:
        return all(result.status in ("passed", "n/a") for result in self._results)

    def _try(self, name: str, check: Callable[[], str]) -> Result:
        began, advice = time.monotonic(), None
        status: Status = "passed"
        try:
            detail = check()
        except _NotApplicable as reason:
            return Result(name, "n/a", str(reason))
        except Exception as error:
            is_explained = isinstance(error, (_Failed, CodeInterpreterError, BackendError))
            status, detail = "failed", str(error) if is_explained else f"{type(error).__name__}: {error}"
            advice = _ADVICE.get(name, _REPORT_IT).format(backend=self._backend.name, session=self._box.session_id)
            if name == "deletion" and not isinstance(self._backend, CanList):
                advice = _REPORT_IT  # `list` and `reap` do not work with this backend
            self._has_ended |= isinstance(error, CodeInterpreterError) and not isinstance(error, CodeExecutionError)
        return Result(name, status, redact(detail), round(time.monotonic() - began, 3), advice)

    def _start(self) -> str:
        self._box.start()
        return f"Sandbox {self._box.sandbox_id}, session {self._box.session_id}."

    def _python(self) -> str:
        code = "import os, platform\nplatform.python_version(), platform.system(), platform.machine(), os.getcwd()"
        version, system, machine, directory = self._box.execute(code)
        self._directory = getattr(self._watcher.sandbox, "host_directory", directory)
        return f"Python {version} on {system} {machine}."

    def _state(self) -> str:
        self._box.execute("kept = [n]", {"n": 20})
        self._box.execute("kept.append(22)")
        _expect("The variable's sum", self._box.execute("sum(kept)"), 42)
        return "A variable lasted for three steps."

    def _tool_call(self) -> str:
        only_on_host = os.urandom(8).hex()
        self._box.tools["stamp"] = lambda text: text + only_on_host
        _expect("The tool's result", self._box.execute("stamp('é')"), "é" + only_on_host)
        return "The guest called a function on the host."

    def _large_input(self) -> str:
        text = os.urandom(4 * MiB).hex()
        digest = self._box.execute("import hashlib; hashlib.sha256(text.encode()).hexdigest()", {"text": text})
        _expect("The input's SHA-256", digest, hashlib.sha256(text.encode()).hexdigest())
        return f"{len(text) // MiB} MiB arrived intact."

    def _files(self) -> str:
        data = os.urandom(MiB)
        self._box.write_file("doctor.in", data)
        self._box.execute(
            "from pathlib import Path\nPath('doctor.out').write_bytes(Path('doctor.in').read_bytes()[::-1])"
        )
        if self._box.read_file("doctor.out") != data[::-1]:
            raise _Failed("The file changed on its way.")
        return "1 MiB went each way intact."

    def _process_pool(self) -> str:
        code = "import multiprocessing\nwith multiprocessing.Pool(2) as pool: sizes = pool.map(abs, [-1, -2])\nsizes"
        _expect("The pool's result", self._box.execute(code), [1, 2])
        return "A pool of two processes ran."

    def _import_dspy(self) -> str:
        _expect("The guest's version of DSPy", self._box.execute("import dspy; dspy.__version__"), dspy.__version__)
        return f"DSPy {dspy.__version__}, as on the host."

    def _network(self) -> str:
        if reason := getattr(self._watcher.sandbox, "why_sockets_open", None):
            raise _NotApplicable(reason)
        if opened := self._box.execute(_OPEN_SOCKETS):
            raise _Failed(f"With the network off, the guest could still create sockets: {', '.join(opened)}.")
        return "The guest cannot create an IP socket."

    def _reconnection(self) -> str:
        if not getattr(self._watcher.sandbox, "can_reattach", False):
            raise _NotApplicable("This backend's connection lasts as long as its sandbox.")
        self._box.tools["cut"] = self._watcher.cut_connection
        before = self._watcher.connections
        with self._causing_a_fault():
            output = self._box.execute("print('before'); cut(); print('after')")
            self._box.execute("pass")
        _expect("The step's output", output, "before\nafter")
        _expect("The number of tool calls", self._watcher.cuts, 1)
        if self._watcher.connections == before:
            raise _Failed("No new connection was made.")
        return "A step went on over a new connection."

    def _restart(self) -> str:
        self._box.execute("import os, json as module\nsurvivor = [os.getpid()]")
        with self._causing_a_fault(), contextlib.suppress(CodeExecutionError):
            self._box.execute("os.kill(os.getpid(), 9)")
        _expect("Whether the worker is new", self._box.execute("survivor != [os.getpid()]"), True)
        _expect("The import", self._box.execute("module.__name__"), "json")
        return "A new worker had the variables and imports of one that was killed."

    def _lease_renewal(self) -> str:
        """Run a step that is longer than the lease, so that it can finish only if renewals work."""
        watcher, seconds = self._watcher, 1.5 * self._lease
        if watcher.sandbox.is_local or not isinstance(watcher.sandbox, CanRenew):
            raise _NotApplicable("This sandbox has no lease.")
        watcher.renewals = 0
        self._box.execution_timeout = seconds + self._timeout
        try:
            self._box.execute("import time; time.sleep(seconds)", {"seconds": seconds})
        except CodeInterpreterError as error:
            raise type(error)(f"The step did not outlive the lease. {watcher.tally()}\n{error}") from None
        shown = f"A {seconds:g} s step outlived a {self._lease:g} s lease. {watcher.tally()}"
        if not watcher.renewals:
            raise _Failed(shown)
        if hasattr(watcher.sandbox, "lease_caveat") and (caveat := watcher.sandbox.lease_caveat(self._lease, seconds)):
            shown += f"\n{caveat}"
        return shown

    def _deletion(self) -> str:
        is_local = self._watcher.sandbox.is_local
        if not (is_local or isinstance(self._backend, CanList)):
            raise _NotApplicable("This backend cannot list its sandboxes.")
        if is_local and not self._directory:
            raise _NotApplicable("The guest never said where its directory is.")
        exists = self._is_on_disk if is_local else self._is_listed
        where = f"on disk at {self._directory}" if is_local else "in the provider's list"
        was_seen = self._has_ended or self._comes_true(exists)
        self._box.shutdown()
        if not was_seen:
            raise _Failed(f"The sandbox was not {where} while it ran, so its deletion cannot be confirmed.")
        if not self._comes_true(lambda: not exists()):
            raise _Failed(f"The sandbox is still {where}.")
        return f"The sandbox is no longer {where}."

    @contextlib.contextmanager
    def _causing_a_fault(self) -> Iterator[None]:
        """Keep warnings about our own sandbox out of the log, since the check is what caused them."""

        def is_unexpected(record: logging.LogRecord) -> bool:
            return record.levelno != logging.WARNING or self._box.session_id not in record.getMessage()

        logger.addFilter(is_unexpected)
        try:
            yield
        finally:
            logger.removeFilter(is_unexpected)

    def _is_on_disk(self) -> bool:
        return os.path.exists(self._directory or "")

    def _is_listed(self) -> bool:
        assert isinstance(self._backend, CanList)
        return any(each.id == self._box.sandbox_id for each in self._backend.list({SESSION_TAG: self._box.session_id}))

    def _comes_true(self, condition: Callable[[], bool]) -> bool:
        """Poll, since a provider's list may lag or fail. The wait is too short for the lease to run out in it."""
        until = time.monotonic() + min(self._lease / 2, self._timeout)
        while time.monotonic() < until:
            with contextlib.suppress(TryAgain):
                if condition():
                    return True
            time.sleep(0.5)
        return condition()


class _Watcher:
    """Gives a copy of a backend whose sandbox it observes, and whose connection it can cut."""

    sandbox: Any

    def __init__(self, backend: Backend) -> None:
        self.renewals = self.connections = self.cuts = 0
        self._refusal = ""
        self._create = backend.create
        self.backend = copy.copy(backend)
        vars(self.backend)["create"] = self._create_and_watch

    def tally(self) -> str:
        return f"Renewals accepted: {self.renewals}.{self._refusal}"

    def cut_connection(self) -> None:
        self.cuts += 1
        self._loop.call_soon_threadsafe(self._cut.set)

    async def _create_and_watch(self, spec: Spec) -> Sandbox:
        sandbox = self.sandbox = await self._create(spec)
        self._loop, self._cut = asyncio.get_running_loop(), asyncio.Event()
        self._own: dict[str, Any] = {name: getattr(sandbox, name, None) for name in ("wait", "renew", "close")}
        self.sandbox.wait = self._wait
        if isinstance(sandbox, CanRenew):
            self.sandbox.renew, self.sandbox.close = self._renew, self._close
        return sandbox

    async def _wait(self) -> str:
        endings: list[str] = []

        async def until_it_ends() -> None:
            endings.append(await self._own["wait"]())

        self.connections += 1
        self._cut.clear()
        await until_one_ends(until_it_ends, self._cut.wait)
        if not endings:
            raise TryAgain("The doctor cut it.")
        return endings[0]

    async def _renew(self, seconds: int) -> None:
        try:
            await self._own["renew"](seconds)
        except BackendError as error:
            self._refusal = f" Last refusal: {error}"
            raise
        self.renewals += 1

    async def _close(self) -> None:
        with contextlib.suppress(BackendError):
            await self._own["renew"](_LAST_LEASE)  # or the end of our short lease could pass for a deletion
        await self._own["close"]()


def _expect(what: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise _Failed(f"{what} is {actual!r:.100}, and should be {expected!r}.")


def _without_paths(text: str) -> str:
    names = {
        os.getcwd(): "<cwd>",
        sys.prefix: "<python>",
        sys.base_prefix: "<python>",
        tempfile.gettempdir(): "<tmp>",
        os.path.expanduser("~"): "~",
    }
    for path in sorted(names.keys() - {"/"}, key=len, reverse=True):
        text = re.sub(rf"(?<![\w>~]){re.escape(path)}(?![\w-])", names[path], text)
    return text
