"""Printed output, live output and tracebacks."""

import threading

import pytest

from tests.support import error_of, eventually

MiB = 2**20


def test_all_output_arrives_in_order(repl):
    code = """
import ctypes, logging, os, subprocess, sys, warnings
print('print', end=' ')
os.system('echo shell')
print('stderr', file=sys.stderr)
logging.warning('logged')
ctypes.CDLL(None).printf(b'from C ')
subprocess.run([sys.executable, '-c', 'print("child")'])
warnings.warn('warned')
os.write(1, b'bad \\xff byte\\n')
print('lone \\ud800')
"""
    output = repl(code)
    assert output.startswith("print shell\nstderr\nWARNING:root:logged\nfrom C child\n<step 1>:9: UserWarning: warned")
    assert output.endswith("bad \ufffd byte\nlone \\ud800")
    assert repl("logging.warning('again')") == "WARNING:root:again"


@pytest.mark.once
def test_a_c_library_that_prints_with_the_gil_held_does_not_block(repl):
    assert repl("import ctypes; _ = ctypes.PyDLL(None).puts(b'x' * 300_000)") == "x" * 300_000


def test_characters_that_other_programs_take_for_line_ends_survive(repl):
    assert repl("print('€' * 50000 + '\\u2028\\r\\x1c\\x00\\t,\\t')") == "€" * 50000 + "\u2028\r\x1c\x00\t,\t"


@pytest.mark.once
def test_huge_output_keeps_its_head_and_tail(repl):
    output = repl("print('head')\nfor _ in range(200): print('x' * 10**6)\nprint('tail')")
    assert output.startswith("head\n") and output.endswith("\ntail")
    assert "truncated: 198,951,634 bytes" in output and len(output) < MiB + 100
    assert len(repl("'y' * 10**7")) < MiB + 100
    assert error_of(repl, "print('z' * 10**7); 1 / 0").endswith("ZeroDivisionError: division by zero")


@pytest.mark.once
def test_a_traceback_shows_the_models_lines_and_no_others(make):
    repl = make({"fail": lambda: 1 / 0}, [{"name": "answer"}])
    repl("def f(r):\n    return r[3]")
    message = error_of(repl, "print('before')\nf([])")
    assert message.startswith('before\nTraceback (most recent call last):\n  File "<step 2>", line 2')
    assert '"<step 1>", line 2, in f\n    return r[3]' in message
    assert message.endswith("IndexError: list index out of range")
    chained = error_of(repl, "try: fail()\nexcept Exception as e: raise ValueError('mine') from e")
    assert chained.count("File ") == chained.count('File "<step') == 2


@pytest.mark.once
def test_a_syntax_error_at_run_time_is_an_ordinary_error(repl):
    message = error_of(repl, "print('ran')\neval('1 +')")
    assert message.startswith("ran\n") and "SyntaxError" in message


@pytest.mark.once
def test_errors_that_cannot_describe_themselves_are_still_reported(repl):
    repl("class Odd(BaseException):\n    def __str__(self): raise ValueError\n    __repr__ = __str__")
    assert "Odd" in error_of(repl, "raise Odd")
    assert "ValueError" in error_of(repl, "Odd()")


def test_on_output_gets_text_while_the_step_runs(make):
    seen = []
    box = make({"wait_until_seen": lambda: bool(eventually(lambda: seen))}, on_output=seen.append)
    assert box("print('é', end=''); wait_until_seen(); print('€' * 100_000); 7") == 7
    eventually(lambda: "".join(seen) == "é" + "€" * 100_000 + "\n")


@pytest.mark.once
def test_a_stuck_or_raising_on_output_does_no_harm(make):
    release = threading.Event()
    stuck = make(on_output=lambda text: release.wait())
    raising = make(on_output=lambda text: 1 / 0)
    try:
        for box in (stuck, raising):
            assert [box("print('a')"), box("print('b')")] == ["a", "b"]
    finally:
        release.set()
