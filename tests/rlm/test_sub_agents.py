"""DSPy inside the guest."""

import base64
import dataclasses
import datetime as dt
import io
import re
import threading

import dspy
import numpy as np
import pandas as pd
import PIL.Image
import pytest
from dspy.utils.callback import BaseCallback

from sandbox_rlm import SandboxInterpreter
from tests.model_server import model_server
from tests.samples import AMBIGUOUS_HOUR, UNCHANGED, exactly
from tests.support import Scripted, eventually, needs_dspy_35, run_python, run_rlm, terminal

pytestmark = needs_dspy_35


class Table(dspy.SandboxSerializable):
    def __init__(self, frame):
        self.frame = frame

    def sandbox_setup(self):
        return "import io\nimport pandas as pd"

    def to_sandbox(self):
        return self.frame.to_json(orient="table").encode()

    def sandbox_assignment(self, name, data):
        return f"{name} = pd.read_json(io.StringIO({data}), orient='table')"

    def rlm_preview(self, max_chars=500):
        return f"A DataFrame with columns {list(self.frame)}"


def echoing(prompt):
    """Answers with the `@@text@@` in the prompt."""
    return {"reasoning": "Plain.", "plan": "Plain.", "answer": re.findall(r"@@(\w+)@@", prompt)[-1]}


def test_predict_chain_of_thought_and_parallel(factory):
    modules = []

    class Recorder(BaseCallback):
        def on_lm_start(self, call_id, instance, inputs):
            modules.append(instance)

    with dspy.context(callbacks=[Recorder()]):
        result = run_rlm(
            "n -> answer: list[str]",
            factory,
            "a = dspy.Predict('q -> answer')(q='@@a@@').answer",
            "b = dspy.ChainOfThought('q -> answer')(q='@@b@@').answer",
            "jobs = [(dspy.Predict('q -> answer'), {'q': f'@@{i}@@'}) for i in range(n)]",
            "rest = dspy.Parallel(4)(jobs)",
            "SUBMIT([a, b, *(each.answer for each in rest)])",
            lm=Scripted(echoing),
            n=8,
        )
    assert result.answer == ["a", "b", *map(str, range(8))]
    assert len(modules) == 5 + 10


@pytest.mark.once
def test_react_with_a_tool_defined_in_the_repl(factory):
    def think(prompt):
        has_looked = "Turn 2 of" in prompt
        call = {"name": "submit", "args": {"answer": "done"}} if has_looked else {"name": "times", "args": {"by": 6}}
        return {"next_thought": "Next.", "tool_calls": dspy.ToolCalls(tool_calls=[call])}

    code = """
        import dspy
        def times(by: int) -> str:
            return f'product is {n * by}'
        result = dspy.ReAct('q -> answer', tools=[times, llm_query])(q='?')
        SUBMIT(f'{result.answer}: {result.history}')
    """
    answer = run_rlm("n -> answer", factory, code, lm=Scripted(think), n=7).answer
    assert answer.startswith("done: ") and "product is 42" in answer


@pytest.mark.once
def test_a_nested_rlm_has_its_own_sandbox_and_its_calls_do_not_swap(factory):
    inner = """
        from concurrent.futures import ThreadPoolExecutor
        replies = list(ThreadPoolExecutor(32).map(llm_query, [f'p{i}' for i in range(inner)]))
        SUBMIT({'replies': replies, 'sees_parent': 'outer' in globals()})
    """
    result = run_rlm(
        "outer -> answer: dict",
        factory,
        "SUBMIT(dspy.RLM('inner -> answer: dict', max_llm_calls=200)(inner=outer).answer)",
        lm=Scripted(str.upper, inner=[inner]),
        rlm_options={"max_llm_calls": 200},
        outer=100,
    )
    assert result.answer == {"replies": [f"P{i}" for i in range(100)], "sees_parent": False}


