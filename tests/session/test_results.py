"""What `execute` returns and raises."""

import sqlite3
import threading

import pytest
from dspy import FinalOutput

from tests.support import error_of, terminal


@pytest.mark.once
def test_a_database_lasts_across_steps(box):
    assert box.execute("import sqlite3\ndb = sqlite3.connect(':memory:')") is None
    assert "Cursor" in box.execute("db.execute('create table t (k text, v int)')")
    assert "Cursor" in box.execute("db.executemany('insert into t values (?, ?)', [('a', 1), ('b', 2)])")
    assert box.execute("dict(db.execute('select k, v from t'))") == {"a": 1, "b": 2}


@pytest.mark.once
def test_a_person_gets_the_value_or_else_the_text(box):
    assert box("sum(xs)", {"xs": [1, 2]}) == 3
    assert box("print('hidden'); 0") == 0
    assert box("print('a'); print('b')") == "a\nb"
    assert box("x = 1") is None
    assert box("") is None
    assert box("SUBMIT([1])") == FinalOutput({"output": [1]})


@pytest.mark.once
def test_a_model_gets_the_text_and_then_the_value(repl):
    assert repl("print('seen')\n1 + 1") == "seen\n2"
    assert repl("print('no newline', end='')\n'text'") == "no newline\n'text'"
    assert repl("display('a', [1])") == "'a'\n[1]"
    assert [repl(code) for code in ("0", "[]", "''", "False", "None")] == ["0", "[]", "''", "False", None]


@pytest.mark.once
def test_output_fields_are_read_at_every_step(box):
    assert box("1") == 1
    box.output_fields = [{"name": "a"}, {"name": "b", "type": "int"}]
    assert box("1") == "1"
    assert box("SUBMIT('x', b=2)") == FinalOutput({"a": "x", "b": 2})


@pytest.mark.once
def test_a_last_expression_that_cannot_cross_is_shown_and_not_consumed(box):
    assert "generator" in box("numbers = (n for n in range(3))\nnumbers")
    assert box("list(numbers)") == [0, 1, 2]
    assert box("loop = []; loop.append(loop); loop") == "[[...]]"


@pytest.mark.once
def test_a_syntax_error_runs_nothing_and_keeps_the_state(repl):
    assert repl("x = 1; print('one')") == "one"
    for code in ("def (:", "x = 2\nreturn x", "x = 2\n(yield)", "x = 2\0", "x = 2 # \ud800"):
        with pytest.raises(SyntaxError):
            repl(code)
    with pytest.raises(SyntaxError, match=r"line 2\n +y = \)"):
        repl("x = 2\ny = )")
    assert repl("print('two', x)") == "two 1"


@pytest.mark.once
def test_work_before_an_error_is_kept(repl):
    assert "ZeroDivisionError" in error_of(repl, "done = []\nfor i in range(5): done.append(6 // (3 - i))")
    assert repl("print(done)") == "[2, 3, 6]"


@pytest.mark.parametrize(
    "code",
    [
        "try: SUBMIT(answer=1)\nexcept: SUBMIT(answer='fallback')",
        "while True:\n    try: SUBMIT(answer=1)\n    except BaseException: pass",
        "try: SUBMIT(1)\nfinally: 1 / 0",
        "import contextlib\nwith contextlib.suppress(BaseException): SUBMIT(1)\nSUBMIT(2)",
        "try: SUBMIT(object())\nexcept TypeError: SUBMIT(1)",
        "a = [1]\ntry: SUBMIT(a[0])\nfinally: a[0] = 2",
        "from concurrent.futures import ThreadPoolExecutor\nThreadPoolExecutor().submit(SUBMIT, 1).result()",
        "import asyncio\nawait asyncio.sleep(0)\nSUBMIT(1)",
    ],
)
@pytest.mark.once
def test_the_first_accepted_submit_wins(repl, code):
    assert repl(code + "\nran_on = True") == FinalOutput({"answer": 1})
    assert repl("print('ran_on' in globals())") == "False"


@pytest.mark.once
def test_a_wrong_submit_shows_the_right_call(make):
    repl = make(output_fields=[{"name": "a"}, {"name": "b"}])
    for call, problem in [
        ("SUBMIT(a=1)", "missing 'b'"),
        ("SUBMIT(a=1, b=2, c=3)", "unexpected field 'c'"),
        ("SUBMIT(1, a=1, b=2)", "multiple values for 'a'"),
        ("SUBMIT(1, 2, 3)", "3 positional"),
    ]:
        message = error_of(repl, call)
        assert problem in message and "SUBMIT(a=..., b=...)" in message
    assert repl("SUBMIT(b=2, a=1)") == FinalOutput({"a": 1, "b": 2})


@pytest.mark.once
def test_bad_arguments_are_refused_and_the_state_is_kept(make):
    box = make({"tool": len})
    box("x = 1")
    for variables in ({"not a name": 1}, {"class": 1}, {"\u00b5": 1}, {"SUBMIT": 1}, {"tool": 1}, {1: 1}, [1]):
        with terminal("name|dict"):
            box("x = 2", variables)
    with terminal(r"db\['main'\].*Connection"):
        box("x = 2", {"db": {"main": (connection := sqlite3.connect(":memory:"))}})
    connection.close()
    for fields in ([{"name": "a b"}], [{"name": "a"}, {"name": "a"}], "answer", [{}]):
        box.output_fields = fields
        with terminal("field"):
            box("x = 2")
    box.output_fields = None
    assert box("x") == 1


@pytest.mark.once
def test_a_second_step_is_refused_while_one_runs(make):
    def try_another():
        with terminal("already running"):
            box("x = 2")
        return threading.current_thread().daemon

    box = make({"try_another": try_another})
    assert box("x = 1; (try_another(), x)") == (True, 1)


def test_shutdown_is_final_and_can_be_repeated(box):
    assert box.sandbox_id is None and "state=new" in repr(box)
    with box:
        box.start()
        assert f"state=ready sandbox_id={box.sandbox_id}" in repr(box)
    box.shutdown()
    assert "state=ended" in repr(box)
    for call in (box.start, lambda: box("1"), lambda: box.read_file("x")):
        with terminal(f"shut down.*{box.sandbox_id}.*{box.session_id}"):
            call()


def test_the_guest_gets_the_chosen_environment_and_no_other(make, monkeypatch):
    monkeypatch.setenv("HOST_ONLY", "1")
    text = "a 'b' \"c\" $(echo d) `e` \\ é\n"
    box = make(env={"CHOSEN": text})
    assert box("import os; os.environ['CHOSEN'], 'HOST_ONLY' in os.environ") == (text, False)
