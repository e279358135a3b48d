"""Runs the examples as a user does: in a process of their own, from some other directory."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from dspy.utils import DummyLM

from tests.support import PROJECT


@pytest.fixture(autouse=True)
def isolated_dspy(monkeypatch, tmp_path):
    monkeypatch.setenv("DSPY_CACHEDIR", str(tmp_path / "dspy-cache"))
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "true")  # or DSPy downloads a price list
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


class ModelServer(ThreadingHTTPServer):
    """An OpenAI-style model that writes `steps` in turn, and then refuses every request."""

    model = "openai/loopback"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Completions)
        self.steps = []

    def reply_to(self, request):
        if not self.steps:
            return 401, {"error": {"message": "This key has been revoked.", "type": "invalid_api_key"}}
        plan = "plan" if "`plan`" in json.dumps(request) else "reasoning"
        [text] = DummyLM([{plan: "Go on.", "code": f"```python\n{self.steps.pop(0)}\n```"}])("format this")
        if "messages" in request:  # DSPy 3.4 uses the chat API, and 3.5 the responses API
            choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
            return 200, {"id": "1", "object": "chat.completion", "model": "loopback", "choices": [choice]}
        message = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
        return 200, {"id": "1", "object": "response", "model": "loopback", "status": "completed", "output": [message]}


class _Completions(BaseHTTPRequestHandler):
    def do_POST(self):
        status, reply = self.server.reply_to(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        body = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with ModelServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        for name in ("OPENAI_API_BASE", "OPENAI_BASE_URL"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "not-a-real-key")
        yield server
        server.shutdown()
