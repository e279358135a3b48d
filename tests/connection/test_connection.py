"""A session outlives its connections."""

import os
import sys
import time

import psutil
import pytest

from sandbox_rlm.connection.transport import Silence
from tests.backends.kernels import supervisor_of
from tests.support import error_of, eventually, run_python, terminal

MiB = 2**20


def test_a_step_goes_on_through_drops_with_its_output_and_tool_calls_once_each(cloud, provider, caplog):
    calls, live = [], []
    box = cloud({"drop": lambda n: calls.append(n) or provider.drop_streams()}, on_output=live.append)
    box("x = 1")
    provider.drop_streams()
    expected = "".join(f"{n}{'é' * 40_000}\n" for n in range(3))
    assert box("for n in range(3): print(n, 'é' * 40_000, sep=''); drop(n)") + "\n" == expected
    eventually(lambda: "".join(live) == expected)
    assert calls == [0, 1, 2] and box("x") == 1 and "Lost the connection" in caplog.text


def test_a_request_that_is_refused_or_cut_goes_unnoticed(cloud, provider):
    calls = []
    box = cloud({"tool": calls.append})
    box("runs = 0")
    faults = [("send", 429, False), ("send", 503, True), ("send", None, True), ("output", None, False)]
    for count, (op, status, after_effect) in enumerate(faults, 1):
        provider.fail(op, status, after_effect=after_effect)
        provider.fail("run", status, after_effect=after_effect)
        assert box("runs += 1; tool(runs); runs, 'é' * 200_000") == (count, "é" * 200_000)
    assert calls == [1, 2, 3, 4]


def test_a_silent_connection_is_replaced(cloud, provider, quick_heartbeats):
    box = cloud({"silence": provider.silence_streams})
    assert box("silence(); 1") == 1


@pytest.mark.once
def test_a_quiet_step_that_holds_the_gil_is_not_taken_for_silence(cloud, provider, monkeypatch):
    monkeypatch.setattr("sandbox_rlm.connection.transport.HEARTBEAT_SECONDS", 0.7)
    assert cloud()("import ctypes; ctypes.PyDLL(None).sleep(4)") == 0
    assert [request["op"] for request in provider.requests()].count("run") == 1


@pytest.mark.once
def test_a_step_that_ends_in_time_during_an_outage_is_not_overdue(cloud, provider):
    def outage():
        provider.fail("run", "ok", delay=1.5)
        provider.drop_streams()

    box = cloud({"outage": outage}, on_timeout="kill")
    box.start()
    box.execution_timeout = 1
    assert box("outage(); 1") == 1


@pytest.mark.once
def test_it_keeps_trying_for_start_timeout_and_says_so(cloud, provider, caplog):
    box = cloud(start_timeout=4)
    box("1")
    provider.fail("run", 503, times=None)
    provider.drop_streams()
    with terminal(f"Lost the connection.*Gave up after.*start_timeout.*{box.sandbox_id}"):
        box("1")
    assert "s to reconnect to the" in caplog.text and provider.sandboxes() == []


@pytest.mark.once
def test_the_guest_keeps_only_so_much_for_a_host_that_is_not_listening(cloud, provider):
    box = cloud({"silence": provider.silence_streams}, on_output=len)
    relay = psutil.Process(box("import os, threading, time; os.getppid()"))
    before = relay.memory_info().rss

    def outage():
        provider.fail("run", "ok", delay=1)
        provider.drop_streams()

    box.tools["outage"] = outage
    assert "truncated" in box("threading.Thread(target=outage).start()\nfor _ in range(300): print('x' * 10**6)")
    assert relay.memory_info().rss - before < 20 * MiB


def test_a_relay_that_is_killed_costs_no_more_than_a_worker(cloud):
    box = cloud({"double": lambda n: 2 * n})
    box("import os, time; x = [1]")
    assert "process that watches it" in error_of(box, "x.append(2); os.kill(os.getppid(), 9); time.sleep(60)")
    assert box("double(x)") == [1, 1]


def test_a_suspended_host_finds_its_step_finished(backend_name, standins):
    """On Superserve the sleep also outlasts the pings, which kills the command."""
    standins["superserve"].set(ping_interval=0.5)
    script = """
        import os, subprocess, sys, sandbox_rlm
        def suspend():
            subprocess.Popen(f'sleep 0.1; kill -STOP {os.getpid()}; sleep 2.5; kill -CONT {os.getpid()}', shell=True)
        box = sandbox_rlm.SandboxInterpreter({'suspend': suspend}, backend=sys.argv[1], on_timeout='kill')
        box('import time')
        box.execution_timeout = 2
        print(box('suspend(); time.sleep(0.5); 42'), box('43'))
    """
    assert run_python(script, backend_name) == "42 43\n"


@pytest.mark.once
def test_a_late_answers_pieces_are_removed(make):
    def late():
        box.interrupt()
        eventually(lambda: stopped)
        return os.urandom(2 * MiB)

    stopped, count = [], "len([name for name in os.listdir(inbox) if len(name.partition('.')[0]) == 32])"
    box = make({"late": late})
    box("import gc, os; inbox = next(x.directory for x in gc.get_objects() if type(x).__name__ == 'Inbox')")
    stopped.append(error_of(box, "late()"))
    time.sleep(0.5)  # for it to arrive
    eventually(lambda: box(count) == 0)


def test_a_full_disk_fails_the_step_and_not_the_session(cloud, provider):
    box = cloud({"give": lambda: os.urandom(2 * MiB)})
    box("x = 1")
    provider.set(disk_mb=1)
    assert "disk is full" in error_of(box, "give()")
    assert "disk is full" in error_of(box, "x = 2", {"data": os.urandom(2 * MiB)})
    with pytest.raises(OSError, match="disk is full"):
        box.write_file("a", os.urandom(2 * MiB))
    assert box("x, len(data)", {"data": os.urandom(MiB // 4)}) == (1, MiB // 4)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a system-call filter")
def test_model_code_cannot_kill_a_local_relay_and_anyone_else_ends_the_session_with_the_cause(interpreters):
    box = interpreters(backend="local")
    box("import os; x = 1")
    assert "SIGKILL" in error_of(box, "os.system(f'kill -9 {os.getppid()} {os.getpid()}')")
    assert box("x") == 1
    supervisor_of(box.sandbox_id).children(recursive=True)[-2].kill()
    with terminal("first process ended.*SIGKILL"):
        box("import time; time.sleep(60)")


@pytest.mark.parametrize(("can_reattach", "limit"), [(True, 5), (False, 15)])
def test_silence_in_either_direction_loses_a_connection(can_reattach, limit):
    def heartbeats_until_lost(hears, acknowledged, has_backlog):
        silence = Silence(can_reattach)
        for count in range(1, 100):
            if hears:
                silence.heard()
            if silence.is_too_long(acknowledged(count), has_backlog):
                return count
        return None

    assert heartbeats_until_lost(False, lambda count: 0, False) == limit
    assert heartbeats_until_lost(True, lambda count: 7, True) == limit + 1
    assert heartbeats_until_lost(True, lambda count: count, True) is None
    assert heartbeats_until_lost(True, lambda count: 7, False) is None
