"""One interpreter's sandbox: its start, its steps, its files and its end. Failures that end it are `Ended`."""

import contextlib
import functools
import itertools
import math
import os
import threading
import uuid
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from .. import backends, dspy_internals
from ..backends.base import Spec
from ..connection import SESSION_TAG, Connection, Ended, Event, Expired
from ..dspy_internals import Tool
from ..log import logger
from ..options import Options
from ..protocol.lines import ProtocolError
from ..protocol.messages import NO_BODY, Call, Done, Execute, Need, Resume, encode
from ..transfer import files, uploads
from ..transfer.inputs import Changes, Inputs
from ..transfer.outputs import Outputs
from ..transfer.packages import Packages
from . import signatures
from .live_output import LiveOutput
from .nesting import SessionTree
from .step import Step
from .tools import Invoke, ToolServer


@dataclass(frozen=True)
class Job:
    """What `execute` was asked to do, already checked."""

    code: str
    fields: list[str] | None
    inputs: Changes
    tools: Mapping[str, Tool]
    invoke: Invoke


@dataclass(frozen=True)
class Report:
    done: Done
    body: bytes
    trouble: str | None  # why the step counts as failed, whatever its own outcome


class _Running:
    """A machine, and what lives as long as it does."""

    def __init__(self, machine: Connection, options: Options, nest: SessionTree) -> None:
        self.machine = machine
        self.tools = ToolServer(machine, nest)
        self.packages = Packages(options.packages, machine)
        # The finalizer holds the channel alone. Tools and callbacks may well lead back to the interpreter.
        self._finalizer = weakref.finalize(self, machine.channel.end, Ended("It was garbage-collected."))
        self._finalizer.atexit = False  # at exit, the loop's own handler also waits for the deletion

    def close(self, reason: Ended) -> None:
        self.machine.channel.end(reason)
        self._finalizer.detach()  # the reason's traceback would now keep everything alive
        self.tools.abandon()
        self.machine.wait_until_deleted()


