"""`factory.session(state=...)`: a conversation that outlives its sandbox and its process."""

import collections
import contextlib
import logging
import os
import shutil
import sqlite3
import subprocess
import sys
import textwrap

import pandas as pd
import pytest
import superserve

from sandbox_rlm import Directory, File, SandboxInterpreter
from sandbox_rlm.session import saved_state
from tests.support import PROJECT, Scripted, error_of, needs_dspy_35, run_python, run_rlm, terminal

local = SandboxInterpreter.factory
needs_snapshots = pytest.mark.skipif(not hasattr(superserve, "Snapshot"), reason="this Superserve SDK has no snapshots")


@pytest.fixture
def state(tmp_path):
    return tmp_path / "chats/one"


@contextlib.contextmanager
def turn_of(chat):
    box = chat()
    try:
        yield box
    finally:
        box.shutdown()


def run_in(chat, code, **variables):
    with turn_of(chat) as box:
        return box.execute(textwrap.dedent(code), variables)


def run(factory, state, code, **variables):
    """One turn, in a session of its own."""
    with factory.session(state=state) as chat:
        return run_in(chat, code, **variables)


def ask(factory, state, *steps, **inputs):
    """As `run`, through DSPy. Gives the result and the model's first prompt."""
    lm, inputs = Scripted(), inputs or {"question": "?"}
    with factory.session(state=state) as chat:
        names = ", ".join(name for name in inputs if name != "history")
        result = run_rlm(f"{names} -> answer", chat, *steps, lm=lm, **inputs)
    return result, lm.history[0]["messages"][-1]["content"]


def news(factory, state):
    return ask(factory, state, "SUBMIT('')")[1].partition("[Sandbox] ")[2].partition("\n")[0]


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def sql(state, statement):
    with contextlib.closing(sqlite3.connect(state / "state.sqlite", isolation_level=None)) as database:
        return database.execute(statement).fetchall()


# What carries over.


def test_variables_imports_inputs_and_files_go_to_another_backend_and_back(factory_with, state, tmp_path):
    (tmp_path / "doc.txt").write_text("text")
    first = """
        import collections, os, sys, os.path as osp
        from decimal import Decimal
        rows = [1]; same = rows; nested = {"rows": rows}; price = Decimal("1.10")
        os.makedirs("lib/empty"); open("lib/mine.py", "w").write("N = 7"); os.symlink("mine.py", "lib/link")
        os.symlink(osp.abspath("lib/mine.py"), "absolute")
        open("big", "wb").write(os.urandom(2_500_000)); open("nothing", "w").close(); head = open("big", "rb").read()
        os.close(os.open("run.sh", os.O_CREAT, 0o755))
        log = open("log", "w"); log.write("unflushed")
        sys.path.insert(0, osp.abspath("lib")); import mine
        os.chdir("lib")
        def helper(): pass
        SUBMIT("done")
    """
    point = collections.namedtuple("Point", "x y")(1, [2])
    _, prompt = ask(local(), state, first, doc=File(tmp_path / "doc.txt"), point=point)
    assert "[Sandbox]" not in prompt
    check = """
        assert rows is same is nested["rows"] and price == Decimal("1.10") and mine.N == 7 and point.y == [2]
        assert doc.read_text() == "text" and osp.basename(os.getcwd()) == "lib" and os.readlink("link") == "mine.py"
        assert open("../absolute").read() == "N = 7" and open("../big", "rb").read() == head and not os.listdir("empty")
        assert os.stat("../run.sh").st_mode & 0o100 and open("../log").read() == "unflushed"
        assert sorted(os.listdir("..")) == ["absolute", "big", "lib", "log", "nothing", "run.sh", "sandbox_inputs"]
        rows.append(0); SUBMIT(str(len(same)))
    """
    result, prompt = ask(factory_with(), state, check)
    assert result.answer == "2" and "Lost, so make them again: log, helper." in prompt and "first values" not in prompt
    result, prompt = ask(local(), state, check)
    assert result.answer == "3" and "new sandbox" in prompt and "Lost" not in prompt


