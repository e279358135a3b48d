"""What the host has of `outputs/` when a call ends. None of this depends on the backend."""

import gzip
import signal
import sqlite3
import threading

import dspy
import pytest
from PIL import Image

from sandbox_rlm import SandboxInterpreter
from tests.session.test_files import saved
from tests.support import Scripted, error_of

# How each is left unfinished, and what finishes it.
WRITERS = {
    "a.gz": ("w = gzip.open(path, 'wt'); w.write('text')", "w.close()"),
    "a.tar": ("w = tarfile.open(path, 'w')", "w.close()"),
    "a.xlsx": ("w = pd.ExcelWriter(path); pd.DataFrame({'a': [1]}).to_excel(w)", "w.close()"),
    "a.parquet": ("w = pq.ParquetWriter(path, pa.schema([('a', pa.int8())]))", "w.close()"),
    "wal.db": ("w = sqlite3.connect(path); w.executescript('pragma journal_mode=wal; create table t(a)')", "w.close()"),
    "child": (
        "with open(path, 'w') as f: w = subprocess.Popen(['cat'], stdin=subprocess.PIPE, stdout=f)",
        "w.communicate(b'late')",
    ),
    "thread": (
        "f, go = open(path, 'w'), threading.Event(); w = threading.Thread(target=lambda: go.wait() and f.write('late'))"
        "\nw.start()",
        "go.set(); w.join()",
    ),
    "a.db": ("db = sqlite3.connect(path); db.execute('create table t(a)'); db.execute(INSERT)", "db.commit()"),
}


@pytest.fixture
def repl(interpreters, tmp_path):
    box = interpreters(output_dir=tmp_path, output_fields=[{"name": "answer"}])
    box("import os, shutil")
    return box


def test_each_kind_of_unfinished_file_is_named_until_it_is_finished(repl, tmp_path):
    repl("import gzip, sqlite3, subprocess, tarfile, threading, pandas as pd, pyarrow as pa, pyarrow.parquet as pq")
    for name, (begin, finish) in WRITERS.items():
        variables = {"path": f"outputs/{name}", "INSERT": "insert into t values (7)"}
        assert f"'outputs/{name}" in error_of(repl, f"{begin}\nSUBMIT(1)", variables), name
        assert name not in saved(tmp_path, repl)
        assert repl(f"{finish}; SUBMIT(1)").output == {"answer": 1}
    files = saved(tmp_path, repl)
    assert files.keys() == WRITERS.keys() and files["child"] == files["thread"] == b"late"
    assert gzip.decompress(files["a.gz"]) == b"text"
    assert sqlite3.connect(next(tmp_path.glob("*/a.db"))).execute("select * from t").fetchall() == [(7,)]


def test_the_heap_is_searched_only_for_a_newly_open_output(repl, tmp_path):
    repl("import gc; searches, search = [], gc.get_objects; gc.get_objects = lambda: searches.append(1) or search()")
    repl("elsewhere = open('scratch', 'w'); open('outputs/closed', 'w').close()")
    assert repl("log = open('outputs/log', 'w'); len(searches)") == "0"
    repl("log.write('a')")
    assert repl("log.write('b'); len(searches)") == "1"
    assert saved(tmp_path, repl)["log"] == b"ab"


