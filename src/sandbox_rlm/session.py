"""One interpreter's sandbox: its start, its steps, its files and its end. Failures that end it are `Ended`."""

import contextlib
import itertools
import math
import os
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from . import backends, dspy_internals, signatures
from .backends.base import Spec
from .channel import Ended, Event
from .dspy_internals import Tool
from .lease import Expired
from .live_output import LiveOutput
from .log import logger
from .machine import SESSION_TAG, Machine
from .nesting import NESTED_QUOTA_SECONDS, Nest
from .options import Options
from .shipping import files
from .shipping.inputs import Changes, Inputs
from .shipping.outputs import Outputs
from .shipping.packages import Packages
from .shipping.parcels import Courier
from .step import Step
from .tools import Invoke, ToolServer
from .wire.messages import NO_BODY, Call, Done, Execute, Need, encode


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


@dataclass(frozen=True)
class _Running:
    machine: Machine
    courier: Courier
    tools: ToolServer
    packages: Packages


class Session:
    """Between steps it holds no reference to its interpreter, so that one can be garbage-collected."""

    def __init__(self, options: Options) -> None:
        self.id = uuid.uuid4().hex
        self.options = options
        self.inputs = Inputs()
        self.backend_name: str | None = None
        self.ended: Ended | None = None
        self._pid = os.getpid()
        self._running: _Running | None = None
        self._is_ready = self._is_used = False
        self._start_lock = threading.Lock()
        self._step_numbers = itertools.count(1)
        self._guest_tools: Mapping[str, Tool] = {}
        self._outputs: Outputs | None = None
        self._live_output = LiveOutput()
        self._nest = Nest()

    @property
    def sandbox_id(self) -> str | None:
        sandbox = self._running and self._running.machine.sandbox
        return sandbox.id if sandbox else None

    @property
    def state(self) -> str:
        if self.ended or (self._running and self._running.machine.channel.ended.done()):
            return "ended"
        return "ready" if self._is_ready else "starting" if self._running else "new"

    def start(self) -> None:
        self.raise_if_unusable()
        with self._start_lock:
            if self._is_ready and self._running:
                ended = self._running.machine.channel.ended
                if self._is_used or not (ended.done() and isinstance(ended.result(), Expired)):
                    return self._running.machine.channel.raise_if_ended()
                logger.info("Replacing %s, which expired unused", self._running.machine)
            self._is_ready = False
            try:
                self._start_new()
            except BaseException as error:
                # Nothing has run yet, so after Ctrl-C the next call can simply start again.
                if self._running and not isinstance(error, Exception):
                    self._running.machine.close(Ended("The start was interrupted."))
                raise
            self._is_ready = True

    def new_step(self) -> Step:
        return Step(next(self._step_numbers), self.options.execution_timeout, self.options.on_timeout)

    def execute(self, step: Step, job: Job) -> Report:
        with self._in_use() as running:
            self._nest.join(self._close_as_child)  # one from a pool was started before anyone nested it
            line = self._request(step, job, running.courier)
            self.inputs.commit(job.inputs)
            self._guest_tools = job.tools
            try:
                done, body = step.run(
                    running.machine.channel,
                    line,
                    on_event=lambda event: self._serve(event, step, job, running),
                    on_stop=running.tools.abandon,
                )
            finally:
                if self._outputs and (finished := running.machine.channel.done):
                    self._outputs.note(finished[0].outputs)
                self._live_output.catch_up()
            unsaved = self._outputs.fetch(running.machine, self.options.start_timeout) if self._outputs else None
            if done.outcome == "fatal":
                raise Ended(done.text.strip()[-2000:])
            return Report(done, body, unsaved or (step.stop_reason if done.outcome != "submitted" else None))

    def write_file(self, path: str, data: bytes) -> None:
        with self._in_use() as running:
            files.send({path: data}, running.machine, self._patience())

    def read_file(self, path: str) -> bytes:
        with self._in_use(changes_state=False) as running:
            return files.read(path, running.machine, self.options.start_timeout)

    def close(self, reason: Ended, *, wait: bool = True) -> None:
        if os.getpid() != self._pid:
            return
        self.ended = self.ended or reason
        if running := self._running:
            running.machine.close(reason, wait=False)
        if wait:
            if running:
                running.tools.abandon()
                running.machine.close(reason)
            self._nest.leave()
            self.inputs, self._guest_tools = Inputs(), {}

    def raise_if_unusable(self) -> None:
        if os.getpid() != self._pid:
            raise Ended("This interpreter belongs to the process that this one was forked from. Make a new one here.")
        if self.ended:
            raise Ended(f"This interpreter has ended; make a new one. {self.ended}")

    def _start_new(self) -> None:
        options, deadline = self.options, self._patience()
        self._nest.join(self._close_as_child)
        try:
            backend = backends.resolve(options.backend)
            backends.check_fit(backend, options.template, options.network)
            files.check_sources(options.files)
            self._outputs = Outputs(options.output_dir, self.id) if options.output_dir is not None else None
        except (ValueError, OSError) as error:
            raise Ended(str(error)) from None
        self.backend_name = backend.name
        lease = options.sandbox_timeout
        spec = Spec(options.template, options.network, options.env, math.ceil(lease), {SESSION_TAG: self.id})
        # The quota that a nested sandbox waits for may be held by its own parents.
        quota_until = min(deadline, time.monotonic() + NESTED_QUOTA_SECONDS) if self._nest.is_nested else deadline
        machine = Machine(backend, spec, lease, deadline, quota_until)
        courier = Courier(machine, options.start_timeout)
        packages = Packages(options.packages, machine)
        self._running = _Running(machine, courier, ToolServer(machine.channel, courier, self._nest), packages)
        with machine.lease.held():
            if self.ended:  # shut down from another thread, before there was a machine to close
                machine.close(self.ended, wait=False)
            machine.start()
            try:
                packages.install_requested(deadline)
                files.send(options.files, machine, deadline, folders=["outputs"] if self._outputs else [])
            except (OSError, ImportError) as error:
                raise Ended(f"Could not set the sandbox up: {error}") from error

    def _request(self, step: Step, job: Job, courier: Courier) -> bytes:
        body, pieces = courier.wrap(job.inputs.take_chunks()) if job.inputs.encoded else (NO_BODY, [])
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

    def _serve(self, event: Event, step: Step, job: Job, running: _Running) -> None:
        message, body = event
        if isinstance(message, Call):
            running.tools.serve_call(message, body, job.tools, job.invoke)
        elif isinstance(message, Need):
            until = step.excuse_limit = min(step.excuse_limit, self._patience())

            def ship() -> Any:
                with step.clock_stopped(until):
                    return running.packages.layers_for_import(message.module, body, until)

            running.tools.serve(message.id, len(body), "the list of packages", ship, job.tools)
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

    def _patience(self) -> float:
        return time.monotonic() + self.options.start_timeout
