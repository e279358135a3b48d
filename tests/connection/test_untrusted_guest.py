"""Model code shares the worker's process, so it can write anything to the channel."""

import threading

import pytest

from tests.support import error_of, eventually, terminal

FORGE = """
import gc, json, os, time
link = next(thing for thing in gc.get_objects() if type(thing).__name__ == 'Link')
def raw(data):
    with open(link._writes, 'wb', closefd=False) as pipe: pipe.write(data)
def line(type, body='null', **fields):
    return f'[{json.dumps([type, *fields.values()])},\\t{body}]\\n'.encode()
"""


@pytest.fixture
def calls():
    return []


@pytest.fixture
def forger(make, calls, tmp_path):
    box = make({"tool": lambda *args: calls.append(args)}, output_dir=tmp_path / "out", execution_timeout=60)
    box(FORGE)
    return box


@pytest.mark.parametrize(
    "attack",
    [
        "raw(os.urandom(1000) + b'\\n')",
        "raw(b'[' * 10**6 + b',\\t]\\n')",
        "raw(line('Done', step=99, outcome='printed', text='', outputs=None))",
        "raw(line('Done', step=2, outcome='submitted', text='', outputs=None))",
        "raw(line('Answer', id=5, failed=False, pieces=[]))",
        'raw(line(\'ToolCall\', id=5, tool=\'tool\', keywords=[], body=\'[{"$sandbox": "eval", "of": "1"}]\'))',
        "raw(line('Need', id=5, module='dspy', body='{\"python\": \"--help\"}'))",
        "raw(line('Output', text='x' * 17 * 2**20))",
        "while True: raw(b'x' * 2**20)",
    ],
)
@pytest.mark.once
def test_garbage_ends_the_session_and_runs_nothing(forger, calls, attack):
    with terminal("broke the protocol|line of more than"):
        forger(f"{attack}\ntime.sleep(60)")
    assert calls == []


@pytest.mark.once
def test_only_registered_tools_can_be_called(forger, calls):
    for name in ("__class__", "shutdown", "os.system", "tool.__globals__"):
        forger(f"raw(line('ToolCall', id=-1, tool={name!r}, keywords=[], body='[]'))")
    assert forger("tool(1)") is None and calls == [(1,)]


@pytest.mark.once
def test_a_flood_of_calls_ends_the_session(make):
    release, running = threading.Event(), []
    box = make({"tool": lambda: running.append(1) or release.wait()})
    try:
        with terminal("flood"):
            box(FORGE + "while True: raw(line('ToolCall', id=1, tool='tool', keywords=[], body='[]') * 100)")
        assert len(running) <= 32
    finally:
        release.set()


@pytest.mark.once
def test_a_flood_between_steps_is_not_hoarded(forger):
    flood = "def flood():\n    time.sleep(0.2)\n    while True: raw(line('Output', text='x') * 1000)"
    forger(f"import threading\n{flood}\nthreading.Thread(target=flood).start()")
    eventually(lambda: "ended" in repr(forger))
    with terminal("flood"):
        forger("1")


@pytest.mark.once
def test_forged_output_names_write_nothing_outside_the_directory(forger, tmp_path):
    names = ["../escape", "../../escape", str(tmp_path / "escape"), "a/../../escape", "", "a\0", "a/" * 50 + "b"]
    forger("worker = next(thing for thing in gc.get_objects() if type(thing).__name__ == 'Files')")
    forger("worker.operations['read'] = lambda spans: [b'x' for _ in spans]")
    listing = dict.fromkeys(names, ("file", 1, 1, None))
    assert "and 6 more" in error_of(
        forger, f"worker.operations['list'] = lambda *_: {listing}; open('outputs/a', 'w').close()"
    )
    assert list(tmp_path.rglob("*")) == []


@pytest.mark.once
def test_a_guest_cannot_send_more_of_a_file_than_it_declared(forger):
    forger("worker = next(thing for thing in gc.get_objects() if type(thing).__name__ == 'Files')")
    forger("import os; worker.operations['read'] = lambda spans: [b'x' * 100]; open('a', 'w').write('x')")
    with terminal("more of a file"):
        forger("os.symlink('../a', 'outputs/a')")  # For a link, the host has to ask even a local guest.
