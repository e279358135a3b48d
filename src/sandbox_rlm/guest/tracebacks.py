"""Errors as the model should read them: its own lines, and none of ours."""

import itertools
import linecache
import os
import traceback

from ..protocol.refusal import Unsendable

_OUR_FILES = (os.path.dirname(os.path.dirname(__file__)), "sandbox_rlm/")  # as source, and as the host's bytecode
_DSPY_BRIDGE = "dspy/primitives/sandbox_guest.py"


def format_error(error: BaseException) -> str:
    if isinstance(error, SyntaxError) and error.text is None and error.filename and error.lineno:
        error.text = linecache.getline(error.filename, error.lineno)  # errors found after parsing lack it
    report = traceback.TracebackException.from_exception(error)
    # Whatever comes before the model's first line only got us there, such as the event loop.
    report.stack[:] = itertools.dropwhile(lambda frame: not frame.filename.startswith("<step "), report.stack)
    pending = [report]
    while pending:
        part = pending.pop()
        part.stack[:] = [frame for frame in part.stack if not _is_ours(frame.filename)]
        pending += filter(None, [part.__cause__, part.__context__, *(getattr(part, "exceptions", None) or ())])
    return "".join(report.format()).replace(f"{Unsendable.__module__}.", "")


def _is_ours(filename: str) -> bool:
    return filename.startswith(_OUR_FILES) or filename.endswith(_DSPY_BRIDGE)
