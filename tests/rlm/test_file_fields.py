"""`File` and `Directory` in the calls of an unmodified RLM."""

import functools
import shutil
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import dspy
import pydantic
import pytest
from dspy.utils.exceptions import AdapterParseError
from PIL import Image

from sandbox_rlm import Directory, File, SandboxInterpreter
from tests.support import Scripted, needs_dspy_35, run_rlm, terminal
from tests.transfer.test_sources import write

DATA = b"\xff\x00a\r\n"


class Case(pydantic.BaseModel):
    title: str
    pages: list[File]


class Review(dspy.Signature):
    doc: File = dspy.InputField()
    more: dict = dspy.InputField()
    report: File | None = dspy.OutputField()
    case: Case = dspy.OutputField()
    tree: Directory = dspy.OutputField()


class Convert(dspy.Signature):
    doc: File = dspy.InputField()
    report: File = dspy.OutputField()


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A folder of the user's. What would be left in the temporary directory is left beside it."""
    (tmp_path / "temporary").mkdir()
    make = functools.partial(tempfile.mkdtemp, dir=tmp_path / "temporary")
    monkeypatch.setattr("sandbox_rlm.session.field_files.tempfile", SimpleNamespace(mkdtemp=make))
    top = write(tmp_path / "private-place", {"other/doc.bin": "other", "other/.env": "SECRET"})
    (top / "doc.bin").write_bytes(DATA)
    return top


def prompts_of(lm):
    return "\n".join(message["content"] for call in lm.history for message in call["messages"])


def check_files_in_and_out(host, factory, first_step):
    def scan(page: File) -> list[File]:
        (host / "scan").write_bytes(page.path.read_bytes() * 2)
        return [File(host / "scan")]

    lm, more = (
        Scripted(),
        {"folder": Directory(host / "other"), "case": Case(title="t", pages=[File(host / "doc.bin")])},
    )
    result = run_rlm(
        Review,
        factory,
        f"{first_step}\nimport os, pathlib\n[page], folder = more['case']['pages'], more['folder']\n"
        "print(isinstance(doc, pathlib.Path), doc.name, doc.read_bytes(), page == doc, os.listdir(folder))",
        "doc.write_text('mine'); os._exit(1)",
        "[first], [again] = scan(str(doc)), scan(doc); print(first.read_text(), again.read_text())",
        "case = {'title': 'new', 'pages': [first, 'outputs/p']}; SUBMIT('missing', case, folder)",
        "os.makedirs('outputs', exist_ok=True); open('outputs/p', 'w').write('p'); f = open('a[1].csv', 'w')\n"
        "f.write('open'); SUBMIT('a[1].csv', case, folder)",
        tools=[scan],
        lm=lm,
        doc=File(host / "doc.bin"),
        more=more,
    )
    said = [step["output"] for step in result.trajectory]
    assert said[0].startswith(f"True doc.bin {DATA!r} True ['doc.bin']") and ".env' (credentials)" in said[0]
    assert said[2] == "minemine minemine" and "there is nothing at 'missing'" in said[3]
    assert (result.report.path.name, result.report.path.read_text()) == ("a[1].csv", "open")
    assert [page.path.read_text() for page in result.case.pages] == ["minemine", "p"]
    assert (result.tree.path / "doc.bin").read_text() == "other" and (host / "doc.bin").read_bytes() == DATA
    assert "<File 'doc.bin', 5 bytes>" in prompts_of(lm) and "['doc.bin']" in prompts_of(lm)
    history = result.history.model_dump_json() if "history" in result else ""  # new in DSPy 3.5
    assert str(host.parent) not in prompts_of(lm) + repr(result) + history
    return result


def test_files_go_in_and_come_out(host, factory):
    result = check_files_in_and_out(host, factory, "")
    assert result.report.path.is_relative_to(host.parent / "temporary")


@needs_dspy_35
def test_the_same_after_import_dspy_and_with_an_output_dir(host):
    result = check_files_in_and_out(host, SandboxInterpreter.factory(output_dir=host.parent / "out"), "import dspy")
    assert result.report.path.is_relative_to(host.parent / "out")
    assert list(host.parent.glob("out/**/p")) == [result.case.pages[1].path]


def test_a_file_is_sent_once_unless_there_is_another_version(interpreters, host):
    box = interpreters({"get": lambda: File(host / "doc.bin")})
    inputs = {"files": {File(host / "doc.bin")}}
    assert box("print(files); first = get(); get() == first", inputs)
    assert box("first.write_text('spoiled'); get().read_bytes()", inputs) == DATA
    (host / "doc.bin").write_text("newer")
    assert box("get().read_text(), files.pop().read_bytes()", inputs) == ("newer", b"newer")
    assert box("import os; len(os.listdir('sandbox_inputs'))") == 5
    (host / "other/out").symlink_to(host / "doc.bin")
    with terminal(r"The input folder cannot cross.*'other/out' is a link to outside"):
        box("1", {"folder": Directory(host / "other")})


