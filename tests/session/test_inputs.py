"""Every step gets its inputs as the host has them, from one copy in the guest, whatever else has gone wrong."""

import array
import os
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from sandbox_rlm import SandboxInterpreter
from sandbox_rlm.backends.local import LocalBackend
from sandbox_rlm.values import host
from tests.backends.kernels import starting
from tests.support import Scripted, error_of, run_rlm, terminal

ANSWER = [{"name": "answer"}]
ROWS = [{"id": n, "tags": [str(n)]} for n in range(100_000)]


def test_the_model_is_told_once_that_an_input_is_reset(interpreters):
    repl, inputs = interpreters(output_fields=ANSWER), {"rows": [[1], [2]], "text": "é", "more": {"a": ["é"]}}
    assert "reset" not in repl("first = rows[0]; len(rows), text.upper(), sorted(more)", inputs)
    for code, name in [("rows = rows[:1]", "rows"), ("text += '!'", "text"), ("more['a'][0] = 'è'", "more")]:
        assert f"`{name}` is an input, so it is reset" in repl(code, inputs)
        assert repl(code, inputs) is None
        assert repl("[rows, text, more]", inputs) == repr(list(inputs.values()))
    assert interpreters()("rows = []; print(1)", inputs) == "1"


def test_an_input_is_renewed_whatever_way_led_to_it(interpreters):
    box, inputs = interpreters(), {"rows": [[1], [2]]}
    box("first = rows[0]", inputs)
    box("rows[0].append(5)", inputs)
    assert "died" in error_of(box, "import os; os._exit(1)", inputs)
    assert box("first, rows", inputs) == ([1, 5], [[1], [2]])
    box("def spoil(last=rows[1]): last[0] = 2.0", inputs)
    box("spoil()", inputs)
    assert repr(box("rows", inputs)) == "[[1], [2]]"


@pytest.mark.parametrize(
    ("value", "alias", "change", "total"),
    [
        ([[0] * 3 for _ in range(3)], "v[:] = [[0] * 3] * 3", "v[0][0] = 1", "sum(map(sum, v))"),
        ({"a": ({"n": {}, "m": {}},)}, "d = v['a'][0]; d['n'] = d['m']", "v['a'][0]['m'][0] = 1", "str(v).count('1')"),
        ([np.zeros(1), np.zeros(1)], "v[1] = v[0][:]", "v[0][0] = 1", "int(sum(v)[0])"),
        (pd.DataFrame({"a": [[], []]}), "v['a'] = [[]] * 2", "v.a[0].append(1)", "len(v.a.sum())"),
    ],
    ids=["lists", "dicts", "arrays", "cells"],
)
def test_an_input_is_reset_when_its_parts_come_to_be_shared(interpreters, value, alias, change, total):
    repl, inputs = interpreters(output_fields=ANSWER), {"v": value}
    assert repl(total, inputs) == "0"
    assert "`v` is an input, so it is reset" in repl(alias, inputs)
    assert repl(f"{change}; {total}", inputs) == "1"


def test_to_look_at_an_array_or_a_table_does_not_change_it(interpreters):
    table = pd.DataFrame({"a": ["x", 1], "b": [1.5, 2]}).set_index(["a", "b"], drop=False)
    inputs = {"masked": np.ma.masked_less(np.arange(3, dtype="int8"), 1), "table": table, "labels": table.index}
    assert interpreters(output_fields=ANSWER)("len([repr(masked), repr(table), labels.values])", inputs) == "3"


def test_a_library_that_cannot_be_imported_is_refused_with_the_first_cause(monkeypatch):
    setup = """
import sys
class NoCppLibrary:
    def find_spec(name, path, target=None):
        if name == 'numpy._core._multiarray_umath':
            raise ImportError('libstdc++.so.6: cannot open shared object file')
sys.meta_path.insert(0, NoCppLibrary)
"""
    for value in (np.arange(2), pd.DataFrame({"a": [1]})):
        # A machine that really lacked the library would have no warm parent with numpy either.
        with starting(monkeypatch, "cold"), terminal(r"numpy could not be imported: libstdc\+\+\.so\.6"):
            run_rlm("data -> answer", SandboxInterpreter.factory(backend="local", setup=setup), "1", data=value)


