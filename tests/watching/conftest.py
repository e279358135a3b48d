from types import SimpleNamespace

import dspy
import pytest

from sandbox_rlm import SandboxInterpreter
from sandbox_rlm.watching.records import entries_in, read_entry
from tests.support import Scripted


@pytest.fixture
def watched(backend, tmp_path):
    """Makes calls with both options set. `steps` has what `on_step` got, and `calls()` what `record_dir` holds."""
    watched = SimpleNamespace(steps=[], directory=tmp_path / "runs")

    def factory(**options):
        defaults = {"backend": backend, "on_step": watched.steps.append, "record_dir": watched.directory}
        return SandboxInterpreter.factory(**defaults | options)

    def run(*steps, signature="n -> answer", tools=None, lm=None, through=None, inputs=None, **options):
        inputs, lm = inputs or {"n": 1}, lm or Scripted()
        lm.scripts[next(iter(inputs))] = steps
        rlm = dspy.RLM(signature, tools=tools, max_iters=len(steps), interpreter_factory=through or factory(**options))
        with dspy.context(lm=lm):
            return rlm(**inputs)

    watched.factory, watched.run = factory, run
    watched.calls = lambda: list(map(read_entry, entries_in(watched.directory)))
    return watched
