"""`make soak`: many whole calls that meet faults, then many steps in one session. Linux only."""

import argparse
import ast
import collections
import contextlib
import ctypes
import gc
import logging
import os
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dspy
import pandas
import psutil
import pyarrow

from sandbox_rlm import DataFrame, File, SandboxInterpreter
from tests.backends.kernels import without_warm_parents
from tests.standins import StandIn
from tests.support import Scripted, eventually

BACKENDS = ["local", "e2b", "superserve"]
FIELD_TYPES = {"File": File, "DataFrame": DataFrame}
MOST_STEPS = 16
# The model writes this at every step, so after a failed step it asks again. `ask` tells one asking from another.
STEP = """
import os, subprocess
print('begin', {ask})
{kill}
if 'paid{turn}' not in globals():
    paid{turn} = [fetch(numbers[0], {ask}, len(padding))]
elif len(paid{turn}) == 1:
    paid{turn}.append(llm_query(str(numbers[0])))
else:
    answer = f'{{sum(numbers)}}:{{paid{turn}[0][:12].strip()}}:{{paid{turn}[1]}}:{{len(paid1)}}'
    {submit}
print('end', {ask})
"""
# For each kind of call: the fields beside the usual ones, and how the model submits them.
KINDS = {
    "plain": ("", "", "SUBMIT(answer)"),
    "file": (", data: File", ", back: File", "open('c', 'wb').write(data.read_bytes()[::-1]); SUBMIT(answer, 'c')"),
    "frame": (", data: DataFrame", ", back: DataFrame", "SUBMIT(answer, data[::-1])"),
}
KILL = "subprocess.{}(f'sleep {}; kill -9 {{os.getpid()}}', shell=True, start_new_session=True)"
# As `setup`, this kills the worker at the n-th time that the sandbox reaches a moment, for each (moment, n) in `fatal`.
AMBUSH = """
def _ambush(fatal):
    import os, re, sys
    root, reading = os.getcwd(), {{"upload": "/[0-9a-f]{{32}}([.]z)?$", "restart": "/checkpoint-[0-9]+$"}}

    def reach(moment):
        tally = os.open(f"{{root}}/.{{moment}}", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(tally, b".")
        count = os.fstat(tally).st_size
        os.close(tally)
        if (moment, count) in fatal:
            with open(f"{{root}}/.died-{{moment}}", "w") as file:
                file.write(f"killed in {{moment}}")
            os.kill(os.getpid(), 9)

    def watch(event, args):
        if event == "os.rename" and "checkpoint" in args[0] and "SUBMIT" in globals() and "numbers" in globals():
            reach("save")
        elif event == "open" and args[1] == "r":
            for moment, pattern in reading.items():
                if re.search(pattern, str(args[0])):
                    reach(moment)

    if os.path.exists(f"{{root}}/.begun"):
        reach("restart")
    open(f"{{root}}/.begun", "w").close()
    sys.addaudithook(watch)
_ambush({fatal}); del _ambush
"""
GUEST_MIB = "import os\n[int(open(f'/proc/{p}/statm').read().split()[1]) / 256 for p in (os.getppid(), os.getpid())]"


def parse_one_at_a_time():
    """DSPy parses each step. Before Python 3.11.8, two threads that parse at once can fail (CPython's gh-106905)."""
    lock, parse = threading.RLock(), ast.parse

    def parse_alone(*args, **kwargs):
        with lock:
            return parse(*args, **kwargs)

    if sys.version_info < (3, 11, 8):
        ast.parse = parse_alone


class MallocInfo(ctypes.Structure):
    names = ("arena", "ordblks", "smblks", "hblks", "mapped", "usmblks", "fsmblks", "allocated", "free", "keepcost")
    _fields_ = tuple((name, ctypes.c_size_t) for name in names)


def usage():
    gc.collect()
    libc, me = ctypes.CDLL(None), psutil.Process()
    libc.malloc_trim(0)
    pyarrow.default_memory_pool().release_unused()  # Arrow has an allocator of its own
    libc.mallinfo2.restype = MallocInfo
    heap = libc.mallinfo2()
    return {
        "threads": threading.active_count(),
        "descriptors": me.num_fds(),
        "objects": sys.getallocatedblocks(),
        "allocated MiB": round((heap.allocated + heap.mapped + pyarrow.total_allocated_bytes()) / 2**20, 1),
        "free MiB": heap.free >> 20,  # glibc keeps some for each thread that there has been, and the amount wanders
        "MiB": me.memory_info().rss >> 20,
    }