def test_a_change_by_another_thread_during_the_first_send_is_seen(interpreters, monkeypatch):
    box, rows, write_json = interpreters(), [1, 2], host.write_json

    def write_and_be_overtaken(packed):
        monkeypatch.undo()
        written = write_json(packed)
        rows.append(3)
        return written

    monkeypatch.setattr(host, "write_json", write_and_be_overtaken)
    assert [box("rows", {"rows": rows}) for _ in range(2)] == [[1, 2], [1, 2, 3]]


def test_an_input_whose_copy_on_disk_was_deleted_is_sent_again(interpreters):
    box, inputs = interpreters(), {"rows": ROWS[:10_000]}
    delete = """
import gc, os
inbox = next(thing for thing in gc.get_objects() if type(thing).__name__ == 'Inbox')
inbox.discard(os.listdir(inbox.directory))
rows.clear()
"""
    box(delete, inputs)
    assert box("len(rows)", inputs) == 10_000
    assert "died" in error_of(box, delete + "os._exit(1)", inputs)
    assert box("len(rows)", inputs) == 10_000


def test_too_many_floats_are_refused_without_being_written(interpreters):
    box = interpreters()
    box.start()
    floats = [[0.1234567890123456] * 20_000_000, array.array("d", [1 / 3]) * 20_000_000, np.zeros(40_000_000)]
    tracemalloc.start()
    try:
        for value in (*floats, {"xs": floats[0]}):
            with terminal("value.*256 MiB"):
                box("1", {"value": value})
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.fixture(params=["local", "e2b"])
def small(request, standins):
    """A backend with 128 MiB. Locally allocations are refused; on a cloud the kernel kills."""
    if request.param == "local":
        if sys.platform == "win32":
            pytest.skip("the local backend refuses on Windows")
        return LocalBackend(memory_mb=128)
    standins["e2b"].set_or_skip(memory_mb=128)
    return "e2b"


def test_a_step_can_free_memory_when_its_inputs_cannot_be_renewed(interpreters, small):
    repl, inputs = interpreters(backend=small, output_fields=ANSWER), {"rows": ROWS + ROWS[:40_000]}
    repl("hoard = rows[:]; rows.pop()", inputs)
    assert "`rows` was not defined in this step: there was no memory" in error_of(repl, "len(rows)", inputs)
    assert repl("del hoard; print('freed')", inputs).startswith("freed")
    assert repl("len(rows)", inputs) == "140000"


def test_a_call_goes_on_after_memory_has_run_out(interpreters):
    box, inputs = interpreters(backend=LocalBackend(memory_mb=192)), {"rows": ROWS}
    assert "MemoryError" in error_of(box, "hoard = []\nwhile True: hoard.append([None] * 100)", inputs)
    assert box("del hoard; len(rows)", inputs) == len(ROWS)


def test_inputs_that_cannot_arrive_are_refused_before_the_model_is_asked(small):
    lm, factory = Scripted(), SandboxInterpreter.factory(backend=small)
    for data, why in [
        (["x" * 10**6 + "😀"] * 40, r"need about 153 MiB.*has 128 MiB.*memory"),
        ([object()], r"data\[0\] cannot cross"),
    ]:
        with terminal(why):
            run_rlm("data -> answer", factory, "SUBMIT('ran')", lm=lm, data=data)
    assert not lm.history


def test_a_step_can_free_a_full_disk(cloud, provider):
    provider.set(disk_mb=1)
    repl, inputs = cloud(output_fields=ANSWER), {"data": os.urandom(600_000)}
    repl("open('filler', 'wb').write(bytes(2**21))", inputs)
    assert "same files, inputs" in error_of(repl, "import os; os._exit(1)", inputs)
    assert repl("len(data)", inputs) == "600000"
    inputs["data"] = os.urandom(500_000)
    assert "disk is full" in repl("import os; os.remove('filler')", inputs)
    assert repl("len(data)", inputs) == "500000"
