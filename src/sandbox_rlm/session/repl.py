"""A started sandbox as the caller's thread uses it: steps go in, and a worker that dies is set up again."""

import contextlib
import dataclasses
import functools
import itertools
import math
import weakref
from pathlib import Path

from .. import dspy_internals
from ..connection import Connection
from ..lifecycle import Ended
from ..log import logger
from ..options import Options
from ..protocol.limits import MiB
from ..protocol.messages import Done, Execute, encode
from ..tracing import Span, outcome_of
from ..transfer.inputs import Inputs, Offer, are_trivial
from ..transfer.packages import Packages
from . import restart_report, signatures, user_setup
from .briefing import Briefing
from .dispatcher import INTERRUPTED, Dispatch, Dispatcher
from .files import SessionFiles
from .live_output import LiveOutput
from .nesting import SessionTree
from .step import Result, Step, StepFailed, StopRequest, WorkerDied
from .tools import ToolServer

_GRACE_SECONDS = 4
_SLOWEST_READING = 10 * MiB  # a second


class Repl:
    """One step runs at a time, and its thread owns this object meanwhile."""

    def __init__(self, connection: Connection, options: Options, outputs: Path | None, tree: SessionTree) -> None:
        self.connection = connection
        self.briefing = Briefing()
        self._introduction: tuple[str, ...] = ()
        self._packages = Packages(options.packages, connection)
        self._inputs = Inputs(connection, self.briefing.add)
        self._files = SessionFiles(connection, outputs, self.briefing)
        self._live_output = LiveOutput()
        self._tools = ToolServer(connection, self._packages, tree)
        self._dispatcher = Dispatcher(connection, self._tools, self._live_output)
        self._step_numbers = itertools.count(1)
        self._worker = 1  # the one that has been set up
        self._described_tools: object = {}
        # What a new worker needs.
        self._setups: list[Step] = []
        self._last_variables: dict[str, object] = {}
        # The finalizer holds the connection alone. Tools and callbacks may well lead back to the interpreter.
        self._finalizer = weakref.finalize(self, connection.end, Ended("It was garbage-collected."))
        self._finalizer.atexit = False  # at exit, the loop's own handler also waits for the deletion

    def start(self, options: Options, quota_wait: float) -> None:
        connection = self.connection
        connection.start(self._dispatcher, quota_wait)
        with connection.kept_alive():
            try:
                self._packages.install_requested(connection.start_deadline)
                self._files.send(options.files, connection.start_deadline)
            except (OSError, ImportError, ValueError) as error:
                raise Ended(f"Could not set the sandbox up: {error}") from error
            if options.setup:
                with connection.tracer.span("step", is_setup=True, code_chars=len(options.setup)) as span:
                    run = functools.partial(self._run, span=span)
                    self._setups.append(user_setup.run(run, options, connection.start_deadline))

    def execute(self, step: Step, options: Options) -> Result:
        self._introduction += step.introduction
        for note in step.introduction:
            self.briefing.add(note)
        if not step.is_read_by_model:
            return self._run_or_recover(step, options)
        try:
            result = self._run_or_recover(step, options)
        except StepFailed as failure:
            raise StepFailed("", self.briefing.appended_to(str(failure))) from None
        if result.outcome == "submitted":  # its text is not shown, and DSPy may yet refuse the answer
            return result
        return dataclasses.replace(result, text=self.briefing.appended_to(result.text))

    def _run_or_recover(self, step: Step, options: Options) -> Result:
        while True:
            try:
                with self.connection.tracer.span("step", is_setup=step.is_setup, code_chars=len(step.code)) as span:
                    result = self._run(step, options, span)
            except WorkerDied as death:
                logger.warning("The worker in %s died (%s). Starting another.", self.connection, death.how)
                with self.connection.tracer.span("restart"):
                    report = self._recover(death, step, options)
                if step.is_setup:  # it is no step of the model's, and DSPy would carry on without it
                    continue
                raise StepFailed(death.printed, report) from None
            if step.is_setup and result.outcome in ("printed", "value"):
                self._setups.append(
                    dataclasses.replace(step, caller=dspy_internals.Caller(True, {}), stop=StopRequest())
                )
            return result

    def prepare_call(self, step: Step, packages: list[str], options: Options) -> None:
        """Have the guest take an RLM's inputs now, so that no model call is paid for if it cannot."""
        try:
            self._packages.ensure(packages, self.connection.deadline())
        except (OSError, ImportError) as error:
            raise Ended(f"Could not set the sandbox up: {error}") from error
        self._files.fields.begin_step(step.turn)
        if are_trivial(step.variables):
            return
        for _ in range(2):  # the first death may have another cause
            offer = self._inputs.offer(step.variables)
            try:
                done, _, _ = self._run_offered(step, offer, _quiet(options), self._worker)
            except WorkerDied as death:
                self._recover(death, step, options)
            else:
                return self._inputs.raise_if_not_taken(step.variables, offer, done)
        raise Ended(self._inputs.too_large_for_memory(step.variables))

    def end_turn(self) -> None:
        """Let go of what belonged to one call of a conversation."""
        self._tools.close_nested_sandboxes()
        self._setups = [setup for setup in self._setups if not setup.turn]
        self._described_tools = None
        self._inputs.end_turn()
        self.briefing.withdraw(self._introduction)
        self._introduction = ()

    def stop_if_asked(self) -> None:
        self.connection.call(self._dispatcher.stop_if_asked)

    def close(self, reason: Ended) -> None:
        self.connection.end(reason)
        self._finalizer.detach()  # the reason's traceback would now keep everything alive
        self._tools.close()
        self.connection.wait_until_deleted()
        self._packages.close()
        self._files.warn_of_losses()
        self._inputs.close()
        self._setups, self._last_variables = [], {}

    def _run(self, step: Step, options: Options, span: Span, may_resend: bool = True) -> Result:
        """Run a step in the worker that is set up, and save its outputs."""
        self._files.fields.begin_step(step.turn)
        if not step.is_setup:
            self._inputs.keep_only(step.variables)
        inputs = self._inputs.offer(step.variables)
        if inputs.unsent and not step.is_read_by_model:  # a model cannot leave its inputs out, to go and make room
            raise StepFailed("", f"The step did not run: its inputs could not be sent. {min(inputs.unsent.values())}")
        dispatch = self._dispatch(step, inputs, options, self._worker)
        try:
            self._wait_for(dispatch)
        except (Ended, WorkerDied):
            raise
        except BaseException:
            if dispatch.ending.is_finished:  # Ctrl-C keeps the step's work too
                with contextlib.suppress(Ended, WorkerDied, StepFailed):
                    self._settle(dispatch, inputs)
            raise
        done, body, unsaved = self._settle(dispatch, inputs)
        if may_resend and done.outcome == "not run" and done.lacking_inputs:
            return self._run(step, options, span, may_resend=False)
        if step.is_read_by_model:
            self._inputs.mention_resets(inputs, done)
        done = self._inputs.with_absences(inputs, done)
        span.set(input_bytes=inputs.size, printed_chars=len(done.text), result_bytes=len(body))
        span.set(outcome=outcome_of(done))
        self._packages.compile_for_later_guests(done.uncompiled)
        if done.outcome == "submitted":
            trouble = unsaved and f"{unsaved} Then call SUBMIT again."
        else:
            trouble = " ".join(filter(None, [dispatch.stop_reason if done.interrupted else None, unsaved]))
        if trouble:
            raise StepFailed(done.text, f"{trouble} Variables are kept.")
        return Result(done.outcome, done.text, body)

    def _recover(self, death: WorkerDied, step: Step, options: Options) -> str:
        """Give the new worker all that the last one had, and say what the model should know."""
        self._files.outputs.expect_damage()
        self._tools.close_nested_sandboxes()
        quiet = _quiet(options)
        # Inputs that the worker never got as far as using may be what killed it.
        variables = {**self._last_variables, **(step.variables if death.was_running else {})}
        restoring = Step("", variables, step.fields, step.tools, step.invoke, turn=step.turn)
        worker, as_of, with_imports = death.next_worker, death.last_checkpoint, True
        while True:
            self._inputs.forget_worker()
            self._described_tools = {}
            try:
                for setup in self._setups:
                    done = self._run_in_new_worker(setup, quiet, worker, checkpoint=False)[0]
                    if done.outcome not in ("printed", "value"):
                        self.briefing.add(f"Some set-up code failed in the new process:\n{done.text[-2000:]}")
                done, body, _ = self._run_in_new_worker(
                    restoring, quiet, worker, restore=as_of, restore_imports=with_imports
                )
            except WorkerDied as again:
                # An import is the likeliest thing to have killed it, and the values matter more.
                worker, with_imports = again.next_worker, with_imports and not again.was_running
            else:
                self._worker = worker
                between_turns = step.is_setup and step.turn > 1
                report = restart_report.describe(death, done, body, as_of, between_turns)
                report = f"{report} {self._files.outputs.doubts()}".rstrip()
                if between_turns:  # the step that met it is not the model's
                    self.briefing.add(report)
                return report

    def _run_in_new_worker(
        self, step: Step, options: Options, worker: int, **settings: int
    ) -> tuple[Done, bytes, str | None]:
        result = self._run_offered(step, self._inputs.offer(step.variables), options, worker, **settings)
        if result[0].outcome == "not run":  # an input's copy on disk was gone, and can now be sent again
            return self._run_offered(step, self._inputs.offer(step.variables), options, worker, **settings)
        return result

    def _run_offered(
        self, step: Step, inputs: Offer, options: Options, worker: int, **settings: int
    ) -> tuple[Done, bytes, str | None]:
        dispatch = self._dispatch(step, inputs, options, worker, **settings)
        self._wait_for(dispatch)
        return self._settle(dispatch, inputs)

    def _dispatch(self, step: Step, inputs: Offer, options: Options, worker: int, **settings: int) -> Dispatch:
        prelude, code = dspy_internals.split_prelude(step.code)
        are_described = step.tools == self._described_tools
        message = Execute(
            step=next(self._step_numbers),
            code=code,
            prelude=prelude,
            fields=step.fields,
            tools=None if are_described else [signatures.describe(*tool) for tool in step.tools.items()],
            inputs=inputs.versions,
            pieces=[],
            stream=options.on_output is not None,
            keeps_outputs=self._files.outputs.directory is not None,
            checkpoint=True,
            restore=None,
            restore_imports=True,
            turn=step.turn,
        )._replace(**settings)  # type: ignore[arg-type]
        # Until the step's result comes, there is no knowing which tools the guest has.
        self._described_tools = None
        # The guest cannot stop while it reads or checks inputs, and should not be killed for that.
        grace = _GRACE_SECONDS + inputs.size // _SLOWEST_READING
        timeout, kills = options.execution_timeout, options.on_timeout == "kill"
        return Dispatch(step, message, encode(message, inputs.body), worker, timeout, kills, grace, options.on_output)

    def _wait_for(self, dispatch: Dispatch) -> None:
        """Ctrl-C, or whatever else a signal handler raises, comes out once the step has stopped."""
        try:
            self._begin_and_wait(dispatch)
        except Ended:
            raise
        except BaseException:
            try:
                dispatch.step.stop.is_made = True
                self.stop_if_asked()
                with contextlib.suppress(Ended):
                    self._begin_and_wait(dispatch)
            finally:
                if not dispatch.ending.is_finished:
                    self.connection.end(Ended("The step was interrupted again before it had stopped."))
            raise

    def _begin_and_wait(self, dispatch: Dispatch) -> None:
        self.connection.call(self._dispatcher.begin, dispatch)
        while not self.connection.finishes_by(dispatch.ending, math.inf):
            pass

    def _settle(self, dispatch: Dispatch, inputs: Offer) -> tuple[Done, bytes, str | None]:
        """What follows a step. Gives its result, and the trouble with its outputs, if any."""
        ending = dispatch.ending.result
        if isinstance(ending, WorkerDied):
            self._live_output.catch_up()
            raise ending
        if ending is None:
            raise StepFailed("", f"{INTERRUPTED} It did not run. Variables are kept.")
        done, body = ending
        self._inputs.settle(inputs, done)
        if done.outcome != "not run":
            self._last_variables = dict(dispatch.step.variables)
            self._described_tools = dispatch.step.tools
        if done.interrupted:
            self._tools.close_nested_sandboxes()
        unsaved = self._files.after_step(dispatch.step, done)
        self._live_output.catch_up()
        return done, body, unsaved


def _quiet(options: Options) -> Options:
    """For steps of our own."""
    return dataclasses.replace(options, on_output=None, execution_timeout=options.start_timeout, on_timeout="interrupt")
