"""DSPy's cache answers a repeated call, since nothing that the model reads differs from one sandbox to the next."""

import re

import dspy
import pytest
from dspy.clients.cache import Cache

from sandbox_rlm import File
from sandbox_rlm.backends.local.scratch import FIXED_ROOT

STEPS = [
    """
import os, sys, tempfile
print(sales, sales.resolve(), set(sales.read_text().split()), hash("tea"))
print(os.getcwd(), os.path.expanduser("~"), tempfile.gettempdir(), os.listdir())
""",
    "import PIL.Image\nprint(PIL.Image.__file__, sys.executable)\nPIL.Image.open(sales)",
    "PIL.Image.new('RGB', (2, 2)).show()",
    "import subprocess\nsubprocess.run(['python3', '-c', 'import PIL; print(PIL, set(\"abcdef\")); 1 / 0']).returncode",
    "os._exit(1)",
    "SUBMIT(answer=llm_query(str(sales)) and 'done')",
]


class Question(dspy.Signature):
    sales: File = dspy.InputField()
    answer: str = dspy.OutputField()


def test_a_second_run_asks_the_model_nothing(factory_with, backend_name, standins, server, tmp_path, monkeypatch):
    if backend_name in standins:
        standins[backend_name].set_or_skip(own_mounts=True)
    monkeypatch.setattr(dspy, "cache", Cache(True, False, str(tmp_path / "cache")))
    (tmp_path / "sales.txt").write_text("tea cake milk jam bread soup")
    factory = factory_with(packages=["pillow"], output_dir=tmp_path / "out")
    with factory() as box:
        if backend_name == "local" and not box.execute("import os; os.getcwd()").startswith(FIXED_ROOT):
            pytest.skip("without namespaces, a local guest sees its real directory")

    def run():
        with dspy.context(lm=dspy.LM(server.model, num_retries=0)):
            return dspy.RLM(Question, interpreter_factory=factory)(sales=File(tmp_path / "sales.txt"))

    server.steps += [*STEPS, "'the reply to llm_query'"]
    first = run()
    outputs = [step["output"] for step in first.trajectory]
    assert re.search(r'File ".*/PIL/Image.py"', outputs[1]) and "chart-1.png" in outputs[2] and not server.steps
    assert run().trajectory == first.trajectory  # the server now refuses every request
