"""What `on_step` gets, and what `record_dir` keeps of it."""

import asyncio
import dataclasses
import io
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dspy
import pandas as pd
import PIL.Image
import pytest

from sandbox_rlm import DataFrame, File, SandboxInterpreter
from sandbox_rlm.session import Session
from sandbox_rlm.watching.records import chart_path, read_entry
from tests.support import PROJECT, Scripted, error_of, needs_dspy_35, terminal

once = pytest.mark.once


def double(number: int) -> int:
    if number < 0:
        raise ValueError("too small")
    return 2 * number


def test_each_of_the_models_steps_gets_a_record(watched):
    code = ["print(double(n)); 'last'", "print('before')\ndouble(number=-1)", "1 +", "print('done'); SUBMIT('four')"]
    watched.run(*code, tools=[double], inputs={"n": 2})
    first, raised, syntax, last = watched.steps
    assert [(step.number, step.code) for step in watched.steps] == list(enumerate(code, 1))
    assert (first.output.splitlines()[:2], first.error, first.submitted) == (["4", "'last'"], None, None)
    assert [(c.name, c.arguments, c.result, c.error) for c in first.tool_calls] == [("double", "2", "4", None)]
    assert first.seconds > first.tool_calls[0].seconds > 0
    assert raised.output == "before" and raised.error.startswith("Traceback") and "too small" in raised.error
    assert (raised.tool_calls[0].arguments, raised.tool_calls[0].error) == ("number=-1", "ValueError: too small")
    assert syntax.output == "" and "SyntaxError" in syntax.error
    assert (last.output, last.submitted) == ("done", {"answer": "four"})
    [call] = watched.calls()
    assert call.steps == watched.steps and {step.session_id for step in call.steps} == {call.start.session_id}
    assert (call.start.inputs, call.end.outcome, call.end.answer) == ({"n": "2"}, "submitted", {"answer": "four"})


@once
def test_a_refused_submit_and_code_that_dspy_never_ran(watched):
    steps = "SUBMIT('many')", "```bash\nls\n```", "SUBMIT('7')"
    watched.run(*steps, signature="n -> answer: int")
    refused, not_run, taken = watched.steps
    assert "expected int" in refused.error and refused.submitted is None
    assert not_run.number == 2 and "ls" in not_run.code and "Expected Python" in not_run.error
    assert (taken.number, taken.error) == (3, None)
    [call] = watched.calls()
    assert (call.steps, call.end.answer) == (watched.steps, {"answer": "7"})


@once
def test_a_call_that_runs_out_of_steps_keeps_its_answer(watched):
    watched.run("n", "SUBMIT('many')", signature="n -> answer: int", lm=Scripted(lambda prompt: {"answer": 9}))
    [call] = watched.calls()
    assert (call.end.outcome, call.end.answer) == ("out of steps", {"answer": "9"})
    assert [bool(step.error) for step in watched.steps] == [False, True]


@once
def test_the_step_that_ends_a_call_and_one_that_kills_its_worker(watched):
    with terminal("timed out"):
        steps = "import os; print('bye', flush=True); os._exit(3)", "while True: pass"
        watched.run(*steps, execution_timeout=1, on_timeout="kill")
    died, fatal = watched.steps
    assert died.output == "bye" and died.error.startswith("The Python process died")
    [call] = watched.calls()
    assert (fatal.number, call.end.outcome) == (2, "failed") and "timed out" in fatal.error
    assert call.end.error == fatal.error


@once
def test_a_call_that_fails_outside_a_step(watched, server):
    server.steps.append("print(n)")
    rlm = dspy.RLM("n -> answer", interpreter_factory=watched.factory())
    with dspy.context(lm=dspy.LM(server.model, cache=False, num_retries=0)), pytest.raises(dspy.LMError):
        rlm(n="1")
    with terminal("missing"):
        watched.run("pass", files={"a": "missing"})
    try:
        raise KeyError("an earlier error")
    except KeyError:
        watched.run("SUBMIT('fine')")
    by_model, at_start, retried = watched.calls()
    assert (by_model.end.outcome, len(by_model.steps)) == ("failed", 1) and "revoked" in by_model.end.error
    assert (at_start.end.outcome, at_start.steps, at_start.start.inputs) == ("failed", [], {"n": "1"})
    assert retried.end.outcome == "submitted"


@once
@pytest.mark.parametrize("callback", [lambda step: 1 / 0, sys.exit], ids=["error", "exit"])
def test_a_callback_that_raises_ends_nothing(watched, caplog, callback):
    assert watched.run("n", "SUBMIT('yes')", on_step=callback).answer == "yes"
    assert caplog.text.count("on_step raised") == 1 and len(watched.calls()[0].steps) == 2


