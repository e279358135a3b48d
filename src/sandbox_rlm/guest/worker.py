"""The process that runs model code. Steps run one at a time, on its main thread."""

import builtins
import contextlib
import os
import signal
import sys
import types
import warnings
from typing import Any, NoReturn

from ..protocol import values
from ..protocol.clip import Clip
from ..protocol.messages import NO_BODY, Answer, Done, Execute, Request
from ..protocol.refusal import Unsendable
from .cell import Cell
from .files import Files
from .imports import Importer, describe_guest
from .inbox import Inbox
from .inputs import Inputs
from .link import Link
from .stdio import Stdio
from .stubs import Stubs
from .tracebacks import format_error

Outcome = tuple[str, str, bytes]  # `Done.outcome`, `Done.text` and the body


class Worker:
    def __init__(self, directory: str, reads: int, writes: int, prints: int) -> None:
        self._stdio = Stdio(prints)
        self._link = Link(reads, writes)
        inbox = Inbox(directory)
        self._inputs = Inputs(inbox)
        self._files = Files(inbox)
        self._stubs = Stubs(self._link, inbox)
        self._importer = Importer(self._link, inbox, self._stubs)
        self._namespace = _new_main_module()
        self._interruptible = False

    def serve(self) -> NoReturn:
        self._link.listen(self._answer)
        while True:
            with contextlib.suppress(Exception):  # such as MemoryError, which the next step will meet and report
                self._tidy_up()
            step, body = self._next_step()
            outcome, text, body = self._run(step, body)
            self._stdio.flush()
            if self._link.is_forked:
                os._exit(0)  # the child of an os.fork() ran on to the end of the step
            outputs = self._files.outputs_if_changed() if step.watch_outputs else None
            self._link.send(Done(step.step, outcome, _clipped(text), outputs), body)

    def _next_step(self) -> tuple[Execute, bytes]:
        while True:
            with contextlib.suppress(BaseException):  # from an alarm that an earlier step left behind
                return self._link.steps.get()

    def _tidy_up(self) -> None:
        """Whatever can be done while the model thinks."""
        self._stdio.restore()
        signal.signal(signal.SIGINT, self._on_interrupt)
        self._importer.between_steps()
        self._inputs.prepare_next_step()

    def _run(self, step: Execute, body: bytes) -> Outcome:
        try:
            self._inputs.assign(self._namespace, step, body)
            self._stubs.begin_step(self._namespace, step)
        except Exception as error:
            return "fatal", f"The guest could not take the step's inputs: {error!r}.", NO_BODY
        try:
            cell = Cell(step.code, f"<step {step.step}>")
        except (SyntaxError, ValueError, RecursionError, MemoryError, OverflowError) as error:
            return self._stubs.end_step() or ("syntax", format_error(error.with_traceback(None)), NO_BODY)
        limit = sys.getrecursionlimit()
        try:
            try:
                self._interruptible = True
                exec(step.prelude, self._namespace)
                outcome = _present(cell.run(self._namespace), as_text=step.fields is not None)
            finally:
                self._interruptible = False
                sys.setrecursionlimit(max(limit, sys.getrecursionlimit()))
        except BaseException as error:
            self._interruptible = False
            outcome = "raised", format_error(error), NO_BODY
        return self._stubs.end_step() or outcome

    def _on_interrupt(self, *_: object) -> None:
        # One that comes too early is not lost: the host repeats it until the step ends.
        if self._interruptible:
            raise KeyboardInterrupt

    def _answer(self, request: Request, body: bytes) -> None:
        jobs: dict[str, Any] = {
            "describe": describe_guest,
            "install": self._importer.install,
            "unpack": self._files.unpack,
            "read": self._files.read,
        }
        try:
            failed, result = False, values.dumps(jobs[request.job](*values.loads(body)))
        except Exception as error:
            number = getattr(error, "errno", None)
            reason = str(error).removeprefix(f"[Errno {number}] ") if number else repr(error)
            failed, result = True, values.dumps([number, reason])
        self._link.send(Answer(request.id, failed, []), result)


def _new_main_module() -> dict[str, Any]:
    sys.modules["__main__"] = module = types.ModuleType("__main__")
    sys.argv[:] = [""]
    vars(builtins)["display"] = _display
    sys.path.append(os.getcwd())  # last, so that a file named json.py hides nothing
    with contextlib.suppress(AttributeError):
        sys.set_int_max_str_digits(0)
    warnings.filterwarnings("ignore", r"This process .* is multi-threaded", DeprecationWarning)  # our reader thread
    return vars(module)


def _display(*things: object, **_: object) -> None:
    """As in a notebook."""
    for thing in things:
        print(repr(thing))


def _present(value: Any, *, as_text: bool) -> Outcome:
    if value is None:
        return "printed", "", NO_BODY
    if as_text:
        return "printed", repr(value) + "\n", NO_BODY
    try:
        return "value", "", values.dumps(value, "the last expression")
    except Unsendable as refusal:
        if refusal.is_past_a_limit:
            raise ValueError(str(refusal)) from None
    return "value", "", values.dumps(_clipped(repr(value)))


def _clipped(text: str) -> str:
    clip = Clip()
    clip.write(text.encode(errors="backslashreplace"))
    return clip.take().decode(errors="replace")
