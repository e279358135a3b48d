"""A started sandbox as the caller's thread uses it: steps go in, and a worker that dies is set up again."""

import dataclasses
import weakref
from pathlib import Path

from ..connection import Connection
from ..lifecycle import Ended, SnapshotManager
from ..log import logger
from ..options import Options
from ..protocol.messages import NO_BODY
from ..tracing import outcome_of
from ..transfer.inputs import Inputs, are_trivial
from ..transfer.packages import Packages
from . import user_setup
from .briefing import Briefing
from .files import SessionFiles, tell_of_held_back
from .nesting import SessionTree
from .prepared_disk import Contents, save
from .recovery import Recovery
from .runner import StepRunner
from .step import Result, Step, StepFailed, StopRequest, WorkerDied
from .tools import ToolServer


class Repl:
    """One step runs at a time, and its thread owns this object meanwhile."""

    def __init__(self, connection: Connection, options: Options, outputs: Path | None, tree: SessionTree) -> None:
        self.connection = connection
        self.briefing = Briefing()
        self._introduction: tuple[str, ...] = ()
        self._is_untouched = True  # no code has run in the guest
        self._sent_ahead: Step | None = None
        self._packages = Packages(options.packages, connection)
        self._inputs = Inputs(connection, self.briefing.add)
        self._files = SessionFiles(connection, outputs, self.briefing)
        self._tools = ToolServer(connection, self._packages, tree)
        self._runner = StepRunner(connection, self._inputs, self._files, self._tools)
        self._recovery = Recovery(self._runner, self._inputs, self.briefing)
        # The finalizer holds the connection alone. Tools and callbacks may well lead back to the interpreter.
        self._finalizer = weakref.finalize(self, connection.end, Ended("It was garbage-collected."))
        self._finalizer.atexit = False  # at exit, the loop's own handler also waits for the deletion

    def start(self, options: Options, quota_wait: float, prepared: Contents | None) -> None:
        connection = self.connection
        connection.start(self._runner.dispatcher, quota_wait)
        with connection.kept_alive():
            try:
                if prepared:
                    self._packages.carry_on_from(prepared.packages)
                    tell_of_held_back(self.briefing, prepared.held_back)
                else:
                    self._packages.install_requested(connection.start_deadline)
                    self._files.send(options.files, connection.start_deadline)
                if options.setup:
                    self._packages.ensure(user_setup.table_libraries(options.setup), connection.start_deadline)
            except (OSError, ImportError, ValueError) as error:
                raise Ended(f"Could not set the sandbox up: {error}") from error
            if options.setup:
                self._recovery.remember(user_setup.run(self._run, options, connection.start_deadline))

    def save_disk(self, snapshot: SnapshotManager) -> Contents:
        return save(self.connection, self._packages, self._files.held_back, snapshot)

    def execute(self, step: Step, options: Options) -> Result:
        if self._is_untouched and step.cannot_fail_in_a_new_guest:
            return self._send_ahead(step, options)
        self._collect_sent_ahead(options)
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

    def prepare_call(self, step: Step, packages: list[str], options: Options) -> None:
        """Have the guest take an RLM's inputs now, so that no model call is paid for if it cannot."""
        try:
            self._packages.ensure(packages, self.connection.deadline())
        except (OSError, ImportError) as error:
            raise Ended(f"Could not set the sandbox up: {error}") from error
        self._files.fields.begin_step(step.turn)
        if are_trivial(step.variables):
            return
        self._collect_sent_ahead(options)
        for _ in range(2):  # the first death may have another cause
            try:
                finished = self._runner.run_quietly(step, options, self._recovery.worker)
            except WorkerDied as death:
                self._recover(death, step, options)
            else:
                return self._inputs.raise_if_not_taken(step.variables, finished.inputs, finished.done)
        raise Ended(self._inputs.too_large_for_memory(step.variables))

    def end_turn(self) -> None:
        """Let go of what belonged to one call of a conversation."""
        self._tools.close_nested_sandboxes()
        self._recovery.forget_turn()
        self._runner.describe_tools_again()
        self._inputs.end_turn()
        self._files.fields.end_turn()
        self.briefing.withdraw(self._introduction)
        self._introduction = ()

    def stop_if_asked(self) -> None:
        self._runner.stop_if_asked()

    def close(self, reason: Ended) -> None:
        self.connection.end(reason)
        self._finalizer.detach()  # the reason's traceback would now keep everything alive
        self._tools.close()
        self.connection.wait_until_deleted()
        self._packages.close()
        self._files.warn_of_losses()
        self._inputs.close()
        self._recovery.forget_all()
        self._sent_ahead = None

    def _send_ahead(self, step: Step, options: Options) -> Result:
        """DSPy's first step can run while the model thinks."""
        step = dataclasses.replace(step, stop=StopRequest())  # DSPy is told that it worked, so it must not be stopped
        self._files.fields.begin_step(step.turn)
        self._runner.send_ahead(step, options, self._recovery.worker)
        self._is_untouched, self._sent_ahead = False, step
        return Result("printed", "", NO_BODY)

    def _collect_sent_ahead(self, options: Options) -> None:
        step, self._sent_ahead = self._sent_ahead, None
        try:
            if step and (result := self._run_or_recover(step, options)).outcome not in ("printed", "value"):
                raise StepFailed(result.text, "")
        except StepFailed as failure:
            raise Ended(f"DSPy's set-up failed in the sandbox.\n{failure}\n") from None

    def _run_or_recover(self, step: Step, options: Options) -> Result:
        while True:
            try:
                result = self._run(step, options)
            except WorkerDied as death:
                report = self._recover(death, step, options)
                if step.is_setup:  # it is no step of the model's, and DSPy would carry on without it
                    continue
                raise StepFailed(death.printed, report) from None
            if step.is_setup and result.outcome in ("printed", "value"):
                self._recovery.remember(step)
            return result

    def _run(self, step: Step, options: Options) -> Result:
        self._is_untouched = False
        self._files.fields.begin_step(step.turn)
        if not step.is_setup:
            self._inputs.keep_only(step.variables)
        with self.connection.tracer.span("step", is_setup=step.is_setup, code_chars=len(step.code)) as span:
            done, body, inputs, stop_reason, unsaved = self._runner.run(step, options, self._recovery.worker)
            if step.is_read_by_model:
                self._inputs.mention_resets(inputs, done)
            done = self._inputs.with_absences(inputs, done)
            span.set(input_bytes=inputs.size, printed_chars=len(done.text), result_bytes=len(body))
            span.set(outcome=outcome_of(done))
            self._packages.compile_for_later_guests(done.uncompiled)
            if done.outcome == "submitted":
                trouble = unsaved and f"{unsaved} Then call SUBMIT again."
            else:
                trouble = " ".join(filter(None, [stop_reason, unsaved]))
            if trouble:
                raise StepFailed(done.text, f"{trouble} Variables are kept.")
        return Result(done.outcome, done.text, body)

    def _recover(self, death: WorkerDied, step: Step, options: Options) -> str:
        logger.warning("The worker in %s died (%s). Starting another.", self.connection, death.how)
        with self.connection.tracer.span("restart"):
            self._files.outputs.expect_damage()
            self._tools.close_nested_sandboxes()
            report = self._recovery.recover(death, step, options)
        report = f"{report} {self._files.outputs.doubts()}".rstrip()
        if step.opens_a_later_turn:  # the step that met it is not the model's
            self.briefing.add(report)
        return report
