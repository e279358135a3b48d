"""Makes a `StepRecord` of each step, and hands it to `on_step` and to `record_dir`.

Theory of operation. An interpreter has one `Watcher`. It does nothing until it meets a call or a step while one of the
two options is set. It then keeps a `_CallWatch` until the interpreter is shut down, and a `_StepWatch` for each step.

An interpreter does not see all that happens to a step. DSPy checks a SUBMIT after `execute` has returned, and it
refuses some code, such as a block of bash, without calling `execute`. So before each step, and at the end, the watch
catches up with DSPy's own list of steps. A step that submitted is held back from `on_step` until then. It goes to
`record_dir` at once, in case of a crash, and again if it was refused.

Every text has its keys removed before it is shortened, so no part of one is left at the cut.
"""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import os
import reprlib
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from pathlib import PurePath
from typing import Any

from dspy import CodeExecutionError, CodeInterpreterError, FinalOutput

from .. import keys
from ..errors import Ended
from ..options import OptionAttributes
from ..protocol.limits import MiB
from ..protocol.stream import ProtocolError
from ..rlm import tools
from ..rlm.call import Call
from ..session import Session, Step
from ..telemetry import logger
from ..transfer.sources import HostPath
from ..values.plain import is_a
from .records import Chart, End, EntryWriter, Start, StepRecord, ToolCall

_FIELD_CHARS, _TOOL_CHARS = 2000, 200
_MOST_CHARTS, _MOST_CHART_BYTES = 100, 64 * MiB  # for one step
_MOST_PARTS_SEARCHED = 1000
_REFUSED = "DSPy refused what was submitted."
_STILL_RUNNING = "It had not returned when the step ended."

# The entry of the call whose step this context works for. Tools, and so nested calls, inherit it.
_parent_entry: contextvars.ContextVar[str | None] = contextvars.ContextVar("sandbox_rlm_parent_entry", default=None)