def test_links_deletions_and_what_cannot_be_copied(repl, tmp_path):
    repl("""
import tempfile
far = tempfile.mkdtemp(); open(far + '/x', 'w').write('x'); os.makedirs('outputs/empty/too')
os.symlink(far, 'outputs/folder'); os.symlink(far + '/x', 'outputs/file'); open('outputs/draft', 'w').close()
""")
    [host] = tmp_path.iterdir()
    assert saved(tmp_path, repl) == {"folder/x": b"x", "file": b"x", "draft": b""} and (host / "empty/too").is_dir()
    assert not any(path.is_symlink() for path in host.rglob("*"))
    for make, why in {
        "os.mkfifo(path)": "it is a pipe",
        "os.symlink('nowhere', path)": "it cannot be read, or is a link to nothing",
        "os.symlink('.', path)": "it is a link to a folder that holds it",
    }.items():
        assert f"'outputs/odd' for the user: {why}" in error_of(repl, f"path = 'outputs/odd'; {make}; SUBMIT(1)")
        repl("os.remove(path)")
    (host / "Draft").write_text("theirs")  # as a disk that ignores case would find it
    assert "differs only in case" in error_of(repl, "open('outputs/Draft', 'w').close(); SUBMIT(1)")
    (host / "Notes").mkdir()
    assert "differs only in case" in error_of(repl, "os.makedirs('outputs/Notes/a/b'); SUBMIT(1)")
    (host / "Notes").rmdir()  # nothing was put in the other folder
    assert "has to be a folder" in error_of(repl, "shutil.rmtree('outputs'); open('outputs', 'w').close(); SUBMIT(1)")
    assert repl("os.remove('outputs'); SUBMIT(1)").output == {"answer": 1}
    assert [path.name for path in host.iterdir()] == ["Draft"]


def test_a_map_that_was_closed_again_and_a_copy_that_the_user_removed_are_fetched_at_the_end(repl, tmp_path):
    repl("import mmap; open('outputs/m', 'w').write('first'); open('outputs/gone', 'w').close()")
    next(tmp_path.glob("*/gone")).unlink()
    repl("with open('outputs/m', 'r+b') as f, mmap.mmap(f.fileno(), 0) as m: m[:] = b'later'\nSUBMIT(1)")
    assert saved(tmp_path, repl) == {"m": b"later", "gone": b""}


def test_the_model_is_told_of_another_folder_named_outputs(interpreters, tmp_path):
    repl = interpreters(output_dir=tmp_path, output_fields=[{"name": "answer"}], files={"old/outputs/theirs": b""})
    write = "os.makedirs('outputs'); open('outputs/out.csv', 'w').close()"
    assert repl("import os; os.chdir('old')") is None
    assert "/job/outputs/out.csv will not reach the user" in repl(f"os.mkdir('../job'); os.chdir('../job'); {write}")
    code = f"os.mkdir('../back'); os.chdir('../back'); {write}; os.chdir('..'); SUBMIT(1)"
    assert "/back/outputs/out.csv will not reach" in error_of(repl, code)
    assert repl("SUBMIT(1)").output == {"answer": 1}


def test_ctrl_c_while_output_catches_up_loses_no_file(interpreters, tmp_path):
    main, pressed = threading.main_thread().ident, threading.Event()

    def slow(_):
        if not pressed.is_set():
            pressed.wait(0.2)
            signal.pthread_kill(main, signal.SIGINT)
            pressed.wait(0.2)
            pressed.set()

    box = interpreters(output_dir=tmp_path, on_output=slow)
    with pytest.raises(KeyboardInterrupt):
        box("open('outputs/r', 'w').write('r'); print('done')")
    box("SUBMIT(1)")
    assert saved(tmp_path, box) == {"r": b"r"}


def test_what_was_open_when_the_worker_died_is_not_passed_off_as_whole(repl):
    repl("open('outputs/closed', 'w').close(); log = open('outputs/log', 'w')")
    report = error_of(repl, "log.write('lost'); new = open('outputs/new', 'w'); new.write('lost'); os._exit(1)")
    assert "'outputs/log', 'outputs/new' may be cut short" in report
    assert error_of(repl, "open('outputs/new', 'w').write('again'); SUBMIT(1)").startswith("'outputs/log' may be cut")
    assert repl("SUBMIT(1)").output == {"answer": 1}


def test_a_call_that_runs_out_of_steps_marks_what_is_unfinished(tmp_path, caplog):
    step = "import zipfile; z = zipfile.ZipFile('outputs/a.zip', 'w'); f = open('outputs/r', 'w'); f.write('report')"
    rlm = dspy.RLM("task -> answer", interpreter_factory=SandboxInterpreter.factory(output_dir=tmp_path), max_iters=1)
    with dspy.context(lm=Scripted(task=[step])):
        result = rlm(task="")
    assert "'outputs/a.zip' for the user: it is still open" in result.trajectory[0]["output"]
    assert {path.name: path.read_text() for path in tmp_path.glob("*/*")} == {"r": "report", "a.zip.unfinished": ""}
    assert "never finished writing 'a.zip.unfinished'" in caplog.text


