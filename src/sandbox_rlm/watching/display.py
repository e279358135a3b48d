"""Shows steps and calls to a person, in a terminal or a notebook.

Theory of operation. Nearly all of a record was written by a model or by its data, so it must stay text. All of it goes
through `_Page.add` or `_Page.add_code`. These spell out control characters, and give rich a `Text` or a `Syntax`, in
which it looks for no markup and which it escapes for HTML. A chart is shown only if it is in a format with no script.
"""

import re
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..fields import pictures
from .records import CallRecord, StepRecord, ToolCall, chart_path

_MOST_CHARS = 4000  # of a live step's output. A replay has all of it.
_MOST_TOOL_CALLS = 10
_ARGUMENT_CHARS = 40  # which leaves room on the line for the result
_LISTED_CHARS = 300

# Control characters but for tab and newline, those that reorder or break lines, and halves of characters.
_NOT_TEXT = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_OUTCOME_STYLES = {"submitted": "green", "failed": "red", "ended": ""}

_lock = threading.RLock()  # keeps the steps of parallel calls apart


def show(step: StepRecord) -> None:
    """Display a step: its code, output, tool calls and time, and in a notebook its charts. Pass it as `on_step`."""
    if not isinstance(step, StepRecord):
        raise TypeError(f"show takes a StepRecord, not {type(step).__name__}. Pass it as on_step=show.")
    page = _Page()
    _add_step(page, step, entry=None)
    with _lock:
        page.print()
        for chart in step.charts if page.is_notebook else ():
            if bundle := pictures.as_bundle(chart.data):
                _display_in_notebook(bundle)


def replay(call: CallRecord) -> None:
    page, start, end = _Page(), call.start, call.end
    page.add(f"Call {call.entry.name}", "bold")
    page.add(", ".join([f"{start.time:%Y-%m-%d %H:%M:%S %z}", *_place_of(call), f"session {start.session_id}"]), "dim")
    page.add_fields(start.inputs)
    for step in call.steps:
        _add_step(page, step, call.entry)
    page.add_rule(_summary_of(call), _style_of(call))
    if not end:
        page.add("The call is still running, or its process died.")
    else:
        page.add_fields(end.answer or {})
        page.add(end.error, "red")
        for path in end.paths:
            page.add(f"Saved: {path}")
    page.print()


def list_call(call: CallRecord) -> None:
    """A few lines in a terminal. Anywhere else it is one line, for grep."""
    page, end = _Page(), call.end
    lines = [(f"{name}: {text}", "dim") for name, text in call.start.inputs.items()]
    lines += [(f"-> {name}: {text}", "") for name, text in ((end and end.answer) or {}).items()]
    lines += [(end.error, "red")] if end and end.error else []
    lines = [(" ".join(text.split()), style) for text, style in lines]
    heading = f"{call.entry.name}  {', '.join([_summary_of(call), *_place_of(call)])}"
    if page.is_terminal:
        page.add(heading, f"bold {_style_of(call)}")
        for text, style in lines:
            page.add(f"  {text}", style, is_cropped=True)
    else:
        page.add("\t".join([heading, *(text[:_LISTED_CHARS] for text, _ in lines)]))
    page.print()


def inert(text: str) -> str:
    """`text` with whatever could drive a terminal spelt out, as in \\x1b."""
    return _NOT_TEXT.sub(lambda found: ascii(found[0])[1:-1], text)


def _add_step(page: "_Page", step: StepRecord, entry: Path | None) -> None:
    """With `entry` it is a replay, which leaves nothing out."""
    title = f"Step {step.number}, {_duration(step.seconds)}"
    page.add_rule(title, "red" if step.error else "", note="" if entry else f"session {step.session_id[:8]}")
    page.add_code(step.code)
    calls = step.tool_calls if entry else step.tool_calls[:_MOST_TOOL_CALLS]
    for call in calls:
        page.add(_tool_line(call, is_short=not entry), "red" if call.error else "cyan", is_cropped=not entry)
    if left_out := len(step.tool_calls) - len(calls):
        page.add(f"and {left_out:,} more tool calls", "cyan")
    for text, style in ((step.output, ""), (step.error or "", "red")):
        page.add(text if entry else _ends_of(text), style)
    for index, chart in enumerate(step.charts):
        if entry and (path := chart_path(entry, step, index)).exists():
            page.add(f"Chart {chart.name}: {path}", "magenta")
        elif not chart.data:
            page.add(f"Chart {chart.name}, which could not be copied", "magenta")
        elif not (page.is_notebook and pictures.media_type(chart.data)):
            page.add(f"Chart {chart.name}, {len(chart.data):,} bytes", "magenta")
    if step.submitted is not None:
        page.add("Submitted", "green")
        page.add_fields({} if entry else step.submitted)  # a replay ends with the answer


