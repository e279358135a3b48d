"""What DSPy set up in a worker is there in the next."""

import os
import signal

import dspy
import psutil
import pytest

from sandbox_rlm import SandboxInterpreter
from tests.support import Scripted, eventually, needs_dspy_35, run_rlm

CRASH = "import os; os._exit(1)"
STOP_THE_FIRST_WORKER = """
import glob, os, signal
setpgid, here = os.setpgid, os.path.dirname(__file__)
def setpgid_and_stop(pid, group):
    setpgid(pid, group)
    if pid == 0 and not glob.glob(f"{here}/*.pid"):
        open(f"{here}/{os.getpid()}.pid", "w").close()
        os.kill(os.getpid(), signal.SIGSTOP)
os.setpgid = setpgid_and_stop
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


@needs_dspy_35
@pytest.mark.parametrize("fate", [signal.SIGCONT, signal.SIGKILL], ids=["goes on", "dies"])
def test_the_model_is_asked_while_dspys_set_up_is_on_its_way(fate, standins, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STOP_THE_FIRST_WORKER)
    box = SandboxInterpreter(backend="e2b", env={"PYTHONPATH": str(tmp_path)})

    class Model(Scripted):
        def _use_example(self, messages):
            worker = psutil.Process(int(eventually(lambda: next(tmp_path.glob("*.pid"), None)).stem))
            eventually(lambda: worker.status() == psutil.STATUS_STOPPED)
            worker.send_signal(fate)
            return super()._use_example(messages)

    step = "SUBMIT(f'{type(dspy).__name__} {sum(numbers)}')"
    assert run_rlm("numbers -> answer", lambda: box, step, lm=Model(), numbers=[1, 2]).answer == "LazyDspy 3"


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
