"""One interpreter's sandbox: its start, its steps, its files and its end. Failures that end it are `Ended`."""

import contextlib
import math
import os
import threading
import uuid
from pathlib import Path

from .. import backends
from ..backends.base import Spec
from ..connection import Connection
from ..connection.time_zone import host_zone
from ..errors import Ended, Expired
from ..lifecycle import SESSION_TAG, SandboxManager, SnapshotManager
from ..options import Options
from ..protocol.stream import ProtocolError
from ..telemetry import logger
from ..transfer import files, outputs
from ..transfer.mounts import Mounts
from ..transfer.state_directory import StateDirectory
from .nesting import SessionTree
from .prepared_disk import Contents, PreparedDisk
from .repl import Repl
from .states import SessionEvent, SessionState
from .step import Result, Step, StopRequest


class Session:
    """Any thread may use it."""

    def __init__(self, options: Options) -> None:
        self.id = uuid.uuid4().hex
        self.options = options
        self.backend_name: str | None = None
        self.output_directory: Path | None = None  # known once it has started
        self.disk: PreparedDisk | None = None  # to start from
        self.state_directory: StateDirectory | None = None  # to start from and save to
        self.is_for_snapshot = False  # set before the start, if `save_disk` will follow
        self._pid = os.getpid()
        self._tree = SessionTree()
        self._start_lock = threading.Lock()  # held for a whole start
        self._lock = threading.RLock()  # held for a moment, to change what follows
        self._state = SessionState()
        self._repl: Repl | None = None
        self._running: StopRequest | None = None
        self._why_ended = ""
        self._turn_lease: contextlib.ExitStack | None = None

    @property
    def sandbox_id(self) -> str | None:
        sandbox = self._repl and self._repl.connection.sandbox
        return sandbox.id if sandbox else None

    @property
    def is_started(self) -> bool:
        return self._state.state in ("unused", "used")

    @property
    def is_used(self) -> bool:
        """By this process, and not closed since."""
        return self._state.state == "used" and os.getpid() == self._pid

    @property
    def state(self) -> str:
        """As users see it."""
        if self._state.state != "new" and self._repl and self._repl.connection.ended:
            return "ended"
        if self.is_started:
            return "running" if self._running else "ready"
        return self._state.state

    def start(self) -> None:
        """Get a sandbox, unless there is one. One that expired before its first use, as in a pool, is replaced."""
        self.raise_if_unusable()
        with self._start_lock:
            if self._state.state == "unused" and self._has_expired():
                self._handle("start over")
            if self.is_started:
                return self._started_repl().connection.raise_if_ended()
            try:
                self._handle("start")
                self._start_new()
                self._handle("started")
            except (Ended, ProtocolError):
                raise
            except BaseException:
                # Nothing has run yet, so after Ctrl-C and the like the next call can simply start again.
                if self._repl:
                    self._repl.close(Ended("The start was interrupted."))
                self._handle("start over")
                raise

    def replace_if_expired(self) -> None:
        if self._state.state == "unused":
            self.start()

    def is_alive(self) -> bool:
        """Whether it has a sandbox that still answers."""
        try:
            if self.is_started:
                self._ping()
        except (Ended, ProtocolError):
            return False
        return self.is_started

    def claim(self, stop: StopRequest) -> bool:
        """Make this the running step, unless another thread has one."""
        with self._lock:
            # A claim by this same thread is one that Ctrl-C kept from being released.
            if self._running is None or self._running.thread is stop.thread:
                self._running = stop
            return self._running is stop

    def release(self, stop: StopRequest) -> None:
        with self._lock:
            if self._running is stop:
                self._running = None

    def interrupt(self) -> None:
        if running := self._running:
            running.is_requested = True
            if self._repl:
                self._repl.stop_if_asked()

    def execute(self, step: Step) -> Result:
        repl = self._use_repl()
        with repl.connection.kept_alive():
            self._tree.join(self._close_as_child)  # one from a pool was started before anyone nested it
            self._keep_alive_for_the_call(step, repl.connection)
            return repl.execute(step, self.options)

    def prepare_call(self, step: Step, packages: list[str]) -> None:
        repl = self._use_repl()
        with repl.connection.kept_alive():
            self._keep_alive_for_the_call(step, repl.connection)
            repl.prepare_call(step, packages, self.options)

    def note_files_named_in(self, answer: object) -> None:
        self._started_repl().note_files_named_in(answer)

    def end_turn(self) -> None:
        """In a conversation, with no step running. `sandbox_timeout` counts from here."""
        lease, self._turn_lease = self._turn_lease, None
        if lease and self._repl and os.getpid() == self._pid:
            with lease:
                self._repl.end_turn()

    def take_news(self) -> str:
        """What a model should know, before its first step, of the saved state that this sandbox started from."""
        saved_state = self._started_repl().saved_state
        return saved_state.take_news() if saved_state else ""

    def save_state(self, turn: int) -> None:
        """After `end_turn`. Raises `OSError` or `Ended`."""
        repl = self._started_repl()
        try:
            with repl.connection.kept_alive(), repl.connection.tracer.span("save"):
                repl.save_state(turn, self.options)
        except ProtocolError as error:
            self.close(reason := Ended(error.explanation()))
            raise reason from None

    def save_disk(self, snapshot: SnapshotManager) -> Contents:
        repl = self._use_repl()
        with repl.connection.kept_alive():
            return repl.save_disk(snapshot)

    def write_file(self, path: str, data: bytes) -> None:
        repl = self._use_repl()
        with repl.connection.kept_alive():
            files.send({path: data}, repl.connection, repl.connection.deadline())

    def read_file(self, path: str) -> bytes:
        connection = self._started_repl().connection
        with connection.kept_alive():
            return files.read(path, connection)

    def close(self, reason: Ended) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._state.handle("close"):
                self._why_ended = str(reason)
        if repl := self._repl:
            repl.close(reason)
        self._tree.leave()

    def raise_if_unusable(self) -> None:
        if os.getpid() != self._pid:
            raise Ended("This interpreter belongs to the process that this one was forked from. Make a new one here.")
        if self._state.state == "ended":
            raise Ended(f"This interpreter has ended; make a new one. {self._why_ended}")

    def _keep_alive_for_the_call(self, step: Step, connection: Connection) -> None:
        if step.turn and not self._turn_lease:
            self._turn_lease = contextlib.ExitStack()
            self._turn_lease.enter_context(connection.kept_alive())
        elif step.is_in_call and not step.turn:
            connection.keep_alive_until_the_end()

    def _handle(self, event: SessionEvent) -> None:
        with self._lock:
            self._state.handle(event)

    def _start_new(self) -> None:
        options = self.options
        self._tree.join(self._close_as_child)
        try:
            backend = backends.resolve(options.backend)
            backends.check_fit(backend, options.template, options.network)
            prepared = self.disk.contents if self.disk and self.disk.admits(self) else None
            if not prepared:
                files.check_sources(options.files)
            mounts = Mounts(options.mounts, prepared.copied_mounts if prepared else {}, backend)
            self.output_directory = outputs.directory_for(options.output_dir, self.id)
        except (ValueError, OSError) as error:
            raise Ended(str(error)) from None
        self.backend_name = backend.name
        lease = options.sandbox_timeout
        env = {"TZ": host_zone()[0], "PYTHONHASHSEED": "0", **options.env}  # a set prints alike in every run
        snapshot, directory = (prepared.snapshot, prepared.directory) if prepared else (None, None)
        spec = Spec(
            options.template,
            options.network,
            env,
            math.ceil(lease),
            {SESSION_TAG: self.id},
            snapshot=snapshot,
            mounts=mounts.for_backend,
            has_packages=bool(options.packages),
            may_borrow_layers=not self.is_for_snapshot,
        )
        manager = SandboxManager(backend, spec, lease)
        connection = Connection(manager, options.start_timeout, directory)
        with self._lock:
            self.raise_if_unusable()  # it may have been shut down before there was anything to close
            self._repl = repl = Repl(connection, options, self.output_directory, self._tree)
        with connection.tracer.span("start"):
            repl.start(options, self._tree.longest_quota_wait, prepared, mounts, self.state_directory)

    def _has_expired(self) -> bool:
        """It asks the guest, since once a step has been sent there is no telling whether it ran."""
        connection = self._started_repl().connection
        try:
            if not (connection.sandbox and connection.sandbox.is_local):
                self._ping()
        except Expired:
            logger.info("Replacing %s, which expired unused", connection)
            return True
        return False

    def _ping(self) -> None:
        connection = self._started_repl().connection
        with connection.kept_alive():
            connection.ask("ping", until=connection.deadline())

    def _started_repl(self) -> Repl:
        self.raise_if_unusable()
        assert self._repl
        return self._repl

    def _use_repl(self) -> Repl:
        repl = self._started_repl()
        self._handle("use")
        return repl

    def _close_as_child(self) -> None:
        self.close(Ended("The step that started this nested sandbox has ended."))
