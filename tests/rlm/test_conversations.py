"""`factory.session()`: one sandbox, and calls that take turns in it."""

import asyncio
import copy
import pickle
import threading

import dspy
import pytest

from sandbox_rlm import SandboxInterpreter
from tests.support import Scripted, error_of, eventually, needs_dspy_35, run_rlm, terminal

EARLIER = "earlier turn"


@pytest.fixture
def chat():
    with SandboxInterpreter.factory().session() as chat:
        yield chat


def texts(result):
    return [step["output"] for step in result.trajectory]


def test_variables_and_files_last_while_tools_fields_and_budget_are_each_calls_own(factory_with, tmp_path):
    def old_tool() -> int:
        return 1

    one_query = {"rlm_options": {"max_llm_calls": 1}, "lm": Scripted(str.upper)}
    with factory_with(output_dir=tmp_path).session() as chat:
        assert "between the turns" in chat.execution_instructions
        code = "x = old_tool() + n; open('outputs/a', 'w').write(llm_query('a')); SUBMIT('first')"
        run_rlm("n -> answer", chat, code, tools=[old_tool], n=1, **one_query)
        steps = "old_tool()", "SUBMIT(x + n + m, open('outputs/a').read() + llm_query('b'))"
        second = run_rlm("m -> total: int, text", chat, *steps, m=10, **one_query)
    assert (second.total, second.text) == (13, "AB")
    assert "NameError" in texts(second)[0] and "still here" in texts(second)[0]
    assert [path.read_text() for path in tmp_path.glob("*/a")] == ["A"]
    with terminal("conversation was closed"):
        chat()


@pytest.mark.parametrize("first", ["pass", pytest.param("import dspy", marks=needs_dspy_35)])
def test_nothing_left_from_an_earlier_turn_submits_or_spends(chat, first):
    leave = """
        import asyncio, concurrent.futures, threading
        go, errors = threading.Event(), []
        def attempt(function):
            try: function('stale')
            except RuntimeError as error: errors.append(str(error))
        def both(): attempt(llm_query); attempt(SUBMIT)
        async def later(): await wake.wait(); both()
        thread = threading.Thread(target=lambda: go.wait() and both()); thread.start()
        pool = concurrent.futures.ThreadPoolExecutor(1)
        job = pool.submit(lambda: go.wait() and both())
        wake = asyncio.Event(); task = asyncio.create_task(later()); await asyncio.sleep(0)
        old_query, old_submit = llm_query, SUBMIT
        SUBMIT('first')"""
    run_rlm("n -> answer", chat, first, leave, n=1)
    second = run_rlm(
        "n -> answer",
        chat,
        "go.set(); wake.set(); thread.join(); job.result(); await task; attempt(old_query); attempt(old_submit)",
        "pool.submit(lambda: SUBMIT(f'{len(errors)} refused, ' + llm_query('mine'))).result()",
        lm=Scripted(str.upper),
        rlm_options={"max_llm_calls": 1},
        n=1,
    )
    assert second.answer == "8 refused, MINE"


def test_a_call_made_between_turns_is_not_charged_to_the_next(chat):
    calls = []
    first = chat()
    first.tools["spend"] = lambda: calls.append("first")
    first("import concurrent.futures as f, os\ndef late():\n    while not os.path.exists('go'): pass\n    spend()")
    first("job = f.ThreadPoolExecutor().submit(late)")
    first.write_file("go", "")
    first.shutdown()
    second = chat()
    second.tools["spend"] = lambda: calls.append("second")
    assert EARLIER in second("str(job.exception())") and not calls
    with terminal("was shut down"):
        first("1")
    first.shutdown()
    assert second("1") == 1


