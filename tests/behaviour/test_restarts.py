"""A worker that dies is replaced, and the call goes on."""

import contextlib
import os
import re
import threading
import time

import pytest
from dspy import CodeExecutionError

from sandbox_rlm.backends import LocalBackend
from tests.support import error_of, eventually, terminal

DEATHS = {
    "os._exit(7)": "exit status 7",
    "import ctypes; ctypes.string_at(0)": "SIGSEGV",
    "os.kill(os.getpid(), 9)": "SIGKILL.*memory",
    "os.closerange(3, 100)\nwhile True: tool(1)": "died",
    "os.system(f'kill {os.getppid()} {os.getpid()}')": "SIGTERM",
    "import time\nif os.fork() == 0: time.sleep(1000)\nos._exit(3)": "exit status 3",
}
STATE = """
import os, collections as c, datetime, xml.etree.ElementTree
from random import randint
from os.path import *
os.mkdir('job'); os.chdir('job')
open('helper.py', 'w').write('value = 5')
import sys; sys.path.insert(0, os.getcwd())
import helper
rows = [{'on': datetime.date(2026, 1, 2)}]; alias = rows[0]
counts, groups = c.Counter('aab'), c.defaultdict(list, a=[1])
__mine = _raw_text = 1
def function(): pass
cursor, mixed = iter(open('helper.py')), [1, function]
"""


def crash(box, variables=None):
    return error_of(box, "import os; os._exit(1)", variables)


def exists(box, path):
    with contextlib.suppress(FileNotFoundError):
        return box.read_file(path) is not None


@pytest.mark.once
def test_each_kind_of_death_is_reported_with_its_output_and_cause(make):
    box = make({"tool": str})
    box("import os; finished = []")
    for death, cause in DEATHS.items():
        message = error_of(box, f"finished.append('never'); print('last words')\n{death}")
        assert re.search(f"(?s)^last words\n.*{cause}", message) and "died during this step" in message
        assert "never" not in box("finished.append(tool(1)); finished")
    assert box("finished") == ["1"] * len(DEATHS)


def test_files_inputs_tools_imports_and_plain_variables_are_there_again(make):
    box = make({"double": lambda n: 2 * n}, files={"given": b"file"})
    box(STATE, {"earlier": [1]})
    assert crash(box, {"text": "x" * 100_000}).endswith("Lost, so make them again: function, cursor, mixed.")
    assert box("double(len(text)), open('../given').read(), helper.value") == (200_000, "file", 5)
    assert box("alias is rows[0], rows[0]['on'].year, counts.most_common(1), groups['new']") == (
        True,
        2026,
        [("a", 2)],
        [],
    )
    assert box("randint(1, 1), basename('a/b'), xml.etree.ElementTree.XML('<a/>').tag") == (1, "b", "a")
    assert "Lost" not in crash(box)
    assert box("alias is rows[0], randint(2, 2), earlier, __mine, _raw_text") == (True, 2, [1], 1, 1)


def test_variables_are_as_of_the_last_finished_step_however_it_changed_them(interpreters):
    box = interpreters()
    box("import threading; n, text, gone, rows = 0, 'a', 1, []\ndef add(): rows.append(n)")
    for code, expected in [
        ("n += 1; text += 'b'; del gone", (1, "ab", False, [])),
        ("rows.append(0); 1 / 0", (1, "ab", False, [0])),
        ("globals()['ro' + 'ws'].append(1)", (1, "ab", False, [0, 1])),
        ("gone = text = [n]", (1, [1], True, [0, 1])),
    ]:
        with contextlib.suppress(CodeExecutionError):
            box(code)
        crash(box)
        assert box("n, text, 'gone' in globals(), rows") == expected
    box("def add(): rows.append(n)")
    box("add()")
    crash(box)
    assert box("rows, gone is text") == ([0, 1, 1], True)


def test_steps_that_only_look_leave_the_saved_variables_current(interpreters):
    box, inputs = interpreters(), {"given": "text"}
    for code in ("first = given[:2]", "len(given)", "second = first * 2", "print(first, given)", "1 / 0"):
        with contextlib.suppress(CodeExecutionError):
            box(code, inputs)
    for _ in range(2):
        assert crash(box, inputs).endswith("as they were after the last finished step.")
        assert box("first, second", inputs) == ("te", "tete")
        box("len(given)", inputs)


@pytest.mark.parametrize("name", ["ALRM", "USR1"])
def test_a_signal_is_heard_during_steps_and_costs_no_worker_between_them(interpreters, name):
    box = interpreters()
    box(f"import os, signal\ndef ring(*_): raise TimeoutError('rang')\n_ = signal.signal(signal.SIG{name}, ring)")
    pid = box("os.getpid()")
    box(f"os.system('(until [ -e go ]; do sleep 0.02; done; sleep 0.1; kill -{name} {pid}; touch sent) &')")
    box.write_file("go", "")
    eventually(lambda: exists(box, "sent"))
    assert "TimeoutError: rang" in error_of(box, f"signal.raise_signal(signal.SIG{name})")
    assert box("os.getpid()") == pid


def test_past_the_budget_the_smallest_variables_are_kept_and_the_rest_named(interpreters):
    box = interpreters()
    box("huge, large, medium, small = 'x' * 2**27, [b'y' * 40_000_000], b'z' * 30_000_000, [1]")
    box("n = 1")
    assert crash(box).endswith("make them again: huge, large.")
    assert box("len(medium), small, n") == (30_000_000, [1], 1)


def test_frames_and_arrays_are_kept(interpreters):
    box = interpreters()
    box(
        "import pandas as pd\nframe = pd.DataFrame({'a': ['x', None], 'b': [0.5, 2]})\n"
        "array = frame.b.to_numpy(copy=True)"
    )
    assert "Lost" not in crash(box)
    assert box("array[0] = 1; frame.a[0], frame.b.sum(), array") == ("x", 2.5, [1.0, 2.0])


