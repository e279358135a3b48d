"""The `setup` option: the user's own source, which runs as part of the start."""

import ast
import dataclasses
import time
from collections.abc import Callable

from ..dspy_internals import Caller, finish_importing
from ..lifecycle import Ended
from ..options import Options
from .step import Result, Step, StepFailed, WorkerDied


def table_libraries(source: str) -> list[str]:
    """Those that it imports. A table would bring them, but only after the setup has run."""
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError):  # the guest is the judge of that
        return []
    modules: list[str] = []
    for statement in statements:
        if isinstance(statement, ast.Import):
            modules += [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and statement.module:
            modules.append(statement.module)
    return sorted({module.partition(".")[0] for module in modules} & {"pandas", "pyarrow", "numpy"})


def run(run_step: Callable[[Step, Options], Result], options: Options, until: float) -> Step:
    """Gives the step, for a restarted worker to run again. It has no tools, since a pool starts before any call."""
    # The last line also keeps the value of a final expression from being sent.
    code = f"{options.setup}\n{finish_importing()}"
    step = Step(code, {}, None, {}, lambda *_: None, Caller(is_setup=True, locals={}))
    limits = dataclasses.replace(options, execution_timeout=max(until - time.monotonic(), 0.01), on_timeout="interrupt")
    too_slow = f"The setup code did not finish within start_timeout ({options.start_timeout:g} s). Raise that."
    try:
        result = run_step(step, limits)
    except WorkerDied as death:
        cause = too_slow if death.stop_reason else f"The setup code ended the Python process ({death.how})."
        raise Ended(f"{cause}\n{death.printed}") from None
    except StepFailed as failure:
        raise Ended(too_slow if time.monotonic() >= until else f"The setup code failed.\n{failure}\n") from None
    if result.outcome != "printed":
        raise Ended(f"The setup code failed.\n{result.text or 'It called SUBMIT.'}")
    return step