@once
def test_a_directory_that_cannot_be_written(watched, tmp_path, caplog):
    (tmp_path / "file").touch()
    lm = Scripted()
    with terminal("record_dir: .* cannot be written"):
        watched.run("n", record_dir=tmp_path / "file/runs", lm=lm)
    assert not lm.history

    def remove() -> None:
        watched.directory.rename(tmp_path / "gone")

    assert watched.run("remove()", "SUBMIT('yes')", tools=[remove]).answer == "yes"
    assert caplog.text.count("stops here") == 1 and len(watched.steps) == 2


@once
def test_an_async_call(watched):
    rlm = dspy.RLM("n -> answer", interpreter_factory=watched.factory())
    with dspy.context(lm=Scripted(n=["n", "SUBMIT('yes')"])):
        asyncio.run(rlm.acall(n="1"))
    assert [step.number for step in watched.steps] == [1, 2] and watched.calls()[0].end.answer == {"answer": "yes"}


@once
def test_each_turn_of_a_conversation_is_a_call(watched):
    with watched.factory().session() as chat:
        watched.run("kept = 5", "SUBMIT('one')", through=chat)
        watched.run("SUBMIT(str(kept))", through=chat)
    assert [step.number for step in watched.steps] == [1, 2, 1]
    assert [(call.start.turn, call.end.answer["answer"]) for call in watched.calls()] == [(1, "one"), (2, "5")]


@once
@needs_dspy_35
def test_set_up_makes_no_record_and_a_nested_call_has_its_own(watched):
    picture = dspy.Image(PIL.Image.new("RGB", (1, 1)))
    lm = Scripted(inner=["inner", "SUBMIT(str(inner + 1))"])
    code = (
        "import dspy\na = dspy.RLM('inner: int -> answer')(inner=double(2)).answer",
        "dspy.Predict('q -> answer')(q=a)",
    )
    signature = "picture: dspy.Image -> answer"
    watched.run(*code, "SUBMIT(a)", signature=signature, inputs={"picture": picture}, tools=[double], lm=lm)
    outer, inner = watched.calls()
    assert [step.code for step in outer.steps] == [*code, "SUBMIT(a)"]
    assert [(step.number, step.code) for step in inner.steps] == [(1, "inner"), (2, "SUBMIT(str(inner + 1))")]
    assert (inner.start.parent, inner.start.inputs, inner.end.answer) == (
        outer.entry.name,
        {"inner": "4"},
        {"answer": "5"},
    )
    assert [call.name for call in outer.steps[0].tool_calls] == ["double", "dspy.LM", "dspy.LM"]
    assert len(watched.steps) == 5


@once
def test_flex(watched):
    flex = dspy.Flex("q -> answer", interpreter_factory=watched.factory())
    source = "class Echo(dspy.Module):\n    def forward(self, q):\n        return dspy.Prediction(answer=q[0] + '!')"
    flex.load_state({"module_src": source})
    with dspy.context(lm=Scripted()):
        flex(q="hi")
        with pytest.raises(dspy.CodeInterpreterError):
            flex(q="")
    right, wrong = watched.calls()
    assert [step.number for step in right.steps] == [1, 2] and right.steps[0].code == source
    assert (right.start.inputs, right.end.outcome, right.end.answer) == ({"q": "hi"}, "submitted", {"answer": "h!"})
    assert wrong.end.outcome == "failed" and "IndexError" in wrong.steps[1].error


@once
def test_steps_by_hand(watched):
    release = threading.Event()
    with watched.factory(tools={"wait": lambda: release.wait()}, setup="base = 40", execution_timeout=1)() as box:
        box.execute("print('a'); base + two", {"two": 2})
        box.execute("print('b')")
        error_of(box, "wait()")
        release.set()
        box.on_step = None
        box.execute("SUBMIT(1)")
    assert [(step.number, step.output) for step in watched.steps] == [(1, "a\n42"), (2, "b"), (3, "")]
    assert "not returned" in watched.steps[2].tool_calls[0].error and "timed out" in watched.steps[2].error
    [call] = watched.calls()
    assert (len(call.steps), call.end.answer) == (4, {"output": "1"})


@once
def test_on_step_in_a_class_body(backend):
    seen = []

    class Watched(SandboxInterpreter):
        on_step = lambda step: seen.append(step.code)  # noqa: E731

    with Watched(backend=backend) as box:
        box.execute("1")
    assert seen == ["1"]


@pytest.mark.parametrize("keeps_outputs", [False, True])
def test_a_shown_picture_reaches_the_host(watched, tmp_path, keeps_outputs):
    code = "class Dot:\n    def _repr_png_(self): return bytes(range(256))\ndisplay(Dot())\n1 / 0"
    watched.run(code, "SUBMIT('yes')", output_dir=tmp_path / "out" if keeps_outputs else None)
    [chart], none = (step.charts for step in watched.steps)
    assert (chart.name, chart.data, none) == ("outputs/" * keeps_outputs + "chart-1.png", bytes(range(256)), ())
    [call] = watched.calls()
    assert chart_path(call.entry, call.steps[0], 0).read_bytes() == chart.data
    assert [os.listdir(path) for path in call.end.paths] == [["chart-1.png"]] * keeps_outputs


