"""What the model is told about its REPL. Every prompt carries it, so it is short."""

from collections.abc import Iterable

from .options import Options
from .transfer import requirements

# People copy a class's instructions onto other configurations, so the defaults add nothing to this.
_ALWAYS = (
    "Code runs in a persistent, sandboxed CPython with the full standard library (sqlite3 and subprocess too). "
    "Variables, imports and files last between steps; input variables are reset at each step. "
    "Tools and SUBMIT are global functions, and threads may call tools at the same time. "
    "Do not install packages, or count on the network unless told that it is on."
)
_MOST_NAMES = 20


def instructions_for(options: Options) -> str:
    sentences = [_ALWAYS]
    if options.network:
        sentences.append("The network is on.")
    if options.execution_timeout and options.on_timeout == "interrupt":
        sentences.append(f"A step is stopped after {options.execution_timeout:g} seconds; its variables are kept.")
    elif options.execution_timeout not in (None, Options.execution_timeout):
        sentences.append(f"A step that takes more than {options.execution_timeout:g} seconds ends the whole run.")
    if packages := requirements.names(options.packages):
        sentences.append(f"Installed packages: {_listed(packages)}.")
    if options.files:
        sentences.append(f"Files provided in the working directory: {_listed(map(repr, options.files))}.")
    if options.output_dir is not None:
        sentences.append("Save files for the user under outputs/.")
    return " ".join(sentences)


def _listed(names: Iterable[str]) -> str:
    names = sorted(names)
    return ", ".join(names[:_MOST_NAMES]) + (f" and {len(names) - _MOST_NAMES} more" if names[_MOST_NAMES:] else "")
