"""What is known of a step and of a call, and how `record_dir` stores it.

Theory of operation. Each call gets an *entry*: a new directory, named by its time and at random, so writers
need no lock. It holds the charts and `call.jsonl`, which has one JSON object on each line:

    {"version": 1, "start": {...}}    first
    {"step": {...}}                   as each step ends. A later line with the same number replaces it.
    {"end": {...}}                    missing while the call runs, and after a crash

Lines are only appended, so a crash can at most cut the last one short, and the reader leaves such a line out. The host
names every file. Paths are stored relative to the entry, so they hold when a project is moved.
"""

import contextlib
import dataclasses
import json
import os
import posixpath
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import pydantic

from ..fields import pictures

VERSION = 1
LOG = "call.jsonl"

_CHART_SUFFIXES = (".gif", ".html", ".jpeg", ".jpg", ".pdf", ".png", ".svg", ".tiff")


@dataclass(frozen=True)
class Chart:
    """A chart or a picture that a step showed or saved."""

    name: str
    """Its path in the sandbox. The model's code chose it, so do not use it as a path on the host."""
    data: bytes = field(default=b"", repr=False)
    """The file's contents. Empty if it could not be copied."""

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return pictures.as_bundle(self.data)


@dataclass(frozen=True)
class ToolCall:
    """One call that a step made to the host. `arguments` and `result` are short previews."""

    name: str
    arguments: str
    result: str | None
    error: str | None
    seconds: float


@dataclass(frozen=True)
class StepRecord:
    """One finished step, as `on_step` gets it. Keys have been removed from its text."""

    number: int
    """DSPy's number for it, from 1 in each call."""
    code: str
    output: str = ""
    """What it printed, its last expression, and any notes from the sandbox."""
    error: str | None = None
    """The traceback, or why the step was stopped or its SUBMIT refused."""
    seconds: float = 0.0
    tool_calls: tuple[ToolCall, ...] = ()
    charts: tuple[Chart, ...] = ()
    session_id: str = ""
    """The same for all the steps in one sandbox."""
    submitted: Mapping[str, str] | None = None
    """A preview of each output field, if the step gave the answer."""


@dataclass(frozen=True)
class Start:
    time: datetime
    session_id: str
    inputs: Mapping[str, str]
    turn: int = 0  # counts from 1 in a conversation
    parent: str | None = None  # the entry of the call whose step made this one


@dataclass(frozen=True)
class End:
    outcome: Literal["submitted", "out of steps", "failed", "ended"]
    seconds: float
    answer: Mapping[str, str] | None = None
    error: str | None = None
    paths: tuple[str, ...] = ()  # where its outputs are on the host


@dataclass(frozen=True)
class CallRecord:
    entry: Path
    start: Start
    steps: list[StepRecord]
    end: End | None


class EntryWriter:
    """Its methods raise `OSError`. After that it must not be used, since a line may have been cut short."""

    def __init__(self, record_dir: str | os.PathLike[str], start: Start) -> None:
        parent = Path(record_dir).expanduser().resolve()
        # Names sort in the order in which the calls began.
        self.entry = parent / f"{start.time:%Y%m%d-%H%M%S}-{start.time.microsecond:05x}{uuid.uuid4().hex[:5]}"
        self.entry.mkdir(parents=True)
        self._append(version=VERSION, start=vars(start) | {"time": start.time.isoformat()})

    def add_step(self, step: StepRecord) -> None:
        charts = [{"name": chart.name, "file": _chart_file(step, index)} for index, chart in enumerate(step.charts)]
        for chart, stored in zip(step.charts, charts, strict=True):
            if chart.data:
                (self.entry / stored["file"]).write_bytes(chart.data)
        self._append(step=vars(step) | {"tool_calls": list(map(vars, step.tool_calls)), "charts": charts})

    def finish(self, end: End) -> None:
        self._append(end=vars(end) | {"paths": list(map(self._relative, end.paths))})

    def _relative(self, path: str) -> str:
        with contextlib.suppress(ValueError):  # on Windows, it may be on another drive
            return Path(os.path.relpath(os.path.realpath(path), self.entry)).as_posix()
        return path

    def _append(self, **line: object) -> None:
        with open(self.entry / LOG, "ab") as log:
            log.write(json.dumps(line).encode() + b"\n")


def chart_path(entry: Path, step: StepRecord, index: int) -> Path:
    return entry / _chart_file(step, index)


def _chart_file(step: StepRecord, index: int) -> str:
    suffix = posixpath.splitext(step.charts[index].name)[1].lower()
    return f"step-{step.number}-chart-{index + 1}{suffix if suffix in _CHART_SUFFIXES else '.bin'}"


def entries_in(record_dir: Path) -> list[Path]:
    """The oldest comes first. Raises `ValueError`."""
    try:
        return sorted(entry for entry in record_dir.iterdir() if is_entry(entry))
    except OSError as error:
        raise ValueError(
            f"{record_dir} cannot be read: {error.strerror}. Name a record_dir or an entry in it."
        ) from None


def is_entry(path: Path) -> bool:
    return os.path.exists(path / LOG)


class _Line(pydantic.BaseModel):
    start: Start | None = None
    step: StepRecord | None = None
    end: End | None = None


def read_entry(entry: Path) -> CallRecord:
    """Its charts come without their contents: see `chart_path`. Raises `ValueError` with the reason."""
    try:
        with open(entry / LOG, "rb") as log:
            lines: list[Any] = [json.loads(line) for line in log if line.endswith(b"\n")]
        version = lines[0]["version"]
        parts = list(map(_Line.model_validate, lines)) if version == VERSION else []
    except OSError as error:
        raise ValueError(f"{entry} cannot be read: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ValueError(f"{entry} is damaged, or is not a record of a call.") from None
    if version != VERSION:
        raise ValueError(f"{entry} has format {version!r:.20}, and this release reads {VERSION}. Upgrade sandbox-rlm.")
    if not parts[0].start:
        raise ValueError(f"{entry} is damaged: it does not say when the call began.")
    steps = {part.step.number: part.step for part in parts if part.step}
    end = next((part.end for part in parts if part.end), None)
    if end:
        paths = tuple(os.path.normpath(entry.resolve() / path) for path in end.paths)
        end = dataclasses.replace(end, paths=paths)
    return CallRecord(entry, parts[0].start, list(steps.values()), end)
