"""What works in a notebook cell works in a step."""

import pytest

from tests.support import error_of


@pytest.mark.once
def test_the_namespace_is_a_real_main_module(box):
    box("import dataclasses, inspect, pickle, typing")
    point = "@dataclasses.dataclass\nclass Point:\n    x: int\n    next: 'Point | None' = None\n"
    double = "def double(n):\n    return 2 * n\n"
    box(f"class Point: pass\n{double}")
    box(point)
    assert box("__name__") == "__main__"
    assert box("pickle.loads(pickle.dumps(Point(1))) == Point(1)") is True
    assert box("typing.get_type_hints(Point)['next'] == Point | None") is True
    assert box("inspect.getsource(double)") == double
    assert point.endswith(box("inspect.getsource(Point)")) and "x: int" in box("inspect.getsource(Point)")


@pytest.mark.once
def test_pydantic_classes_work(box):
    box("import pydantic\nclass A(pydantic.BaseModel):\n    b: 'B'\nclass B(pydantic.BaseModel):\n    n: int")
    assert box("A(b={'n': '1'})") == {"b": {"n": 1}}


def test_process_pools_run_functions_from_earlier_steps(make):
    box = make({"tool": len})
    box("def square(n):\n    return n * n\ndef use_tool(n):\n    return tool(n)")
    assert box("import multiprocessing\nwith multiprocessing.Pool(2) as p: r = p.map(square, [1, 2, 3])\nr") == [
        1,
        4,
        9,
    ]
    box("from concurrent.futures import ProcessPoolExecutor\npool = ProcessPoolExecutor(2)")
    assert box("list(pool.map(square, [4, 5]))") == [16, 25]
    assert "Use threads" in error_of(box, "pool.submit(use_tool, 'a').result()")


@pytest.mark.once
def test_a_forked_child_that_runs_on_does_not_answer_for_its_parent(box):
    assert box("import os\npid = os.fork()\nif pid: os.waitpid(pid, 0)\npid > 0") is True
    assert box("2") == 2


@pytest.mark.once
def test_await_and_asyncio_run_both_work(box):
    box("import asyncio\nasync def twice(n):\n    await asyncio.sleep(0)\n    return 2 * n")
    assert box("asyncio.run(twice(1))") == 2
    assert box("task = asyncio.create_task(twice(2))\nawait asyncio.gather(twice(3), twice(4))") == [6, 8]
    assert box("await task") == 4
    assert box("(await twice(1)) + asyncio.run(twice(2))") == 6
    message = error_of(box, "await twice(1)\n1 / 0")
    assert "1 / 0" in message and message.count("File ") == 1
    assert box("asyncio.run(twice(5))") == 10
    box("import decimal; await twice(1); decimal.getcontext().prec = 50")
    assert box("decimal.getcontext().prec") == 50


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("input()", "EOFError"),
        ("import sys; sys.exit(3)", "SystemExit: 3"),
        ("exit()", "SystemExit"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("def f(): f()\nf()", "RecursionError"),
        ("import sys; sys.setrecursionlimit(20)\ndef f(): f()\nf()", "RecursionError"),
    ],
)
@pytest.mark.once
def test_a_step_that_tries_to_leave_fails_recoverably(repl, code, error):
    repl("x = 1")
    assert error in error_of(repl, code)
    assert repl("import sys; print(x, repr(sys.stdin.read()))") == "1 ''"


@pytest.mark.once
def test_mischief_in_one_step_does_not_reach_the_next(make):
    repl = make({"echo": lambda value: value}, [{"name": "answer"}])
    for code in [
        "sys.stdout.close(); sys.stderr.close(); sys.stdin.close()",
        "sys.stdout = sys.stderr = None",
        "sys.stdout = io.StringIO()",
        "sys.stdout = io.TextIOWrapper(sys.stdout.buffer)",
        "sys.stdout = os.fdopen(sys.stdout.fileno(), 'w', 1)",
        "sys.stdout.detach()",
        "del sys.stdout",
        "os.close(0); os.close(1); os.close(2)",
        "json = threading = traceback = ast = signal = 5",
        "for name in 'json', 'tarfile', 'asyncio', 'inspect': open(name + '.py', 'w').write('1 / 0')",
        "echo = SUBMIT = None",
        "globals().clear()",
        "os.chdir('/')",
        "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)",
        "import subprocess; child = subprocess.Popen(['sleep', '100'])",
        "import threading, time; threading.Thread(target=time.sleep, args=[100]).start()",
    ]:
        repl(f"import io, os, sys\n{code}")
        assert repl("import asyncio, os; print(echo('ok')); _ = os.system('echo child')") == "ok\nchild", code
    assert repl("SUBMIT(1)").output == {"answer": 1}


@pytest.mark.once
def test_a_module_written_by_one_step_can_be_imported(box):
    box("with open('helper.py', 'w') as file: file.write('answer = 42')")
    assert box("import helper; helper.answer") == 42


@pytest.mark.once
def test_threads_carry_on_between_steps(make):
    box = make({"double": lambda n: 2 * n})
    box("from concurrent.futures import ThreadPoolExecutor\npool = ThreadPoolExecutor(4)")
    box("import time\nlater = [pool.submit(lambda n: time.sleep(0.05) or double(n), n) for n in range(8)]")
    assert box("[future.result() for future in later]") == [0, 2, 4, 6, 8, 10, 12, 14]


@pytest.mark.once
def test_the_workers_future_imports_are_not_the_models(box):
    assert box("def f(x: int): pass\nf.__annotations__['x'] is int") is True
    assert box("from __future__ import annotations\ndef g(x: Missing): pass\ng.__annotations__") == {"x": "Missing"}
