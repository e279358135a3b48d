"""A started sandbox as the caller's thread uses it: steps go in, and a worker that dies is replaced.

Theory of operation. A step goes from `execute` to `_finish`, in the order of this file. Its inputs are
uploaded, the `Dispatcher` sees it through the guest while this thread waits, and then its outputs are fetched.

A step with the model's or the user's code runs at most once: if its worker dies, it fails with a report. A *set-up*
step only prepares the REPL, so it can be repeated. It is remembered, and every new worker runs it again.

We also make steps of our own, which have no code: one sends a call's inputs ahead, one restores the variables in a new
worker, and two save and load a conversation's state. These can be repeated too.
"""

import contextlib
import dataclasses
import itertools
import math
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..connection import Connection
from ..errors import Ended, StepFailed
from ..lifecycle import SnapshotManager
from ..options import Options
from ..packages import Packages
from ..protocol.limits import MiB
from ..protocol.messages import NO_BODY, Done, Execute, encode
from ..telemetry import logger, outcome_of
from ..transfer.inputs import Inputs, Offer, are_trivial
from ..transfer.mounts import Mounts
from ..transfer.state_directory import StateDirectory
from ..values import libraries
from ..values.refusal import Unsendable
from . import briefing
from .briefing import Briefing
from .dispatcher import INTERRUPTED, Dispatch, Dispatcher
from .files import SessionFiles, tell_of_held_back
from .live_output import LiveOutput
from .nesting import SessionTree
from .prepared_disk import Contents, save
from .saved_state import SavedState
from .step import FIRST_WORKER, Restore, Result, Step, StopRequest, WorkerDied
from .tools import ToolServer

T = TypeVar("T")

_GRACE_SECONDS = 4
_SLOWEST_READING = 10 * MiB  # a second
_ATTEMPTS = 6  # at set-up that keeps meeting a death


class _Finished(NamedTuple):
    done: Done
    body: bytes
    inputs: Offer
    stop_reason: str | None  # set if the code was interrupted
    outputs_problem: str | None


class _Recovery(NamedTuple):
    """What a new worker is given."""

    setup: bool = True
    variables: bool = True
    imports: bool = True


# Each part may be what kills new workers, so one after another is left out. A death may also be chance, hence repeats.
_RECOVERIES = (
    *[_Recovery()] * 4,
    *[_Recovery(imports=False)] * 2,
    *[_Recovery(imports=False, setup=False)] * 2,
    *[_Recovery(imports=False, variables=False)] * 2,
    *[_Recovery(imports=False, variables=False, setup=False)] * 2,
)


