"""Errors as the model should read them: its own lines, and none of ours."""

import itertools
import linecache
import os
import re
import traceback
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ...values.refusal import Unsendable
from . import dspy_internals, local_limits

_OUR_FILES = "sandbox_rlm/"  # the loader names them so
_DENIALS = ("Permission denied", "Read-only file system", "Operation not permitted")
_NO_ROOM = ("No space left on device", "File too large", "SIGXFSZ", "SIGUSR1")
_STEPS = ("<step ", "<setup ")
_MOST_ITEMS = 1000


def format_error(error: BaseException) -> str:
    if isinstance(error, SyntaxError) and error.text is None and error.filename and error.lineno:
        error.text = linecache.getline(error.filename, error.lineno)  # errors found after parsing lack it
    report = traceback.TracebackException.from_exception(error)
    # Whatever comes before the model's first line only got us there, such as the event loop.
    report.stack[:] = itertools.dropwhile(lambda frame: not frame.filename.startswith(_STEPS), report.stack)
    pending = [report]
    while pending:
        part = pending.pop()
        part.stack[:] = [frame for frame in part.stack if not _is_ours(frame.filename)]
        pending += filter(None, [part.__cause__, part.__context__, *(getattr(part, "exceptions", None) or ())])
    return "".join(report.format()).replace(f"{Unsendable.__module__}.", "")


def advice_on(error: BaseException, trace: str, inputs: Mapping[str, Any], tools_called: Collection[str]) -> str:
    """What to do instead, where the sandbox stood in the way. It goes by the text: many libraries set no errno."""
    if isinstance(error, MemoryError):
        return "Variables are kept. Free some with `del`, and work on smaller parts.\n"
    message = "".join(traceback.format_exception_only(type(error), error))
    if tools_called and isinstance(error, (TypeError, ValueError)) and re.search("await|coroutine", message):
        return (
            f"Tools are plain functions. This step's calls of {', '.join(tools_called)} have already run, so repeat "
            "them only if that is safe. To run several at once, use threads.\n"
        )
    if (module := _missing_module(error)) and (report := f"No module named {module!r}") not in trace:
        return f"The cause: {report}.\n"  # the host looks for these words, and sends the module if it can
    is_missing = re.search("(?i)no such file|no files? found|not found|does not exist|can't open", message)
    if is_missing and (expression := next(_inputs_meant(message[:2000], inputs), None)):
        return f"That is not in the working directory. Its path is in a variable: use `{expression}`.\n"
    if re.search("(?i)no such table|table with name .* does not exist", message):
        for expression, path in _paths_in(inputs):
            if os.path.isfile(name := os.path.basename(path)) and not os.path.samefile(name, path):
                return f"Connecting to {name!r} made a new database. The input is in a variable: use `{expression}`.\n"
    if "out of pty devices" in message:
        return "This sandbox has no terminals to give. Use pipes, as in subprocess.run(..., capture_output=True).\n"
    if message == "EOFError\n" and "in Manager\n" in trace:
        return "A multiprocessing manager cannot start in this sandbox. Use a Queue, or a pool's results.\n"
    if "psutil.AccessDenied" in message or "Permission denied: '/proc" in message:
        return "This sandbox hides that part of /proc. For memory and CPU time, use resource.getrusage().\n"
    if any(sign in message for sign in _NO_ROOM):
        return local_limits.advice_on_full_disk()
    is_denied = "/" in message and any(denial in message for denial in _DENIALS)
    if is_denied or "unable to open database file" in message:
        places = f"the working directory or {os.environ.get('TMPDIR', '/tmp')}"
        return f"In this sandbox, write files under {places}, which is where tempfile puts them.\n"
    return ""


def _missing_module(error: BaseException) -> str | None:
    """The module whose absence a library has reported in words of its own, with `raise ... from None`."""
    cause = error.__context__
    return cause.name if isinstance(error, ImportError) and isinstance(cause, ModuleNotFoundError) else None


def _inputs_meant(message: str, inputs: Mapping[str, Any]) -> Iterator[str]:
    """Expressions for the files among `inputs` that a message names by less than their whole path."""
    quoted = [text.removeprefix("./") for _, text in re.findall(r"""(['"])(.+?)\1""", message)]
    for expression, path in _paths_in(inputs):
        name = os.path.basename(path)
        for text in quoted or message.split():
            below = text.partition(f"{name}/")[2] or text
            if os.path.basename(text) == name and text != path:
                yield expression
            elif not os.path.isabs(below) and os.path.exists(os.path.join(path, below)):
                yield f"{expression} / {below!r}"


def _paths_in(inputs: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in inputs.items():
        items = enumerate(value) if type(value) in (list, tuple) else value.items() if type(value) is dict else ()
        parts = [(f"{name}[{key!r}]", item) for key, item in itertools.islice(items, _MOST_ITEMS)]
        for expression, item in [(name, value), *parts]:
            if isinstance(item, os.PathLike) and os.path.exists(item):
                yield expression, os.fspath(item)


def _is_ours(filename: str) -> bool:
    return filename.startswith(_OUR_FILES) or dspy_internals.is_bridge_file(filename)
