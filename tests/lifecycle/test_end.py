"""Losing a sandbox, and getting rid of one."""

import gc
import threading
import weakref

import psutil
import pytest

from sandbox_rlm import SandboxInterpreter
from tests.support import eventually, run_python, run_rlm, soon, terminal


@pytest.mark.once
def test_the_deadline_holds_against_a_silent_stream(cloud, provider):
    box = cloud(execution_timeout=0.5, on_timeout="kill")
    box("1")
    provider.silence_streams()
    with terminal("timed out"):
        box("1")


@pytest.mark.once
def test_garbage_collection_deletes_the_sandbox(provider):
    box = SandboxInterpreter({"tool": len}, backend=provider.name)
    box.tools["leads_back"] = box.on_output = box.__eq__
    assert box("tool('a')") == 1 and len(provider.sandboxes()) == 1
    del box
    gc.collect()
    eventually(lambda: not provider.sandboxes())


@pytest.mark.parametrize("ending", ["pass", "import atexit; atexit.register(box.shutdown)", "step_in_the_background()"])
def test_exit_deletes_the_sandbox(provider, ending):
    assert any("://localhost" in value for value in provider.env.values())  # so a host name must be resolved
    script = f"""
        import sys, threading, time, sandbox_rlm
        box = sandbox_rlm.SandboxInterpreter(backend=sys.argv[1])
        print(box('1'))
        def step_in_the_background():
            threading.Thread(target=box, args=['while True: pass'], daemon=True).start()
        time.sleep(6 * (sys.argv[1:] == ['superserve', 'pass']))  # until the SDK's idle connection has closed
        {ending}
    """
    assert run_python(script, provider.name, ending) == "1\n"
    assert provider.sandboxes() == []


@pytest.mark.once
def test_a_forked_child_leaves_its_parents_sandbox_alone(backend_name):
    script = """
        import gc, os, sys, sandbox_rlm
        box = sandbox_rlm.SandboxInterpreter(backend=sys.argv[1])
        box('x = 1')
        if os.fork() == 0:
            try: box('x = 2')
            except RuntimeError as error: print('forked' in str(error))
            box.shutdown()
            del box
            gc.collect()
            sys.exit()
        os.wait()
        print(box('x'))
    """
    assert run_python(script, backend_name) == "True\n1\n"


def test_shutdown_can_come_from_many_threads_and_from_a_tool(make):
    box = make({"stop": lambda: box.shutdown()})
    with terminal("shut down"):
        box("stop()")
    box = make()
    box.start()
    threads = [soon(box.shutdown, 0) for _ in range(8)]
    for thread in threads:
        thread.join()
    assert "ended" in repr(box)


def test_a_failed_delete_is_retried(cloud, provider):
    box = cloud()
    box.start()
    provider.fail("delete", 500, times=3)
    box.shutdown()
    assert provider.sandboxes() == []


@pytest.mark.once
def test_a_delete_that_keeps_failing_is_logged_and_hides_nothing(provider, caplog, monkeypatch):
    monkeypatch.setattr("sandbox_rlm.lifecycle.manager._DELETE_SECONDS", 0.5)
    provider.fail("delete", 500, times=None)
    factory = SandboxInterpreter.factory(backend=provider.name)
    assert run_rlm("n -> answer: int", factory, "SUBMIT(n)", n=1).answer == 1
    with terminal("timed out"):
        SandboxInterpreter(backend=provider.name, execution_timeout=0.1, on_timeout="kill")("while True: pass")
    eventually(lambda: caplog.text.count("Could not delete") == 2)
    for sandbox in provider.sandboxes():
        assert f"sandbox_id={sandbox['id']}, session_id={sandbox['metadata']['dspy_session']}" in caplog.text
    provider.reset()


def test_sessions_leave_no_threads_or_descriptors(backend):
    def session():
        with SandboxInterpreter({"tool": len}, backend=backend, on_output=len) as box:
            assert box("print(1); tool(text)", {"text": "x" * 100_000}) == 100_000

    def usage():
        gc.collect()
        return threading.active_count(), psutil.Process().num_fds()

    session()
    threads, descriptors = usage()
    for _ in range(8):
        session()
    # E2B's SDK keeps a few connections for the whole process.
    eventually(lambda: usage()[0] <= threads and usage()[1] <= descriptors + 3 * (backend == "e2b"))


def test_an_interpreter_that_failed_is_freed():
    box = SandboxInterpreter(execution_timeout=0.1, on_timeout="kill")
    with terminal("timed out"):
        box("while True: pass")
    reference = weakref.ref(box)
    del box
    eventually(lambda: gc.collect() is not None and reference() is None)


@pytest.mark.once
def test_threads_start_no_sandboxes_during_exit(provider):
    provider.fail("delete", "ok", delay=2)
    script = """
        import contextlib, sys, threading, time, sandbox_rlm
        stepped = threading.Semaphore(0)
        def work():
            while True:
                with contextlib.suppress(RuntimeError), sandbox_rlm.SandboxInterpreter(backend=sys.argv[1]) as box:
                    stepped.release()
                    box('import time; time.sleep(60)')
                time.sleep(0.05)
        for _ in range(4): threading.Thread(target=work, daemon=True).start()
        for _ in range(4): stepped.acquire()
    """
    run_python(script, provider.name)
    assert provider.sandboxes() == [] and provider.stats()["created"] == 4


@pytest.mark.once
def test_a_multiprocessing_child_deletes_its_own_sandbox(provider):
    script = """
        import multiprocessing, sys, sandbox_rlm
        box = None
        def work():
            global box
            box = sandbox_rlm.SandboxInterpreter(backend=sys.argv[1])
            print(box('1'), flush=True)
        child = multiprocessing.get_context('fork').Process(target=work)
        child.start()
        child.join()
    """
    assert run_python(script, provider.name) == "1\n"
    assert provider.sandboxes() == []


def test_ctrl_c_at_any_line_leaves_host_and_guest_in_step():
    """Raises KeyboardInterrupt at each line of ours in turn, but `with` lines, which are also traced on the way out."""
    script = """
        import itertools, linecache, sys, sandbox_rlm
        box = sandbox_rlm.SandboxInterpreter()
        box.start()
        for target in itertools.count():
            lines = itertools.count()
            def trace(frame, event, _):
                if '/sandbox_rlm/' not in frame.f_code.co_filename: return None
                text = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
                spared = text.strip().startswith('with ')
                if event == 'line' and not spared and next(lines) == target: raise KeyboardInterrupt
                return trace
            assert box('x', {'x': 'old'}) == 'old'
            sys.settrace(trace)
            try: box('x', {'x': 'new'})
            except KeyboardInterrupt: pass
            else: break
            finally: sys.settrace(None)
            expected = ['old', 'new'][target % 2]
            assert box('x', {'x': expected}) == expected
        print(target)
    """
    assert int(run_python(script)) > 100