def settle_interned_strings():
    """pathlib interns names. After some 30,000 have come and gone, Python doubles their table once, by about 2 MiB."""
    for number in range(200_000):
        Path(f"name-{number}").name  # noqa: B018


class Call:
    """One RLM call, or two turns of a conversation, and the faults. Its number decides all of that."""

    def __init__(self, number, backend, provider, kinds=tuple(KINDS)):
        self.number, self.backend, self.provider = number, backend, provider
        self.random = random.Random(number)
        frames = 1 if provider else 5  # a stand-in's guest has to be sent pandas
        weights = {"plain": 75 - frames, "file": 25, "frame": frames}
        [self.kind] = self.random.choices(kinds, [weights[kind] for kind in kinds])
        self.turns = 2 if self.random.random() < 0.2 else 1
        self.padding = "x" * self.random.choice([10, 10, 10, 200_000])  # a large one is uploaded
        self.fetches = collections.Counter()
        self.faults = set()
        self.box = None

    def ambushes(self):
        """In half of the calls, up to three workers are killed as they read an upload, save or are set up again."""
        moments = self.random.choices(["upload", "save", "restart"], k=self.random.choice([0, 0, 0, 1, 2, 3]))
        return {(moment, self.random.randint(1, 3)) for moment in moments}

    def steps(self, turn):
        """In half of the turns, another process kills the worker during one step, or at some time after it."""
        fatal = self.random.randrange(3) if self.random.random() < 0.5 else None
        kill = KILL.format(*self.random.choice([("run", 0), ("Popen", round(self.random.uniform(0, 0.02), 3))]))
        submit = KINDS[self.kind][2]
        return [STEP.format(ask=n, turn=turn, kill=kill * (n == fatal), submit=submit) for n in range(MOST_STEPS)]

    def fetch(self, number, ask, size):
        self.fetches[ask] += 1
        self.maybe_drop()
        return str(number).ljust(size)

    def answer_query(self, prompt):
        self.maybe_drop()
        return f"echo {prompt}"

    def maybe_drop(self):
        if self.provider and self.random.random() < 0.15:
            self.faults.add("dropped stream")
            threading.Timer(self.random.uniform(0, 0.01), self.provider.drop_streams, [self.box.sandbox_id]).start()

    def run(self):
        with tempfile.TemporaryDirectory() as folder:
            setup = AMBUSH.format(fatal=self.ambushes())
            factory = SandboxInterpreter.factory(backend=self.backend, setup=setup, output_dir=folder)
            with factory.session() if self.turns > 1 else contextlib.nullcontext(factory) as factory:
                for turn in range(1, self.turns + 1):
                    self.run_turn(turn, factory, Path(folder))
        return self.box.sandbox_id, self.faults | {f"({self.kind})", f"({self.turns} turns)"}

    def run_turn(self, turn, factory, folder):
        def fetch(number: int, ask: int, size: int) -> str:
            return self.fetch(number, ask, size)

        def make_interpreter():
            self.box = factory()
            shutdown = self.box.shutdown
            self.box.shutdown = lambda: (self.note_ambushes(), shutdown())
            return self.box

        given, wanted, _ = KINDS[self.kind]
        signature = dspy.Signature(f"numbers, padding{given} -> answer{wanted}", custom_types=FIELD_TYPES)
        inputs = {"numbers": [self.number, 1, 2], "padding": self.padding} | self.data(folder)
        self.fetches.clear()
        with dspy.context(lm=Scripted(self.answer_query, numbers=self.steps(turn)), disable_history=True, trace=None):
            rlm = dspy.RLM(signature, tools=[fetch], max_iters=MOST_STEPS)
            result = rlm(**inputs, interpreter_factory=make_interpreter)
        self.check(result, inputs.get("data"))

    def data(self, folder):
        if self.kind == "file":
            (folder / "data").write_bytes(self.random.randbytes(self.random.choice([100, 100_000, 5_000_000])))
            return {"data": File(folder / "data")}
        if self.kind == "frame":
            return {"data": pandas.DataFrame({"n": range(20_000), "name": f"call {self.number}"})}
        return {}

    def note_ambushes(self):
        for moment in ("upload", "save", "restart"):
            with contextlib.suppress(FileNotFoundError):
                self.faults.add(self.box.read_file(f".died-{moment}").decode())

    def check(self, result, data):
        outputs = [step["output"] for step in result.trajectory]
        assert result.answer == f"{self.number + 3}:{self.number}:echo {self.number}:2", outputs
        if self.kind == "file":
            assert result.back.path.read_bytes() == data.path.read_bytes()[::-1]
        elif self.kind == "frame":
            pandas.testing.assert_frame_equal(result.back, data[::-1])
        assert set(self.fetches.values()) == {1}, self.fetches
        finished = [(ask, text) for ask, text in enumerate(outputs[:-1]) if not text.startswith("[Error]")]
        # Two steps finish and a third submits, so no finished work was lost or done again.
        assert len(finished) == 2 and all(text.startswith(f"begin {ask}\nend {ask}") for ask, text in finished), outputs
        assert sum("The Python process died" in text for text in outputs) >= len(outputs) - 3, outputs
        if len(outputs) > 3:
            self.faults.add("a step met a death")