@pytest.mark.once
def test_sub_agents_share_the_call_budget(factory):
    code = "llm_query('1')\nfor _ in range(2): dspy.Predict('q -> answer')(q='?')"
    result = run_rlm("n -> answer", factory, code, "SUBMIT('')", rlm_options={"max_llm_calls": 2}, n=1)
    assert "LLM call limit exceeded" in result.trajectory[0]["output"]


@pytest.mark.once
def test_sub_agents_count_towards_usage(factory):
    with model_server(lambda prompt, key: "[[ ## answer ## ]]\nyes") as url:
        sub_lm = dspy.LM("openai/m", api_base=url, api_key="none", cache=False)
        with dspy.context(track_usage=True, adapter=dspy.ChatAdapter()):
            code = "llm_query('?'); SUBMIT(dspy.Predict('q -> answer')(q='?').answer)"
            result = run_rlm("n -> answer", factory, code, rlm_options={"sub_lm": sub_lm}, n=1)
    assert result.answer == "yes" and result.get_lm_usage()["openai/m"]["total_tokens"] == 22


@pytest.mark.once
def test_images_go_in_and_come_out(factory_with):
    png = io.BytesIO()
    PIL.Image.new("RGB", (4, 2), "red").save(png, "PNG")
    photo = dspy.Image(url="data:image/png;base64," + base64.b64encode(png.getvalue()).decode())
    result = run_rlm(
        "photo: dspy.Image -> turned: dspy.Image",
        factory_with(packages=["pillow"]),
        "llm_query(['Describe', photo])\nSUBMIT(dspy.Image(photo.to_pil().rotate(90, expand=True)))",
        photo=photo,
    )
    assert result.turned.to_pil().size == (2, 4)


@pytest.mark.once
def test_our_value_rules_hold_after_import_dspy(factory_with):
    @dataclasses.dataclass
    class Reading:
        on: dt.date
        values: np.ndarray

    received = []

    def measure(n):
        received.append(n)
        return {"n": np.int64(3), "reading": Reading(dt.date(2026, 1, 2), np.arange(2000)), 1: (2,)}

    def unknown():
        return {"rows": [iter([])]}

    def total(*numbers):
        return sum(numbers)

    result = run_rlm(
        "n -> answer: dict[str, Any]",
        factory_with(packages=["numpy"]),
        "import dspy, numpy\nSUBMIT({'a': [object()]})",
        "unknown()",
        "measure(iter([]))",
        "SUBMIT({'n': numpy.int64(total(1, 2)), 'all': numpy.arange(2000), 'got': measure(numpy.float32(0.5))})",
        tools=[measure, unknown, total],
        n=1,
    )
    got = {"n": 3, "reading": {"on": dt.date(2026, 1, 2), "values": np.arange(2000)}, 1: (2,)}
    assert exactly(result.answer) == exactly({"n": 3, "all": np.arange(2000), "got": got})
    assert result.answer["all"].tolist() == list(range(2000))
    assert exactly(received) == exactly([0.5])
    refusals = [step["output"] for step in result.trajectory[:3]]
    assert "['a'][0] cannot cross" in refusals[0] and "['rows'][0] cannot cross" in refusals[1]
    assert "list_iterator" in refusals[2]


@pytest.mark.once
def test_flex_tools_keep_our_value_rules(factory):
    def count() -> dict:
        return {"n": np.int64(3)}

    flex = dspy.Flex("q -> answer: dict[str, Any]", tools=[count], interpreter_factory=factory)
    source = "class Counter(dspy.Module):\n    def forward(self, q):\n        return dspy.Prediction(answer=count())"
    flex.load_state({"module_src": source})
    with dspy.context(lm=Scripted()):
        assert exactly(flex(q="?").answer) == exactly({"n": 3})


@pytest.mark.once
def test_a_flex_output_gets_a_list_only_if_it_asks_for_one(factory):
    flex = dspy.Flex("q: Any -> listed: list, raw: Any", interpreter_factory=factory)
    source = "class Echo(dspy.Module):\n    def forward(self, q):\n        return dspy.Prediction(listed=q, raw=q)"
    flex.load_state({"module_src": source})
    with dspy.context(lm=Scripted()):
        result = flex(q=np.arange(2))
    assert exactly([result.listed, result.raw]) == exactly([[0, 1], np.arange(2)])


