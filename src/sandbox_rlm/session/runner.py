"""Takes one step through one worker, on the caller's thread: its inputs before, its outputs after."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from .. import dspy_internals
from ..connection import Connection
from ..lifecycle import Ended
from ..options import Options
from ..protocol.limits import MiB
from ..protocol.messages import Done, Execute, encode
from ..transfer.inputs import Inputs, Offer
from . import signatures
from .dispatcher import INTERRUPTED, Dispatch, Dispatcher
from .files import SessionFiles
from .live_output import LiveOutput
from .step import Step, StepFailed, WorkerDied
from .tools import ToolServer

_GRACE_SECONDS = 4
_SLOWEST_READING = 10 * MiB  # a second


class Finished(NamedTuple):
    done: Done
    body: bytes
    inputs: Offer
    stop_reason: str | None  # set if the code was interrupted
    unsaved: str | None  # the trouble with its outputs, if any


def _quiet(options: Options) -> Options:
    return dataclasses.replace(options, on_output=None, execution_timeout=options.start_timeout, on_timeout="interrupt")


class StepRunner:
    def __init__(self, connection: Connection, inputs: Inputs, files: SessionFiles, tools: ToolServer) -> None:
        self._connection, self._inputs, self._files, self._tools = connection, inputs, files, tools
        self._live_output = LiveOutput()
        self.dispatcher = Dispatcher(connection, tools, self._live_output)
        self.last_variables: dict[str, object] = {}
        self.last_altered: Sequence[str] = ()  # those of them that the step changed
        self._numbers = itertools.count(1)
        self._described_tools: object = {}
        self._sent_ahead: tuple[Dispatch, Offer] | None = None

    def send_ahead(self, step: Step, options: Options, worker: int) -> None:
        """Begin a step as `run_quietly` would, and do not wait. The next `run` must be for this step."""
        dispatch, _ = self._sent_ahead = self._prepare(step, _quiet(options), worker)
        self._connection.call(self.dispatcher.begin, dispatch)

    def run(self, step: Step, options: Options, worker: int) -> Finished:
        """Raises `WorkerDied` if that worker has died, or dies meanwhile."""
        finished = self._attempt(step, options, worker)
        if finished.done.outcome == "not run" and finished.done.lacking_inputs:
            return self._attempt(step, options, worker)  # an input's copy on disk was gone, and is sent again
        return finished

    def run_quietly(self, step: Step, options: Options, worker: int) -> Finished:
        """For a step of our own, which has the start's time limit and shows no output."""
        return self.run(step, _quiet(options), worker)

    def describe_tools_again(self) -> None:
        self._described_tools = None

    def stop_if_asked(self) -> None:
        self._connection.call(self.dispatcher.stop_if_asked)

    def _attempt(self, step: Step, options: Options, worker: int) -> Finished:
        sent_ahead, self._sent_ahead = self._sent_ahead, None
        dispatch, inputs = (
            sent_ahead if sent_ahead and sent_ahead[0].step is step else self._prepare(step, options, worker)
        )
        try:
            self._begin_and_wait(dispatch)
        except Ended:
            raise
        except BaseException:
            self._stop_and_keep_the_work(dispatch, inputs)
            raise
        return self._settle(dispatch, inputs)

    def _prepare(self, step: Step, options: Options, worker: int) -> tuple[Dispatch, Offer]:
        inputs = self._inputs.offer(step.variables)
        if inputs.unsent and step.needs_all_inputs:
            raise StepFailed("", f"The step did not run: its inputs could not be sent. {min(inputs.unsent.values())}")
        return self._dispatch(step, inputs, options, worker), inputs

    def _dispatch(self, step: Step, inputs: Offer, options: Options, worker: int) -> Dispatch:
        prelude, code = dspy_internals.split_prelude(step.code)
        are_described = step.tools == self._described_tools
        message = Execute(
            step=next(self._numbers),
            code=code,
            prelude=prelude,
            fields=step.fields,
            tools=None if are_described else [signatures.describe(*tool) for tool in step.tools.items()],
            inputs=inputs.versions,
            stream=options.on_output is not None,
            keeps_outputs=self._files.outputs.directory is not None,
            checkpoint=not (step.is_repeated or step.restore),  # these may have brought back only a part
            restore=step.restore.as_of if step.restore else None,
            restore_imports=step.restore.with_imports if step.restore else False,
            turn=step.turn,
        )
        self.describe_tools_again()  # until the step's result comes, there is no knowing which the guest has
        # The guest cannot stop while it reads or checks inputs, and should not be killed for that.
        grace = _GRACE_SECONDS + inputs.size // _SLOWEST_READING
        timeout, kills = options.execution_timeout, options.on_timeout == "kill"
        return Dispatch(step, message, encode(message, inputs.body), worker, timeout, kills, grace, options.on_output)

    def _begin_and_wait(self, dispatch: Dispatch) -> None:
        self._connection.call(self.dispatcher.begin, dispatch)
        self._connection.finishes_by(dispatch.ending, math.inf)

    def _stop_and_keep_the_work(self, dispatch: Dispatch, inputs: Offer) -> None:
        """After Ctrl-C, or whatever else a signal handler raised. A second one gives the sandbox up."""
        try:
            dispatch.step.stop.is_made = True
            self.stop_if_asked()
            with contextlib.suppress(Ended, WorkerDied, StepFailed):
                self._begin_and_wait(dispatch)
                self._settle(dispatch, inputs)
        finally:
            if not dispatch.ending.is_finished:
                self._connection.end(Ended("The step was interrupted again before it had stopped."))

    def _settle(self, dispatch: Dispatch, inputs: Offer) -> Finished:
        ending = dispatch.ending.result
        if isinstance(ending, WorkerDied):
            self._live_output.catch_up()
            raise ending
        if ending is None:
            raise StepFailed("", f"{INTERRUPTED} It did not run. Variables are kept.")
        done, body = ending
        self._inputs.settle(inputs, done)
        if done.outcome != "not run":
            self.last_variables, self.last_altered = dict(dispatch.step.variables), done.altered_inputs or ()
            self._described_tools = dispatch.step.tools
        if done.interrupted:
            self._tools.close_nested_sandboxes()
        unsaved = self._files.after_step(dispatch.step, done)
        self._live_output.catch_up()
        return Finished(done, body, inputs, dispatch.stop_reason if done.interrupted else None, unsaved)