def test_outputs_with_nowhere_to_go_are_not_lost_in_silence(interpreters, caplog):
    repl = interpreters(output_fields=[{"name": "answer"}], files={"outputs/given": b""})
    assert repl("pass") is None
    assert "outputs/ is not passed on" in repl("open('outputs/r', 'w').close()")
    assert repl("from PIL import Image; Image.new('L', (1, 1)).show()").endswith("saved as chart-1.png.")
    repl.shutdown()
    assert "'outputs/r' in it. To keep such files, set output_dir" in caplog.text


def test_a_copy_with_its_old_time_is_not_taken_for_a_file_that_was_sent(interpreters, caplog):
    repl = interpreters(output_fields=[{"name": "answer"}], files={"a.csv": b"1", "outputs/given": b""})
    assert "not passed on" not in error_of(repl, "import os; os._exit(1)") + str(repl("pass"))
    assert "outputs/ is not passed on" in repl("import shutil; shutil.copy2('a.csv', 'outputs')")
    repl.shutdown()
    assert "deleted with 'outputs/a.csv'" in caplog.text


@pytest.mark.parametrize("ending", ["SUBMIT('See Q3 report.md, chart-1.png. From sales.csv and not.txt2.')", "pass"])
@pytest.mark.parametrize("is_kept", [False, True])
def test_a_file_that_the_answer_names_is_not_deleted_in_silence(ending, is_kept, tmp_path, caplog):
    step = "from PIL import Image; Image.new('L', (1, 1)).show(); open('Q3 report.md', 'w'); open('not.txt', 'w')"
    factory = SandboxInterpreter.factory(files={"sales.csv": b""}, output_dir=tmp_path if is_kept else None)
    with dspy.context(lm=Scripted(task=[f"{step}; {ending}"])):
        dspy.RLM("task -> answer", interpreter_factory=factory, max_iters=1)(task="")
    lost = ["Q3 report.md", *["chart-1.png"] * (not is_kept), *["not.txt"] * (ending == "pass")]
    fix = "have the model save them under outputs/" if is_kept else "set output_dir"
    assert f"deleted with {', '.join(map(repr, lost))} in it. To keep such files, {fix}" in caplog.text


def test_inner_links_and_execute_bits_are_kept(repl, tmp_path):
    repl("open('outputs/run', 'w').write('1'); os.symlink('run', 'outputs/latest')")
    repl("os.chmod('outputs/run', 0o4755)")
    [host] = tmp_path.iterdir()
    assert (host / "latest").readlink().name == "run" and (host / "run").stat().st_mode & 0o7100 == 0o100
    repl("os.remove('outputs/latest'); open('outputs/latest', 'w').write('2')")
    assert saved(tmp_path, repl) == {"run": b"1", "latest": b"2"}


def test_charts_that_are_shown_are_saved_and_closed(repl, tmp_path):
    repl("import matplotlib; matplotlib.use('Agg'); import matplotlib.pyplot as plt")
    steps = [
        "plt.plot([1, 2]); plt.show()",
        "plt.plot([2, 1]); plt.show(block=False); plt.savefig('outputs/after.png')",
        "fig, ax = plt.subplots(); ax.bar([1], [1]); fig.show()",
        "display(plt.plot([3])[0].figure)",
        "fig",
    ]
    for number, code in enumerate(steps, 1):
        assert repl(code) == f"[Sandbox] The chart was saved as outputs/chart-{number}.png."
        assert repl("plt.get_fignums()") == "[]"
    assert all(len(Image.open(path).getcolors(2**20)) > 2 for path in tmp_path.glob("*/*.png"))
    drawing = "class Drawing:\n    def _repr_svg_(self): return '<svg/>'\ndisplay(Drawing(), 'text')"
    assert repl(drawing) == "[Sandbox] The chart was saved as outputs/chart-1.svg.\n'text'"
    assert len(saved(tmp_path, repl)) == 7
