"""RLM and the rest of DSPy on the host."""

import asyncio
import copy
import datetime as dt
import re

import dspy
import pydantic
import pytest

from sandbox_rlm import E2BInterpreter, SandboxInterpreter, SuperserveInterpreter
from tests.model_server import model_server
from tests.support import Scripted, error_of, eventually, needs_dspy_35, run_rlm, terminal

DOUBLE = Scripted(n=["SUBMIT(answer=2 * n)"])


class Order(pydantic.BaseModel):
    id: int
    due: dt.date


def test_a_call_with_tools_models_and_a_recovered_error(factory):
    def price(item: str, count: int = 1) -> int:
        return len(item) * count

    def total(*numbers):
        return sum(numbers)

    signature = dspy.Signature("orders -> first: Order, cost: int, note", custom_types={"Order": Order})
    result = run_rlm(
        signature,
        factory,
        "x = 1\nprint(len(orders))\norders[5]",
        "x = (",
        "notes = llm_query_batched(['a', 'b']) + [llm_query('c')]\nnotes",
        "SUBMIT(orders[0], total(price('abc', 2), price(item='d')), ''.join(notes))",
        tools=[price, total],
        lm=Scripted(str.upper),
        orders=[Order(id=1, due=dt.date(2026, 1, 2))],
    )
    assert (result.first, result.cost, result.note) == (Order(id=1, due=dt.date(2026, 1, 2)), 7, "ABC")
    failed, unparsed, shown, _ = (step["output"] for step in result.trajectory)
    assert "1\nTraceback" in failed and "line 3, in <module>\n    orders[5]" in failed
    assert "line 1\n    x = (" in unparsed
    assert shown == "['A', 'B', 'C']"


@pytest.mark.once
def test_the_prompt_carries_the_instructions(factory_with):
    rlm = dspy.RLM("n -> answer", interpreter_factory=factory_with(files={"sales.csv": b""}))
    assert "'sales.csv'" in rlm.generate_action.signature.instructions


def test_programs_from_the_vendors_pages_run_with_the_import_changed(standins):
    class Data(SuperserveInterpreter):
        template = "superserve/code-interpreter"
        execution_instructions = SuperserveInterpreter.execution_instructions + " pandas is installed."

    factories = [
        E2BInterpreter,
        Data,
        lambda: SuperserveInterpreter(from_template="superserve/python-3.11", step_timeout=30),
        lambda: E2BInterpreter(execution_timeout=120, sandbox_timeout=600),
    ]
    with dspy.context(lm=DOUBLE):
        for factory in factories:
            assert dspy.RLM("n -> answer: int", interpreter_factory=factory)(n=2).answer == 4
    created = [request["body"] for request in standins["superserve"].requests() if request["op"] == "create"]
    assert [body["from_template"] for body in created] == [Data.template, "superserve/python-3.11"]


def test_a_failed_call_leaves_no_sandbox(provider):
    factory = SandboxInterpreter.factory(backend=provider.name, execution_timeout=1, on_timeout="kill")
    with terminal("timed out"):
        run_rlm("n -> answer", factory, "import time; time.sleep(60)", n=1)
    with dspy.context(lm=Scripted(lambda prompt: 1 / 0)), pytest.raises(Exception, match="division by zero"):
        dspy.RLM("n -> answer", interpreter_factory=lambda: factory().__enter__())(n=1)
    assert provider.stats()["created"] == 2 and provider.sandboxes() == []


def test_a_template_without_python_ends_the_call(provider):
    with terminal("(?s)Python 3.10 or later.*python3.*not found"):
        run_rlm("n -> answer", SandboxInterpreter.factory(backend=provider.name, template="no-python"), "1", n=1)


