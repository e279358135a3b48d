"""Runs the examples as a user does: in a process of their own, from some other directory."""

import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from dspy.utils import DummyLM

from tests.model_server import model_server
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


@pytest.fixture
def server(monkeypatch):
    """A model that writes `server.steps` in turn, and then refuses every request."""
    server = SimpleNamespace(model="openai/loopback", steps=[])

    def reply(prompt, key):
        if not server.steps:
            return 401, "This key has been revoked."
        thought = "plan" if re.search("[`<]plan[`>]", prompt) else "reasoning"
        [text] = DummyLM([{thought: "Go on.", "code": f"```python\n{server.steps.pop(0)}\n```"}])("format this")
        return text

    with model_server(reply) as url:
        for name in ("OPENAI_API_BASE", "OPENAI_BASE_URL"):
            monkeypatch.setenv(name, url)
        monkeypatch.setenv("OPENAI_API_KEY", "not-a-real-key")
        yield server
