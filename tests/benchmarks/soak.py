"""`make soak`: many calls against a faulty provider, then many steps in one session. Linux only."""

import argparse
import ctypes
import gc
import logging
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dspy
import psutil

from sandbox_rlm import SandboxInterpreter
from tests.standins import StandIn
from tests.support import Scripted, eventually

STEPS = ["total = sum(numbers)\nprint(total)", "SUBMIT(f'{total}:{llm_query(str(numbers[0]))}')"]
GUEST_MIB = "import os\n[int(open(f'/proc/{p}/statm').read().split()[1]) / 256 for p in (os.getppid(), os.getpid())]"


def usage():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # glibc keeps freed memory for each thread that there has been
    me = psutil.Process()
    return {"threads": threading.active_count(), "descriptors": me.num_fds(), "MiB": me.memory_info().rss >> 20}


def many_calls(provider, count):
    rlm = dspy.RLM("numbers -> answer", interpreter_factory=SandboxInterpreter.factory(backend=provider.name))
    lm = Scripted(lambda prompt: f"echo {prompt}", numbers=STEPS)

    def call(n):
        with dspy.context(lm=lm, disable_history=True, trace=None):
            return rlm(numbers=[n, 1, 2]).answer

    def run(calls):
        with ThreadPoolExecutor(32) as threads:
            assert list(threads.map(call, range(calls))) == [f"{n + 3}:echo {n}" for n in range(calls)]
        eventually(lambda: not provider.sandboxes() and threading.active_count() <= cold["threads"])

    provider.set(quota=20, flaky=0.05)
    cold = usage()
    run(100)  # imports the SDK, and lets its pools and the allocator reach their working size
    before, began = usage(), time.monotonic()
    run(count)
    after, failed = usage(), sum(request["status"] in (None, 500, 502, 503) for request in provider.requests())
    print(f"{provider.name}: {count} right answers in {time.monotonic() - began:.0f} s, no sandbox left")
    print(f"  {failed} failed requests, at most {provider.stats()['peak']} sandboxes alive")
    print(f"  cold {cold}\n  warm {before}\n  done {after}", flush=True)
    assert after["descriptors"] <= before["descriptors"] + 5 and after["MiB"] <= before["MiB"] + 15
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
    parser.add_argument("--calls", type=int, default=500)
    parser.add_argument("--steps", type=int, default=10_000)
    arguments = parser.parse_args()
    logging.getLogger("sandbox_rlm").setLevel(logging.ERROR)
    with StandIn("e2b") as e2b, StandIn("superserve") as superserve:
        os.environ.update(e2b.env | superserve.env)
        for backend in ("local", "e2b", "superserve"):
            many_steps(backend, arguments.steps)
        for provider in (e2b, superserve):
            many_calls(provider, arguments.calls)
