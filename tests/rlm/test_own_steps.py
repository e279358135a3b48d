"""The user's own code can drive an interpreter too, in the middle of an RLM call or outside one."""

import dspy
import pytest
from dspy import CodeExecutionError

from sandbox_rlm import SandboxInterpreter
from tests.support import error_of, needs_dspy_35, run_rlm, soon


def test_a_step_from_a_subclasss_start_gives_its_result_and_runs_once():
    results = []

    class Greeting(SandboxInterpreter):
        def start(self):
            super().start()
            if not results:
                results.append(self.execute("print(6 * 7); _ = open('runs', 'a').write('once')"))

    steps = "1 / 0", "import os; os._exit(1)", "SUBMIT(open('runs').read())"
    result = run_rlm("n -> answer", lambda: Greeting(files={"given": b""}), *steps, n=1)
    assert (results, result.answer) == (["42"], "once")
    assert "<step 1>" in result.trajectory[0]["output"] and "'given'" in result.trajectory[0]["output"]


@needs_dspy_35
def test_a_subclass_that_starts_before_dspy_has_added_its_tools():
    class Early(SandboxInterpreter):
        def provide_dspy(self):
            self.start()

    factory = Early.factory(packages=["numpy"])
    result = run_rlm("n -> answer: dict", factory, "import dspy, numpy", "SUBMIT({'n': numpy.int64(3)})", n=1)
    assert result.answer == {"n": 3}


def test_the_first_step_can_be_interrupted_after_a_subclasss_own():
    class Greeting(SandboxInterpreter):
        def start(self):
            super().start()
            self.execute("x = 1")

    box = Greeting({"stop": lambda: soon(box.interrupt, 0) and None}, execution_timeout=20)
    try:
        assert "interrupted" in error_of(box, "stop()\nwhile True: pass")
    finally:
        box.shutdown()


def test_the_users_own_import_of_dspy_fails_recoverably(interpreters):
    box = interpreters()
    box("import sys; x = 1; sys.modules['dspy'] = None")
    with pytest.raises(CodeExecutionError, match="dspy"):
        box("import dspy")
    assert box("x") == 1


def test_another_interpreters_method_is_a_tool_like_any_other(interpreters):
    assert interpreters({"run": interpreters().execute})("run('1 + 1')") == 2


def test_a_function_of_dspys_as_a_tool_is_no_sign_of_a_call(interpreters, caplog):
    box = interpreters({"normalize": dspy.evaluate.normalize_text})
    assert box("import numpy; SUBMIT([normalize('The Cat'), numpy.zeros(1)])").output["output"][0] == "cat"
    assert "lacks" not in caplog.text