def test_the_model_can_mend_what_keeps_a_later_turns_file_out(host):
    leak = """
        import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (99, 99)); leaked = []
        try:
            while True: leaked.append(open(doc))
        except OSError: SUBMIT('done')
    """
    with SandboxInterpreter.factory().session() as chat:
        run_rlm("doc -> answer", chat, leak, doc=File(host / "doc.bin"))
        result = run_rlm(Convert, chat, "del leaked", "SUBMIT(doc)", doc=File(host / "other/doc.bin"))
    assert "Too many open files" in result.trajectory[0]["output"] and result.report.path.read_text() == "other"


def test_a_later_turn_sees_a_changed_input_and_leaves_an_earlier_answer_alone(host):
    step = "doc.rename('outputs/r'); SUBMIT('outputs/r')"
    with SandboxInterpreter.factory(output_dir=host.parent / "out").session() as chat:
        first = run_rlm(Convert, chat, step, doc=File(host / "doc.bin"))
        (host / "doc.bin").write_text("edited")
        second = run_rlm(Convert, chat, step, doc=File(host / "doc.bin"))
        third = run_rlm(Convert, chat, step, doc=File(host / "doc.bin"))  # its copy was moved away
        with pytest.raises(pydantic.ValidationError, match="no sandbox is running"):
            Case(title="", pages=["outputs"])
    assert [each.report.path.read_bytes() for each in (first, second, third)] == [DATA, b"edited", b"edited"]


@needs_dspy_35
def test_a_tool_can_return_the_file_of_its_own_rlm_and_a_nested_rlm_refuses_one(host):
    factory = SandboxInterpreter.factory()

    def double(page: File) -> File:
        return run_rlm(Convert, factory, "doc.write_bytes(doc.read_bytes() * 2); SUBMIT(doc)", doc=page).report

    step = "print(len(double(doc).read_bytes()))"
    steps = step, f"import dspy; {step}", "dspy.RLM('pages -> answer')(pages=[doc])", "SUBMIT(doc)"
    result = run_rlm(Convert, factory, *steps, tools=[double], doc=File(host / "doc.bin"))
    said = [step["output"] for step in result.trajectory]
    assert said[:2] == ["10", "10"] and "Pass the contents" in said[2]


def test_text_is_never_a_path_on_the_host(host):
    secret = str(host / "doc.bin")
    for value in (secret, Path(secret), {"path": secret}):
        with pytest.raises(pydantic.ValidationError):
            Case(title="", pages=[value])
    rlm = dspy.RLM(Convert, interpreter_factory=SandboxInterpreter.factory(), max_iters=1)
    with terminal(r"The input doc is only a path.*File\(path\)"):
        rlm(doc=secret)
    steps = ["open('made.txt', 'w').write('made')"]
    with dspy.context(lm=Scripted(lambda _: {"report": "made.txt"}, doc=steps)):
        assert rlm(doc=File(secret)).report.path.read_text() == "made"
    with dspy.context(lm=Scripted(lambda _: {"report": secret}, doc=steps)):
        for program in (rlm, dspy.Predict(Convert)):
            with pytest.raises(AdapterParseError):
                program(doc=File(secret))


@pytest.mark.parametrize("name", ["a[1].csv", "2024", "{x}.txt"])
def test_the_answer_after_the_last_step_can_name_any_file(host, name):
    rlm = dspy.RLM(Convert, interpreter_factory=SandboxInterpreter.factory(), max_iters=1)
    with dspy.context(lm=Scripted(lambda _: {"report": name}, doc=[f"open({name!r}, 'w').write('made')"])):
        report = rlm(doc=File(host / "doc.bin")).report
    assert (report.path.name, report.path.read_text()) == (name, "made")


def test_the_model_keeps_its_copy_of_an_input_that_changes_during_the_call(host):
    def touch() -> None:
        (host / "doc.bin").write_text("newer")

    steps = "doc.write_text('mine'); touch()", "import os; os._exit(1)", "SUBMIT(doc)"
    result = run_rlm(Convert, SandboxInterpreter.factory(), *steps, tools=[touch], doc=File(host / "doc.bin"))
    assert result.report.path.read_text() == "mine"


