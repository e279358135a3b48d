"""What a model writes out of habit works, or gets an error that it can recover from in one step."""

import ctypes
import datetime
import sys

import dspy
import pytest

from sandbox_rlm import Directory, File, SandboxInterpreter
from tests.support import error_of, run_rlm

FIELDS = [{"name": "answer"}]


@pytest.mark.parametrize(
    ("code", "expression"),
    [
        ("open('sales.csv')", "sales"),
        ("import pandas; pandas.read_csv('./sales.csv')", "sales"),
        ("import duckdb; duckdb.sql(\"select * from 'sales.csv'\")", "sales"),
        ("open('notes.txt')", "others[0]"),
        ("open('project/src/app.py')", "repo / 'src/app.py'"),
        ("open('src/app.py')", "repo / 'src/app.py'"),
        ("import sqlite3; sqlite3.connect('notes.txt').execute('select * from notes')", "others[0]"),
        ("import duckdb; duckdb.connect('notes.txt').sql('select * from notes')", "others[0]"),
        ("open('unknown.csv')", None),
        ("import sqlite3; sqlite3.connect('own.db').execute('select * from notes')", None),
    ],
)
def test_opening_an_input_by_its_name_names_the_variable(interpreters, tmp_path, code, expression):
    (tmp_path / "project/src").mkdir(parents=True)
    for name in ("sales.csv", "notes.txt", "project/src/app.py"):
        (tmp_path / name).write_text("a\n1\n")
    inputs = {"sales": File(tmp_path / "sales.csv"), "others": [File(tmp_path / "notes.txt")]}
    message = error_of(interpreters(), code, inputs | {"repo": Directory(tmp_path / "project")})
    assert message.endswith(f"use `{expression}`.") if expression else "use `" not in message


def test_tracebacks_count_only_the_models_steps(tmp_path):
    (tmp_path / "data").touch()
    signature = dspy.Signature("data: File -> answer", custom_types={"File": File})
    with SandboxInterpreter.factory(setup="x = 1").session() as chat:
        for turn in ("", " of turn 2"):
            steps = "1 / 0", "import os; os._exit(1)", "1 / 0", "SUBMIT('')"
            first, _, third, _ = run_rlm(signature, chat, *steps, data=File(tmp_path / "data")).trajectory
            assert f'"<step 1{turn}>"' in first["output"] and f'"<step 3{turn}>"' in third["output"]


def test_a_step_that_ends_in_a_plot_gives_one_chart(interpreters):
    repl = interpreters(output_fields=FIELDS)
    repl("import pandas as pd, matplotlib.pyplot as plt; df = pd.DataFrame({'a': [1, 2], 'b': [3, 1]})")
    plots = ["df.plot()", "df.hist()", "plt.hist([1])", "plt.boxplot([1])", "plt.figure(); df.plot(); plt.show()"]
    for number, code in enumerate(plots, 1):
        assert repl(code).startswith(f"[Sandbox] The chart was saved as chart-{number}.png.")
        assert repl("import glob; plt.get_fignums(), len(glob.glob('*.png'))") == f"([], {number})"
    assert repl("[1, 'a']") == "[1, 'a']"


def test_a_printed_frame_shows_all_ten_columns(interpreters):
    text = interpreters()("import pandas as pd; print(pd.DataFrame({f'column_{n}': [n] for n in range(10)}))")
    assert text.splitlines()[0].split() == [f"column_{n}" for n in range(10)]


@pytest.mark.once
def test_awaiting_a_tool_gives_its_result_or_says_that_it_ran(make):
    sent = []

    async def send(n):
        sent.append(n)
        return 10 * n

    box = make({"send": send})
    assert box("await send(2)") == 20
    assert box("async def both(): return [await send(3), await send(n=4)]\nawait both()") == [30, 40]
    assert "calls of send have already run" in error_of(box, "import asyncio; await asyncio.gather(send(5))")
    assert box("async def send(): return 'mine'\nawait send()") == "mine"
    assert sent == [2, 3, 4, 5]


@pytest.mark.skipif(sys.platform == "win32", reason="it holds the GIL with libc's sleep")
def test_a_loop_over_a_tool_that_holds_the_gil_is_stopped(interpreters):
    box = interpreters({"hog": lambda: ctypes.PyDLL(None).usleep(1_000_000)}, execution_timeout=2)
    assert "timed out" in error_of(box, "for _ in range(15): hog()")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no TZ")
@pytest.mark.parametrize("zone", ["America/New_York", "EST5EDT,M3.2.0,M11.1.0", "a file"])
def test_the_guest_has_the_hosts_time_zone(make, monkeypatch, tmp_path, zone):
    if zone == "a file":  # as if the guest had no such zone
        zone = str(tmp_path / "zone")
        (tmp_path / "zone").write_bytes(new_york())
    monkeypatch.setenv("TZ", zone)
    offsets = "import datetime; [datetime.datetime(2026, month, 1).astimezone().utcoffset() for month in (1, 7)]"
    assert make()(offsets) == [datetime.timedelta(hours=-5), datetime.timedelta(hours=-4)]
    assert make(env={"TZ": "UTC"})(offsets) == [datetime.timedelta(0)] * 2


def new_york():
    with open("/usr/share/zoneinfo/America/New_York", "rb") as file:
        return file.read()


def test_the_instructions_say_plainly_what_the_sandbox_has():
    assert "The network is off." in SandboxInterpreter.execution_instructions
    text = SandboxInterpreter.factory(network=True, env={"REGION": "north"}).execution_instructions
    assert text.count("network") == 1 and "The network is on." in text
    assert "os.environ: REGION." in text and "north" not in text