class Repl:
    """One step runs at a time, and its thread owns this object meanwhile."""

    def __init__(self, connection: Connection, options: Options, outputs: Path | None, tree: SessionTree) -> None:
        self.connection = connection
        self._briefing = Briefing()
        self._packages = Packages(options.packages, connection, options.installable)
        self._inputs = Inputs(connection, self._briefing.add)
        self._files = SessionFiles(connection, outputs, self._briefing)
        self._tools = ToolServer(connection, self._packages, tree)
        self._live_output = LiveOutput()
        self._dispatcher = Dispatcher(connection, self._tools, self._live_output)
        self.saved_state: SavedState | None = None
        self._message_numbers = itertools.count(1)
        self._worker = FIRST_WORKER  # the one that steps are meant for, because it has been set up
        self._described_tools: object = None  # those that the worker has stubs for
        # What a new worker needs.
        self._setups: list[Step] = []
        self._last_variables: dict[str, object] = {}
        self._last_altered: Sequence[str] = ()  # those of them that the step changed
        # What belongs to the current turn.
        self._steps_run = 0
        self._introduction: tuple[str, ...] = ()
        self._turns_setup: list[Callable[[], None]] = []
        self._is_setup_postponed = False
        # The finalizer holds the connection alone. Tools and callbacks may well lead back to the interpreter.
        self._finalizer = weakref.finalize(self, connection.end, Ended("It was garbage-collected."))
        self._finalizer.atexit = False  # at exit, the loop's own handler also waits for the deletion

    # The sandbox's life.

    def start(
        self,
        options: Options,
        quota_wait: float,
        prepared: Contents | None,
        mounts: Mounts,
        state: StateDirectory | None,
    ) -> None:
        connection = self.connection
        connection.start(self._dispatcher, quota_wait)
        with connection.kept_alive():
            try:
                if prepared:
                    self._packages.carry_on_from(prepared.packages)
                    tell_of_held_back(self._briefing, prepared.held_back)
                else:
                    self._packages.install_requested(connection.start_deadline)
                    self._files.send(options.files, connection.start_deadline)
                self._files.mount(mounts, connection.start_deadline)
                if state:
                    self.saved_state = SavedState(
                        state, connection, options, self._packages, self._files, self._briefing
                    )
                    self.saved_state.before_setup(connection.start_deadline)
            except (OSError, ImportError, ValueError) as error:
                raise Ended(f"Could not set the sandbox up: {error}") from error
            if options.setup:
                self._run_setup_option(options)
            if self.saved_state:
                self._load_state(self.saved_state, options)

    def save_disk(self, snapshot: SnapshotManager) -> Contents:
        return save(self.connection, self._packages, self._files, snapshot)

    def note_files_named_in(self, answer: object) -> None:
        self._files.note_files_named_in(answer)

    def end_turn(self) -> None:
        """Let go of what belonged to one call of a conversation."""
        self._tools.close_nested_sandboxes()
        self._inputs.end_turn()
        self._files.fields.end_turn()
        self._briefing.withdraw(self._introduction)
        self._setups = [setup for setup in self._setups if not setup.turn]
        self._described_tools, self._steps_run, self._introduction = None, 0, ()
        self._turns_setup, self._is_setup_postponed = [], False

    def stop_if_asked(self) -> None:
        """From any thread."""
        self.connection.call(self._dispatcher.stop_if_asked)

    def close(self, reason: Ended) -> None:
        """From any thread."""
        self.connection.end(reason)
        self._finalizer.detach()  # the reason's traceback would now keep everything alive
        self._tools.close()
        self.connection.wait_until_deleted()
        self._packages.close()
        if self.saved_state:  # which keeps the files
            self._files.outputs.warn_of_losses()
        else:
            self._files.warn_of_losses()
        self._inputs.close()
        self._setups, self._last_variables, self._turns_setup = [], {}, []

    # A step.

    def execute(self, step: Step, options: Options) -> Result:
        if step.is_setup:
            step.stop.is_requested = False  # after an interrupt during the start, DSPy would go on without its set-up
            self._do_or_postpone(lambda: self._set_up(step, options), step.turn)
            return Result("printed", "", NO_BODY)
        self._steps_run += not step.is_aside
        self._introduction += step.introduction
        for note in step.introduction:
            self._briefing.add(note)
        if not step.is_read_by_model:
            return self._run_with_recovery(step, options)
        try:
            if self._is_setup_postponed:
                self._do_postponed_setup()
            result = self._run_with_recovery(step, options)
        except StepFailed as failure:
            raise StepFailed("", self._briefing.appended_to(str(failure))) from None
        if result.outcome == "submitted":  # its text is not shown, and DSPy may yet refuse the answer
            return result
        return dataclasses.replace(result, text=self._briefing.appended_to(result.text))

    def _run_with_recovery(self, step: Step, options: Options) -> Result:
        try:
            return self._run(step, options)
        except WorkerDied as death:
            if step.on_end:
                step.on_end(death.printed, [])
            report = self._recover(death, step, options)
            raise StepFailed(death.printed, report) from None

    def _run(self, step: Step, options: Options) -> Result:
        self._files.fields.begin_step(step.turn)
        if not (step.is_setup or step.is_aside):
            self._inputs.keep_only([step.variables, *(setup.variables for setup in self._setups)])
        with self.connection.tracer.span("step", is_setup=step.is_setup, code_chars=len(step.code)) as span:
            done, body, inputs, stop_reason, outputs_problem = self._send(step, options)
            if step.on_end:
                step.on_end(done.text.removesuffix(done.error), done.charts or [])
            if step.is_read_by_model:
                self._inputs.mention_resets(inputs, done)
            done = self._inputs.with_absences(inputs, done)
            span.set(input_bytes=inputs.size, printed_chars=len(done.text), result_bytes=len(body))
            span.set(outcome=outcome_of(done))
            self._packages.compile_for_later_guests(done.uncompiled)
            if not (step.is_setup or stop_reason):
                done = self._packages.after_step(step.code, done, step.is_read_by_model)
            if done.outcome == "submitted":
                trouble = outputs_problem and f"{outputs_problem} Then call SUBMIT again."
            else:
                trouble = " ".join(filter(None, [stop_reason, outputs_problem]))
            if trouble:
                raise StepFailed(done.text, f"{trouble} Variables are kept.")
        return Result(done.outcome, done.text, body)

    def _send(self, step: Step, options: Options) -> _Finished:
        """Raises `WorkerDied` if the worker that was set up has died, or dies meanwhile."""
        finished = self._send_once(step, options)
        if finished.done.outcome == "not run" and finished.done.lacking_inputs:
            return self._send_once(step, options)  # code deleted an input's copy on disk, which is now sent again
        return finished

    def _send_once(self, step: Step, options: Options) -> _Finished:
        inputs = self._inputs.offer(step.variables)
        if inputs.unsent and step.needs_all_inputs:
            raise StepFailed("", f"The step did not run: its inputs could not be sent. {min(inputs.unsent.values())}")
        try:
            self._packages.import_projects_from({**options.files, **self._files.fields.inputs})
        except OSError as error:
            self._briefing.add(f"Imports still use the installed project, and not the copy among your files: {error}")
        dispatch = self._make_dispatch(step, inputs, options)
        try:
            self._begin_and_wait(dispatch)
        except Ended:
            raise
        except BaseException:
            self._stop_and_keep_the_work(dispatch, inputs)
            raise
        return self._finish(dispatch, inputs)

    def _make_dispatch(self, step: Step, inputs: Offer, options: Options) -> Dispatch:
        number, are_described = next(self._message_numbers), step.tools is self._described_tools
        is_counted = bool(step.code) and not (step.is_setup or step.is_aside)
        later_turn = f" of turn {step.turn}" if step.turn > 1 else ""
        message = Execute(
            step=number,
            code=step.code,
            filename=f"<step {self._steps_run}{later_turn}>" if is_counted else f"<setup {number}>",
            prelude=step.prelude,
            has_setup_code=step.is_setup and bool(step.code),
            fields=step.fields,
            tools=None if are_described else [tool.description for tool in step.tools.values()],
            inputs=inputs.versions,
            stream=options.on_output is not None,
            keeps_outputs=self._files.outputs.directory is not None,
            checkpoint=not (step.is_repeated or step.restore),  # do not overwrite a good checkpoint during recovery
            restore=step.restore.as_of if step.restore else None,
            restore_imports=step.restore.with_imports if step.restore else False,
            turn=step.turn,
            host_lacks=libraries.not_installed(),
            state=step.state,
        )
        self._described_tools = None  # until the step's result comes, there is no knowing which the guest has
        # The guest cannot stop while it reads or checks inputs, and should not be killed for that.
        grace = _GRACE_SECONDS + inputs.size // _SLOWEST_READING
        line, timeout, kills = encode(message, inputs.body), options.execution_timeout, options.on_timeout == "kill"
        return Dispatch(step, message, line, self._worker, timeout, kills, grace, options.on_output)

    def _begin_and_wait(self, dispatch: Dispatch) -> None:
        self.connection.call(self._dispatcher.begin, dispatch)
        self.connection.finishes_by(dispatch.ending, math.inf)

    def _stop_and_keep_the_work(self, dispatch: Dispatch, inputs: Offer) -> None:
        """After Ctrl-C, or whatever else a signal handler raised. A second one gives the sandbox up."""
        try:
            dispatch.step.stop.is_requested = True
            self.stop_if_asked()
            with contextlib.suppress(Ended, WorkerDied, StepFailed):
                self._begin_and_wait(dispatch)
                self._finish(dispatch, inputs)
        finally:
            if not dispatch.ending.is_finished:
                self.connection.end(Ended("The step was interrupted again before it had stopped."))

    def _finish(self, dispatch: Dispatch, inputs: Offer) -> _Finished:
        ending = dispatch.ending.result
        if isinstance(ending, WorkerDied):
            self._live_output.catch_up()
            raise ending
        if ending is None:
            raise StepFailed("", f"{INTERRUPTED} It did not run. Variables are kept.")
        done, body = ending
        self._inputs.settle(inputs, done)
        if done.outcome != "not run":
            self._described_tools = dispatch.step.tools
            self._note_variables(dispatch.step, done)
        if done.interrupted:
            self._tools.close_nested_sandboxes()
        outputs_problem = self._files.after_step(dispatch.step, done)
        self._live_output.catch_up()
        return _Finished(done, body, inputs, dispatch.stop_reason if done.interrupted else None, outputs_problem)

    def _note_variables(self, step: Step, done: Done) -> None:
        """A checkpoint leaves out the last step's inputs, so a new worker has to be sent them."""
        if not step.is_repeated:
            # A set-up step brings its own variables when it is repeated.
            self._last_variables = {} if step.is_setup and step.code else dict(step.variables)
            self._last_altered = [name for name in done.altered_inputs or () if name in self._last_variables]

    # Set-up.

    def prepare_call(self, step: Step, packages: list[str], options: Options) -> None:
        """Have the guest take a call's inputs now, so that no model call is paid for if it cannot."""
        try:
            self._do_or_postpone(lambda: self._ensure(packages), step.turn)
        except StepFailed as failure:
            raise Ended(str(failure)) from failure.__cause__
        self._files.fields.begin_step(step.turn)
        if are_trivial(step.variables):
            return
        try:
            finished = self._despite_deaths(lambda: self._send(step, _quiet(options)), step, options)
        except WorkerDied as death:
            raise Ended(self._inputs.explain_deaths(step.variables, _ATTEMPTS, death.how)) from None
        if step.turn <= 1:  # later, the model may be able to make room: its steps run without what is missing
            self._inputs.raise_if_not_taken(step.variables, finished.inputs, finished.done)

    def _ensure(self, packages: list[str]) -> None:
        try:
            self._packages.ensure(packages, self.connection.deadline())
        except (OSError, ImportError) as error:
            raise StepFailed("", f"Could not set the sandbox up: {error}") from error

    def _set_up(self, step: Step, options: Options) -> None:
        try:
            result = self._despite_deaths(lambda: self._run(step, options), step, options)
        except WorkerDied as death:
            raise Ended(f"Set-up code ended the Python process {_ATTEMPTS} times ({death.how}).") from None
        if result.outcome not in ("printed", "value"):
            raise StepFailed(result.text, "")
        self._remember(step)

    def _run_setup_option(self, options: Options) -> None:
        """The user's own source. It has no tools, since a pool starts its sandboxes before any call."""
        step = Step(f"{options.setup}\npass", is_setup=True)  # `pass`, so that a last expression's value is not sent
        until = self.connection.start_deadline
        seconds = max(until - time.monotonic(), 0.01)
        too_slow = f"The setup code did not finish within start_timeout ({options.start_timeout:g} s). Raise that."
        try:
            result = self._run(step, dataclasses.replace(options, execution_timeout=seconds, on_timeout="interrupt"))
        except WorkerDied as death:
            cause = too_slow if death.stop_reason else f"The setup code ended the Python process ({death.how})."
            raise Ended(f"{cause}\n{death.printed}") from None
        except StepFailed as failure:
            raise Ended(too_slow if time.monotonic() >= until else f"The setup code failed.\n{failure}\n") from None
        if result.outcome != "printed":
            raise Ended(f"The setup code failed.\n{result.text or 'It called SUBMIT.'}")
        self._remember(step)

    def _remember(self, setup: Step) -> None:
        self._setups.append(dataclasses.replace(setup, is_repeated=True))

    def _despite_deaths(self, attempt: Callable[[], T], step: Step, options: Options) -> T:
        """For a step that can be repeated. Raises the last `WorkerDied` if every attempt meets one."""
        for _ in range(_ATTEMPTS - 1):
            try:
                return attempt()
            except WorkerDied as death:
                report = self._recover(death, step, options)
                if step.turn > 1:  # earlier turns had something to lose
                    self._briefing.add(report)
        return attempt()

    def _do_or_postpone(self, setup: Callable[[], None], turn: int) -> None:
        """An earlier turn may have used up the disk, the memory or the descriptors, which only the model can mend."""
        if turn <= 1:
            return setup()
        self._turns_setup.append(setup)
        try:
            if not self._is_setup_postponed:
                setup()
        except StepFailed as failure:
            if not briefing.is_shortage(str(failure)):
                raise
            self._is_setup_postponed = True

    def _do_postponed_setup(self) -> None:
        """All of the turn's, since a part that failed may have undone an earlier one."""
        self._setups = [setup for setup in self._setups if not setup.turn]
        try:
            for setup in self._turns_setup:
                setup()
            self._is_setup_postponed = False
        except StepFailed as failure:
            self._briefing.add(briefing.on_postponed_setup(str(failure)))

    # A state directory.

    def save_state(self, turn: int, options: Options) -> None:
        """After `end_turn`. Raises `OSError`."""
        assert self.saved_state
        # As a step of the next turn, since that is the one to be told of a death that it meets.
        self._run_for_state(Step("", is_setup=True, turn=turn + 1, state="save"), options)
        self.saved_state.save(turn)

    def _load_state(self, saved_state: SavedState, options: Options) -> None:
        try:
            try:
                body = self._run_for_state(Step("", is_setup=True, state="load"), options)
            except ChildProcessError:  # an import may be what kills the worker
                body = self._run_for_state(Step("", is_setup=True, state="load without imports"), options)
            saved_state.after_loading(body)
        except OSError as error:
            raise Ended(f"Could not load the conversation's variables. {error}") from None

    def _run_for_state(self, step: Step, options: Options) -> bytes:
        try:
            finished = self._despite_deaths(lambda: self._send(step, _quiet(options)), step, options)
        except WorkerDied as death:
            raise ChildProcessError(f"The Python process died {_ATTEMPTS} times ({death.how}).") from None
        except (StepFailed, Unsendable) as failure:
            raise OSError(str(failure)) from None
        if finished.done.interrupted:
            raise OSError("It was interrupted, or took longer than start_timeout.")
        if finished.done.outcome != "value":
            raise OSError(finished.done.text[-500:].strip())
        return finished.body

    # A restart.

    def _recover(self, death: WorkerDied, step: Step, options: Options) -> str:
        """Set a new worker up. `step` is the one that met the death. Gives the report for the model."""
        logger.warning("The worker in %s died (%s). Starting another.", self.connection, death.how)
        # If the code never began, loading this step's inputs may have killed the worker, so they are left out.
        variables = {**self._last_variables, **(step.variables if death.was_running else {})}
        altered, last_ready_worker = list(self._last_altered), self._worker
        cause = briefing.on_death(death, is_before_turn=step.is_setup or not step.code)
        self._worker = death.next_worker
        try:
            with self.connection.tracer.span("restart"):
                self._files.outputs.expect_damage()
                self._tools.close_nested_sandboxes()
                for recovery in _RECOVERIES:
                    restore = Restore(death.last_checkpoint if recovery.variables else 0, recovery.imports)
                    given = variables if recovery.variables else {}
                    restoring = Step(
                        "", given, step.fields, step.tools, step.check_import, turn=step.turn, restore=restore
                    )
                    try:
                        finished = self._set_worker_up(restoring, recovery.setup, _quiet(options))
                    except WorkerDied as again:
                        self._worker = again.next_worker
                    else:
                        last_ready_worker = self._worker
                        state = briefing.on_variables(finished.done, finished.body, altered, death.last_checkpoint)
                        return f"{cause} {state} {self._files.outputs.doubts()}".rstrip()
        finally:
            # If this failed, the dead worker's number stays, so the next step raises `WorkerDied` and tries again.
            self._worker = last_ready_worker
        return f"{cause} {briefing.WORKERS_KEEP_DYING}"

    def _set_worker_up(self, restoring: Step, with_setup: bool, options: Options) -> _Finished:
        self._inputs.forget_worker()
        self._described_tools = None
        if self._setups and not with_setup:
            self._briefing.add(briefing.SETUP_LEFT_OUT)
        for setup in self._setups if with_setup else ():
            done = self._send(dataclasses.replace(setup, stop=StopRequest()), options).done
            if done.outcome not in ("printed", "value"):
                self._briefing.add(f"Some set-up code failed in the new process:\n{done.text[-2000:]}")
        return self._send(restoring, options)


def _quiet(options: Options) -> Options:
    """For a step of our own, which has the start's time limit and shows no output."""
    return dataclasses.replace(options, on_output=None, execution_timeout=options.start_timeout, on_timeout="interrupt")
