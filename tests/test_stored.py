"""Programs and conversations that earlier versions saved load whole, and run. See tests/stored/README.md."""

import copy
import re
import shutil
import sys
from pathlib import Path

import cloudpickle
import dspy
import pandas as pd
import pytest

from sandbox_rlm import Directory, File, SandboxInterpreter, backends
from tests.support import PROJECT, Scripted, run_rlm

PROGRAMS = PROJECT / "tests/stored/programs-0.1"
STATE = PROJECT / "tests/stored/state-1"
CONVERT = """
    import os
    open("report.txt", "w").write(f"{doc.read_text()} {os.environ['STAGE']} {os.environ.get('GITHUB_TOKEN')}")
"""


def load(name):
    if sys.version_info[:2] != (3, 11):
        pytest.skip("pickled code runs only on the version of Python that saved it")
    return dspy.load(PROGRAMS / name, allow_pickle=True)


def call(program, step, **inputs):
    with dspy.context(lm=Scripted(doc=[step])):
        result = program(doc=File("data/doc.txt"), **inputs)
    assert result.trajectory[-1]["output"].startswith("FINAL"), result.trajectory
    return result


def convert(program):
    report = call(program, f"{CONVERT}    SUBMIT(report='report.txt')").report
    assert type(report) is File
    return report.path.read_text()


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    """The folder that the saved programs name, by a relative path."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_TOKEN", raising=False)
    Path("data").mkdir()
    Path("data/doc.txt").write_text("text")
    Path("data/debug.log").touch()


def test_they_hold_no_absolute_path_of_their_maker():
    saves = list(PROGRAMS.glob("*/program.pkl"))
    sources = {name for save in saves for name in re.findall(rb"[\w./-]+\.py\b", save.read_bytes()) if b"/" in name}
    assert len(saves) == 3 and sources
    assert all(b".zip/" in name and b"/" not in name.partition(b".zip/")[0] for name in sources)


def test_a_program_with_every_type_of_field_runs():
    program, table = load("fields"), pd.DataFrame({"units": [1, 2]})
    step = f"""{CONVERT}
    assert ready and os.listdir("given") == os.listdir(folder) == ["doc.txt"]
    SUBMIT(report="report.txt", tree=folder, totals=table * 2)
    """
    [demo] = program.generate_action.demos
    result = call(program, step, folder=demo.folder, table=table)
    assert (type(result.report), type(result.tree)) == (File, Directory)
    assert result.report.path.read_text() == "text factory saved-with-the-factory"
    assert (result.tree.path / "doc.txt").read_text() == "text"
    pd.testing.assert_frame_equal(result.totals, table * 2)


def test_its_demos_keep_their_files_and_can_be_copied_and_saved_again():
    program = load("fields")
    for each in (program, copy.deepcopy(program), cloudpickle.loads(cloudpickle.dumps(program))):
        [demo] = each.generate_action.demos
        assert (type(demo.doc), demo.doc.path) == (File, Path("data/doc.txt"))
        assert (type(demo.folder), demo.folder.exclude, demo.folder.follow_links) == (Directory, ("*.log",), True)
        assert "4 bytes" in str(demo.doc) and "['doc.txt']" in str(demo.folder)
        assert demo.folder in {copy.copy(demo.folder)}


def test_a_program_with_a_subclass_runs():
    assert convert(load("subclass")) == "text subclass saved-with-the-class"


def test_every_backends_object_has_the_settings_of_a_new_one():
    program = load("backends")
    for new in (
        backends.LocalBackend(memory_mb=1024),
        backends.DockerBackend(memory_mb=1024, cpus=1, processes=256, scratch_mb=256),
        backends.PodmanBackend(memory_mb=1024),
        backends.KubernetesBackend(memory_mb=1024, pod={"metadata": {"labels": {"team": "data"}}}),
        backends.E2BBackend(),
        backends.SuperserveBackend(),
    ):
        loaded = getattr(program, new.name)._interpreter_factory().backend
        assert type(loaded) is type(new) and repr(loaded) == repr(new)
        assert [name for name in vars(new) if not hasattr(loaded, name)] == []


def test_a_program_runs_on_its_saved_backend(backend_name):
    assert convert(getattr(load("backends"), backend_name)) == f"text {backend_name} None"


def test_the_saved_conversation_holds_no_absolute_path():
    assert not re.findall(rb"(?<![\w.])/[a-z]{3,}/[\w.-]{3,}", (STATE / "state.sqlite").read_bytes())


@pytest.mark.once
def test_the_saved_conversation_goes_on(backend):
    step = """
        assert rows is same and rows == [{"day": datetime.date(2024, 2, 29), "price": Decimal("1.10")}]
        assert (array == np.arange(10_000)).all() and point.y == 2 and tool.ANSWER == ANSWER == 42
        assert os.stat("tool.py").st_mode & 0o100 and not os.listdir("empty") and os.readlink("../link")
        SUBMIT(doc.read_text() + open("../given.txt").read())
    """
    lm = Scripted()
    with SandboxInterpreter.factory(backend=backend).session(state=shutil.copytree(STATE, "state")) as chat:
        assert run_rlm("question -> answer", chat, step, lm=lm, question="?").answer == "textgiven"
    assert "Lost, so make them again: file." in lm.history[0]["messages"][-1]["content"]
