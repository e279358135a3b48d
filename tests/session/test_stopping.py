"""Deadlines and interrupts."""

import signal
import sys
import threading

import pytest
from dspy.utils.callback import BaseCallback

from tests.support import error_of, eventually, soon, terminal

STOPPABLE = {
    "python loop": "while True: pass",
    "regex in C": "import re; re.match('(a*)*b', 'a' * 80)",
    "endless print": "while True: print('x' * 1000)",
    "sleep": "import time; time.sleep(1000)",
    "stuck tool": "stuck()",
    "subprocess": "import subprocess; subprocess.run(['sleep', '1000'])",
    "await": "import asyncio; await asyncio.sleep(1000)",
}
UNSTOPPABLE = {
    "loop in C": "sum(range(10**15))",
    "swallowed": "import time\nwhile True:\n    try: time.sleep(1000)\n    except BaseException: pass",
}


@pytest.fixture
def stuck():
    release = threading.Event()
    yield lambda: release.wait() and "late"
    release.set()


@pytest.mark.parametrize("name", ["python loop", "loop in C", "endless print", "stuck tool"])
@pytest.mark.once
def test_the_deadline_can_delete_the_sandbox(make, stuck, name):
    box = make({"stuck": stuck}, execution_timeout=0.2, on_timeout="kill")
    with terminal(r"execution_timeout \(0.2 s\)") as raised:
        box((STOPPABLE | UNSTOPPABLE)[name])
    assert box.sandbox_id in str(raised.value) and box.session_id in str(raised.value)
    with terminal("has ended"):
        box("1")


@pytest.mark.parametrize("code", STOPPABLE.values(), ids=STOPPABLE)
@pytest.mark.once
def test_the_deadline_stops_the_step_and_keeps_the_state(make, stuck, code):
    box = make({"stuck": stuck})
    box("import asyncio, re, subprocess")
    box.execution_timeout = 0.5
    message = error_of(box, f"x = 1; print('so far')\n{code}\nx = 2")
    assert message.startswith("so far\n") and code in message and '"<step 2>", line 2' in message
    assert "execution_timeout (0.5 s)" in message
    box.execution_timeout = 60
    assert box("import asyncio; await asyncio.sleep(0); x") == 1


@pytest.mark.parametrize("code", UNSTOPPABLE.values(), ids=UNSTOPPABLE)
@pytest.mark.once
def test_a_step_that_will_not_stop_costs_only_its_worker(make, code, monkeypatch):
    monkeypatch.setattr("sandbox_rlm.session.repl._GRACE_SECONDS", 1)
    box = make()
    box("x = 1")
    box.execution_timeout = 0.2
    message = error_of(box, f"x = 2; print('so far')\n{code}")
    assert message.startswith("so far\nThe step timed out") and "did not stop" in message
    box.execution_timeout = 60
    assert box("x") == 1


@pytest.mark.once
def test_a_step_that_swallows_the_interrupt_does_not_pass_for_finished(make):
    box = make(execution_timeout=0.5)
    assert "timed out" in error_of(box, "import time\ntry: time.sleep(99)\nexcept KeyboardInterrupt: pass\n'partial'")


def test_interrupt_works_from_another_thread_and_a_late_answer_is_dropped(make):
    release = threading.Event()

    def slow():
        box.interrupt()
        release.wait()
        return "late"

    box = make({"slow": slow, "quick": lambda: release.set() or "on time"})
    box.interrupt()  # with no step running, it does nothing
    assert "interrupted" in error_of(box, "x = 1; x = slow()")
    assert box("quick(), quick(), x") == ("on time", "on time", 1)


@pytest.mark.parametrize("raised", [KeyboardInterrupt, TimeoutError])
@pytest.mark.once
def test_ctrl_c_or_another_signals_exception_stops_the_step_and_keeps_its_work(make, tmp_path, raised):
    def handler(*_):
        raise raised

    def press():
        if sys.platform == "win32":  # where Ctrl-C comes on a thread of its own
            signal.raise_signal(signal.SIGINT)
        else:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    box = make({"press": press}, output_dir=tmp_path)
    previous = signal.signal(signal.SIGINT, handler)
    try:
        with pytest.raises(raised):
            box("x = 1; open('outputs/work', 'w').close(); press()\nwhile True: pass")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert len(list(tmp_path.glob("*/work"))) == 1
    assert box("x") == 1


def test_shutdown_from_another_thread_ends_a_running_step(make):
    box = make({"later": lambda: soon(box.shutdown) and None}, execution_timeout=None)
    with terminal("shut down"):
        box("later()\nwhile True: pass")


@pytest.mark.once
def test_an_interrupt_during_the_start_keeps_the_step_from_running(make):
    class InterruptEarly(BaseCallback):
        def on_interpreter_startup_start(self, **details):
            box.interrupt()

    box = make(callbacks=[InterruptEarly()])
    assert "did not run" in error_of(box, "ran = True; SUBMIT(1)")
    assert box("'ran' in globals()") is False


@pytest.mark.once
def test_an_interrupt_that_comes_after_the_code_has_finished_keeps_its_value(make):
    # The worker is held up between the end of the code and its report, where the interrupt finds it.
    hold_up = """
import sys, time
class Slow:
    def flush(self): too_late(); time.sleep(0.3)
sys.stdout = Slow()
42
"""
    box = make({"too_late": lambda: box.interrupt()})
    assert box(hold_up) == 42


@pytest.mark.once
def test_only_the_running_steps_own_threads_and_tasks_can_submit(box):
    box("import asyncio, threading\ngo = threading.Event()")
    box(
        "def stale(): go.wait(); threading.Timer(0, lambda: SUBMIT('stale')).start()\nthreading.Timer(0, stale).start()"
    )
    assert box("import time; go.set(); time.sleep(0.2); SUBMIT('mine')").output == {"output": "mine"}
    box("async def later(): await gate.wait(); SUBMIT('stale')")
    box("gate = asyncio.Event(); task = asyncio.create_task(later()); await asyncio.sleep(0)")
    assert "earlier one" in error_of(box, "gate.set(); await task")


@pytest.mark.once
def test_a_replaced_on_output_gets_the_next_steps_text_and_the_old_one_does_not(make):
    old, new, release = [], [], threading.Event()
    box = make(on_output=lambda text: old.append(text) or release.wait())
    box("print('first')")
    box.on_output = new.append
    box("print('second')")
    release.set()
    eventually(lambda: "".join(new) == "second\n")
    assert "".join(old) == "first\n"