def count_faults(faults, provider):
    """Only counts are kept, so that the soak's own records do not pass for a leak."""
    for request in provider.requests() if provider else ():
        if request["sandbox"] in faults and (request["status"] or 0) in (429, 500, 502, 503):
            faults[request["sandbox"]].add("429 or 5xx")
    kinds = collections.Counter(kind for met in faults.values() for kind in met)
    return len(faults), sum(any(kind[0] != "(" for kind in met) for met in faults.values()), kinds


def many_calls(backend, provider, count, threads):
    def run(numbers):
        with ThreadPoolExecutor(threads) as pool:
            faults = dict(pool.map(lambda number: Call(number, backend, provider).run(), numbers))
        eventually(lambda: not (provider and provider.sandboxes()) and threading.active_count() <= cold["threads"], 60)
        eventually(lambda: set(without_warm_parents(psutil.Process().children(recursive=True))) <= processes)
        return faults

    if provider:
        provider.set(quota=20, flaky=0.03)
    cold, processes = usage(), set(psutil.Process().children(recursive=True))
    Call(0, backend, provider, ["frame"]).run()  # The first one imports modules, and the next 100 calls may have none.
    run(range(-100, 0))  # imports the SDK, and lets its pools and the allocator reach their working size
    settle_interned_strings()
    before, began = usage(), time.monotonic()
    sandboxes, troubled, kinds = count_faults(run(range(count)), provider)
    after = usage()
    print(f"{backend}: {count} right answers in {time.monotonic() - began:.0f} s; no sandbox, process or thread left")
    print(f"  {troubled} calls met a fault: {dict(kinds)}")
    print(f"  cold {cold}\n  warm {before}\n  done {after}", flush=True)
    assert sandboxes == count and troubled >= count / 4
    growth = {name: after[name] - before[name] for name in before}
    assert growth["descriptors"] <= 5 and growth["objects"] < 2000 and growth["allocated MiB"] <= 2
    assert growth["MiB"] - max(growth["free MiB"], 0) <= 15
    if provider:
        provider.reset()


def many_steps(backend, count):
    code = "def twice(n):\n    return 2 * echo(n)\nprint('x' * 5000)\nprint(twice(n), len(rows))"
    rows = [{"n": n} for n in range(100)]
    with SandboxInterpreter({"echo": lambda n: n}, backend=backend) as box:
        memory = []
        for n in range(count + 1):
            assert box.execute(code, {"n": n, "rows": rows}).endswith(f"\n{2 * n} 100")
            if n in (count // 10, count):
                memory.append((usage()["MiB"], round(sum(box.execute(GUEST_MIB)), 1)))
    print(f"{backend}: host and guest MiB after {count // 10} steps {memory[0]}, after {count} {memory[1]}", flush=True)
    assert all(late <= early + 3 for early, late in zip(*memory, strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=2000)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--threads", type=int, default=16)
    parser.add_argument("--only", choices=BACKENDS)
    arguments = parser.parse_args()
    logging.getLogger("sandbox_rlm").setLevel(logging.ERROR)
    parse_one_at_a_time()
    with StandIn("e2b") as e2b, StandIn("superserve") as superserve:
        os.environ.update(e2b.env | superserve.env)
        for backend, provider in zip(BACKENDS, (None, e2b, superserve), strict=True):
            if arguments.only in (None, backend):
                if arguments.steps:
                    many_steps(backend, arguments.steps)
                many_calls(backend, provider, arguments.calls, arguments.threads)