@pytest.mark.once
def test_a_table_brings_its_libraries_to_a_guest_that_lacks_them(provider, state):
    run(local(), state, "import pandas as pd; totals = sales.n * 2", sales=pd.DataFrame({"n": [1, 2], "s": ["a", "b"]}))
    cloud = local(backend=provider.name)
    assert run(cloud, state, "int(totals.sum()), sales.s.tolist(), pd.__name__") == (6, ["a", "b"], "pandas")


@needs_dspy_35
def test_dspys_own_values_and_the_history_carry_over(state):
    first, _ = ask(local(), state, "import dspy; seen = dspy.Prediction(n=1); SUBMIT('a')")
    code = "SUBMIT(dspy.Predict('q -> answer')(q=str(seen.n)).answer)"
    second, prompt = ask(local(), state, code, question="?", history=first.history)
    assert second.answer == "from the model" and "Lost" not in prompt


def test_a_value_that_cannot_be_read_is_named_and_costs_no_other(state):
    code = """
        import fractions, types, sys
        class Gone: pass
        Gone.__module__ = "fractions"; fractions.Gone = Gone  # as a class that the next version of a library lacks
        rows = [1]; odd = Gone(); holder = {"rows": rows, "odd": odd}; after = [2]
        del Gone
    """
    run(local(), state, code)
    assert "Lost, so make them again: odd, holder." in news(local(), state)
    assert run(local(), state, "rows, after") == ([1], [2])


def test_a_missing_library_does_not_cost_a_value_that_shares_a_list_with_its_object(state):
    code = """
        import dateutil, numpy
        dateutil.Gone = type("Gone", (), {"__module__": "dateutil"})
        rows = [1]; odd = [rows, dateutil.Gone()]; other = [rows, numpy.arange(100)]
    """
    run(local(), state, code)
    assert "came from: other. Lost, so make them again: odd." in news(local(), state)
    assert run(local(), state, "rows, other[0], len(other[1])") == ([1], [1], 100)


def test_polars_and_arrow_tables_and_parts_of_them_carry_over(state):
    make = """
        import polars as pl, pyarrow as pa
        frame, table = pl.DataFrame({"n": range(50_000)}), pa.table({"n": range(50_000)})
        top, column, plan = frame[:2], table["n"][:2], frame.lazy()
    """
    run(local(), state, make)
    assert "again: plan." in news(local(), state)
    found = run(local(), state, "len(frame), len(table), top['n'].to_list(), column.to_pylist()")
    assert found == (50_000, 50_000, [0, 1], [0, 1])


def test_tables_do_not_depend_on_each_other(state):
    run(local(), state, "import pandas as pd; a, b = pd.DataFrame({'n': [1]}), pd.DataFrame({'n': [2]})")
    [(index,)] = sql(state, "SELECT data FROM contents WHERE CAST(data AS TEXT) LIKE '{\"names\"%'")
    assert b'"groups": [["a"], ["b"]]' in index


@pytest.mark.once
def test_the_news_is_the_same_on_a_rerun_and_names_text_that_holds_the_old_directory(provider, state, tmp_path):
    run(local(), state, "import os; where = [os.path.abspath('a')]; f = lambda: 1")
    shutil.copytree(state, tmp_path / "copy")
    cloud = local(backend=provider.name)
    assert (text := news(cloud, state)) == news(cloud, tmp_path / "copy")
    assert "again: f." in text and "the old one as text: where." in text


def test_a_loss_waits_for_a_model_to_hear_of_it(state):
    run(local(), state, "import os; f = lambda: 1; os.mkfifo('pipe')")
    run(local(), state, "pass")
    assert "again: f." in (text := news(local(), state)) and "'pipe'" in text
    assert "again" not in news(local(), state)


