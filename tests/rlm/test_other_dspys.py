"""On a DSPy in which a private name has changed, a call gives the right answer or an error that names the version."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dspy
import pytest

from sandbox_rlm import SandboxInterpreter
from sandbox_rlm.rlm import compatibility
from tests.support import needs_dspy_35, run_python, run_rlm, terminal

pytestmark = needs_dspy_35

# Each job gives "right" or "refused", or else what went wrong.
JOBS = """
import datetime, json, logging, sys, tempfile
import dspy, pandas as pd
from sandbox_rlm import File, SandboxInterpreter
from tests.support import Scripted

def call(signature, *steps, lm=None, factory=SandboxInterpreter, tools=None, **inputs):
    lm = lm or Scripted(lambda prompt: {"answer": "out of steps", "names": ["out of steps"]})
    lm.scripts[next(iter(inputs))] = steps
    with dspy.context(lm=lm):
        return dspy.RLM(signature, interpreter_factory=factory, tools=tools, max_iters=len(steps))(**inputs)

def texts(result):
    return " ".join(step["output"] for step in result.trajectory)

def plain():
    def later(day: datetime.date) -> datetime.date:
        return day + datetime.timedelta(1)
    steps = "import datetime; x = later(datetime.date(2026, 1, n))", "import os; os._exit(1)", "SUBMIT(str(x))"
    return call("n -> answer", *steps, tools=[later], n=1).answer == "2026-01-02"

def table():
    lm = Scripted()
    steps = "SUBMIT(frame)", "SUBMIT(list(frame.name))"
    result = call("frame -> names: list[str]", *steps, lm=lm, frame=pd.DataFrame({"name": ["a", "b"]}))
    return result.names == ["a", "b"] and "2 rows, 1 columns" in str(lm.history[0]["messages"])

def bridge():
    async def kind(value) -> str:
        return type(value).__name__
    steps = "import dspy, numpy", "SUBMIT({'n': numpy.int64(3), 'kind': kind(numpy.int64(3))})"
    result = call("n -> answer: dict", *steps, "SUBMIT({})", tools=[kind], n=1)
    if f"DSPy {dspy.__version__} lacks" in result.trajectory[0]["output"]:
        raise dspy.CodeInterpreterError(texts(result))
    return result.answer == {"n": 3, "kind": "int"}

def last_step():
    factory = SandboxInterpreter.factory(output_dir=tempfile.mkdtemp(dir=sys.argv[1]))
    step = "import zipfile; archive = zipfile.ZipFile('outputs/a.zip', 'w'); archive.writestr('a', 'a')"
    return "still open" in texts(call("n -> answer", step, factory=factory, n=1))

outcomes = {}
for job in [globals()[name] for name in sys.argv[2:]]:
    try:
        outcomes[job.__name__] = "right" if job() else "wrong"
    except dspy.CodeInterpreterError as error:
        is_refusal = f"DSPy {dspy.__version__} lacks" in str(error) and "which works" in str(error)
        outcomes[job.__name__] = "refused" if is_refusal else str(error)
print(json.dumps(outcomes))
"""
JOB_FOR = {"GUEST_DSPY": "bridge", "PREVIEWS": "table", "LAST_STEP": "last_step"}
# Names that other libraries share, or that are public, cannot be renamed by a search through the text.
RENAMED_ONLY_IN = {
    "id": (r"(?<=self\.)id\b|(?<=session\.)id\b", "facade.py rlm.py"),
    "encode": (r"(?<![a-z_])(?<!text\.)(?<!\)\.)encode(?=\()", "facade.py sandbox_guest.py rlm.py"),
    "decode": (r"(?<![a-z_])(?<!payload\.)(?<!\)\.)decode(?=[()])", "facade.py sandbox_guest.py rlm.py"),
    "_tools": (r"\b_tools\b", "facade.py"),
    "variables": (r"(?<![\w\"])variables\b(?!=)", "rlm.py"),
    "iteration": (r'(?<![\w"])iteration\b(?!"|=self)', "rlm.py"),
    "candidate": (r"\bcandidate\b", "utils.py"),
}
LEFT_OUT = {"__path__", "Tool", "SandboxSerializable", "history", "interpreter_factory", "value"}
USED = {
    name: feature.name
    for feature, paths in compatibility.NAMES.items()
    for path in paths
    for name in [path.rpartition(":")[2].rpartition(".")[2]]
    if name not in LEFT_OUT
} | dict.fromkeys(["HostTool", "Wire", "SandboxSession", "sandbox_guest"], "GUEST_DSPY")
# Private names that it would be easy to come to depend on.
UNUSED = "_execute_code _prepare_serializable_vars _crosses_wire _parent_call InstallOnImport LazyDspy input_args"


def outcomes_with(renamed, tmp_path, *jobs):
    copy = tmp_path / "dspy"
    shutil.copytree(Path(dspy.__file__).parent, copy)  # with its bytecode, which stays good for what is not changed
    for name in renamed:
        pattern, files = RENAMED_ONLY_IN.get(name, (rf"\b{name}\b", ""))
        changed = 0
        for path in list(copy.rglob("*.py")):
            text, count = re.subn(pattern, f"{name}_2", path.read_text(encoding="utf-8"))
            if count and (not files or path.name in files.split()):
                changed += path.write_text(text, encoding="utf-8")
            if path.stem == name:
                path.rename(path.with_stem(f"{name}_2"))
        assert changed, name
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    return json.loads(run_python(JOBS, tmp_path, *jobs, env=env).splitlines()[-1])


@pytest.mark.large
@pytest.mark.parametrize("name", USED)
def test_without_a_name_its_feature_refuses_and_a_plain_call_works(name, tmp_path):
    jobs = {"plain": "right", "table": "right"}
    if job := JOB_FOR.get(USED[name]):
        jobs[job] = "refused"
    assert outcomes_with([name], tmp_path, *jobs) == jobs


def test_other_private_names_make_no_difference(tmp_path):
    jobs = dict.fromkeys(["plain", "table", "bridge", "last_step"], "right")
    assert outcomes_with(UNUSED.split(), tmp_path, *jobs) == jobs


def test_the_installed_dspy_has_every_name():
    assert all(map(compatibility.has, compatibility.Feature))


def test_where_no_signature_is_to_be_found_a_table_is_refused_and_the_rest_works(caplog):
    class Elsewhere(SandboxInterpreter):
        """As if DSPy ran its interpreter on another thread, with no `forward` on the stack."""

        def execute(self, *args, **kwargs):
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(super().execute, *args, **kwargs).result()

    compatibility.warn_once.cache_clear()
    assert run_rlm("n -> answer: int", Elsewhere, "SUBMIT(n + 1)", n=1).answer == 2
    assert f"DSPy {dspy.__version__} lacks" in caplog.text
    with terminal(f"DSPy {dspy.__version__} lacks"):
        run_rlm("n -> names: list[str]", Elsewhere, "import pandas; SUBMIT(pandas.DataFrame({'name': []}))", n=1)
