"""The `setup` option."""

import dspy
import pytest

from sandbox_rlm import SandboxInterpreter
from tests.support import error_of, eventually, needs_dspy_35, run_rlm, terminal

SOURCE = """
    import json as j, os
    from math import pi
    TOKEN, _hidden, gone = "secret", 1, 2
    del gone
    def area(r, scale=1):
        local = r * r
        return pi * local * scale
    with open("runs", "a") as file:
        file.write("x")
"""


def test_it_runs_at_the_start_and_in_a_new_worker_and_the_model_is_told(interpreters):
    box = interpreters(setup=SOURCE + "    os.mkdir('once')", output_fields=[{"name": "answer"}])
    assert box.execution_instructions.endswith("Already defined: j (json), os, pi, TOKEN, area(r, scale).")
    box.start()
    assert box.read_file("runs") == b"x"
    assert "FileExistsError" in error_of(box, "os._exit(1)")
    assert box("round(area(1)), open('runs').read()") == "(3, 'xx')"


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("x = 1\n1 / 0", "(?s)setup code failed.*line 2.*ZeroDivisionError"),
        ("x = (", "SyntaxError"),
        ("import os; os._exit(3)", "ended the Python process"),
        ("while True: pass", "setup code did not finish within start_timeout"),
    ],
)
def test_a_failure_fails_the_start(interpreters, source, why):
    with terminal(why):
        interpreters(setup=source, start_timeout=2 if "while" in source else 60).start()


def test_a_sandbox_that_expired_with_only_its_setup_done_is_replaced(interpreters, standins):
    box = interpreters(backend="e2b", setup="x = 1", sandbox_timeout=1)
    box.start()
    first = box.sandbox_id
    eventually(lambda: not standins["e2b"].sandboxes())
    assert box("x") == 1 and box.sandbox_id != first


@needs_dspy_35
def test_importing_dspy_also_loads_what_a_call_will_need_of_it(interpreters):
    is_loaded = "import sys; 'dspy.primitives.sandbox_guest' in sys.modules"
    assert interpreters(setup="import dspy")(is_loaded) and not interpreters(setup="import json")(is_loaded)


@needs_dspy_35
def test_a_pool_hands_out_sandboxes_that_have_imported_dspy():
    factory = SandboxInterpreter.factory(setup="import dspy; ask = dspy.Predict('q -> answer')")
    steps = "import os; os._exit(1)", "SUBMIT(ask(q='?').answer)"
    with dspy.InterpreterPool(factory) as pool:
        eventually(pool._ready.qsize)
        assert run_rlm("n -> answer", pool, *steps, n=1).answer == "from the model"
    with factory.session() as chat:
        for turn in (steps[1:], steps):
            assert run_rlm("n -> answer", chat, *turn, n=1).answer == "from the model"
