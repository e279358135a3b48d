"""The rows of `make bench` for each way into a local sandbox, small and large, beside `LocalInterpreter`.

Calls are scripted, have no pause in them, and are timed whole. The peer has no files or frames, so it does the same job
as its users would: it is handed a path, and a frame goes through Parquet.
"""

import asyncio
import os
import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import dspy
import numpy
import pandas

import sandbox_rlm
from sandbox_rlm import DataFrame, File, SandboxInterpreter
from tests.support import Scripted, run_python, run_rlm

WARM_UP, ROUNDS = 3, 7
OURS, PEER = SandboxInterpreter.factory(backend="local"), dspy.LocalInterpreter
TYPES = {"File": File, "DataFrame": DataFrame}
PREDICT = "import dspy\nfor i in range(n): dspy.Predict('q -> answer')(q=str(i))\nSUBMIT('done')"


def on_both(step, n, **options):
    """For a job that both sides can do with the same code."""
    options["rlm_options"] = {"max_llm_calls": 1000}
    return [partial(run_rlm, "n -> answer", factory, step, n=n, **options) for factory in (OURS, PEER)]


def file_in_and_out(folder, size):
    (source := folder / "data").write_bytes(os.urandom(size))
    signature = dspy.Signature("data: File -> back: File", custom_types=TYPES)

    def ours():
        step = "import shutil; SUBMIT(shutil.copyfile(data, 'copy'))"
        shutil.rmtree(run_rlm(signature, OURS, step, data=File(source)).back.path.parents[1])

    def peer():
        step = "import shutil; SUBMIT(shutil.copyfile(data, data + '.copy'))"
        os.unlink(run_rlm("data -> back", PEER, step, data=str(source)).back)

    return ours, peer


def frame_in_and_out(folder, rows):
    numbers = numpy.random.default_rng(0)
    frame = pandas.DataFrame({"units": numbers.integers(100, size=rows), "price": numbers.random(rows)})
    frame["shop"] = "shop " + frame["units"].astype(str)
    signature = dspy.Signature("table: DataFrame -> back: DataFrame", custom_types=TYPES)

    def peer():
        frame.to_parquet(path := folder / "table.parquet")
        step = "import pandas; pandas.read_parquet(table).query('units > 50').to_parquet(table); SUBMIT(table)"
        pandas.read_parquet(run_rlm("table -> back", PEER, step, table=str(path)).back)

    return partial(run_rlm, signature, OURS, "SUBMIT(table.query('units > 50'))", table=frame), peer


def tool_calls(_, count):
    def double(number: int) -> int:
        return 2 * number

    return on_both("SUBMIT(str(sum(double(number=i) for i in range(n))))", count, tools=[double])


def tool_result(_, size):
    def fetch(size: int) -> str:
        return "a line of a log\n" * (size // 16)

    return on_both("SUBMIT(str(len(fetch(size=n))))", size, tools=[fetch])


def sub_agents(_, count):
    return on_both(PREDICT, count)


def nested_rlm(_, count):
    step = "import dspy\nfor i in range(n): dspy.RLM('inner -> answer')(inner=i)\nSUBMIT('done')"
    return on_both(step, count, lm=Scripted(inner=["SUBMIT(str(inner))"]))


def asyncified(_, count):
    async def gather(asyncify, factory):
        rlm = asyncify(dspy.RLM("n -> answer", interpreter_factory=factory))
        with dspy.context(lm=Scripted(n=["print(n)", "SUBMIT(str(n))"])):
            await asyncio.gather(*(rlm(n=n) for n in range(count)))

    return lambda: asyncio.run(gather(sandbox_rlm.asyncify, OURS)), lambda: asyncio.run(gather(dspy.asyncify, PEER))


def turn(_, rows):
    """The peer has no conversations, so each of its turns has to make the list again."""
    step = "if 'rows' not in dir(): rows = [str(i) for i in range(n)]\nSUBMIT(str(len(rows)))"
    chat = OURS.session().__enter__()
    return [partial(run_rlm, "n -> answer", factory, step, n=rows) for factory in (chat, PEER)]


ROWS = [
    ("A `File` of 10 KB in and out", file_in_and_out, 10_000),
    ("A `File` of 100 MB in and out", file_in_and_out, 100_000_000),
    ("A frame of 100 rows in and out", frame_in_and_out, 100),
    ("A frame of 2,000,000 rows in and out", frame_in_and_out, 2_000_000),
    ("3 tool calls", tool_calls, 3),
    ("300 tool calls", tool_calls, 300),
    ("A tool's result of 20 MB", tool_result, 20_000_000),
    ("1 sub-agent's `Predict`", sub_agents, 1),
    ("50 of them", sub_agents, 50),
    ("A nested RLM", nested_rlm, 1),
    ("1 call through `asyncify`", asyncified, 1),
    ("16 at once", asyncified, 16),
    ("A conversation's turn", turn, 10),
    ("The same with a list of 1,000,000 strings", turn, 1_000_000),
]


def milliseconds(job):
    began = time.perf_counter()
    job()
    return 1000 * (time.perf_counter() - began)


def row(name, make_jobs, size):
    with tempfile.TemporaryDirectory() as folder:
        jobs = make_jobs(Path(folder), size)
        samples = [[milliseconds(job) for job in jobs] for _ in range(WARM_UP + ROUNDS)]
    ours, peer = map(statistics.median, zip(*samples[WARM_UP:], strict=True))
    print(f"| {name} | {ours:.0f} | {peer:.0f} | {ours / peer:.2f} |")


def ways_in():
    """Each row is a program of its own, since a warm parent follows what its program's guests have imported."""
    print("\n| Whole call, ms | Ours | `LocalInterpreter` | Ratio |\n" + "|---" * 4 + "|")
    for number in range(len(ROWS)):
        print(run_python(f"from tests.benchmarks.ways import *\nrow(*ROWS[{number}])").strip(), flush=True)
