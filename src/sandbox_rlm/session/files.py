"""A sandbox's files from its start to its end, and what the user and the model are told about them."""

import contextlib
import functools
import types
import typing
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from dspy import FinalOutput

from .. import dspy_internals, field_types
from ..connection import Connection
from ..log import logger
from ..protocol.messages import Done
from ..transfer import files
from ..transfer.outputs import Outputs, some_of
from ..transfer.sources import HostPath
from .briefing import Briefing
from .field_files import FieldFiles
from .step import Step

_MOST_NAMES = 10


class SessionFiles:
    def __init__(self, connection: Connection, output_directory: Path | None, briefing: Briefing) -> None:
        self.outputs = Outputs(connection, output_directory)
        self.fields = FieldFiles(connection, self.outputs, functools.partial(_report_held_back, briefing))
        self._connection, self._briefing = connection, briefing
        self.held_back: dict[str, str] = {}
        self._has_said_not_kept = False

    def send(self, sources: Mapping[str, files.Source], until: float) -> None:
        folders = ["outputs"] if self.outputs.directory else []
        self.held_back = files.send(sources, self._connection, until, folders)
        _report_held_back(self._briefing, self.held_back)

    def after_step(self, step: Step, done: Done) -> str | None:
        """Save the step's outputs. Gives the trouble with them, if any."""
        is_final = done.outcome == "submitted" or dspy_internals.ends_call(step.caller, done.outcome == "value")
        trouble = self.outputs.fetch(done.outputs, is_final=is_final)
        if self.outputs.listing and not self.outputs.directory and not self._has_said_not_kept:
            self._has_said_not_kept = True
            self._briefing.add("In this sandbox, outputs/ is not passed on to the user. They get only what you SUBMIT.")
        return None if step.is_setup else trouble

    def warn_of_losses(self) -> None:
        self.outputs.warn_of_losses()
        names = [f"outputs/{name}" for name, entry in self.outputs.listing.items() if entry.has_contents]
        if not self.outputs.directory and (lost := [name for name in names if not self.fields.has_fetched(name)]):
            logger.warning("The sandbox was deleted with %s in it. To keep such files, set output_dir.", some_of(lost))
        self.outputs.forget()


def with_paths_ready(step: Step, result: Any) -> Any:
    """Prepare a step's result for DSPy's reading of `File` and `Directory` fields."""
    if step.caller is None:
        return result
    if isinstance(result, FinalOutput):
        # DSPy tries to repair a string as JSON, which makes [1] of "a[1].csv". It leaves other objects alone.
        for name, annotation in dspy_internals.output_annotations(step.caller.locals).items():
            text = dspy_internals.submitted_text(result.output.get(name))
            if text and is_path(annotation):
                result.output[name] = PurePosixPath(text)
    elif step.fields is None and isinstance(result, str):
        # Flex reads its result after it has shut the sandbox down, so the files have to be fetched now.
        annotations = dspy_internals.output_annotations(step.caller.locals).values()
        if any(is_path(part) for annotation in annotations for part in field_types.parts(annotation)):
            with contextlib.suppress(Exception):  # Flex will meet the same error
                dspy_internals.read_as_flex_will(step.caller, result)
    return result


def _report_held_back(briefing: Briefing, held_back: dict[str, str]) -> None:
    if held_back:
        named = ", ".join(f"{name!r} ({why})" for name, why in held_back.items())
        logger.warning("Not sent to the sandbox: %s. To send one, name it by itself.", named)
        tell_of_held_back(briefing, held_back)


def tell_of_held_back(briefing: Briefing, held_back: dict[str, str]) -> None:
    if named := [f"{name!r} ({why})" for name, why in held_back.items()]:
        rest = f" and {len(named) - _MOST_NAMES} more" if named[_MOST_NAMES:] else ""
        briefing.add(f"Left out of your files on purpose: {', '.join(named[:_MOST_NAMES])}{rest}.")


def is_path(annotation: Any) -> bool:
    """Whether a field of this type takes a `File` or `Directory`, and no string."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    choices = typing.get_args(annotation) if is_union else (annotation,)
    return str not in choices and any(isinstance(each, type) and issubclass(each, HostPath) for each in choices)