def test_it_adds_no_env_value_and_setup_is_each_sandboxs_own(state):
    setup = "import os; HEADERS = {'key': os.environ['TOKEN']}; seen = []"
    run(local(env={"TOKEN": "first-secret"}, setup=setup), state, "seen.append(1)")
    assert not any(b"first-secret" in data for data in contents(state).values())
    assert run(local(env={"TOKEN": "second"}, setup=setup), state, "HEADERS, seen") == ({"key": "second"}, [1])


@pytest.mark.parametrize("is_prepared", [False, pytest.param(True, marks=needs_snapshots)])
def test_the_saved_files_win_over_the_files_option_but_new_entries_arrive(
    factory_with, state, is_prepared, without_dspy
):
    files = {"edited": b"1", "deleted": b"2", "kept": b"3", "in/folder": b"4"}
    edit = "import os, shutil; open('edited', 'w').write('mine'); os.remove('deleted'); shutil.rmtree('in')"
    run(factory_with(files=files), state, f"{edit}; open('in', 'w').write('file')")
    factory = factory_with(files=files | {"new": b"5"})
    with factory.prepare() if is_prepared else contextlib.nullcontext(factory) as factory:
        found = run(factory, state, "{name: open(name).read() for name in os.listdir()}")
    assert found == {"edited": "mine", "kept": "3", "in": "file", "new": "5"}


def test_mounts_are_not_saved(factory_with, state, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a").write_text("mounted-text")
    factory = factory_with(mounts={"in/data": tmp_path / "data"})
    run(factory, state, "import os; os.symlink('in/data/a', 'link')")
    assert not any(b"mounted-text" in data for data in contents(state).values())
    (tmp_path / "data/a").write_text("newer")
    assert run(factory, state, "open('link').read()") == "newer"


def test_a_file_that_is_passed_again_keeps_its_edits_until_it_changes(state, tmp_path):
    (path := tmp_path / "doc.txt").write_text("old")
    ask(local(), state, "doc.write_text('edited'); first = doc; SUBMIT('')", doc=File(path))
    assert ask(local(), state, "SUBMIT(doc.read_text())", doc=File(path))[0].answer == "edited"
    path.write_text("new")
    assert ask(local(), state, "SUBMIT(doc.read_text() + first.read_text())", doc=File(path))[0].answer == "newedited"
    assert not any(os.fsencode(tmp_path) in data for data in contents(state).values())


def test_a_repository_works_again_and_the_host_has_none_of_it_as_files(state, tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path / "repo"], check=True)
    commit = """
        import subprocess
        def git(*words):
            return subprocess.run(["git", *words], cwd=repo, capture_output=True, text=True, check=True).stdout
        if not (repo / "a").exists():
            git("config", "user.name", "Model"); git("config", "user.email", "m@example.com")
        open(repo / "a", "a").write("x"); git("add", "a"); git("commit", "-m", "More")
        SUBMIT(git("log", "--format=%an") + git("status", "--short"))
    """
    ask(local(), state, commit, repo=Directory(tmp_path / "repo"))
    assert ask(local(), state, commit)[0].answer == "Model\nModel\n"
    assert sorted(os.listdir(state)) == ["README.txt", "lock", "state.sqlite"]


def test_only_the_outputs_that_a_turn_changes_are_copied_again(state, tmp_path):
    def saved_by(code, folder):
        ask(local(output_dir=tmp_path / folder), state, f"{code}; SUBMIT('')")
        return {path.name: path.read_text() for path in (tmp_path / folder).glob("*/*")}

    assert saved_by("open('outputs/a', 'w').write('1'); open('outputs/b', 'w').write('2')", "1") == {"a": "1", "b": "2"}
    assert saved_by("assert open('outputs/a').read() == '1'", "2") == {}
    assert saved_by("open('outputs/b', 'a').write('3')", "3") == {"b": "23"}


