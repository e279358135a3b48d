"""The process that runs model code. Steps run one at a time, on its main thread."""

import builtins
import contextlib
import os
import signal
import sys
import types
import warnings
from typing import Any, NoReturn

from ...protocol.clip import Clip
from ...protocol.messages import NO_BODY, Answer, Done, Execute, Request
from ...values import codec, errors, libraries
from ...values.refusal import Unsendable
from .. import memory, phase, preloaded
from ..inbox import Inbox
from ..memory import Gauge
from . import dspy_internals, local_limits, mounts, origin
from .cell import Cell
from .charts import Charts
from .checkpoint import Checkpoint
from .files import Files, Outputs
from .imports import Importer, describe_guest
from .inputs import Inputs
from .link import Link
from .process import Alarms, Stdio
from .stubs import Stubs
from .tracebacks import advice_on, format_error

Outcome = tuple[str, str, bytes]  # `Done.outcome`, `Done.text` and the body


class Worker:
    def __init__(
        self, directory: str, gauge: Gauge, shared_phase: phase.Phase, steps: int, reads: int, writes: int, prints: int
    ) -> None:
        self._stdio = Stdio(prints)
        self._phase = shared_phase
        inbox = Inbox(directory)
        self._link = Link(steps, reads, writes, on_unclaimed=inbox.discard)
        self._files = Files(inbox)
        self._outputs = Outputs(self._files.root, directory)
        self._charts = Charts(self._files.root)
        self._stubs = Stubs(self._link, inbox)
        adjustments = {**self._charts.adjustments, "pandas": _print_whole_rows}
        self._importer = Importer(self._link, inbox, self._stubs, adjustments)
        self._namespace = _new_main_module()
        vars(builtins)["display"] = self._charts.display
        self._reserve = memory.Reserve(gauge)
        self._alarms = Alarms()
        self._is_in_model_code = False
        self._link.listen(self._answer)
        self._inputs = Inputs(inbox, gauge, self._namespace)
        libraries.providers.append(self._importer.require)
        self._checkpoint = Checkpoint(directory, self._namespace, gauge)
        self._directory, self._gauge = directory, gauge
        origin.follow_threads()
        memory.volunteer_for_oom_killer()

    def serve(self) -> NoReturn:
        while True:
            with contextlib.suppress(Exception):  # such as MemoryError, which the next step will meet and report
                self._prepare_for_next_step()
            self._serve_step(*self._link.next_step())

    def _prepare_for_next_step(self) -> None:
        """Undo what the last step may have changed, such as the handlers that stop a step, while the model thinks."""
        self._stdio.restore()
        for number in (signal.SIGINT, memory.LOW_MEMORY):
            signal.signal(number, self._on_signal)
        local_limits.expect_full_disk(lambda: self._is_in_model_code)
        self._importer.between_steps()
        self._checkpoint.forget_all_but_the_last()

    def _serve_step(self, step: Execute, body: bytes) -> None:
        self._charts.are_outputs_kept = step.keeps_outputs
        cell, (outcome, text, body) = self._run(step, body)
        self._stdio.flush()
        if self._link.is_forked:
            os._exit(0)  # the child of an os.fork() ran on to the end of the step
        outputs = self._outputs.fingerprint(step.keeps_outputs)
        if step.keeps_outputs:
            outcome, text, body = self._outputs.with_note_on_strays(outcome, text, body)
        altered = self._inputs.review()
        must_save = step.checkpoint and outcome != "not run"
        done = Done(
            step.step,
            outcome,
            text := _clipped(text),
            outputs,
            uncompiled=self._importer.take_uncompiled(),
            altered_inputs=altered,
            lacking_inputs=self._inputs.lacking,
            checkpoint=must_save,
            error=text if outcome in ("raised", "syntax") else "",
            charts=self._charts.take_paths(),
            libraries=preloaded.in_use(),
        )
        if must_save:
            self._checkpoint.save(
                step.step, cell.imports if cell else (), send_result=lambda: self._link.send(done, body)
            )
        else:
            self._link.send(done, body)

    def _run(self, step: Execute, body: bytes) -> tuple[Cell | None, Outcome]:
        self._importer.enter_turn(step.turn)
        libraries.receiver.begin_step(step.host_lacks or ())
        try:
            self._inputs.assign(step, body)
            self._stubs.begin_step(self._namespace, step)
        except Exception as error:
            return None, (
                "not run",
                f"The step did not run: the sandbox could not take its inputs ({error!r}).",
                NO_BODY,
            )
        self._checkpoint.leave_out(step.inputs, self._stubs.tools, step.has_setup_code)
        try:
            cell = Cell(step.code, step.filename, self._stubs.tools)
        except (SyntaxError, ValueError, RecursionError, MemoryError, OverflowError) as error:
            return None, self._stubs.end_step() or ("syntax", format_error(error.with_traceback(None)), NO_BODY)
        try:
            outcome = self._run_model_code(step, cell)
        except BaseException as error:
            self._is_in_model_code = False
            self._alarms.mute()
            if submission := self._stubs.end_step():
                return cell, submission
            text, inputs = format_error(error), {name: self._namespace.get(name) for name in step.inputs}
            outcome = "raised", text + advice_on(error, text, inputs, self._stubs.called), NO_BODY
        return cell, self._stubs.end_step() or outcome

    def _run_model_code(self, step: Execute, cell: Cell) -> Outcome:
        """Keep this short: handling an error far into a function allocates, which fails when memory has run out."""
        limit = sys.getrecursionlimit()
        try:
            self._is_in_model_code = True
            return self._evaluate(step, cell)
        finally:
            self._is_in_model_code = False
            self._reserve.release()
            if not self._link.is_forked:
                self._phase.set(phase.FINISHING)
            sys.setrecursionlimit(max(limit, sys.getrecursionlimit()))
            self._alarms.mute()

    def _evaluate(self, step: Execute, cell: Cell) -> Outcome:
        origin.begin_step(step.step, step.turn)
        self._phase.set(phase.RUNNING)
        if step.restore is not None:
            return "value", "", codec.dumps(self._checkpoint.restore(step.restore, step.restore_imports))
        if step.state:
            return "value", "", codec.dumps(self._save_or_load(step.state))
        self._reserve.hold()
        self._alarms.unmute()
        if step.prelude:
            exec(step.prelude, self._namespace)
        value, as_text = cell.run(self._namespace), step.fields is not None
        if step.has_setup_code:
            dspy_internals.finish_importing()
        return _present(None if as_text and self._charts.save_if_chart(value) else value, as_text=as_text)

    def _save_or_load(self, action: str) -> object:
        from .state import Variables  # most workers never need it

        variables = Variables(self._checkpoint, self._files.root, self._directory, self._gauge)
        if action != "save":
            return variables.load(with_imports=action == "load")
        variables.save(free_bytes=self._files.room()[0])
        return None

    def _on_signal(self, number: int, _: object) -> None:
        if self._is_in_model_code:
            raise KeyboardInterrupt if number == signal.SIGINT else MemoryError("the sandbox is almost out of memory")

    def _answer(self, request: Request, body: bytes) -> None:
        operations: dict[str, Any] = {
            "ping": lambda: None,
            "describe": describe_guest,
            "install": self._importer.install,
            "import_from_copies": self._importer.import_from_copies,
            "look_through": mounts.look_through,
            **self._files.operations,
        }
        try:
            failed, result = False, codec.dumps(operations[request.operation](*codec.loads(body)))
        except Exception as error:
            failed, result = True, errors.dumps_os_error(error)
        self._link.send(Answer(request.id, failed, []), result)


