"""What DSPy set up in a worker is there in the next."""

import os
import signal

import dspy
import psutil
import pytest

from sandbox_rlm import File, SandboxInterpreter
from tests.support import Scripted, eventually, needs_dspy_35, run_rlm

CRASH = "import os; os._exit(1)"
DIE_AT_THE_FIRST_UPLOADS = """
import glob, os, re, sys
here = os.path.dirname(__file__)
def die_reading_a_piece(event, args):
    if event == "open" and re.search("/[0-9a-f]{32}([.]z)?$", str(args[0])) and "r" in str(args[1]):
        if len(glob.glob(f"{here}/*.pid")) < 3:
            open(f"{here}/{os.getpid()}.pid", "w").close()
            os.kill(os.getpid(), 9)
sys.addaudithook(die_reading_a_piece)
"""


class Words(dspy.SandboxSerializable):
    def sandbox_setup(self):
        return "class Bag:\n    def __init__(self, text): self.words = text.split()"

    def to_sandbox(self):
        return b"a b c"

    def sandbox_assignment(self, name, data):
        return f"{name} = Bag({data})"

    def rlm_preview(self, max_chars=500):
        return "Words"


@pytest.mark.once
def test_typed_inputs_tools_and_paid_results_are_there_after_a_crash(factory):
    asked = []

    def shout(text: str) -> str:
        return text.upper()

    result = run_rlm(
        "n, bag -> answer",
        factory,
        "paid = llm_query_batched(bag.words)",
        CRASH,
        "SUBMIT(shout(' '.join([*paid, *bag.words, str(n)])))",
        tools=[shout],
        lm=Scripted(lambda prompt: asked.append(prompt) or 2 * prompt),
        n=1,
        bag=Words(),
    )
    assert result.answer == "AA BB CC A B C 1" and sorted(asked) == ["a", "b", "c"]
    assert "died" in result.trajectory[1]["output"] and "Lost" not in result.trajectory[1]["output"]


@needs_dspy_35
@pytest.mark.once
def test_sub_agents_work_after_a_crash_here_or_in_a_nested_sandbox(factory):
    result = run_rlm(
        "n -> answer",
        factory,
        "from dspy import Predict\nfirst = Predict('q -> answer')(q='?')",
        CRASH,
        "again, nested = Predict('q -> answer')(q='?'), dspy.RLM('inner -> answer')(inner=2)",
        "SUBMIT(f'{first.answer}, {again.answer}, {nested.answer}')",
        lm=Scripted(inner=["x = inner", CRASH, "SUBMIT(dspy.Predict('q -> answer') and str(x))"]),
        n=1,
    )
    assert result.answer == "from the model, from the model, 2"


@pytest.mark.parametrize("first", ["x = 1", pytest.param("import dspy", marks=needs_dspy_35)])
def test_the_report_names_nothing_that_dspy_bound(first):
    result = run_rlm("n -> answer", SandboxInterpreter, first, CRASH, "SUBMIT('')", n=1)
    assert result.trajectory[1]["output"].endswith("as they were after the last finished step.")


def test_a_worker_that_died_in_the_pool_costs_the_model_no_step_of_dspys_set_up(standins):
    box = SandboxInterpreter(backend="e2b")
    worker = box("import os; os.getpid()")
    os.kill(worker, signal.SIGKILL)
    eventually(lambda: not psutil.pid_exists(worker))
    assert run_rlm("bag -> answer: int", lambda: box, "SUBMIT(len(bag.words))", bag=Words()).answer == 3


def test_a_call_goes_on_although_workers_are_killed_while_its_inputs_go_in(standins, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(DIE_AT_THE_FIRST_UPLOADS)
    factory = SandboxInterpreter.factory(backend="e2b", env={"PYTHONPATH": str(tmp_path)})
    assert run_rlm("text -> answer: int", factory, "SUBMIT(len(text))", text="x" * 200_000).answer == 200_000
    assert len(list(tmp_path.glob("*.pid"))) == 3


@pytest.mark.once
@pytest.mark.parametrize("first", ["pass", pytest.param("import dspy", marks=needs_dspy_35)])
def test_a_turn_can_close_the_descriptors_that_the_last_one_leaked(factory, tmp_path, first):
    (tmp_path / "data.txt").write_text("the data")
    leak = (
        "import resource\nresource.setrlimit(7, (200, 200))\nleaked = []\nwhile True: leaked.append(open('/dev/null'))"
    )
    with factory.session() as chat:
        run_rlm("n -> answer", chat, first, leak, "SUBMIT('')", n=1)
        signature = dspy.Signature("data: File -> answer", custom_types={"File": File})
        steps = "leaked.clear()", "SUBMIT(data.read_text())"
        result = run_rlm(signature, chat, *steps, data=File(tmp_path / "data.txt"))
    assert result.answer == "the data" and "Too many open files" in result.trajectory[0]["output"]


@needs_dspy_35
def test_a_turn_can_make_room_for_an_input_that_dspy_sends_once():
    leak = (
        "import resource\nresource.setrlimit(7, (200, 200))\nleaked = []\nwhile True: leaked.append(open('/dev/null'))"
    )
    with SandboxInterpreter.factory().session() as chat:
        run_rlm("n -> answer", chat, leak, "SUBMIT('')", n=1)
        result = run_rlm("bag -> answer", chat, "leaked.clear()", "SUBMIT(str(len(bag.words)))", bag=Words())
    assert result.answer == "3" and "tried again before the next step" in result.trajectory[0]["output"]


@needs_dspy_35
def test_an_interrupt_during_the_start_costs_neither_dspys_set_up_nor_the_models_step():
    class Interrupted(SandboxInterpreter):
        def start(self):
            super().start()
            self.interrupt()

    assert run_rlm("n -> answer", Interrupted, "SUBMIT(type(dspy).__name__)", n=1).answer == "LazyDspy"


def test_a_tool_that_hides_a_builtin_from_dspys_set_up_does_not_end_the_call():
    def globals() -> str:
        return "mine"

    assert run_rlm("n -> answer", SandboxInterpreter, "SUBMIT(globals())", tools=[globals], n=1).answer == "mine"


def test_a_new_worker_loads_no_module_that_the_model_wrote():
    factory = SandboxInterpreter.factory(env={"PYTHONPATH": "."})
    assert run_rlm("n -> answer", factory, "open('queue.py', 'w').close()", CRASH, "SUBMIT('ok')", n=1).answer == "ok"
