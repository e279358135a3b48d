"""Deadlines, interrupts and the worker's death."""

import signal
import threading

import pytest

from tests.support import error_of, soon, terminal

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
def test_the_deadline_deletes_the_sandbox(make, stuck, name):
    box = make({"stuck": stuck}, execution_timeout=0.5)
    with terminal(r"execution_timeout \(0.5 s\)") as raised:
        box((STOPPABLE | UNSTOPPABLE)[name])
    assert box.sandbox_id in str(raised.value) and box.session_id in str(raised.value)
    with terminal("has ended"):
        box("1")


@pytest.mark.parametrize("code", STOPPABLE.values(), ids=STOPPABLE)
def test_the_deadline_can_stop_the_step_and_keep_the_state(make, stuck, code):
    box = make({"stuck": stuck}, execution_timeout=1, on_timeout="interrupt")
    message = error_of(box, f"x = 1; print('so far')\n{code}\nx = 2")
    assert message.startswith("so far\n") and code in message and '"<step 1>", line 2' in message
    assert "execution_timeout (1 s)" in message
    box.execution_timeout = 60
    assert box("import asyncio; await asyncio.sleep(0); x") == 1


@pytest.mark.parametrize("code", UNSTOPPABLE.values(), ids=UNSTOPPABLE)
def test_a_step_that_will_not_stop_is_killed(make, code):
    with terminal("did not stop"):
        make(execution_timeout=0.3, on_timeout="interrupt")(code)


def test_a_step_that_swallows_the_interrupt_does_not_pass_for_finished(make):
    box = make(execution_timeout=1, on_timeout="interrupt")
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
def test_ctrl_c_or_another_signals_exception_stops_the_step_and_keeps_its_work(make, tmp_path, raised):
    def handler(*_):
        raise raised

    main = threading.main_thread().ident
    box = make({"press": lambda: signal.pthread_kill(main, signal.SIGINT)}, output_dir=tmp_path)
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


@pytest.mark.parametrize(
    ("death", "report"),
    [
        ("os._exit(7)", "exit status 7"),
        ("import ctypes; ctypes.string_at(0)", "SIGSEGV"),
        ("os.kill(os.getpid(), 9)", "SIGKILL.*memory"),
        ("import time\nif os.fork() == 0: time.sleep(1000)\nos._exit(3)", "exit status 3"),
    ],
)
def test_the_workers_death_is_reported_with_its_last_output(make, death, report):
    with terminal(f"(?s){report}.*last words"):
        make(execution_timeout=None)(f"import os; print('last words')\n{death}")
