"""Runs each example in a process of its own, from some other directory."""

import pytest

from tests.forked import run_script
from tests.support import PROJECT


@pytest.fixture(autouse=True)
def isolated_dspy(monkeypatch, tmp_path):
    monkeypatch.setenv("DSPY_CACHEDIR", str(tmp_path / "dspy-cache"))
    for name in ("EXAMPLE_MODEL", "FORCE_COLOR", "TTY_COMPATIBLE", "COLUMNS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def example(tmp_path):
    """Runs an example in `tmp_path`, checks its exit status, and gives all that it printed."""

    def run(name, *arguments, status=0):
        done = run_script(PROJECT / "examples" / f"{name}.py", *arguments, cwd=tmp_path)
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done.stdout + done.stderr

    return run
