"""A sandbox's files from its start to its end, and what the user and the model are told about them."""

import functools
import itertools
import logging
import posixpath
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..connection import Connection
from ..errors import some_of
from ..protocol.messages import Done
from ..telemetry import logger
from ..transfer import files
from ..transfer.mounts import EXCLUDED, HISTORY, Mounts
from ..transfer.outputs import Outputs
from ..transfer.sources import IGNORED, LOCAL_TO_GIT
from .briefing import Briefing
from .field_files import FieldFiles
from .step import Step

_MOST_NAMES = 10
_EXPECTED = (IGNORED, LOCAL_TO_GIT, EXCLUDED, HISTORY)
_MOST_PARTS_SEARCHED = 1000
_LONGEST_ANSWER_SEARCHED = 100_000
_may_name_a_file = re.compile(r"\S\.\d?[A-Za-z]").search


class SessionFiles:
    def __init__(self, connection: Connection, output_directory: Path | None, briefing: Briefing) -> None:
        self.outputs = Outputs(connection, output_directory)
        self.fields = FieldFiles(connection, self.outputs, functools.partial(_report_held_back, briefing))
        self._connection, self._briefing = connection, briefing
        self.held_back: dict[str, str] = {}
        self._has_sent_files = self._has_said_not_kept = False

    def send(self, sources: Mapping[str, files.Source], until: float) -> None:
        folders = ["outputs"] if self.outputs.directory else []
        self.held_back = files.send(sources, self._connection, until, folders)
        self._has_sent_files = bool(sources)
        _report_held_back(self._briefing, self.held_back)

    def mount(self, mounts: Mounts, until: float) -> None:
        """After `send`, whose directories may hold the folder that a mount goes in."""
        mounts.attach(self._connection, until, may_collide=self._has_sent_files)
        self.fields.mounts = mounts
        _report_held_back(self._briefing, mounts.hidden)
        if mounts.has_covers:
            self._briefing.add("What is left out of a mount is still listed there, but is empty or cannot be opened.")

    def after_step(self, step: Step, done: Done) -> str | None:
        """Save the step's outputs. Gives the trouble with them, if any."""
        is_final = step.ends_call(done.outcome)
        if step.is_in_call:
            self.fields.hold_inputs()
        if is_final and step.is_read_by_model and done.outcome != "submitted":
            self.fields.note_files_named_in(None)  # RLM will now ask for the answer in words
        trouble = self.outputs.fetch(done.outputs, is_final=is_final)
        if self.outputs.listing and not self.outputs.directory and not self._has_said_not_kept:
            self._has_said_not_kept = True
            self._briefing.add("In this sandbox, outputs/ is not passed on to the user. They get only what you SUBMIT.")
        return None if step.is_setup else trouble

    def note_files_named_in(self, answer: object) -> None:
        """So that the user is warned if one of them is about to be deleted."""
        text = "\n".join(_texts_in(answer))[:_LONGEST_ANSWER_SEARCHED]
        if _may_name_a_file(text):
            self.fields.note_files_named_in(text)

    def warn_of_losses(self) -> None:
        self.outputs.warn_of_losses()
        names = [f"outputs/{name}" for name, entry in self.outputs.listing.items() if entry.has_contents]
        if self.outputs.directory:
            saved = set(map(posixpath.basename, names))
            at_risk = [name for name in self.fields.take_named() if posixpath.basename(name) not in saved]
            fix = "have the model save them under outputs/"
        else:
            at_risk, fix = list(dict.fromkeys([*self.fields.take_named(), *names])), "set output_dir"
        if lost := [name for name in at_risk if not self.fields.has_fetched(name)]:
            advice = f"To keep such files, {fix}, or give the signature a File output."
            logger.warning("The sandbox was deleted with %s in it. %s", some_of(map(repr, lost)), advice)
        self.outputs.forget()


def _texts_in(answer: object) -> Iterator[str]:
    """The first of them. An answer of very many parts is data, not a message."""
    parts = [answer]
    for part in itertools.islice(parts, _MOST_PARTS_SEARCHED):
        if isinstance(part, str):
            yield part[:_LONGEST_ANSWER_SEARCHED]
        elif isinstance(part, (dict, list, tuple)):
            parts += itertools.islice(part.values() if isinstance(part, dict) else part, _MOST_PARTS_SEARCHED)


def _report_held_back(briefing: Briefing, held_back: dict[str, str]) -> None:
    """What a clone would lack is to be expected, so it is no warning."""
    for level, is_expected in ((logging.WARNING, False), (logging.INFO, True)):
        if named := [f"{name!r} ({why})" for name, why in held_back.items() if (why in _EXPECTED) == is_expected]:
            logger.log(
                level, "Not sent to the sandbox: %s. Directory(path, include=[...]) sends one.", ", ".join(named)
            )
    tell_of_held_back(briefing, held_back)


def tell_of_held_back(briefing: Briefing, held_back: dict[str, str]) -> None:
    """Only some are named, so what is unexpected or near the top comes first."""
    in_order = sorted(held_back.items(), key=lambda pair: (pair[1] in _EXPECTED, pair[0].count("/")))
    if named := [f"{name!r} ({why})" for name, why in in_order]:
        briefing.add(f"Left out of your files on purpose: {some_of(named, _MOST_NAMES)}.")
