"""Runs the examples as a user does: in a process of their own, from some other directory."""

import subprocess
import sys

import pytest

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
        command = [sys.executable, PROJECT / "examples" / f"{name}.py", *arguments]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", cwd=tmp_path, timeout=280)
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done.stdout + done.stderr

    return run
