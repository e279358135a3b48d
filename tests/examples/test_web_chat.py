"""The web chat, under uvicorn, with its MCP server."""

import contextlib
import json
import re
import signal
import subprocess
import sys
import uuid

import httpx
import psutil
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.backends.kernels import without_warm_parents
from tests.support import PROJECT, eventually


@contextlib.contextmanager
def web_chat(folder, workers=1):
    """Gives the app's address and process."""
    log = folder / "log"
    command = [sys.executable, PROJECT / "examples/web_chat.py", "--port", "0", "--workers", str(workers)]
    with log.open("w") as file, subprocess.Popen(command, stderr=file, cwd=folder) as app:
        try:
            eventually(lambda: log.read_text().count("startup complete") == workers, 90)
            yield eventually(lambda: re.search(r"running on (\S+)", log.read_text()))[1], psutil.Process(app.pid)
        finally:
            app.send_signal(signal.SIGINT)
    assert "Traceback" not in log.read_text(), log.read_text()


def open_chat(address, origin=None, chat_id=None):
    url = f"{address.replace('http', 'ws')}/chat/{chat_id or uuid.uuid4()}"
    return connect(url, origin=origin or address, proxy=None)


def ask(socket, question):
    """What was printed, and the answer."""
    socket.send(question)
    printed = ""
    while "printed" in (message := json.loads(socket.recv(timeout=120))):
        printed += message["printed"]
    return printed, message


def test_a_conversation_has_a_sandbox_only_during_a_turn(tmp_path):
    with web_chat(tmp_path) as (address, app):
        [mcp_server] = without_warm_parents(app.children(recursive=True))
        assert "WebSocket" in httpx.get(address, trust_env=False).text
        with pytest.raises(InvalidStatus, match="403"):
            open_chat(address, origin="http://elsewhere.example")
        with pytest.raises(InvalidStatus, match="403"):
            open_chat(address, chat_id="not-a-uuid")
        with open_chat(address) as socket:
            printed, message = ask(socket, "How much did we sell in Asia?")
            assert "Looking up" in printed and message == {"answer": "asia: 1,500 euros"}
            printed, message = ask(socket, "And in the Americas?")
            assert "Looking up" not in printed and message == {"answer": "americas: 1,800 euros"}
            eventually(lambda: without_warm_parents(app.children(recursive=True)) == [mcp_server])

        mcp_server.suspend()  # so that the next client leaves in the middle of a step
        try:
            with open_chat(address) as socket:
                socket.send("And in all?")
                assert (
                    "Looking up" in socket.recv(timeout=120)
                    and len(without_warm_parents(app.children(recursive=True))) > 1
                )
            eventually(lambda: without_warm_parents(app.children(recursive=True)) == [mcp_server])
        finally:
            mcp_server.resume()
        with open_chat(address) as socket:
            assert ask(socket, "And in Europe?")[1] == {"answer": "europe: 950 euros"}


def test_a_conversation_goes_on_in_another_worker_and_after_a_restart(tmp_path):
    chat_id, turns = uuid.uuid4(), []
    with web_chat(tmp_path, workers=2) as (address, _):
        workers = re.findall(r"Started server process \[(\d+)\]", (tmp_path / "log").read_text())
        for other, region in zip(map(psutil.Process, map(int, workers)), ["Asia", "Europe"], strict=True):
            other.suspend()  # so that it cannot be the one to accept
            try:
                socket = open_chat(address, chat_id=chat_id)
            finally:
                other.resume()
            with socket:
                turns.append(ask(socket, f"And in {region}?"))
    with web_chat(tmp_path, workers=2) as (address, _), open_chat(address, chat_id=chat_id) as socket:
        turns.append(ask(socket, "And in the Americas?"))
    answers = ["asia: 1,500 euros", "europe: 950 euros", "americas: 1,800 euros"]
    assert [message for _, message in turns] == [{"answer": answer} for answer in answers]
    assert ["Looking up" in printed for printed, _ in turns] == [True, False, False]
    history = json.loads((tmp_path / f"chats/{chat_id}/history.json").read_text())
    assert [message["answer"] for message in history["messages"] if "answer" in message] == answers
