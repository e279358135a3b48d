"""A Windows host. No test here needs a sandbox or a fixture of ours, so the file runs on Windows as it is."""

import asyncio
import os
import signal
import subprocess
import sys
import time

import pytest

from sandbox_rlm import Directory, SandboxInterpreter
from sandbox_rlm.lifecycle.loop import LoopThread, Pending
from sandbox_rlm.transfer import mirror
from sandbox_rlm.transfer.sources import select
from tests.support import run_python, soon, terminal

on_windows = pytest.mark.skipif(sys.platform != "win32", reason="this is not Windows")


def test_the_host_imports_no_module_that_windows_lacks():
    run_python("""
        import sys, anyio, dspy, platformdirs, subprocess, tarfile
        sys.modules |= dict.fromkeys(["fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"])
        import sandbox_rlm.cli.doctor
        from sandbox_rlm.backends import DockerBackend, KubernetesBackend, LocalBackend
    """)


def test_names_that_windows_would_change_or_take_for_a_device_are_refused(monkeypatch):
    monkeypatch.setattr(mirror, "_IS_WINDOWS", True)
    devices = ["nul", "CON.txt", "aux .tar.gz", "com1/a", "a/LPT¹", "conout$"]
    changed = ["a.", "a ", "a./b", ".. /a", "...", "..\\a", "C:a", "a:stream", "12:30.png", "a?", "*", '"a"', "a\n"]
    assert [name for name in devices + changed if mirror.is_safe(name)] == []
    assert all(map(mirror.is_safe, ["console.log", "a.nul", "com10", ".hidden", " a b/é's $(x).csv"]))


@on_windows
def test_the_local_backend_refuses_and_points_to_containers():
    with terminal('this is Windows.*backend="docker"'):
        SandboxInterpreter(backend="local").start()


@on_windows
def test_ctrl_c_ends_a_wait():
    began = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        soon(lambda: signal.raise_signal(signal.SIGINT))
        Pending().sleep(60)
    assert time.monotonic() - began < 50


@on_windows
def test_a_sessions_loop_can_start_a_program_under_jupyters_policy():
    async def run():
        process = await asyncio.create_subprocess_exec(sys.executable, "-c", "raise SystemExit(7)")
        outcome.finish(await process.wait())

    outcome, policy = Pending(), asyncio.get_event_loop_policy()
    asyncio.set_event_loop_policy(asyncio.WindowsSelectorEventLoopPolicy())
    try:
        LoopThread(run, lambda: asyncio.sleep(0), outcome.finish).start()
        outcome.sleep(60)
    finally:
        asyncio.set_event_loop_policy(policy)
    assert outcome.result == 7


@on_windows
def test_a_junction_to_outside_a_directory_is_a_link(tmp_path):
    (tmp_path / "sent").mkdir()
    (tmp_path / "private").mkdir()
    subprocess.run(["cmd", "/c", "mklink", "/J", r"sent\way", "private"], cwd=tmp_path)
    if not os.path.exists(tmp_path / "sent/way"):
        pytest.skip("this disk has no junctions")
    with pytest.raises(ValueError, match="is a link to outside its directory"):
        list(select(Directory(tmp_path / "sent"), "sent"))
