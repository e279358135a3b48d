"""The web chat, under uvicorn, with its MCP server."""

import contextlib
import json
import re
import signal
import subprocess
import sys

import httpx
import psutil
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support import PROJECT, eventually


@contextlib.contextmanager
def web_chat(folder):
    """Gives the app's address and process."""
    log = folder / "log"
    command = [sys.executable, PROJECT / "examples/web_chat.py", "--port", "0"]
    with log.open("w") as file, subprocess.Popen(command, stderr=file, cwd=folder) as app:
        try:
            yield eventually(lambda: re.search(r"running on (\S+)", log.read_text()), 60)[1], psutil.Process(app.pid)
        finally:
            app.send_signal(signal.SIGINT)
    assert "Traceback" not in log.read_text(), log.read_text()


def open_chat(address, origin=None):
    return connect(f"{address.replace('http', 'ws')}/chat", origin=origin or address, proxy=None)


def ask(socket, question):
    """What was printed, and the answer."""
    socket.send(question)
    printed = ""
    while "printed" in (message := json.loads(socket.recv(timeout=120))):
        printed += message["printed"]
    return printed, message


def test_a_conversation_keeps_its_sandbox_until_the_client_leaves(tmp_path):
    with web_chat(tmp_path) as (address, app):
        [mcp_server] = app.children(recursive=True)
        assert "WebSocket" in httpx.get(address, trust_env=False).text
        with pytest.raises(InvalidStatus, match="403"):
            open_chat(address, origin="http://elsewhere.example")
        with open_chat(address) as socket:
            printed, message = ask(socket, "How much did we sell in Asia?")
            assert "Looking up" in printed and message == {"answer": "asia: 1,500 euros"}
            printed, message = ask(socket, "And in the Americas?")
            assert "Looking up" not in printed and message == {"answer": "americas: 1,800 euros"}

        eventually(lambda: app.children(recursive=True) == [mcp_server])

        mcp_server.suspend()  # so that the next client leaves in the middle of a step
        try:
            with open_chat(address) as socket:
                socket.send("And in all?")
                assert "Looking up" in socket.recv(timeout=120) and len(app.children(recursive=True)) > 1
            eventually(lambda: app.children(recursive=True) == [mcp_server])
        finally:
            mcp_server.resume()
        with open_chat(address) as socket:
            assert ask(socket, "And in Europe?")[1] == {"answer": "europe: 950 euros"}