@pytest.mark.once
def test_a_model_is_shown_all_of_an_array(factory):
    prompts = []
    lm = Scripted(lambda prompt: prompts.append(prompt) or {"answer": "seen"}, inner=["SUBMIT(inner)"])
    steps = [
        "llm_query(['?', numbers]); llm_query_batched(numbers[:2].astype(str))",
        "dspy.Predict('numbers -> answer')(numbers=numbers)",
        "llm_query(['?', {'a': numbers}])",
        "SUBMIT(dspy.RLM('inner -> answer')(inner=numbers).answer)",
    ]
    result = run_rlm("numbers -> answer", factory, *steps, lm=lm, numbers=np.arange(2000))
    assert ["999, 1000, 1001" in prompt for prompt in prompts] == [True, False, False, True, True]
    assert result.answer == str(list(range(2000)))


@pytest.mark.parametrize(
    ("step", "printed"),
    [
        ("llm_query(['?', dspy.Image(URL)])", "ImagePart"),
        ("import dspy\nllm_query(['?', dspy.Image(URL)])", "ImagePart"),
        ("llm_query_batched([['?', dspy.Audio(data='AAAA', audio_format='wav')]])", "AudioPart"),
        ("dspy.Predict('photo: dspy.Image -> answer')(photo=dspy.Image(URL))", "ImagePart"),
        ("look(dspy.Image(URL))", "Image"),
        ("import dspy\nlook(dspy.File(file_data=URL))", "File"),
    ],
)
def test_dspys_types_arrive_on_a_host_that_has_never_used_them(step, printed):
    script = """
        import sys, dspy
        from sandbox_rlm import SandboxInterpreter
        from tests.support import Scripted, run_python, run_rlm

        class Watching(Scripted):
            def __call__(self, prompt=None, **options):
                for message in getattr(prompt, "messages", ()):
                    print(*(type(part).__name__ for part in message.parts))
                return super().__call__(prompt, **options)

        def look(thing):
            print(type(thing).__name__)

        factory, lm = SandboxInterpreter.factory(backend="local"), Watching()
        url = "data:image/png;base64,AAAA"
        run_rlm("URL -> answer", factory, sys.argv[1], "SUBMIT('')", tools=[look], lm=lm, URL=url)
    """
    assert printed in run_python(script, step).split()


@pytest.mark.parametrize(
    "first",
    ["import importlib.util; importlib.util.find_spec('dspy')", "import pydantic; kept = pydantic.BaseModel"],
)
@pytest.mark.once
def test_the_bridge_works_whatever_came_before_the_import(factory, first):
    then = """
        import dspy, pydantic
        assert issubclass(dspy.Signature, globals().get('kept', pydantic.BaseModel))
        SUBMIT(dspy.Predict('q -> answer')(q='?').answer)
    """
    assert run_rlm("n -> answer", factory, first, then, n=1).answer == "from the model"


@pytest.mark.once
def test_nested_sandboxes_are_limited_and_the_refusal_is_recoverable(provider):
    hold = """
        boxes = [dspy.settings.interpreter_factory() for _ in range(9)]
        for box in boxes: box.execute('1')
    """
    again = "boxes[0].shutdown()\nSUBMIT(dspy.RLM('inner -> answer')(inner=1).answer)"
    factory = SandboxInterpreter.factory(backend=provider.name)
    result = run_rlm("outer -> answer", factory, hold, again, lm=Scripted(inner=["SUBMIT('fits')"]), outer=1)
    assert "at most 8" in result.trajectory[0]["output"] and result.answer == "fits"
    assert provider.stats()["peak"] == 9 and provider.sandboxes() == []


