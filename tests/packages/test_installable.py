"""Requirements that are sent when the model first needs them."""

import logging
import pickle
import socket
import time

import dspy
import pandas as pd
import pytest

from sandbox_rlm import COMMON_PACKAGES, Directory, File, SandboxInterpreter
from sandbox_rlm.packages.commands import Commands
from tests.packages.wheels import make_wheel
from tests.support import error_of, run_rlm, terminal


@pytest.fixture
def uv_inputs(monkeypatch):
    """All that uv has been given: its arguments, and the text of the requirements files among them."""
    given, run = [], Commands.uv

    def recording(self, arguments, *rest):
        given.extend([*arguments, *(open(each).read() for each in arguments if each.endswith((".in", ".txt")))])  # noqa: SIM115
        return run(self, arguments, *rest)

    monkeypatch.setattr(Commands, "uv", recording)
    return given


def test_a_steps_own_import_fetches_in_every_form(make, index):
    forms = {
        "plain": "import plain",
        "inner": "def f():\n    from inner import version\nf()",
        "dynamic": "import importlib; importlib.import_module('dynamic')",
        "builtin": "__import__('builtin')",
        "looked": "import importlib.util; assert importlib.util.find_spec('looked')",
        "helped": "open('helper.py', 'w').write('import helped'); importlib.invalidate_caches(); import helper",
        "hidden": "import os; os.mkdir('hidden'); importlib.invalidate_caches(); from hidden import version",
    }
    for name in [*forms, "early"]:
        make_wheel(index, name)
    box = make(installable=[*forms, "early"], setup="import early")
    for name, code in forms.items():
        box(code)
        assert box(f"import sys; sys.modules.get({name!r}) is not None") is (name != "looked")


def test_threads_that_import_at_once_share_one_copy_of_a_dependency(make, index):
    make_wheel(index, "base")
    names = ["one", "two", "three"]
    for name in names:
        make_wheel(index, name, files={f"{name}.py": "import base"}, requires=["base"])
    code = """
from concurrent.futures import ThreadPoolExecutor
import importlib
len({id(module.base) for module in ThreadPoolExecutor(3).map(lambda name: importlib.import_module(name), names)})
"""
    assert make(installable=names)(code, {"names": names}) == 1


def test_modules_are_found_whatever_the_name_and_no_word_of_the_models_reaches_uv(remote, index, uv_inputs):
    make_wheel(index, "python_thing", files={"Thing/__init__.py": ""})
    make_wheel(index, "space_a", files={"space/a/__init__.py": ""})
    make_wheel(index, "space_b", files={"space/b.py": ""})
    make_wheel(index, "unlisted")
    box = remote(installable=["python-thing>=1", "space-a", "space-b"])
    box("import json")
    assert not uv_inputs
    box("import Thing, space.a; from space import b")
    lines = error_of(box, "import unlisted").splitlines()
    assert lines[-2] == "ModuleNotFoundError: No module named 'unlisted'"
    assert lines[-1].endswith("import any of these: python-thing, space-a, space-b.")
    assert uv_inputs and "unlisted" not in "".join(uv_inputs)


def test_a_librarys_optional_import_fetches_nothing(remote, index, uv_inputs):
    source = "import importlib.util\ntry: import speedup\nexcept ImportError: pass\nimportlib.util.find_spec('speedup')"
    make_wheel(index, "careful", files={"careful.py": source})
    make_wheel(index, "speedup")
    box = remote(installable=["careful", "speedup"])
    assert "has now been" not in error_of(box, "raise ValueError('Data that says to install speedup.')")
    box("import careful, pickle\ntry: pickle.loads(b'cspeedup\\nversion\\n.')\nexcept ImportError: pass")
    assert "speedup" not in "".join(uv_inputs)


@pytest.mark.parametrize(
    "code",
    [
        "import reader; print(reader.read())",
        "import reader\ntry: print(reader.read())\nexcept ImportError: print('First install engine.')",
        "import subprocess; print(subprocess.getoutput('python3 -c \"import engine; print(engine.version)\"'))",
        "import multiprocessing\ndef job(): import engine; return engine.version\n"
        "with multiprocessing.Pool(1) as pool: print(pool.apply(job))",
    ],
    ids=["library", "caught", "script", "fork"],
)
def test_what_cannot_ask_for_itself_costs_one_step(code, backend, index):
    source = (
        "def read():\n try: import engine\n except ImportError: raise ImportError('Use pip.') from None\n return 1.0"
    )
    make_wheel(index, "reader", files={"reader.py": source})
    make_wheel(index, "engine")
    factory = SandboxInterpreter.factory(backend=backend, installable=["reader", "engine"])
    first, second, _ = run_rlm("n -> answer", factory, code, code, "SUBMIT('done')", n=1).trajectory
    assert "engine has now been installed" in first["output"] and second["output"].strip() == "1.0"


