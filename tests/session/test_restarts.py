"""A worker that dies is replaced, and the call goes on."""

import contextlib
import os
import re
import threading
import time

import psutil
import pytest
from dspy import CodeExecutionError

from sandbox_rlm.backends import LocalBackend
from tests.support import error_of, eventually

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
    assert box("array[0] = 1; frame.a[0], frame.b.sum(), array.tolist()") == ("x", 2.5, [1.0, 2.0])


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
def test_no_number_of_crashes_in_a_row_ends_the_session(box):
    box("x = 1")
    for _ in range(25):
        assert "as they were" in crash(box)
    assert box("x") == 1


def test_set_up_that_code_has_made_fatal_costs_only_what_it_defined(interpreters):
    box = interpreters(files={"helper.py": b""}, setup="import helper; del helper")
    box("paid_for = 42; _ = open('helper.py', 'w').write('import os; os._exit(3)')")
    box.output_fields = [{"name": "answer"}]
    assert "set-up code was not run" in crash(box)
    assert box("paid_for") == "42"


def test_a_session_outlasts_a_program_that_kills_every_worker(standins, interpreters):
    box = interpreters(backend="e2b", setup="import time; time.sleep(0.2)")
    relay = psutil.Process(box("import os; paid_for = 42; os.getppid()"))
    stop = threading.Event()

    def kill_them():
        while not stop.wait(0.005):
            for worker in relay.children():
                with contextlib.suppress(psutil.Error):
                    worker.kill()

    box._session._repl._set_worker_up = slowed(box._session._repl._set_worker_up)
    killer = threading.Thread(target=kill_them)
    killer.start()
    try:
        assert "keep dying" in error_of(box, "import time; time.sleep(60)")
    finally:
        stop.set()
        killer.join()
    assert "as they were" in error_of(box, "pass")
    assert box("paid_for") == 42


def slowed(function):
    return lambda *args: time.sleep(0.1) or function(*args)


@pytest.mark.parametrize(
    ("code", "named"),
    [
        ("m = np.zeros((2, 3)); row = m[0]", "row"),
        ("m = np.zeros((2, 3)); rows = {'first': m[0]}", "rows"),
        ("data = bytearray(8); view = np.frombuffer(data)", "view"),
        ("mapped = np.memmap('m.bin', mode='w+', shape=4)", "mapped"),
        ("from cfg import OPTIONS, LIMIT", "OPTIONS"),
        ("import cfg; options = cfg.OPTIONS", "options"),
    ],
)
def test_a_variable_that_no_longer_shares_its_data_is_named(interpreters, code, named):
    box = interpreters(files={"cfg.py": b"OPTIONS, LIMIT = {'a': 1}, 10**6"})
    box(f"import numpy as np; alone = np.arange(6).reshape(2, 3); twin = alone\n{code}")
    assert crash(box).endswith(f"that they came from: {named}.")
    box("n = 1")
    assert crash(box).endswith("as they were after the last finished step.")


@pytest.mark.parametrize("registration", ["pass", "sys.modules['cfg'] = loaded"])
def test_a_module_loaded_by_its_path_is_not_swapped_for_its_namesake(interpreters, registration):
    box = interpreters(files={"cfg.py": b"name = 'top'", "other/cfg.py": b"name = 'other'"})
    box(
        "import sys, importlib.util as u; loaded = u.module_from_spec(u.spec_from_file_location('cfg', 'other/cfg.py'))"
    )
    box(f"loaded.__spec__.loader.exec_module(loaded); {registration}")
    assert crash(box).endswith("make them again: loaded.")


def test_an_earlier_input_outlasts_a_syntax_error_and_a_crash(interpreters):
    box = interpreters()
    box("1", {"rows": [1]})
    with pytest.raises(SyntaxError):
        box("1 +")
    crash(box)
    assert box("rows") == [1]


def test_deep_recursion_through_compiled_code_is_survived(interpreters):
    box = interpreters()
    box("import functools, sys; x = 1")
    code = "sys.setrecursionlimit(10**7)\n@functools.lru_cache(None)\ndef f(n): return n and f(n - 1)\nf(10**6)"
    assert re.search("SIGSEGV.*recursion|RecursionError", error_of(box, code))
    assert box("x") == 1