def test_a_worker_that_dies_after_resuming_or_before_saving_loses_nothing(state):
    run(local(), state, "import os; kept = [1]", given=2)
    with local().session(state=state) as chat, turn_of(chat) as box:
        assert "are back" in error_of(box, "os._exit(1)")
        # It dies as the save begins.
        box.execute("later = 3; os.statvfs = lambda path: os._exit(1)", {"last": 4})
    assert "died before this turn" in news(local(), state)
    assert run(local(), state, "kept, given, later, last") == ([1], 2, 3, 4)


def test_an_import_that_kills_the_worker_does_not_block_the_conversation(state):
    run(local(), state, "open('m.py', 'w').close(); import m; open('m.py', 'w').write('import os; os._exit(1)'); x = 1")
    assert "again: m." in news(local(), state)
    assert run(local(), state, "x") == 1


# Which turn is opened.


def test_an_open_session_keeps_its_sandbox_until_another_writes_a_newer_state(state):
    with local().session(state=state) as chat:
        run_in(chat, "turns = [1]; f = lambda: turns")
        assert run_in(chat, "f()") == [1]
        run(local(), state, "turns.append(2)")
        assert run_in(chat, "turns.append(3); turns") == [1, 2, 3]
        with turn_of(chat) as box:
            assert "of turn 5" in error_of(box, "f()")


def test_a_sandbox_that_expired_between_turns_is_replaced(provider, state):
    with local(backend=provider.name).session(state=state) as chat:
        with turn_of(chat) as box:
            box.execute("x = 1")
        provider.expire(box.sandbox_id)
        assert run_in(chat, "x") == 1


def test_a_turn_that_loses_its_sandbox_is_not_saved_and_the_next_goes_on(state):
    with local(execution_timeout=0.5, on_timeout="kill").session(state=state) as chat:
        run_in(chat, "x = 1")
        with terminal("This turn is not saved"):
            run_in(chat, "x = 2; open('half', 'w'); import time; time.sleep(60)")
        assert run_in(chat, "import os; x, os.listdir()") == (1, [])


def test_a_turn_that_is_closed_half_way_is_not_saved(state, caplog):
    run(local(), state, "x = 1")
    with local().session(state=state) as chat:
        chat().execute("x = 2")
    assert "closed during a turn" in caplog.text
    assert run(local(), state, "x") == 1


def test_a_second_session_is_refused_during_a_turn_in_any_process(state):
    other = """
        import sys, dspy, sandbox_rlm
        try:
            sandbox_rlm.SandboxInterpreter.factory().session(state=sys.argv[1])()
        except dspy.CodeInterpreterError as error:
            print(error)
    """
    with local().session(state=state) as chat, turn_of(chat) as box:
        box.execute("x = 1")
        with terminal("busy with a turn of another session"):
            run(local(), state, "x = 2")
        assert "busy with a turn" in run_python(other, state)
    assert run(local(), state, "x") == 1


def test_a_save_does_not_overwrite_a_turn_that_got_round_the_lock(state):
    with terminal("changed by something else"), local().session(state=state) as chat, turn_of(chat) as box:
        box.execute("x = 1")
        (state / "lock").unlink()
        run(local(), state, "x = 2")
    assert run(local(), state, "x") == 2


# Failures.


def test_a_failed_save_costs_no_answer_and_is_tried_again(state, monkeypatch, caplog):
    run(local(), state, "x = 1")
    monkeypatch.setattr(saved_state, "MAX_STATE_BYTES", 100_000)
    grow = "x = 2; open('big', 'wb').write(bytes(200_000)); SUBMIT('paid')"
    with terminal("last turn was not saved.*at most"), local().session(state=state) as chat:
        result = run_rlm("q -> answer", chat, grow, q=1)
    assert result.answer == "paid" and [each.levelno for each in caplog.records] == [logging.ERROR] * 2
    assert run(local(), state, "x") == 1
    with local().session(state=state) as chat:
        run_rlm("q -> answer", chat, grow, q=1)
        with terminal("busy"):
            run(local(), state, "pass")
        run_in(chat, "import os; os.remove('big')")
    assert run(local(), state, "x") == 2