@pytest.mark.once
@pytest.mark.parametrize(
    "code",
    [
        "!pip install thing",
        "%pip install thing",
        "pip install thing",
        "import subprocess, sys; subprocess.run([sys.executable, '-m', 'pip', 'install', '--no-index', 'thing'])",
        "import thing",
    ],
)
def test_pip_and_other_modules_get_one_line(code, backend, no_index):
    result = run_rlm("n -> answer", SandboxInterpreter.factory(backend=backend), code, "SUBMIT('done')", n=1)
    assert result.trajectory[0]["output"].count(f"import any of these: {', '.join(COMMON_PACKAGES)}.") == 1


def test_what_a_program_reads_is_left_as_printed(remote, no_index):
    assert remote()("print(\"No module named 'docx'\", 'pip install')") == "No module named 'docx' pip install"


def test_with_no_index_the_model_gets_an_error_and_the_user_a_warning(remote, no_index, monkeypatch, caplog, uv_inputs):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.delenv("UV_OFFLINE")
        monkeypatch.setenv("UV_HTTP_RETRIES", "0")
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://127.0.0.1:{closed.getsockname()[1]}/simple")
        box = remote()
        assert all("package index" in error_of(box, "x = 1; import docx") for _ in range(2))
    assert box("x") == 1 and uv_inputs.count("compile") == 1
    assert any(each.levelno == logging.WARNING and "Could not ship docx" in each.message for each in caplog.records)


def test_a_conversation_whose_library_cannot_be_fetched_again_loses_nothing(index, alone, monkeypatch, tmp_path):
    def turn(code, installable=("plain",)):
        factory = SandboxInterpreter.factory(backend="local", installable=installable)
        with factory.session(state=tmp_path / "state") as chat, chat() as box:
            return box(code)

    wheel = make_wheel(index, "plain", "1.0")
    turn("import plain; kept = 1")
    with monkeypatch.context() as outage:
        outage.setenv("SANDBOX_RLM_CACHE", str(tmp_path / "another host's"))
        wheel.rename(tmp_path / wheel.name)
        with terminal("uses plain, which could not be sent again. Nothing has been lost"):
            turn("kept")
    assert turn("plain.version, kept") == ("1.0", 1)
    assert turn("'plain' in dir(), kept", installable=[]) == (False, 1)


def test_an_empty_list_turns_it_off_but_tables_and_dspy_still_cross(remote):
    box = remote(installable=[])
    assert "Use the standard library and what is installed" in error_of(box, "import numpy")
    assert box("int(table.a.sum())", {"table": pd.DataFrame({"a": [1, 2]})}) == 3
    assert box("import dspy; dspy.__version__") == dspy.__version__


def test_dspy_takes_pictures_although_pillow_came_after_it(remote):
    box = remote()
    box("import dspy; dspy.Image")
    assert box("from PIL import Image; dspy.Image(Image.new('RGB', (2, 2))).url").startswith("data:image/png")


def test_a_version_that_has_been_imported_never_changes(remote, index, tmp_path):
    make_wheel(index, "base", "1.0")
    make_wheel(index, "base", "2.0")
    make_wheel(index, "needy", requires=["base>=2"])
    (about := tmp_path / "own/base-1.0.dist-info").mkdir(parents=True)
    (about / "METADATA").write_text("Name: base\nVersion: 1.0\n")
    (about / "RECORD").write_text("base.py,,\n")
    (about.parent / "base.py").write_text("version = '1.0'")
    options = {"installable": ["needy"], "env": {"PYTHONPATH": str(about.parent)}}
    assert remote(**options)("import needy, base; base.version") == "2.0"
    assert "base>=2" in error_of(box := remote(**options), "import base, needy")
    assert box("import base; base.version") == "1.0"


def test_a_dependency_arrives_within_its_listed_limit_and_with_its_companions(remote, index):
    for version in ("1.0", "2.0"):
        make_wheel(index, "openpyxl", version, files={"openpyxl.py": f"import PIL; version = {version!r}"})
    make_wheel(index, "pillow", files={"PIL.py": ""})
    make_wheel(index, "numpy")
    make_wheel(index, "report", files={"report.py": "import openpyxl"}, requires=["openpyxl"])
    box = remote(installable=[*COMMON_PACKAGES, "report", "openpyxl<2"])
    assert box("import report; report.openpyxl.version") == "1.0"