def _new_main_module() -> dict[str, Any]:
    sys.modules["__main__"] = module = types.ModuleType("__main__")
    sys.argv[:] = [""]
    sys.path.append(os.getcwd())  # last, so that a file named json.py hides nothing
    with contextlib.suppress(AttributeError):
        sys.set_int_max_str_digits(0)
    warnings.filterwarnings("ignore", r"This process .* is multi-threaded", DeprecationWarning)  # our reader thread
    return vars(module)


def _print_whole_rows(pandas: Any) -> None:
    """pandas would hide the middle columns of whatever is wider than an 80-column terminal."""
    pandas.options.display.max_columns = 60
    pandas.options.display.width = 200


def _present(value: Any, *, as_text: bool) -> Outcome:
    if value is None:
        return "printed", "", NO_BODY
    if as_text:
        return "printed", repr(value) + "\n", NO_BODY
    try:
        return "value", "", codec.dumps(value, "the last expression")
    except Unsendable as refusal:
        if refusal.is_past_a_limit:
            raise ValueError(str(refusal)) from None
    return "value", "", codec.dumps(_clipped(repr(value)))


def _clipped(text: str) -> str:
    if not text:
        return text
    clip = Clip()
    clip.write(text.encode(errors="backslashreplace"))
    return clip.take().decode(errors="replace")
