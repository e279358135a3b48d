"""The rows of `make bench` for local sandboxes that are forked from a warm parent.

Each row is a program of its own, since a parent follows what its program's guests have imported. Calls are scripted,
have no pause in them, and are timed whole. The first three of each side only warm up, and the very first is shown.
"""

import contextlib
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dspy
import psutil

from sandbox_rlm import Directory, SandboxInterpreter
from tests.benchmarks.calls import PLAIN, WITH_BOTH
from tests.support import Scripted, run_python, run_rlm

WARM_UP, ROUNDS, PLAIN_ROUNDS = 3, 9, 61  # a short call varies more
FIGURE = "import io, matplotlib.pyplot as plt\nplt.plot(numbers)\nplt.savefig(io.BytesIO())"
WITH_FIGURE = [FIGURE, *PLAIN[1:]]


def call(factory, steps):
    began = time.perf_counter()
    assert run_rlm("numbers -> answer", factory, *steps, lm=Scripted(), numbers=list(range(100))).answer == "4950"
    return 1000 * (time.perf_counter() - began)


def many_calls(factory, steps):
    began = time.perf_counter()
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda _: call(factory, steps), range(48)))
    return 1000 * (time.perf_counter() - began)


def memory(factory, steps):
    """The proportional MiB of all this program's children. The peer goes first, before there is a parent."""
    with contextlib.ExitStack() as stack:
        for _ in range(16):
            stack.callback((box := factory()).shutdown)
            box.execute(f"{steps[0].splitlines()[0]}\nprint(dspy.Example(n=pandas.Series([1]).sum()))\ndspy.Predict")
        return sum(child.memory_full_info().pss for child in psutil.Process().children(recursive=True)) / 2**20


def row(name, steps, most, measure=call, before=None):
    """`before` are the steps of calls that the program made earlier."""
    ours, peer = SandboxInterpreter.factory(backend="local"), dspy.LocalInterpreter
    peer_alone = memory(peer, steps) if measure is memory else None
    call(peer, PLAIN)  # DSPy's own first call in this program is charged to neither
    first, *_ = [[call(factory, before or steps) for factory in (ours, peer)] for _ in range(WARM_UP)]
    if peer_alone:
        a, b = memory(ours, steps), peer_alone
    else:
        rounds = PLAIN_ROUNDS if steps is PLAIN else ROUNDS if measure is call else 1
        samples = [[measure(factory, steps) for factory in (ours, peer)] for _ in range(rounds)]
        a, b = map(statistics.median, zip(*samples, strict=True))
    verdict = f"{most:g}: {'met' if a / b <= most else 'MISSED'}" if most else "None"
    firsts = "{:.0f} / {:.0f}".format(*first) if measure is call and not before else ""
    print(f"| {name} | {a:.0f} | {b:.0f} | {a / b:.2f} | {verdict} | {firsts} |")


def directory_row(most=5):
    """A whole call that takes a folder and gives it back, beside one copy of that folder."""
    ours = SandboxInterpreter.factory(backend="local")
    signature = dspy.Signature("folder: Directory -> back: Directory", custom_types={"Directory": Directory})
    samples, results = [], []  # Results are kept, so that neither side's time includes deleting its files.
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        for number in range(2000):
            (folder := source / f"part{number // 50}").mkdir(parents=True, exist_ok=True)
            (folder / f"module{number}.py").write_text(f"value = {number}\n" * 300)
        for number in range(WARM_UP + ROUNDS):
            began = time.perf_counter()
            results.append(run_rlm(signature, ours, "SUBMIT(folder)", folder=Directory(source)))
            between = time.perf_counter()
            shutil.copytree(source, Path(scratch, f"copy{number}"))
            samples.append((1000 * (between - began), 1000 * (time.perf_counter() - between)))
    assert len(list(results[-1].back.path.rglob("*.py"))) == 2000
    for result in results:
        shutil.rmtree(result.back.path.parents[1])
    a, b = map(statistics.median, zip(*samples[WARM_UP:], strict=True))
    name = "A `Directory` of 2,000 files in and out, beside `shutil.copytree`, ms"
    verdict = f"{most:g}: {'met' if a / b <= most else 'MISSED'}"
    print(f"| {name} | {a:.0f} | {b:.0f} | {a / b:.2f} | {verdict} | {samples[0][0]:.0f} / {samples[0][1]:.0f} |")


ROWS = [
    ("A plain call, ms", PLAIN, 1),
    ("A call that imports pandas and dspy, ms", WITH_BOTH, 0.25),
    ("A call that draws a matplotlib figure, ms", WITH_FIGURE, 0.5),
    ("A plain call, after calls that imported pandas and dspy, ms", PLAIN, None, call, WITH_BOTH),
    ("48 calls that import pandas and dspy, on 8 threads, ms", WITH_BOTH, 0.25, many_calls),
    ("Proportional memory of 16 such sandboxes, with the parent, MiB", WITH_BOTH, 0.5, memory),
]


def warm_calls():
    print("\n| Work | Ours | `LocalInterpreter` | Ratio | Target | First call, ours / theirs |\n" + "|---" * 6 + "|")
    for number in range(len(ROWS)):
        print(run_python(f"from tests.benchmarks.warm import *\nrow(*ROWS[{number}])").strip(), flush=True)
    directory_row()