def test_a_full_disk_leaves_the_last_turn_whole(tmp_path):
    script = """
        import sys, dspy
        from sandbox_rlm import SandboxInterpreter
        def run(code):
            with SandboxInterpreter.factory(backend="e2b").session(state=sys.argv[1] + "/chat") as chat, chat() as box:
                return box.execute(code)
        run("import os; x = 1; open('a', 'w').write('1')")
        try:
            run("x = 2; os.remove('a'); open('b', 'wb').write(os.urandom(3_000_000))")
        except dspy.CodeInterpreterError as error:
            print(error)
        print(run("x, os.listdir()"))
    """
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m none "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("it needs a small file system of its own")
    command = [*mount, sys.executable, "-c", textwrap.dedent(script), tmp_path]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "was not saved" in printed and "disk is full" in printed and printed.endswith("(1, ['a'])\n")


def test_a_host_that_is_killed_at_random_never_opens_a_mixed_or_stale_state():
    command = [sys.executable, "-m", "tests.benchmarks.state", "4", "--seed", "3"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=PROJECT)
    assert result.returncode == 0 and "opened whole" in result.stdout, result.stderr


@pytest.mark.once
def test_only_what_changed_leaves_the_sandbox(provider, state):
    fill = """
        import numpy, os
        array = numpy.frombuffer(os.urandom(2_000_000), "uint8")
        rows = [{"n": os.urandom(9).hex()} for _ in range(9999)]
        for n in range(1000):
            open(f"{n}", "wb").write(os.urandom(100))
    """
    run(local(), state, fill)
    run(local(backend=provider.name), state, "open('7', 'w').write('changed')")
    assert provider.stats()["bytes_out"] < 100_000
    assert run(local(), state, "open('7').read(), len(array), len(rows)") == ("changed", 2_000_000, 9999)


DAMAGE = {
    "cut short": (lambda state: os.truncate(state / "state.sqlite", 5000), "damaged"),
    "emptied": (lambda state: os.truncate(state / "state.sqlite", 0), "damaged"),
    "deleted": (lambda state: os.remove(state / "state.sqlite"), "damaged"),
    "overwritten": (lambda state: (state / "state.sqlite").write_text("text" * 100), "damaged"),
    "lacking a part": (lambda state: sql(state, "DELETE FROM contents WHERE data = x'616263'"), "missing"),
    "altered": (lambda state: sql(state, "UPDATE contents SET data = x'616264' WHERE data = x'616263'"), "changed"),
    "another program's": (lambda state: sql(state, "PRAGMA application_id = 1"), "not a state directory"),
    "newer": (lambda state: sql(state, "PRAGMA user_version = 2"), "version 2.*Upgrade"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_what_cannot_be_opened_is_refused_and_left_untouched(state, kind):
    run(local(), state, "open('a', 'w').write('abc')")
    damage, message = DAMAGE[kind]
    damage(state)
    before = contents(state)
    with terminal(message):
        run(local(), state, "pass")
    assert contents(state) == before


def test_a_directory_of_the_users_is_refused_and_left_untouched(tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with terminal("'thesis.txt' but no conversation"):
        run(local(), tmp_path, "pass")
    with terminal("Not a directory"):
        run(local(), tmp_path / "thesis.txt", "pass")
    assert contents(tmp_path) == {"thesis.txt": b"mine"}
    with pytest.raises(TypeError, match="path of a directory"):
        local().session(state=7)


def test_what_is_deleted_leaves_the_directory(state):
    run(local(), state, "import os; big = os.urandom(3_000_000)")
    run(local(), state, "del big")
    assert (state / "state.sqlite").stat().st_size < 100_000
