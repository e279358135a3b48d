"""The host's end of one local sandbox.

It holds bare descriptors instead of asyncio's transports, whose finalisers would kill the process and unregister its
pipes when a forked copy of the host collects them.
"""

import asyncio
import errno
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from sandbox_rlm.backends.base import BackendError, DiskFull, Receiver, SandboxGone, Spec
from sandbox_rlm.backends.local import disk, policy, scratch, warm
from sandbox_rlm.backends.local.plan import DISK_FULL, OVER_MEMORY, START, STOP, Plan, PlannedMount, watch_exit
from sandbox_rlm.cache import bytecode_directory, new_layer_directory

_LAUNCHER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "launch.py")
_SECONDS_TO_FORK = 5
_READ_SIZE = 2**16
_MOST_A_PIPE_HOLDS = 2**20


class _Given(NamedTuple):
    grants: policy.Grants
    env: dict[str, str]
    bytecode: str | None


def explain(error: Exception) -> str:
    """An error of the host's, with the limit that caused it."""
    code = getattr(error, "errno", None)
    if code == errno.EMFILE:
        return (
            f"this process has reached its limit of {os.sysconf('SC_OPEN_MAX')} open files, and each local sandbox "
            "keeps five open. Raise the limit with `ulimit -n`, or make fewer calls at once."
        )
    if code == errno.EAGAIN:
        return "no more processes can start. Raise `ulimit -u` or the container's limit, or make fewer calls at once."
    return str(error)


async def start(spec: Spec, memory_mb: int, scratch_mb: int, default_memory_mb: int) -> "LocalSandbox":
    """A sandbox whose supervisor is running: forked from the warm parent if that can be done, and otherwise new."""
    if parent := warm.parent_for(spec, memory_mb, _LAUNCHER, default_memory_mb):
        with suppress(OSError):
            return await LocalSandbox(spec, memory_mb, scratch_mb).start(parent)
    return await LocalSandbox(spec, memory_mb, scratch_mb).start(None)