@pytest.mark.once
def test_a_nested_start_does_not_wait_long_for_its_parents_quota(provider, monkeypatch):
    monkeypatch.setattr("sandbox_rlm.session.nesting.NESTED_QUOTA_SECONDS", 1)
    provider.set(quota=1)
    factory = SandboxInterpreter.factory(backend=provider.name)
    result = run_rlm("outer -> answer", factory, "dspy.RLM('inner -> answer')(inner=1)", "SUBMIT('went on')", outer=1)
    assert "Gave up after 1 s" in result.trajectory[0]["output"] and result.answer == "went on"


@pytest.mark.parametrize("on_timeout", ["kill", "interrupt"])
@pytest.mark.once
def test_a_parents_deadline_ends_its_nested_sandboxes(factory_with, on_timeout):
    made, threads = [], set(threading.enumerate())

    def factory():
        limits = {} if made else {"execution_timeout": 8, "on_timeout": on_timeout}
        made.append(factory_with(**limits)())
        return made[-1]

    def call():
        steps = "import dspy", "dspy.RLM('inner -> answer')(inner=1)", "SUBMIT('went on')"
        return run_rlm("outer -> answer", factory, *steps, lm=Scripted(inner=["import time; time.sleep(999)"]), outer=1)

    if on_timeout == "kill":
        with terminal("timed out"):
            call()
    else:
        assert "timed out" in call().trajectory[1]["output"]
    assert len(made) == 2 and "ended" in repr(made[1])
    eventually(lambda: not [thread for thread in set(threading.enumerate()) - threads if "(run)" in thread.name])


@pytest.mark.once
def test_a_dataframe_and_csv_files_become_a_chart_on_the_host(factory_with, tmp_path):
    (exports := tmp_path / "exports").mkdir()
    (exports / "north.csv").write_text("region,sales\nnorth,5\nnorth,7\n")
    (exports / "south.csv").write_text("region,sales\nsouth,3\n")
    result = run_rlm(
        dspy.Signature("targets: Table -> met: list[str], title", custom_types={"Table": Table}),
        factory_with(packages=["pandas", "matplotlib"], files={"data": exports}, output_dir=tmp_path / "out"),
        "import glob\nsales = pd.concat(map(pd.read_csv, glob.glob('data/*.csv'))).groupby('region').sales.sum()",
        "title = dspy.Predict('q -> answer')(q='@@Sales@@').answer",
        "sales.plot.bar(title=title).figure.savefig('outputs/chart.png')",
        "SUBMIT(sales.index[sales >= targets.set_index('region').target], title)",
        lm=Scripted(echoing),
        targets=Table(pd.DataFrame({"region": ["north", "south"], "target": [10, 10]})),
    )
    assert (result.met, result.title) == (["north"], "Sales")
    [chart] = (tmp_path / "out").glob("*/chart.png")
    with PIL.Image.open(chart) as image:
        assert (image.format, image.size) == ("PNG", (640, 480))


@pytest.mark.once
def test_values_and_stubs_are_the_same_after_import_dspy(factory):
    # RLM prints the answer into its trajectory, which Python refuses for an int of over 4,300 digits.
    sent = [AMBIGUOUS_HOUR, *(value for value in UNCHANGED if not (isinstance(value, int) and value < 0))]

    def give(which: int = 0) -> list:
        """Gives values."""
        return sent

    looks = "import inspect; SUBMIT(give(), [give.__name__, give.__doc__, str(inspect.signature(give))])"
    result = run_rlm("n -> values: list, looks: list", factory, "import dspy", looks, tools=[give], n=1)
    assert exactly(result["values"]) == exactly(sent)
    assert result.looks == ["give", "Gives values.", "(which: int = 0) -> list"]


@pytest.mark.once
def test_a_stop_leaves_a_sub_agents_model_call_behind(factory):
    made, answered = [], threading.Event()

    def slow_model(prompt):
        made[0].interrupt()
        answered.wait()
        return "late"

    steps = "dspy.settings.lm('?')", "SUBMIT('went on')"
    try:
        result = run_rlm("n -> answer", lambda: made.append(factory()) or made[0], *steps, lm=Scripted(slow_model), n=1)
    finally:
        answered.set()
    assert "interrupted" in result.trajectory[0]["output"]
