"""What the model is told is true of the sandbox that it has. None of this depends on the backend."""

import collections
import dataclasses
import datetime as dt
import decimal
import enum
import pathlib
import re
import uuid
import zoneinfo

import dspy
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox_rlm import SandboxInterpreter
from sandbox_rlm.guest.relay.printed import Redraws
from tests.support import Scripted, error_of, needs_dspy_35, run_rlm

STEPS = ["print('one')", "print('two')", "SUBMIT('done')"]
factory = SandboxInterpreter.factory


class Order(pydantic.BaseModel):
    id: int
    due: dt.date


class Colour(enum.Enum):
    RED = "red"


def first_text(rlm, **arguments):
    with dspy.context(lm=Scripted(n=STEPS)):
        first, second, _ = (step["output"] for step in rlm(n=1, **arguments).trajectory)
    assert second == "two"
    return first


def test_a_prompt_that_describes_another_sandbox_is_corrected_once(tmp_path):
    old = dspy.RLM("n -> answer", interpreter_factory=factory(files={"train.csv": b""}, network=True))
    new = dspy.RLM("n -> answer", interpreter_factory=factory(files={"prod.csv": b""}))
    assert first_text(new) == first_text(new, interpreter_factory=factory(execution_timeout=5)) == "one"

    old.save(tmp_path / "state.json")
    new.load(tmp_path / "state.json")
    assert first_text(new).endswith(": The network is off. Files provided in the working directory: 'prod.csv'.")
    assert "began with no files" in first_text(new, interpreter_factory=factory())

    new.generate_action.signature = new.generate_action.signature.with_instructions("Optimised.")
    with_lambda = dspy.RLM("n -> answer", interpreter_factory=lambda: SandboxInterpreter(files={"prod.csv": b""}))
    for text in map(first_text, (new, with_lambda)):
        assert "'prod.csv'" in text and "600 seconds" in text and "Write files in the working directory" in text


def test_the_users_own_instructions_are_kept_to_unless_they_are_wrong():
    rlm = dspy.RLM("n -> answer", interpreter_factory=factory(execution_instructions="Be brief.", network=True))
    assert first_text(rlm) == "one"
    assert first_text(rlm, interpreter_factory=lambda: SandboxInterpreter(execution_instructions="Mine.")).endswith(
        ": Mine."
    )
    copied = factory(execution_instructions=SandboxInterpreter.execution_instructions, execution_timeout=5)
    assert "more than 5 seconds" in first_text(rlm, interpreter_factory=copied)


@needs_dspy_35
def test_a_follow_up_is_told_that_earlier_variables_are_gone():
    rlm = dspy.RLM("n -> answer", interpreter_factory=factory())
    assert "not between turns" in rlm.generate_action.signature.instructions
    history = run_rlm("n -> answer", factory(), "SUBMIT('a')", n=1).history
    assert "earlier turns are gone" in first_text(rlm, history=history)


def test_the_model_hears_what_an_input_has_become():
    inputs = {
        "order": Order(id=1, due=dt.date(2026, 1, 2)),
        "point": dataclasses.make_dataclass("Point", ["x"])(1),
        "colour": Colour.RED,
        "path": pathlib.Path("data.csv"),
        "counts": collections.Counter("aa"),
        "rows": [1],
    }
    types = f"print(*(type(each).__name__ for each in ({', '.join(inputs)})))"
    lm = Scripted()
    result = run_rlm(f"{', '.join(inputs)} -> answer", factory(), types, "SUBMIT('a')", lm=lm, **inputs)
    first_prompt = lm.history[0]["messages"][-1]["content"]
    assert result.trajectory[0]["output"] == "dict dict str str dict list"
    assert re.findall(r"Type: (\w+)", first_prompt) == result.trajectory[0]["output"].split()


def test_redraws_reach_the_model_as_a_terminal_leaves_them(interpreters):
    live = []
    repl = interpreters(output_fields=[{"name": "answer"}], on_output=live.append)
    assert repl("for i in range(1000): print(f'\\r{i} rows', end='')") == "999 rows"
    assert "".join(live).count("\r") == 1000
    bar = "print('before')\nfor i in range(30_000): print('\\r' + 'é' * 40, i, end='')\nprint('\\nafter')"
    assert repl(bar) == f"before\n{'é' * 40} 29999\nafter"
    assert repl(r"print('a,b\r\n1,2\r\n\r\nabcdef\rxy\nlong\r\x1b[Kok')") == "a,b\r\n1,2\r\n\r\nxycdef\n\x1b[Kok"
    assert error_of(repl, r"print('1%\r2%', end=''); 1/0").startswith("2%\nTraceback")


@given(st.text("abé\r\n").map(str.encode), st.integers(1, 5))
def test_redraws_do_not_depend_on_where_the_output_is_cut(data, size):
    whole, cut = Redraws(), Redraws()
    pieces = [cut.write(data[start : start + size]) for start in range(0, len(data), size)]
    assert b"".join(pieces) + cut.take_open_line() == whole.write(data) + whole.take_open_line()


@pytest.mark.parametrize("first", ["pass", pytest.param("import dspy", marks=needs_dspy_35)])
def test_a_tool_gets_the_python_values_that_it_declares(first):
    got = []

    def find(
        due: dt.date,
        at: dt.datetime,
        prices: list[decimal.Decimal],
        id: uuid.UUID,
        span: tuple[dt.date, int],
        tags: set[str],
        data: bytes,
        colour: Colour,
        order: Order,
        extra: dict,
    ) -> str:
        got.extend([due, at, prices, id, span, tags, data, colour, order, extra])
        return "found"

    async def wait(time: dt.timedelta) -> float:
        return time.total_seconds()

    def limited(days: list[dt.date]) -> int:
        return len(days)

    result = run_rlm(
        "n -> answer",
        factory(),
        f"{first}\nimport datetime as dt, decimal, uuid, zoneinfo\nday = dt.date(2026, 1, 2)",
        """find(day, dt.datetime(2026, 1, 2, tzinfo=zoneinfo.ZoneInfo('UTC')), [decimal.Decimal('1E+3')],
                uuid.UUID(int=1), (day, 1), {'a'}, b'\\xff', 'red', order={'id': 1, 'due': day}, extra={1: day})""",
        "limited([day, day])",
        "SUBMIT(str([wait(dt.timedelta(seconds=2)), limited([day]), limited(['2026-01-02'])]))",
        tools=[find, wait, dspy.Tool(limited, args={"days": {"type": "array", "maxItems": 1}})],
        n=1,
    )
    day, at = dt.date(2026, 1, 2), dt.datetime(2026, 1, 2, tzinfo=zoneinfo.ZoneInfo("UTC"))
    expected = [day, at, [decimal.Decimal("1E+3")], uuid.UUID(int=1), (day, 1), {"a"}, b"\xff", Colour.RED]
    assert repr(got) == repr([*expected, Order(id=1, due=day), {1: day}]), result.trajectory[1]["output"]
    assert "is too long" in result.trajectory[2]["output"] and result.answer == "[2.0, 1, 1]"