class Watcher:
    """It belongs to the thread that runs the steps. `end` and the function from `timing` are for any thread."""

    def __init__(self, session: Session, turn: int) -> None:
        self._session, self._turn = session, turn
        self._pid = os.getpid()
        self._watch: _CallWatch | None = None

    def follow(self, call: Call | None, options: OptionAttributes) -> "_CallWatch | None":
        """Watch this call from now on, if the options ask for that. With None, the user's own code runs the steps."""
        if self._watch and self._watch.call is not call:
            self.end()
        if not self._watch and (options.on_step is not None or options.record_dir is not None):
            self._watch = _CallWatch(call, self._session, self._turn, options)
        return self._watch

    def timing(self, invoke: tools.Invoke) -> tools.Invoke:
        """`invoke`, with each call noted for the step that is running."""

        def invoke_and_note(name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
            step = self._watch and self._watch.running
            return step.call_tool(invoke, name, args, kwargs) if step else invoke(name, args, kwargs)

        return invoke_and_note

    @contextlib.contextmanager
    def step(self, options: OptionAttributes) -> Iterator["_Running"]:
        """Put it around all of `execute`, so that the record has the error just as DSPy gets it."""
        running = _Running(self, options)
        try:
            yield running
        except BaseException as error:
            running.finish(error)
            raise
        running.finish(None)

    def end(self) -> None:
        """DSPy shuts an interpreter down in a `finally`, so the error that ends a call is being handled here."""
        watch, self._watch = self._watch, None
        if watch and os.getpid() == self._pid:
            watch.end(sys.exception())


class _Running:
    """One use of `execute`, which may turn out to be no step of the model's, or one that nobody watches."""

    def __init__(self, watcher: Watcher, options: OptionAttributes) -> None:
        self.result: Any = None
        self._watcher, self._options = watcher, options
        self._watch: _StepWatch | None = None

    def begin(self, step: Step, call: Call | None) -> Step:
        """The step to run in place of `step`."""
        watch = self._watcher.follow(call, self._options)
        if not watch or (call and not call.is_written_by_model(step)):
            return step
        self._watch = watch.begin_step(step, self._options.on_step)
        return self._watch.step

    def finish(self, error: BaseException | None) -> None:
        if self._watch:
            self._watch.finish(self.result, error)


class _CallWatch:
    def __init__(self, call: Call | None, session: Session, turn: int, options: OptionAttributes) -> None:
        self.call, self.session = call, session
        self.running: _StepWatch | None = None
        secrets = [value for name, value in options.env.items() if keys.may_be_secret(name, value)]
        self._secrets = secrets + (call.model_keys(None) if call else [])
        self.previews = _Previews(keys.redactor(self._secrets))
        self._on_step, self._record_dir = options.on_step, options.record_dir
        self._start = Start(datetime.now().astimezone(), session.id, {}, turn, _parent_entry.get())
        self._began = time.monotonic()
        self._earlier_error = sys.exception()  # the call may itself be made in an `except`
        self._count = 0
        self._last: StepRecord | None = None
        self._is_last_held = self._has_warned = False
        self._fatal_error: str | None = None
        self._writer: EntryWriter | None = None
        if call and (inputs := call.inputs) is not None:
            self._open_entry(inputs)

    @property
    def entry_name(self) -> str | None:
        return self._writer.entry.name if self._writer else None

    def begin_step(self, step: Step, on_step: Callable[[StepRecord], object] | None) -> "_StepWatch":
        self._open_entry(step.variables)
        self._catch_up(is_going_on=True)
        self._on_step = on_step
        self._count = (self.call and self.call.step_number) or self._count + 1
        self.running = _StepWatch(self, step, self._count)
        return self.running

    def add(self, record: StepRecord, error: BaseException | None = None) -> None:
        self._last = record
        self._fatal_error = None if error is None or _is_recoverable(error) else record.error
        self._write(lambda writer: writer.add_step(record))
        self._is_last_held = self.call is not None and record.submitted is not None
        if not self._is_last_held:
            self._tell(record)

    def end(self, error: BaseException | None) -> None:
        self._catch_up(is_going_on=False)
        if self._writer:
            end = self._ending(None if error is self._earlier_error else error)
            self._write(lambda writer: writer.finish(end))

    def flex_outputs(self, result: Any) -> Mapping[str, Any] | None:
        return self.call.flex_outputs(result) if self.call else None

    def describe(self, error: BaseException) -> str:
        """What the model would read of a step's error, or what the user would of any other."""
        text = str(error) if _is_recoverable(error) else f"{type(error).__name__}: {error}".removesuffix(": ")
        return keys.redact(text, self._secrets + (self.call.model_keys(error) if self.call else []))

    def _catch_up(self, is_going_on: bool) -> None:
        trajectory = self.call.trajectory if self.call else []
        if self._last and self._is_last_held:
            self._is_last_held = False
            refusal = self.call and self.call.refusal_of(self._count)
            if refusal or is_going_on:
                error = self.previews.redact(refusal or _REFUSED)
                self.add(dataclasses.replace(self._last, error=error, submitted=None))
            else:
                self._tell(self._last)
        for entry in trajectory[self._count :]:
            self._count += 1
            code, error = map(self.previews.redact, (entry.code, entry.output))
            self.add(StepRecord(self._count, code, error=error, session_id=self.session.id))

    def _ending(self, error: BaseException | None) -> End:
        outputs = self.call.outputs if self.call and not error else None
        folder = self.session.output_directory
        paths = [*([folder] if folder and folder.exists() else []), *_files_in(outputs)]
        end = functools.partial(End, seconds=time.monotonic() - self._began, paths=tuple(map(os.fspath, paths)))
        submitted = self._last.submitted if self._last else None
        answer = self.previews.of_fields(outputs) if outputs else submitted
        if error or self._fatal_error:
            return end("failed", error=self.describe(error) if error else self._fatal_error)
        if submitted is not None:
            return end("submitted", answer=answer)
        return end("out of steps", answer=answer) if self.call and self.call.is_out_of_steps else end("ended")

    def _open_entry(self, inputs: Mapping[str, Any]) -> None:
        """Once. It comes before the first model call, so a directory that cannot be written costs nothing."""
        if self._record_dir is None:
            return
        start = dataclasses.replace(self._start, inputs=self.previews.of_fields(inputs))
        try:
            self._writer = EntryWriter(self._record_dir, start)
        except OSError as error:
            where = os.fspath(self._record_dir)
            raise CodeInterpreterError(
                f"record_dir: {where} cannot be written to ({error.strerror}). Choose another directory."
            ) from None
        self._record_dir = None

    def _write(self, write: Callable[[EntryWriter], None]) -> None:
        if writer := self._writer:
            try:
                write(writer)
            except OSError as error:
                self._writer = None
                logger.warning("The record in %s stops here (%s). The call goes on.", writer.entry, error.strerror)

    def _tell(self, record: StepRecord) -> None:
        try:
            if self._on_step is not None:
                self._on_step(record)
        except (Exception, SystemExit):  # rich exits when stdout is a closed pipe
            if not self._has_warned:
                logger.warning("on_step raised. The call goes on.", exc_info=True)
            self._has_warned = True


class _StepWatch:
    """Run `step`, which is the given one with a hook in it. Then `finish` must be called, on the same thread."""

    def __init__(self, watch: _CallWatch, step: Step, number: int) -> None:
        self.step = dataclasses.replace(step, on_end=self._note)
        self._watch, self._number = watch, number
        self._printed = ""
        self._chart_paths: list[str] = []
        self._tool_calls: list[list[Any]] = []  # when each began, and its record so far
        self._as_parent = _parent_entry.set(watch.entry_name)
        self._began = time.monotonic()

    def call_tool(self, invoke: tools.Invoke, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """On the tool's thread."""
        if not (written := tools.as_written(name, args, kwargs)):
            return invoke(name, args, kwargs)
        previews = self._watch.previews
        call = ToolCall(previews.redact(written[0]), previews.of_arguments(*written[1:]), None, _STILL_RUNNING, 0)
        began = time.monotonic()
        self._tool_calls.append(noted := [began, call])
        try:
            result = invoke(name, args, kwargs)
        except BaseException as error:
            message = _shortened(self._watch.describe(error), _FIELD_CHARS)
            noted[1] = dataclasses.replace(call, error=message, seconds=time.monotonic() - began)
            raise
        seconds, preview = time.monotonic() - began, _shortened(previews.repr(result), _TOOL_CHARS)
        noted[1] = dataclasses.replace(call, result=preview, error=None, seconds=seconds)
        return result

    def finish(self, result: Any, error: BaseException | None) -> None:
        """With what `execute` is about to return or raise."""
        watch, previews, now = self._watch, self._watch.previews, time.monotonic()
        if watch.running is self:
            watch.running = None
        _parent_entry.reset(self._as_parent)
        printed = previews.redact(self._printed).removesuffix("\n")
        submitted = result.output if isinstance(result, FinalOutput) else watch.flex_outputs(result)
        if result is None or submitted is not None:
            output = printed
        elif self.step.fields is not None or result == self._printed.removesuffix("\n"):
            output = previews.redact(result)
        else:
            output = "\n".join(filter(None, [printed, _shortened(previews.repr(result), _FIELD_CHARS)]))
        message = watch.describe(error) if error else None
        record = StepRecord(
            number=self._number,
            code=previews.redact(self.step.code),
            output=output,
            error=message and (message.removeprefix(printed).lstrip("\n") or message),
            seconds=now - self._began,
            tool_calls=tuple(
                dataclasses.replace(call, seconds=now - began) if call.error is _STILL_RUNNING else call
                for began, call in list(self._tool_calls)
            ),
            charts=tuple(self._fetch_charts()),
            session_id=watch.session.id,
            submitted=None if submitted is None else previews.of_fields(submitted),
        )
        watch.add(record, error)

    def _note(self, printed: str, chart_paths: list[str]) -> None:
        self._printed, self._chart_paths = printed, chart_paths

    def _fetch_charts(self) -> Iterator[Chart]:
        session, room = self._watch.session, _MOST_CHART_BYTES
        for index, path in enumerate(self._chart_paths):
            data = b""
            if room > 0 and index < _MOST_CHARTS:
                try:
                    data = session.read_file(path)
                except ProtocolError as error:
                    session.close(Ended(error.explanation()))
                except (OSError, Ended):  # code has deleted it, or the next step will report the sandbox's end
                    pass
            room -= len(data)
            yield Chart(self._watch.previews.redact(path), data if room >= 0 else b"")


class _Previews(reprlib.Repr):
    """Short texts for values of any size, with no keys in them."""

    def __init__(self, redact: Callable[[str], str]) -> None:
        super().__init__()
        self.redact = redact
        self.maxlevel = 3
        self.maxlist = self.maxtuple = self.maxset = self.maxfrozenset = self.maxdict = 20

    def of_fields(self, fields: Mapping[str, Any]) -> dict[str, str]:
        return {self.redact(name): _shortened(self._of_field(value), _FIELD_CHARS) for name, value in fields.items()}

    def of_arguments(self, args: list[Any], kwargs: dict[str, Any]) -> str:
        named = [f"{self.redact(name)}={self.repr(value)}" for name, value in kwargs.items()]
        return _shortened(", ".join([*map(self.repr, args), *named]), _TOOL_CHARS)

    def repr1(self, value: Any, level: int) -> str:
        try:
            return super().repr1(value, level)
        except Exception:  # a preview must not end a call
            return f"<{type(value).__name__}>"

    def repr_str(self, value: str, level: int) -> str:
        return repr(_shortened(self._opening(value), _TOOL_CHARS))

    def repr_bytes(self, value: bytes, level: int) -> str:
        return f"<{len(value):,} bytes>"

    def repr_dict(self, value: dict[Any, Any], level: int) -> str:
        """In its own order, which reprlib's is not."""
        shown = itertools.islice(value.items(), self.maxdict if level > 0 else 0)
        parts = [f"{self.repr1(key, level - 1)}: {self.repr1(item, level - 1)}" for key, item in shown]
        return "{" + ", ".join(parts + ["..."] * (len(parts) < len(value))) + "}"

    def repr_instance(self, value: Any, level: int) -> str:
        return _shortened(self._opening(repr(value)), _FIELD_CHARS)

    def _of_field(self, value: Any) -> str:
        if is_a(value, "pandas", "DataFrame"):
            with contextlib.suppress(Exception):
                return self._opening(f"{len(value):,} rows\n{value.head().to_string(max_cols=20)}")
        return self._opening(str(value)) if isinstance(value, (str, PurePath)) else self.repr(value)

    def _opening(self, text: str) -> str:
        """Much more than any preview shows, so that a key which begins in the part shown is found whole."""
        return self.redact(text[: 10 * _FIELD_CHARS])


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def _is_recoverable(error: BaseException) -> bool:
    """Whether RLM hands it to the model."""
    return isinstance(error, (CodeExecutionError, SyntaxError))


def _files_in(outputs: Mapping[str, Any] | None) -> Iterator[HostPath]:
    parts: list[object] = [outputs]
    for part in itertools.islice(parts, _MOST_PARTS_SEARCHED):
        if isinstance(part, HostPath):
            yield part
        elif isinstance(part, (dict, list, tuple)):
            parts += itertools.islice(part.values() if isinstance(part, dict) else part, _MOST_PARTS_SEARCHED)
