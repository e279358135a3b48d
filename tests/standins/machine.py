"""A sandbox: a directory, a timer, and the processes started in it."""

import asyncio
import contextlib
import errno
import os
import secrets
import shutil
import signal
import time
from asyncio.subprocess import DEVNULL, PIPE
from pathlib import Path

from . import kernel
from .census import MARK, census
from .faults import require
from .process import Process

MAX_ARGUMENT = 128 * 1024


class Machine:
    def __init__(self, sandbox_id, scratch, path, template, metadata, env, request, switches):
        self._cgroup = switches.memory_mb and kernel.MemoryCgroup(f"standin-{sandbox_id}", switches.memory_mb)
        self.id, self.template, self.metadata, self.request = sandbox_id, template, metadata, request
        self.root = scratch / sandbox_id
        self.state = "running"
        self.token = secrets.token_hex(16)
        self.created = self.running_since = time.time()
        self.deadline = None
        self.settings = {}
        """Whatever else the provider has to remember."""
        self.processes = {}
        self.own_env = env
        self.former_root = None
        """The root of the sandbox that this is a copy of."""
        home, tmp = self.root / "home", self.root / "tmp"
        home.mkdir(parents=True)
        tmp.mkdir()
        self._env = {"PATH": path, "HOME": str(home), "TMPDIR": str(tmp), "USER": "user", MARK: sandbox_id, **env}
        self._has_own_mounts = switches.own_mounts
        self._prefix = [
            *(self._cgroup.prefix() if self._cgroup else []),
            *(kernel.with_own_mounts(self.root) if switches.own_mounts else []),
            *([] if switches.seccomp else kernel.without_seccomp()),
        ]
        self._timer = None

    def describe(self):
        fields = {name: getattr(self, name) for name in ("id", "template", "metadata", "state", "request", "settings")}
        return {**fields, "root": str(self.root), "pids": self.pids()}

    def set_timer(self, deadline, action=None):
        """Call `action(self)` at `deadline`, or never if that is None, instead of whatever was planned."""
        if self._timer:
            self._timer.cancel()
        self.deadline = deadline
        if deadline is not None:
            self._timer = asyncio.get_running_loop().call_later(deadline - time.time(), action, self)

    def write_file(self, path, data, disk_mb):
        if self._has_own_mounts and path.startswith("/var/tmp/"):
            path = f"{self.root}{path}"
        target = Path(self.root, "home", path).resolve()
        require(target.is_relative_to(self.root), f"{path} is outside the sandbox")
        require(not target.is_dir(), f"{path} is a directory")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(b"")
        room = len(data) if disk_mb is None else max(int(disk_mb * 2**20) - self._disk_used(), 0)
        target.write_bytes(data[:room])
        require(len(data) <= room, "not enough disk space available", 507)

    def _disk_used(self):
        used = 0
        for folder, _, names in os.walk(self.root):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    used += os.lstat(os.path.join(folder, name)).st_size
        return used

    async def start(self, arguments, env, stdin, chunk):
        # Linux would refuse by itself, but macOS would not.
        if any(len(argument.encode()) >= MAX_ARGUMENT for argument in arguments):
            raise OSError(errno.E2BIG, "argument list too long")
        child = await asyncio.create_subprocess_exec(
            *self._prefix,
            *arguments,
            env={**self._env, **env},
            cwd=self.root / "home",
            stdin=PIPE if stdin else DEVNULL,
            stdout=PIPE,
            stderr=PIPE,
            start_new_session=True,
        )
        process = self.processes[child.pid] = Process(child, arguments, chunk)
        census.sessions[child.pid] = self.id
        process.ended.add_done_callback(lambda _: census.sessions.pop(child.pid, None))
        return process

    def pids(self):
        return census.pids(self.id) if self.processes else []

    def signal_all(self, number):
        pids = self.pids()
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        return pids

    def pause(self):
        self.state = "paused"
        self.set_timer(None)
        self.signal_all(signal.SIGSTOP)

    def resume(self):
        self.state, self.running_since = "running", time.time()
        self.signal_all(signal.SIGCONT)

    async def destroy(self):
        while self.signal_all(signal.SIGKILL):
            await asyncio.sleep(0.005)
        for process in self.processes.values():
            process.discard_output()
        while self._cgroup:
            try:
                self._cgroup = self._cgroup.remove()
            except OSError as error:
                if error.errno != errno.EBUSY:
                    raise
                self.signal_all(signal.SIGKILL)
                await asyncio.sleep(0.005)
        if self.former_root:  # A provider drops a disk at once, however many files it has.
            trash = self.root.rename(self.root.with_suffix(".trash"))
            asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, trash, True)
        else:
            await asyncio.to_thread(shutil.rmtree, self.root, ignore_errors=True)