class Session:
    def __init__(self, options: Options) -> None:
        self.id = uuid.uuid4().hex
        self.options = options
        self.inputs = Inputs()
        self.backend_name: str | None = None
        self._ended: str | None = None
        self._pid = os.getpid()
        self._running: _Running | None = None
        self._is_ready = self._is_used = False
        self._start_lock = threading.Lock()
        self._step_numbers = itertools.count(1)
        self._guest_tools: Mapping[str, Tool] | None = {}
        self._outputs: Outputs | None = None
        self._live_output = LiveOutput()
        self._nest = SessionTree()

    @property
    def sandbox_id(self) -> str | None:
        sandbox = self._running and self._running.machine.sandbox
        return sandbox.id if sandbox else None

    @property
    def state(self) -> str:
        if self._ended or (self._running and self._running.machine.channel.ended):
            return "ended"
        return "ready" if self._is_ready else "starting" if self._running else "new"

    def start(self) -> None:
        self.raise_if_unusable()
        with self._start_lock:
            if self._is_ready and self._running:
                if self._is_used or not isinstance(self._running.machine.channel.ended, Expired):
                    return self._running.machine.channel.raise_if_ended()
                logger.info("Replacing %s, which expired unused", self._running.machine)
            self._is_ready = False
            try:
                self._start_new()
            except BaseException as error:
                # Nothing has run yet, so after Ctrl-C and the like the next call can simply start again.
                if self._running and not isinstance(error, (Ended, ProtocolError)):
                    self._running.close(Ended("The start was interrupted."))
                    self._running = None
                raise
            self._is_ready = True

    def new_step(self) -> Step:
        return Step(next(self._step_numbers), self.options.execution_timeout, self.options.on_timeout)

    def execute(self, step: Step, job: Job) -> Report:
        with self._in_use() as running:
            self._nest.join(self._close_as_child)  # one from a pool was started before anyone nested it
            line = self._request(step, job, running.machine)
            # Until the step's result comes, there is no knowing which inputs and tools the guest has.
            self.inputs.forget()
            self._guest_tools = None
            step.allow_for_inputs(sum(job.inputs.sizes.values()))
            try:
                done, body = step.run(
                    running.machine.channel,
                    line,
                    on_event=lambda event: self._serve(event, step, job, running),
                    on_stop=running.tools.abandon,
                )
            finally:
                unsaved = self._settle(step, job, running.machine)
            if done.outcome == "fatal":
                raise Ended(done.text.strip()[-2000:])
            if done.outcome == "submitted":
                return Report(done, body, unsaved and f"{unsaved} Then call SUBMIT again.")
            return Report(done, body, " ".join(filter(None, [step.stop_reason, unsaved])))

    def write_file(self, path: str, data: bytes) -> None:
        with self._in_use() as running:
            files.send({path: data}, running.machine, running.machine.deadline())

    def read_file(self, path: str) -> bytes:
        with self._in_use(changes_state=False) as running:
            return files.read(path, running.machine)

    def close(self, reason: Ended) -> None:
        if os.getpid() != self._pid:
            return
        self._ended = self._ended or str(reason)
        if running := self._running:
            running.close(reason)
        self._nest.leave()
        self.inputs.forget()

    def raise_if_unusable(self) -> None:
        if os.getpid() != self._pid:
            raise Ended("This interpreter belongs to the process that this one was forked from. Make a new one here.")
        if self._ended:
            raise Ended(f"This interpreter has ended; make a new one. {self._ended}")

    def _start_new(self) -> None:
        options = self.options
        self._nest.join(self._close_as_child)
        try:
            backend = backends.resolve(options.backend)
            backends.check_fit(backend, options.template, options.network)
            files.check_sources(options.files)
            self._outputs = Outputs(options.output_dir, self.id) if options.output_dir is not None else None
        except (ValueError, OSError) as error:
            raise Ended(str(error)) from None
        self.backend_name = backend.name
        lease, patience = options.sandbox_timeout, options.start_timeout
        spec = Spec(options.template, options.network, options.env, math.ceil(lease), {SESSION_TAG: self.id})
        machine = Connection(backend, spec, lease, patience, self._nest.longest_quota_wait)
        self._running = running = _Running(machine, options, self._nest)
        with machine.lease.held():
            if self._ended:  # shut down from another thread, before there was a machine to close
                machine.channel.end(Ended(self._ended))
            machine.start()
            try:
                running.packages.install_requested(machine.start_deadline)
                files.send(options.files, machine, machine.start_deadline, folders=["outputs"] if self._outputs else [])
            except (OSError, ImportError) as error:
                raise Ended(f"Could not set the sandbox up: {error}") from error

    def _request(self, step: Step, job: Job, machine: Connection) -> bytes:
        body, pieces = uploads.wrap(job.inputs.take_chunks(), machine) if job.inputs.encoded else (NO_BODY, [])
        prelude, code = dspy_internals.split_prelude(job.code)
        tools = None if job.tools == self._guest_tools else [signatures.describe(*tool) for tool in job.tools.items()]
        request = Execute(
            step=step.number,
            code=code,
            prelude=prelude,
            fields=job.fields,
            tools=tools,
            inputs=list(job.inputs.fingerprints),
            changed=list(job.inputs.encoded),
            pieces=pieces,
            stream=self.options.on_output is not None,
            watch_outputs=self._outputs is not None,
        )
        return encode(request, body)

    def _settle(self, step: Step, job: Job, machine: Connection) -> str | None:
        """What follows any step that got to its end, even by Ctrl-C. Gives the trouble with its outputs, if any."""
        self._live_output.catch_up()
        if (result := machine.channel.result_of(step.number)) is None:
            return None
        self.inputs.commit(job.inputs)
        self._guest_tools = job.tools
        return self._outputs.fetch(result[0].outputs, machine) if self._outputs else None

    def _serve(self, event: Event, step: Step, job: Job, running: _Running) -> None:
        message, body = event
        if isinstance(message, Call):
            running.tools.serve_call(message, body, job.tools, job.invoke)
        elif isinstance(message, Need):
            until = running.machine.deadline()
            step.stop_clock(until)
            ship = functools.partial(running.packages.layers_for_import, message.module, body, until)
            running.tools.serve(message.id, len(body), "the list of packages", ship, job.tools)
        elif isinstance(message, Resume):
            step.restart_clock()
        elif self.options.on_output:
            self._live_output.write(message.text, self.options.on_output)

    @contextlib.contextmanager
    def _in_use(self, *, changes_state: bool = True) -> Iterator[_Running]:
        assert self._running
        self.raise_if_unusable()
        with self._running.machine.lease.held():
            self._is_used |= changes_state
            yield self._running

    def _close_as_child(self) -> None:
        self.close(Ended("The step that started this nested sandbox has ended."))