def _tool_line(call: ToolCall, is_short: bool) -> str:
    is_cut = is_short and len(call.arguments) > _ARGUMENT_CHARS
    arguments = f"{call.arguments[:_ARGUMENT_CHARS]}..." if is_cut else call.arguments
    ending = f"failed: {call.error}" if call.error else f"-> {call.result}"
    return f"[{_duration(call.seconds)}] {call.name}({arguments}) {ending}".replace("\n", " ")


def _ends_of(text: str) -> str:
    half, excess = _MOST_CHARS // 2, len(text) - _MOST_CHARS
    return text if excess <= 0 else f"{text[:half]}\n[{excess:,} characters left out]\n{text[-half:]}"


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:,.1f} s"


def _summary_of(call: CallRecord) -> str:
    steps = f"{len(call.steps)} step{'s' * (len(call.steps) != 1)}"
    return f"{call.end.outcome}, {steps}, {_duration(call.end.seconds)}" if call.end else f"unfinished, {steps}"


def _style_of(call: CallRecord) -> str:
    return _OUTCOME_STYLES.get(call.end.outcome if call.end else "", "yellow")


def _place_of(call: CallRecord) -> Iterable[str]:
    if call.start.turn:
        yield f"turn {call.start.turn}"
    if call.start.parent:
        yield f"nested in {call.start.parent}"


def _display_in_notebook(bundle: dict[str, str]) -> None:
    from IPython import display

    vars(display)["display"](bundle, raw=True)


class _Page:
    """Collects what to print. rich is imported only here, since it takes a while."""

    def __init__(self) -> None:
        from rich.console import Console

        self._console = Console(highlight=False, markup=False, emoji=False)
        self.is_notebook, self.is_terminal = self._console.is_jupyter, self._console.is_terminal
        self._parts: list[tuple[Any, bool]] = []  # each with whether rich is to fit it to the width

    def add(self, text: str | None, style: str = "", is_cropped: bool = False) -> None:
        """Long lines are left for a terminal to wrap, so that a path can be copied."""
        from rich.text import Text

        if text:
            part = Text(self._safe(text), style)
            if is_cropped and (self.is_terminal or self.is_notebook):
                part.truncate(self._console.width, overflow="ellipsis")
            self._parts.append((part, self.is_notebook))

    def add_fields(self, fields: Mapping[str, str]) -> None:
        for name, text in fields.items():
            lines = _ends_of(text).split("\n")
            self.add(f"  {name}: {text}" if len(lines) == 1 else "\n    ".join([f"  {name}:", *lines]))

    def add_code(self, code: str) -> None:
        from rich.syntax import Syntax

        theme = "ansi_light" if self.is_notebook else "ansi_dark"
        self._parts.append((Syntax(self._safe(code), "python", theme=theme, line_numbers=True, word_wrap=True), True))

    def add_rule(self, title: str, style: str, note: str = "") -> None:
        from rich.rule import Rule
        from rich.text import Text

        text = Text.assemble((title, f"bold {style}"), (self._safe(f"  {note}".rstrip()), "dim"))
        self._parts += [(Text(), True), (Rule(text, align="left", style="dim"), True)]

    def print(self) -> None:
        with self._console:  # as one write, or one output of a notebook's cell
            for part, is_fitted in self._parts:
                self._console.print(part, soft_wrap=not is_fitted)
            if self.is_notebook:
                self._console.line()  # or Jupyter clips the underscores in the last line

    def _safe(self, text: str) -> str:
        encoding = self._console.encoding
        return inert(text).encode(encoding, "backslashreplace").decode(encoding)