@pytest.mark.parametrize("as_sub_lm", [False, True])
def test_no_key_reaches_the_guest(provider, as_sub_lm):
    key, seen_keys = "sk-the-models-own-key", set()
    code = """
import os
seen = [llm_query('hello'), dict(os.environ), llm_query_batched(['refuse'])]
try: llm_query('refuse')
except Exception as error: seen.append(repr(error) + str(error))
SUBMIT(answer=repr(seen))
"""

    def reply(prompt, presented):
        seen_keys.add(presented)
        if re.search(r"iteration\W+1/", prompt):
            return f"[[ ## reasoning ## ]]\nGo.\n[[ ## plan ## ]]\nGo.\n[[ ## code ## ]]\n{code}\n[[ ## completed ## ]]"
        return (401, f"Incorrect API key: {presented}") if "refuse" in prompt else "hello yourself"

    provider.set(record=True)
    with model_server(reply) as url:
        lm, sub_lm = (dspy.LM("openai/m", api_base=url, api_key=key + end, cache=False) for end in ("-1", "-2"))
        factory = SandboxInterpreter.factory(backend=provider.name)
        with dspy.context(lm=lm, adapter=dspy.ChatAdapter()):
            answer = dspy.RLM("n -> answer", interpreter_factory=factory, sub_lm=sub_lm if as_sub_lm else None)(
                n=1
            ).answer
    assert len(seen_keys) == 1 + as_sub_lm and "hello yourself" in answer and answer.count("Incorrect API key") >= 2
    assert provider.saw("hello yourself")
    for secret in (key, provider.api_key):
        assert secret not in answer and not provider.saw(secret)


@pytest.mark.once
def test_the_configured_factory_threaded_evaluate_and_async_calls(factory):
    rlm = dspy.RLM("n -> answer: int")
    examples = [dspy.Example(n=n, answer=2 * n).with_inputs("n") for n in range(6)]
    evaluate = dspy.Evaluate(devset=examples, metric=lambda gold, got: gold.answer == got.answer, num_threads=6)

    async def concurrently():
        return await asyncio.gather(rlm.acall(n=1), *(dspy.asyncify(rlm)(n=n) for n in (2, 3)))

    with dspy.context(lm=DOUBLE, interpreter_factory=factory):
        assert evaluate(rlm).score == 100
        assert [result.answer for result in asyncio.run(concurrently())] == [2, 4, 6]


@pytest.mark.once
def test_a_program_can_be_copied_saved_and_loaded(factory_with, tmp_path):
    rlm = dspy.RLM("n -> answer: int", interpreter_factory=factory_with(env={"FACTOR": "3"}))
    rlm.save(tmp_path, save_program=True)
    with dspy.context(lm=Scripted(n=["import os; SUBMIT(n * int(os.environ['FACTOR']))"])):
        for program in (rlm.deepcopy(), copy.deepcopy(rlm), dspy.load(tmp_path, allow_pickle=True)):
            assert program(n=2).answer == 6


@pytest.mark.once
def test_flex(factory):
    with dspy.context(lm=Scripted()):
        assert dspy.Flex("question -> answer", interpreter_factory=factory)(question="?").answer == "from the model"


@needs_dspy_35
@pytest.mark.once
def test_a_pool_hands_out_started_sandboxes(factory):
    made = []
    with dspy.InterpreterPool(lambda: made.append(factory()) or made[-1]) as pool:
        eventually(lambda: made and "ready" in repr(made[0]))
        result = run_rlm("n -> answer", pool, "import dspy\nSUBMIT(dspy.Predict('q -> answer')(q='?').answer)", n=1)
        eventually(lambda: len(made) > 1 and "ready" in repr(made[1]))
    assert result.answer == "from the model" and "ended" in repr(made[0])
    eventually(lambda: "ended" in repr(made[1]))


def test_the_key_of_a_tools_own_model_is_removed_from_its_error(interpreters):
    with model_server(lambda prompt, key: (401, f"Incorrect API key: {key}")) as url:
        judge = dspy.LM("openai/m", api_base=url, api_key="sk-the-judges-key", cache=False)
        message = error_of(interpreters({"ask": lambda text: judge(text)}), "ask('?')")
    assert "Incorrect API key: ***" in message and "judges" not in message