@needs_dspy_35
def test_sub_agents_and_typed_inputs_work_in_each_turn_and_after_a_restart(chat):
    def double(n: int) -> int:
        return 2 * n

    ask = "dspy.Predict('q -> answer')(q='?').answer"
    run_rlm("n -> answer", chat, "import importlib.util as u; u.find_spec('dspy'); kept = 1; SUBMIT('')", n=1)
    code = f"import dspy; agent = dspy.Predict('q -> answer'); SUBMIT({ask})"
    assert run_rlm("n -> answer", chat, code, tools=[double], n=1).answer == "from the model"
    lm = Scripted(inner=["SUBMIT(str('kept' in globals()))"])
    third = run_rlm(
        "code -> answer",
        chat,
        "print('double' in globals()); agent(q='?')",
        "import os; os._exit(1)",
        f"SUBMIT(str([kept, code.code, {ask}, dspy.RLM('inner -> answer')(inner=1).answer]))",
        lm=lm,
        code=dspy.Code(code="x"),
    )
    assert "False\n" in texts(third)[0] and f"sub-agent is left from an {EARLIER}" in texts(third)[0]
    assert third.answer == "[1, 'x', 'from the model', 'False']"


def test_a_worker_that_died_between_turns_is_reported(chat):
    with chat() as box:
        box("import os, subprocess; kept = 1; lost = lambda: 1")
        box("_ = subprocess.Popen(f'until [ -e go ]; do :; done; kill -9 {os.getpid()}', shell=True)")
        box.write_file("go", "")
        eventually(lambda: box._session._repl._dispatcher._last_death)
    result = run_rlm("n -> answer", chat, "kept", "SUBMIT(str(kept))", n=1)
    assert result.answer == "1" and "died before" in texts(result)[0] and "again: lost" in texts(result)[0]


def test_shutting_a_turn_down_stops_its_step_and_keeps_the_sandbox(chat):
    box = chat()
    box.tools["stop"] = box.shutdown
    assert "interrupted" in error_of(box, "x = 1; stop()\nwhile True: pass")
    assert chat()("x") == 1


@needs_dspy_35
def test_flex_can_take_a_turn_and_its_value_gets_no_notes(chat):
    flex = dspy.Flex("q -> answer", interpreter_factory=chat)
    source = "class Reader(dspy.Module):\n    def forward(self, q):\n        return dspy.Prediction(answer=kept + q)"
    flex.load_state({"module_src": source})
    run_rlm("n -> answer", chat, "kept = 'a'; SUBMIT('')", n=1)
    with dspy.context(lm=Scripted()):
        assert flex(q="b").answer == "ab"


def test_a_second_call_is_refused_but_a_tools_own_rlm_gets_a_sandbox(chat):
    refusals = []

    def intrude():
        with terminal("busy with another call") as refusal:
            chat()
        refusals.append(refusal)

    def delegate() -> str:
        thread = threading.Thread(target=intrude)
        thread.start()
        thread.join()
        return run_rlm("m -> answer", chat, "SUBMIT(str('x' in globals()))", m=1).answer

    assert run_rlm("n -> answer", chat, "x = 1; SUBMIT(delegate())", tools=[delegate], n=1).answer == "False"
    assert refusals


def test_copies_and_async_calls_share_it_and_a_pickle_does_not(chat):
    rlm = dspy.RLM("n -> answer", interpreter_factory=chat)

    async def calls():
        return [await rlm.acall(n=1), await dspy.asyncify(rlm.deepcopy())(n=1)]

    with dspy.context(lm=Scripted(n=["x = globals().get('x', 0) + 1; SUBMIT(str(x))"])):
        assert [result.answer for result in asyncio.run(calls())] == ["1", "2"]
        assert rlm(n=1, interpreter_factory=copy.copy(chat)).answer == "3"
        loaded = pickle.loads(pickle.dumps(chat))
        assert rlm(n=1, interpreter_factory=loaded).answer == "1"
    assert loaded.execution_instructions == SandboxInterpreter.execution_instructions


def test_a_sandbox_that_expires_between_turns_is_not_replaced(standins):
    provider = standins["e2b"]
    with SandboxInterpreter.factory(backend="e2b", sandbox_timeout=1).session() as chat:
        run_rlm("n -> answer", chat, "SUBMIT('')", n=1)
        eventually(lambda: not provider.sandboxes())
        for _ in range(2):
            with terminal("expired.*sandbox_timeout.*conversation's variables"):
                run_rlm("n -> answer", chat, "SUBMIT('')", n=1)
        assert not provider.sandboxes()