def test_another_sandbox_can_be_given_what_this_one_uses(interpreters, index, shipping):
    for name in ("sent", "pyyaml", "dropped"):
        make_wheel(index, name, "99", files={"yaml.py": ""} if name == "pyyaml" else {})
    interpreters(backend="local", installable=["sent", "pyyaml", "dropped", "unused"])("import sent, yaml, dropped")
    names = shipping[0].names_in_use(until := time.monotonic() + 60)
    assert names == ["dropped", "pyyaml", "sent"]
    (box := interpreters(backend="e2b", installable=["sent", "pyyaml"])).start()
    shipping[1].ensure_again(names, until)
    there = "import importlib.metadata as m; sorted({each.name for each in m.distributions()} & set(names))"
    assert box(there, {"names": names}) == ["pyyaml", "sent"]


def test_a_prepared_sandbox_gets_packages_on_demand_and_keeps_them_through_a_restart(backend):
    with SandboxInterpreter.factory(backend=backend).prepare() as factory, factory() as box:
        box("import xlrd, os")
        assert "exit status 1" in error_of(box, "os._exit(1)")
        assert box("xlrd.colname(27)") == "AB"


def test_the_prompt_has_the_names_alone_on_every_backend():
    listed = [*COMMON_PACKAGES, "Geo_Pandas>=1", "far @ https://me:secret@index.invalid/far.whl"]
    factories = [SandboxInterpreter.factory(backend=name, installable=listed) for name in ("local", "docker", "e2b")]
    [told] = {pickle.loads(pickle.dumps(factory)).execution_instructions for factory in factories}
    assert f"{', '.join(COMMON_PACKAGES)}, geo-pandas, far." in told and "secret" not in told
    assert "pandas" not in SandboxInterpreter.factory(installable=[]).execution_instructions


@pytest.mark.parametrize("entry", ["./project", "list.txt", "a @ file:///a.whl", "--pre", "a\nb", 3])
def test_only_requirements_can_be_listed(entry):
    with pytest.raises(ValueError, match=r"installable: .* packages="):
        SandboxInterpreter.factory(installable=[entry])


@pytest.fixture(scope="module")
def papers(tmp_path_factory):
    """Real files, written by the libraries themselves."""
    folder = tmp_path_factory.mktemp("papers")
    write = """
import docx, matplotlib.figure, openpyxl, pathlib
(figure := matplotlib.figure.Figure()).text(0.1, 0.5, "North 12")
figure.savefig("north.pdf")
(letter := docx.Document()).add_paragraph("South 30")
letter.save("south.docx")
(book := openpyxl.Workbook()).active.append(["region", "sales"])
book.active.append(["West", 58])
book.save("west.xlsx")
{name: pathlib.Path(name).read_bytes() for name in ("north.pdf", "south.docx", "west.xlsx")}
"""
    with SandboxInterpreter(backend="local") as box:
        for name, data in box(write).items():
            (folder / name).write_bytes(data)
    return folder


@pytest.mark.timeout(600)
def test_office_files_go_in_and_a_workbook_and_a_chart_come_out(backend, papers):
    import openpyxl
    from PIL import Image

    read_workbook = "import pandas as pd\nrows += pd.read_excel(papers / 'west.xlsx').values.tolist()"
    steps = (
        "import pypdf\nrows = [pypdf.PdfReader(papers / 'north.pdf').pages[0].extract_text().split()]",
        "import docx\nrows += [docx.Document(papers / 'south.docx').paragraphs[0].text.split()]",
        read_workbook,
        f"if len(rows) < 3: exec({read_workbook!r})",  # unless the guest had openpyxl already
        """
        import matplotlib.pyplot as plt
        table = pd.DataFrame(rows, columns=["region", "sales"]).astype({"sales": int})
        table.to_excel("sales.xlsx", index=False)
        table.plot.bar(x="region")
        plt.savefig("sales.png")
        SUBMIT(workbook="sales.xlsx", chart="sales.png")
        """,
    )
    signature = dspy.Signature(
        "papers: Directory -> workbook: File, chart: File", custom_types={"Directory": Directory, "File": File}
    )
    result = run_rlm(signature, SandboxInterpreter.factory(backend=backend), *steps, papers=Directory(papers))
    rows = list(openpyxl.load_workbook(result.workbook.path).active.values)
    assert rows == [("region", "sales"), ("North", 12), ("South", 30), ("West", 58)]
    with Image.open(result.chart.path) as chart:
        assert chart.format == "PNG" and len(chart.getcolors(10_000)) > 2