class LocalSandbox:
    is_local = runs_host_bytecode = True
    is_nearby = True
    must_shut_sockets = False
    can_reattach = False
    has_own_disk = True
    if sys.platform == "darwin":
        why_sockets_open = "Sockets open on macOS. It refuses to connect them, which every start checks."

    def __init__(self, spec: Spec, memory_mb: int, scratch_mb: int) -> None:
        self._spec = spec
        self._memory_mb, self._scratch_mb = memory_mb, scratch_mb
        self.layer_directory: str | None = None  # The guest can read what the host puts here, at any time.
        self.mounted: Mapping[str, str] = {}
        self.memory_advice = f"The sandbox has {memory_mb} MiB; backend=LocalBackend(memory_mb=...) gives it more."
        self._loop = asyncio.get_running_loop()
        self._owner = os.getpid()
        self._receivers: dict[int, Receiver] = {}
        self._outcome: asyncio.Future[str] = self._loop.create_future()
        self._has_room = asyncio.Event()
        self._closed = False
        self._given: _Given | None = None
        self._supervisor: subprocess.Popen[bytes] | None = None  # if it is this process's child

    async def start(self, parent: warm.Parent | None) -> "LocalSandbox":
        self._parent, self.has_guest_code = parent, parent is not None
        self._root = os.path.realpath(tempfile.mkdtemp(prefix="sandbox-rlm-"))
        self.id = f"local-{os.path.basename(self._root).removeprefix('sandbox-rlm-')}"
        try:
            self._meter = disk.Meter(self._root, self._scratch_mb << 20)
            await self._start_supervisor(parent)
        except BaseException:
            with suppress(OSError):
                os.rmdir(self._root)  # It is still empty, so this needs no descriptor: we may have run out of them.
            raise
        self._loop.add_reader(self._control, self._on_report)
        self._loop.add_reader(self._supervisor_exit, self._on_report)
        return self

    @property
    def host_directory(self) -> str:
        """Where its files are. With namespaces, the guest knows them by another path."""
        return self._root

    def note_imports(self, libraries: Sequence[str]) -> None:
        warm.note_imports(libraries)

    async def run(self, arguments: Sequence[str], on_stdout: Receiver, on_stderr: Receiver) -> None:
        self._check_open()
        try:
            self._prepare([policy.python(), *arguments])  # Meanwhile the supervisor's Python is starting.
        except OSError as error:
            raise BackendError(f"Cannot start the local sandbox: {explain(error)}") from error
        self._receivers = {self._stdout: on_stdout, self._stderr: on_stderr}
        for pipe in self._receivers:
            self._loop.add_reader(pipe, self._deliver, pipe)
        self._tell(START)
        if self._outcome.done():
            self._drain()

    async def send(self, data: bytes) -> None:
        """What a process that has ended cannot take is dropped: `wait` has the better explanation."""
        self._check_open()
        rest = memoryview(data)
        while rest and not self._outcome.done():
            try:
                rest = rest[os.write(self._stdin, rest) :]
            except BrokenPipeError:
                return
            except BlockingIOError:
                await self._wait_for_room()

    async def wait(self) -> str:
        return await asyncio.shield(self._outcome)

    async def upload(self, path: str, data: bytes) -> None:
        self._check_open()
        try:
            if not self._meter.take(len(data)):
                raise DiskFull(
                    f"Its files may take {self._scratch_mb} MiB, which LocalBackend(scratch_mb=...) sets, and must "
                    f"leave {self._meter.reserve >> 20} MiB free on the disk of the host's TMPDIR."
                )
            scratch.write_file(self._root, path, data)
        except (OSError, ValueError) as error:
            kind = DiskFull if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) else BackendError
            raise kind(f"Cannot write {path!r} in the local sandbox: {explain(error)}") from error

    def read_in_place(self, spans: list[tuple[str, int, int]]) -> list[bytes] | None:
        """From any thread. None if the guest has to be asked, as for a link, a file elsewhere or any error."""
        try:
            return scratch.read_spans(self._root, spans)
        except (OSError, ValueError):
            return None

    async def close(self) -> None:
        if self._closed or os.getpid() != self._owner:
            return
        self._closed = True
        self._tell(STOP)
        self._finish("the sandbox was closed")
        self._loop.remove_writer(self._stdin)
        for pipe in (self._stdout, self._stderr):
            self._loop.remove_reader(pipe)
        exited = asyncio.Event()
        self._loop.add_reader(self._supervisor_exit, exited.set)
        try:
            await exited.wait()
        finally:
            self._loop.remove_reader(self._supervisor_exit)
            for descriptor in (self._stdin, self._stdout, self._stderr, self._control, self._supervisor_exit):
                os.close(descriptor)
        if self._supervisor:
            self._supervisor.wait()
        # These are still there only if something killed the supervisor, or the start failed.
        for directory in filter(None, (self.layer_directory, self._root)):
            with suppress(OSError):
                scratch.remove(directory)

    def _prepare(self, command: list[str]) -> None:
        scratch.lay_out(self._root)
        grants, env, bytecode = self._given or self._work_out_what_is_given()
        layers = self.layer_directory = new_layer_directory(self.id) or f"{self._root}/layers"
        os.makedirs(layers, exist_ok=True)
        grants, network = grants.with_cached(layers, bytecode), self._spec.network
        caps = self._memory_mb << 20, self._scratch_mb << 20
        mounts = tuple(self._link_mounts())
        self.mounted = {name: path for name, path, _, _ in mounts}
        Plan(self._root, command, env, grants.readable, grants.links, network, *caps, layers, mounts).save()

    def _work_out_what_is_given(self) -> _Given:
        network, directory, bytecode = self._spec.network, scratch.guest_directory(self._root), bytecode_directory()
        grants = self._parent.grants(network) if self._parent else policy.Grants(network)
        return _Given(
            grants, policy.guest_environment(directory, self._memory_mb, grants, self._spec.env, bytecode), bytecode
        )

    def _link_mounts(self) -> Iterator[PlannedMount]:
        for number, mount in enumerate(self._spec.mounts):
            if isinstance(mount.source, str):
                policy.check_mount(mount.name, mount.source, self._root)
                yield mount.name, scratch.link_mount(self._root, number, mount.source), mount.source, mount.hidden

    async def _start_supervisor(self, parent: warm.Parent | None) -> None:
        """Start it before there is anything to run, so that the directory never lacks someone to remove it."""
        with ExitStack() as theirs, ExitStack() as ours:

            def share(our_end: int, their_end: int) -> tuple[int, int]:
                ours.callback(os.close, our_end)
                theirs.callback(os.close, their_end)
                os.set_blocking(our_end, False)
                return our_end, their_end

            self._stdin, stdin = share(*reversed(os.pipe()))
            self._stdout, stdout = share(*os.pipe())
            self._stderr, stderr = share(*os.pipe())
            self._control, control = share(*(end.detach() for end in socket.socketpair()))
            if parent:
                theirs.callback(os.close, root := os.open(self._root, os.O_PATH))
                parent.fork([root, control, stdin, stdout, stderr])
                theirs.close()  # so that the channel ends if the parent dies
                with suppress(OSError, BackendError):  # `run` meets the same trouble, and explains it.
                    self._given = self._work_out_what_is_given()  # Meanwhile the parent forks.
                self._supervisor_exit = await self._hear_from_fork(parent)
            else:
                self._supervisor_exit = self._launch(control, stdin, stdout, stderr)
            ours.pop_all()

    def _launch(self, control: int, stdin: int, stdout: int, stderr: int) -> int:
        """Gives a descriptor that becomes readable when the supervisor ends."""
        self._supervisor = subprocess.Popen(
            [policy.python(), "-I", "-S", "-X", "utf8", _LAUNCHER, self._root, str(self._owner), str(control)],
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            pass_fds=[control],
            cwd=self._root,
            env=policy.loader_environment(),
            start_new_session=True,
        )
        try:
            return watch_exit(self._supervisor.pid)
        except OSError:
            self._supervisor.kill()
            self._supervisor.wait()
            raise

    async def _hear_from_fork(self, parent: warm.Parent) -> int:
        """A forked supervisor first sends such a descriptor itself."""
        has_answered = asyncio.Event()
        self._loop.add_reader(self._control, has_answered.set)
        try:
            await asyncio.wait_for(has_answered.wait(), _SECONDS_TO_FORK)
        except TimeoutError:
            warm.give_up(parent)
            raise
        finally:
            self._loop.remove_reader(self._control)
        with socket.socket(fileno=os.dup(self._control)) as control:
            descriptors = socket.recv_fds(control, 1, 1)[1]
        if not descriptors:
            raise ConnectionError("The warm parent has ended.")
        os.set_inheritable(descriptors[0], False)
        return descriptors[0]

    def _check_open(self) -> None:
        if self._closed:
            raise SandboxGone(f"The local sandbox {self.id} is closed.")

    def _tell(self, order: bytes) -> None:
        with suppress(ConnectionError):
            os.write(self._control, order)

    async def _wait_for_room(self) -> None:
        self._has_room.clear()
        self._loop.add_writer(self._stdin, self._has_room.set)
        try:
            await self._has_room.wait()
        finally:
            if not self._closed:  # Otherwise the number may already belong to another file.
                self._loop.remove_writer(self._stdin)

    def _deliver(self, pipe: int, size: int = _READ_SIZE) -> None:
        try:
            data = os.read(pipe, size)
        except BlockingIOError:
            return
        if data:
            self._receivers[pipe](data)
        else:
            self._loop.remove_reader(pipe)

    def _drain(self) -> None:
        for pipe in self._receivers:
            self._deliver(pipe, _MOST_A_PIPE_HOLDS)

    def _on_report(self) -> None:
        try:
            report = os.read(self._control, 64)
        except OSError:
            report = b""
        try:
            self._drain()
        finally:
            self._finish(self._describe(report))

    def _finish(self, outcome: str) -> None:
        self._loop.remove_reader(self._control)
        self._loop.remove_reader(self._supervisor_exit)
        self._has_room.set()
        if not self._outcome.done():
            self._outcome.set_result(outcome)

    def _describe(self, report: bytes) -> str:
        if not report:
            return "the sandbox's supervisor process died"
        if report == OVER_MEMORY:
            return f"killed for using more than {self._memory_mb} MiB of memory; LocalBackend(memory_mb=...) sets that"
        if report == DISK_FULL:
            return "killed because it went on writing when the disk of the host's TMPDIR was almost full"
        code = int(report)
        if code >= 0:
            return f"exit status {code}"
        try:
            return f"killed by {signal.Signals(-code).name}"
        except ValueError:
            return f"killed by signal {-code}"