@once
def test_figures_that_code_saves_are_charts_too(watched):
    with watched.factory(packages=["matplotlib"])() as box:
        box.execute("import os, matplotlib.pyplot as plt\nplt.plot([1]); plt.savefig('a'); plt.close()")
        box.execute("plt.plot([1]); plt.savefig('b.png'); plt.show()")
        box.execute("plt.plot([1]); plt.savefig('c.svg'); plt.clf(); plt.plot([2]); plt.show()")
        elsewhere = "plt.plot([1]); plt.savefig(os.path.expanduser('~/up.sh'), format='png')"
        box.execute(f"{elsewhere}; plt.savefig('d.png'); os.remove('d.png')")
    names = [[os.path.basename(chart.name) for chart in step.charts] for step in watched.steps]
    assert names == [["a.png"], ["chart-1.png"], ["c.svg", "chart-2.png"], ["up.sh", "d.png"]]
    assert PIL.Image.open(io.BytesIO(watched.steps[0].charts[0].data)).format == "PNG"
    assert [bool(chart.data) for chart in watched.steps[3].charts] == [True, False]
    assert [path.name for path in watched.calls()[0].entry.glob("step-4*")] == ["step-4-chart-1.bin"]


@once
def test_no_chart_is_copied_when_nobody_watches(box, monkeypatch):
    monkeypatch.setattr(Session, "read_file", lambda *_: pytest.fail("a chart was copied"))
    assert "chart-1.png" in box.execute("class Dot:\n    def _repr_png_(self): return b'x'\ndisplay(Dot())")


@once
def test_previews_are_short_and_say_where_files_went(watched, tmp_path):
    class Report(dspy.Signature):
        text: str = dspy.InputField()
        rows: list = dspy.InputField()
        table: DataFrame = dspy.InputField()
        reports: list[File] = dspy.OutputField()

    inputs = {"text": "word " * 10**6, "rows": [{"b": 1, "a": 2}] * 10**4, "table": pd.DataFrame({"x": range(999)})}
    code = "open('r.txt', 'w').write('hi'); SUBMIT(['r.txt'])"
    result = watched.run(code, signature=Report, inputs=inputs, output_dir=tmp_path / "out")
    [call] = watched.calls()
    assert (call.entry / "call.jsonl").stat().st_size < 5000
    assert call.start.inputs["rows"].startswith("[{'b': 1, 'a': 2}, ") and "999 rows" in call.start.inputs["table"]
    assert list(map(Path, call.end.paths)) == [result.reports[0].path.resolve()]


@once
def test_no_key_is_recorded(watched, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "hush-of-the-host")
    lm = Scripted()
    lm.kwargs["api_key"] = "hush-of-the-model"

    def echo(text: str) -> str:
        return f"{text} hush-of-the-model"

    steps = "import os; print(n, echo(os.environ['DB_PASSWORD']))", "open('hush-of-the-host')", "SUBMIT(n[1990:])"
    inputs = {"n": "x" * 1990 + "hush-of-the-host postgres://me:hush@db/x"}
    watched.run(*steps, tools=[echo], lm=lm, inputs=inputs, env={"DB_PASSWORD": "hush-of-the-guest"})
    stored = (watched.calls()[0].entry / "call.jsonl").read_text()
    assert "hush" not in stored + repr(watched.steps) and "*** ***" in watched.steps[0].output


@once
def test_many_threads_share_a_directory(watched):
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda n: watched.run("print(n)", "SUBMIT(str(n))", inputs={"n": n}), range(6)))
    calls = watched.calls()
    assert sorted(call.end.answer["answer"] for call in calls) == list("012345")
    assert all(call.steps[0].output[0] == call.start.inputs["n"] == call.end.answer["answer"] for call in calls)


CRASHING = """
import os, signal, sys
from sandbox_rlm import SandboxInterpreter
from tests.support import run_rlm

def crash() -> None:
    os.kill(os.getpid(), signal.SIGKILL)

run_rlm("n -> answer", SandboxInterpreter.factory(record_dir=sys.argv[1]), "n + 1", "crash()", tools=[crash], n=1)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="the local backend refuses on Windows")
def test_processes_that_are_killed_leave_their_finished_steps(tmp_path):
    hosts = [subprocess.Popen([sys.executable, "-c", CRASHING, tmp_path], cwd=PROJECT) for _ in range(2)]
    assert [host.wait() for host in hosts] == [-signal.SIGKILL] * 2
    calls = list(map(read_entry, tmp_path.iterdir()))
    assert [([step.code for step in call.steps], call.end) for call in calls] == [(["n + 1"], None)] * 2
    log = calls[0].entry / "call.jsonl"
    log.write_bytes(log.read_bytes()[:-20])
    assert read_entry(calls[0].entry) == dataclasses.replace(calls[0], steps=[])