@pytest.mark.parametrize("option", ["save_as_json", "save_as_csv"])
def test_an_evaluation_is_saved(host, tmp_path, option):
    doc = File(host / "doc.bin")
    more = {"case": Case(title="t", pages=[doc]), "pair": [doc, Directory(host)]}
    examples = [dspy.Example(doc=doc, more=more).with_inputs("doc", "more")]
    rlm = dspy.RLM(Review, interpreter_factory=SandboxInterpreter.factory())
    evaluate = dspy.Evaluate(devset=examples, metric=lambda *_: 1, **{option: str(tmp_path / "saved")})
    with dspy.context(lm=Scripted(doc=["SUBMIT(doc, more['case'], more['pair'][1])"])):
        assert evaluate(rlm).score == 100
    saved = (tmp_path / "saved").read_text()
    assert "<File 'doc.bin', 5 bytes>" in saved and str(host.parent) not in saved


def test_a_dumped_model_still_stands_for_its_files(interpreters, host):
    case = Case(title="t", pages=[File(host / "doc.bin")])
    assert Case(**case.model_dump()) == case
    assert interpreters()("case['pages'][0].read_bytes()", {"case": case.model_dump()}) == DATA


def test_a_compiled_program_is_saved_without_the_hosts_paths(host, tmp_path):
    examples = [dspy.Example(doc=File(host / "doc.bin"), report=File(host / "doc.bin")).with_inputs("doc")]
    lm = Scripted(doc=["print(doc.name)", "SUBMIT(doc)"])

    def same(example, result, trace=None):
        return result.report.path.read_bytes() == example.report.path.read_bytes()

    def new():
        return dspy.RLM(Convert, interpreter_factory=SandboxInterpreter.factory())

    with dspy.context(lm=lm):
        compiled = dspy.BootstrapFewShot(metric=same).compile(new(), trainset=examples)
        assert compiled.generate_action.demos[0].augmented
        compiled.save(tmp_path / "state.json")
        compiled.save(tmp_path / "whole", save_program=True)
        (loaded := new()).load(tmp_path / "state.json")
        for program in (loaded, dspy.load(tmp_path / "whole", allow_pickle=True)):
            assert same(examples[0], program(**examples[0].inputs()))
    assert str(tmp_path) not in prompts_of(lm) + (tmp_path / "state.json").read_text()


def test_flex_takes_and_returns_a_file_and_cannot_end_with_one_unfinished(host):
    def run(line):
        flex = dspy.Flex(Convert, interpreter_factory=SandboxInterpreter.factory(output_dir=host.parent / "out"))
        source = f"class Program(dspy.Module):\n    def forward(self, doc):\n        {line}\n"
        flex.load_state({"module_src": f"{source}        return dspy.Prediction(report='r')"})
        return flex(doc=File(host / "doc.bin"))

    assert run("self.f = open('r', 'wb'); self.f.write(doc.read_bytes())").report.path.read_bytes() == DATA
    with pytest.raises(dspy.CodeExecutionError, match=r"a\.zip' for the user: it is still open"):
        run("import zipfile; globals()['z'] = zipfile.ZipFile('outputs/a.zip', 'w')")


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_real_work_on_a_repository_and_a_table_with_default_settings(tmp_path):
    files = {"tax.py": "RATE = 2", "test_tax.py": "import tax\ndef test_rate(): assert tax.RATE == 2"}
    repo = write(tmp_path / "repo", files | {".gitignore": ".env\n", ".env": "KEY=SECRET"})
    for command in ("init -q", "add .", "-c user.name=A -c user.email=a@example.org commit -qm First"):
        subprocess.run(["git", *command.split()], cwd=repo, check=True)
    write(tmp_path, {"sales.csv": "region,sales\nnorth,5\nsouth,1\nnorth,7\n"})
    run_rlm(
        "task -> answer",
        SandboxInterpreter.factory(
            files={"repo": repo, "sales.csv": tmp_path / "sales.csv"}, output_dir=tmp_path / "out"
        ),
        """
        import subprocess, sys
        report = open('outputs/report.md', 'w')
        def run(command): return subprocess.check_output(command, shell=True, cwd='repo', text=True)
        report.write(run('git log --format=%s && git status --short && ! test -e .env'))
        report.write(run(f'{sys.executable} -m pytest -q').splitlines()[-1].partition(' in ')[0])
        """,
        """
        import duckdb, matplotlib.pyplot as plt
        totals = duckdb.sql("select region, sum(sales) from 'sales.csv' group by 1 order by 1").fetchall()
        plt.bar(*zip(*totals)); plt.show()
        """,
        "print('', totals, file=report); SUBMIT('done')",
        task="Audit it.",
    )
    [out] = (tmp_path / "out").iterdir()
    assert (out / "report.md").read_text() == "First\n1 passed [('north', 12), ('south', 1)]\n"
    assert len(Image.open(out / "chart-1.png").getcolors(2**20)) > 2
