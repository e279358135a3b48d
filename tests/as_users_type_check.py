"""Part of `make lint`: pyright and mypy, on their default settings, accept the examples and the manual's code."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import PROJECT
from tests.test_docs import code_in

OPTIONS = """
from sandbox_rlm import SandboxInterpreter, SuperserveInterpreter

box = SandboxInterpreter(env={"A": "0"}, execution_timeout=None)
box.env["A"] = "1"
SuperserveInterpreter(from_template="superserve/python-3.11", step_timeout=60)
SuperserveInterpreter.factory(from_template="superserve/python-3.11")().shutdown()


class Data(SuperserveInterpreter):
    from_template = "superserve/code-interpreter"
    packages = ["duckdb"]
    env = {"A": "1"}
"""

if __name__ == "__main__":
    os.environ["PYRIGHT_PYTHON_IGNORE_WARNINGS"] = "1"  # or it goes online to look for a newer version
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "options.py").write_text(OPTIONS, encoding="utf-8")
        for example in PROJECT.glob("examples/*.py"):
            shutil.copy(example, folder)
        for page in [PROJECT / "README.md", *PROJECT.glob("docs/*.md")]:
            script = Path(folder, f"page_{page.stem.replace('-', '_')}.py")
            script.write_text("\n".join(code_in(page)), encoding="utf-8")
        # A page is many examples in one file, so it uses a name again for something else.
        mypy = ["mypy", "--ignore-missing-imports", "--check-untyped-defs", "--allow-redefinition", "."]
        pyright = ["pyright", "--pythonpath", sys.executable, "."]
        sys.exit(max(subprocess.run([sys.executable, "-m", *each], cwd=folder).returncode for each in (mypy, pyright)))