def test_an_import_that_kills_the_new_worker_costs_only_the_imports(interpreters):
    box = interpreters(files={"job/once.py": b"import os\nos.path.exists('ran') and os._exit(9)\nopen('ran', 'w')"})
    box("import os, sys; os.chdir('job'); sys.path.append(os.getcwd()); import once; paid_for = 42; del os, sys")
    assert crash(box).endswith("make them again: once.")
    assert box("paid_for, open('ran').read()") == (42, "")


def test_what_a_thread_changed_between_steps_is_saved_by_the_next(interpreters):
    box = interpreters()
    box(
        "import os, threading\nresults = []\nos.mkfifo('go')\n"
        "threading.Thread(target=lambda: results.append(open('go').read()) or open('done', 'w')).start()\n"
        "os.system('(sleep 0.1; echo paid > go) &')"
    )
    eventually(lambda: exists(box, "done"))
    box("n = 1")
    crash(box)
    assert box("results") == ["paid\n"]


def test_a_worker_starts_although_the_working_directory_was_deleted(interpreters):
    box = interpreters()
    box("import os, shutil; home = os.getcwd(); shutil.rmtree(home)")
    crash(box)
    assert box("os.getcwd() == home")


def test_what_is_back_at_its_first_value_is_named(interpreters):
    box = interpreters(setup="def rate(): return 1")
    box("def rate(): return 2\ngiven += 1", {"given": 1})
    assert crash(box).endswith("Back at their first values: rate, given.")


def test_a_restore_that_did_not_finish_spoils_nothing(interpreters):
    box = interpreters()
    inputs = {"text": os.urandom(100_000)}
    box("paid_for = 42", inputs)
    # The restore is refused at first, as the input has to be sent again.
    code = "import gc, os\ninbox = next(o for o in gc.get_objects() if type(o).__name__ == 'Inbox')\n"
    code += "inbox.discard([name for name in os.listdir(inbox.directory) if 'checkpoint' not in name]); os._exit(1)"
    assert "as they were after the last finished step" in error_of(box, code, inputs)
    assert box("paid_for") == 42


@pytest.mark.once
def test_a_file_arrives_although_the_worker_dies_before_it_can_say_so(box):
    box("import gc, os; link = next(o for o in gc.get_objects() if type(o).__name__ == 'Link'); send = link.send")
    box("link.send = lambda message, *rest: os._exit(1) if os.path.exists('sent.txt') else send(message, *rest)")
    box.write_file("sent.txt", "whole")
    assert "died before this step" in error_of(box, "pass")
    assert box.read_file("sent.txt") == b"whole"


def test_saving_does_not_kill_the_worker_or_hold_up_the_result(interpreters):
    box = interpreters(execution_timeout=10)
    box("import sys; sys.setrecursionlimit(10**6); chain = None\nfor n in range(10**5): chain = n, chain")
    assert box("sys.getrecursionlimit()") == 10**6
    assert crash(box).endswith("make them again: chain.")
    # This value's save ends only once the host has had the step's result, and has answered with a file.
    box(
        "import collections, os, time\n"
        "def wait(_):\n    while not os.path.exists('heard'): time.sleep(0.01)\n    return list, ()\n"
        "Slow = type('Slow', (), {'__module__': 'collections', '__reduce__': wait})\n"
        "large = ['x' * 3_000_000, 'y' * 100_000, Slow()]"
    )
    box.write_file("heard", b"")


def test_a_variable_that_was_too_large_while_memory_was_short_is_saved_later(interpreters):
    box = interpreters(backend=LocalBackend(memory_mb=300))
    box("paid_for = [b'x' * 8_000_000]; hoard = bytes(200_000_000)")
    box("hoard = None; len(paid_for)")
    assert "Lost" not in crash(box)


@pytest.mark.once
def test_a_death_between_steps_is_reported_by_the_next_before_it_runs_anything(make):
    ran = []
    box = make({"run": lambda: ran.append(1)})
    box("import os, sys; x = 1")
    box("sys.addaudithook(lambda _, args: 'fatal' in str(args[:1]) and (print('dying'), os._exit(5)))")
    with pytest.raises(FileNotFoundError):
        box.read_file("fatal")  # the next worker is asked again, and answers
    message = error_of(box, "run(); x = 2")
    assert message.startswith("dying\n") and "before this step (exit status 5)" in message
    assert (ran, box("x")) == ([], 1)


@pytest.mark.once
def test_a_dead_workers_tool_call_is_not_answered_to_the_next(make):
    release = threading.Event()
    box = make({"slow": lambda: release.wait() and "stale", "quick": lambda: release.set() or time.sleep(0.1) or "new"})
    error_of(box, "import os, threading\nthreading.Timer(0.1, os._exit, [1]).start(); slow()")
    assert box("quick()") == "new"


@pytest.mark.once
def test_three_workers_in_a_row_that_finish_no_step_end_the_session(box):
    box("x = 1")
    for _ in range(3):
        crash(box)
    with terminal("3 workers in a row died.*exit status 1") as raised:
        box("import os; os._exit(1)")
    assert box.sandbox_id in str(raised.value) and box.session_id in str(raised.value)


def test_deep_recursion_through_compiled_code_is_survived(interpreters):
    box = interpreters()
    box("import functools, sys; x = 1")
    code = "sys.setrecursionlimit(10**7)\n@functools.lru_cache(None)\ndef f(n): return n and f(n - 1)\nf(10**6)"
    assert re.search("SIGSEGV.*recursion|RecursionError", error_of(box, code))
    assert box("x") == 1
