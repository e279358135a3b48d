"""Errors as the model should read them: its own lines, and none of ours."""

import itertools
import linecache
import os
import traceback

from ..protocol.refusal import Unsendable

_OUR_FILES = (os.path.dirname(os.path.dirname(__file__)), "sandbox_rlm/")  # as source, and as the host's bytecode
_DSPY_BRIDGE = "dspy/primitives/sandbox_guest.py"
_DENIALS = ("Permission denied", "Read-only file system", "Operation not permitted")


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
    text = "".join(report.format()).replace(f"{Unsendable.__module__}.", "")
    return text + _advice("".join(report.format_exception_only()), text)


def _advice(message: str, trace: str) -> str:
    """What to do instead, where the sandbox stood in the way. It goes by the text: many libraries set no errno."""
    if "out of pty devices" in message:
        return "This sandbox has no terminals to give. Use pipes, as in subprocess.run(..., capture_output=True).\n"
    if message == "EOFError\n" and "in Manager\n" in trace:
        return "A multiprocessing manager cannot start in this sandbox. Use a Queue, or a pool's results.\n"
    if "psutil.AccessDenied" in message or "Permission denied: '/proc" in message:
        return "This sandbox hides that part of /proc. For memory and CPU time, use resource.getrusage().\n"
    is_denied = "/" in message and any(denial in message for denial in _DENIALS)
    if is_denied or "unable to open database file" in message:
        places = f"the working directory or {os.environ.get('TMPDIR', '/tmp')}"
        return f"In this sandbox, write files under {places}, which is where tempfile puts them.\n"
    return ""


def _is_ours(filename: str) -> bool:
    return filename.startswith(_OUR_FILES) or filename.endswith(_DSPY_BRIDGE)
