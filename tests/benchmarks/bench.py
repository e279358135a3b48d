"""`make bench`: the local backend beside two peers, interleaved in one run, then the clouds on their stand-ins."""

import argparse
import contextlib
import functools
import os
import platform
import random
import statistics
import time
from importlib import metadata
from unittest import mock

import dspy
from dspy_monty_interpreter import MontyInterpreter

from examples.samples import generate_logs
from sandbox_rlm import SandboxInterpreter
from tests.benchmarks.calls import whole_calls
from tests.benchmarks.containers import docker
from tests.benchmarks.memory import memory
from tests.benchmarks.mounts import mounts
from tests.benchmarks.state import resuming
from tests.benchmarks.warm import warm_calls
from tests.benchmarks.ways import ways_in
from tests.standins import StandIn

PEERS = {"ours": SandboxInterpreter.factory(backend="local"), "Local": dspy.LocalInterpreter, "Monty": MontyInterpreter}
TOOLS = {"echo": lambda value: value, "slow": lambda n: time.sleep(0.2)}
THINKING = 0.5
RTT = 0.04
# 1,000 variables and 100 MB: lists, 50,000 records, and text.
STATE = "\n".join([
    *(f"list_{n} = [{n}] * 10" for n in range(499)),
    *(f"text_{n} = str({n}).ljust(200_000)" for n in range(500)),
    "table = [{'id': n, 'name': str(n)} for n in range(50_000)]",
])  # fmt: skip


def logs(megabytes):
    text = generate_logs(27_000 * megabytes).text
    assert len(text) >= megabytes * 10**6
    return text[: megabytes * 10**6]


def records(count):
    draw = random.Random(0)
    note = "some text about record number {} and more of the same"
    return [
        {"id": n, "name": f"user-{n}", "score": draw.random(), "ok": True, "tags": ["a", "b"], "note": note.format(n)}
        for n in range(count)
    ]


def seconds(action, *args):
    began = time.perf_counter()
    action(*args)
    return time.perf_counter() - began


@contextlib.contextmanager
def started(factory):
    box = factory()
    box.tools.update(TOOLS)
    try:
        box.execute("pass")
        yield box
    finally:
        box.shutdown()


def length_of(value):
    def step(box):
        assert int(box.execute("len(value)", {"value": value})) == len(value)

    return step


def interleaved(measure, rounds):
    """The median for each peer. They take turns, so that they share the machine's moods."""
    samples = [{name: measure(name) for name in PEERS} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in PEERS}


def repeated(step, rounds, pause=0, per=1, state="pass"):
    """With no pause, each turn times a step that directly follows another."""

    def measure(name):
        time.sleep(pause) if pause else step(boxes[name])
        return seconds(step, boxes[name]) / per

    with contextlib.ExitStack() as stack:
        boxes = {name: stack.enter_context(started(factory)) for name, factory in PEERS.items()}
        for box in boxes.values():
            box.execute(state)
            step(box)
        return interleaved(measure, rounds)


def first(step, rounds):
    def measure(name):
        with started(PEERS[name]) as box:
            return seconds(step, box)

    return interleaved(measure, rounds)


def append(box):
    box.execute("list_0.append(1)")


def whole_life(factory):
    box = factory()
    box.execute("1")
    box.shutdown()


def local():
    text, rows = length_of(logs(10)), length_of(records(50_000))
    calls = "for n in range(40): echo(value=n)"  # Monty allows a session 1,000 calls
    work = [  # with the most that our time may be, as a share of Local's and of Monty's
        ("Repeat step, 10 MB string", lambda: repeated(text, 61), 0.03, 0.15),
        ("The same, 0.5 s between steps", lambda: repeated(text, 9, pause=THINKING), None, None),
        ("Repeat step, 50,000 records, 0.5 s between steps", lambda: repeated(rows, 9, pause=THINKING), 1 / 4, 1 / 4),
        ("First step, 10 MB string", lambda: first(text, 9), 1, None),
        ("First step, 50,000 records", lambda: first(rows, 9), 1, None),
        ("Empty step", lambda: repeated(lambda box: box.execute("pass"), 1000), 4, None),
        ("Tool round trip", lambda: repeated(lambda box: box.execute(calls), 11, per=40), 3, None),
        ("Start, first result, shutdown", lambda: interleaved(lambda n: seconds(whole_life, PEERS[n]), 31), None, None),
    ]
    crowded = functools.partial(repeated, state=STATE)
    work += [
        ("With state: repeat step, 10 MB string", lambda: crowded(text, 9), 0.03, 0.15),
        ("With state: the same, 0.5 s between steps", lambda: crowded(text, 9, pause=THINKING), None, None),
        ("With state: repeat step, records, 0.5 s between", lambda: crowded(rows, 9, pause=THINKING), 1 / 4, 1 / 4),
        ("With state: empty step", lambda: crowded(lambda box: box.execute("pass"), 31), 4, None),
        ("With state: tool round trip", lambda: crowded(lambda box: box.execute(calls), 11, per=40), 3, None),
        ("With state: a step that changes a list, 0.5 s between", lambda: crowded(append, 9, THINKING), None, None),
        ("With state: the same, back to back", lambda: crowded(append, 9), None, None),
    ]
    print("\n| Work | Ours, ms | Local, ms | Monty, ms | Ours / Local | Ours / Monty | Target |\n" + "|---" * 7 + "|")
    for name, run, *targets in work:
        ours, *others = run().values()
        met = all(target is None or ours / other <= target for other, target in zip(others, targets, strict=True))
        cells = [f"{1000 * each:.3g}" for each in (ours, *others)] + [f"{ours / other:.2g}" for other in others]
        wanted = " and ".join(f"{target:g}" for target in targets if target)
        verdict = wanted and f"{wanted}: {'met' if met else 'MISSED'}"
        print(f"| {name} | {' | '.join(cells)} | {verdict} |", flush=True)


def cloud(provider):
    """Each figure, with the most that it may be."""
    factory, big = SandboxInterpreter.factory(backend=provider.name), logs(10)
    threads = "from concurrent.futures import ThreadPoolExecutor as T\n_ = list(T(16).map(slow, range(16)))"

    def median(action, *args):
        return statistics.median(time.sleep(2 * RTT) or seconds(action, *args) for _ in range(9))

    def sent(action, *args):
        before = provider.stats()["bytes_in"]
        action(*args)
        return provider.stats()["bytes_in"] - before

    def start(rtt):
        provider.set(rtt=rtt)
        with contextlib.ExitStack() as stack:
            box = factory()
            stack.callback(box.shutdown)
            return seconds(box.execute, "1")

    start(0)  # imports the SDK
    # Round trips are counted at a long one, where the time that the work itself takes hardly shows.
    without, slow, usual = (statistics.median(start(rtt) for _ in range(5)) for rtt in (0, 0.5, RTT))
    with started(factory) as box:
        return {
            "First upload of 10 MB of logs, share of its size": (sent(length_of(big), box) / len(big), 1 / 3),
            "Repeat step with that input, bytes sent": (sent(length_of(big), box), 2000),
            "Repeat step with that input, round trips": (median(length_of(big), box) / RTT, 1.3),
            "A step with one tool call, round trips": (median(box.execute, "echo(1)") / RTT, 2.4),
            "16 threads, each calling a 0.2 s tool, seconds": (median(box.execute, threads), 0.5),
            "Start to first result, seconds": (usual, None),
            "Start to first result, round trips": ((slow - without) / 0.5, None),
        }


def clouds():
    figures = []
    for name in ("e2b", "superserve"):
        with StandIn(name) as provider, mock.patch.dict(os.environ, provider.env):
            figures.append(cloud(provider))
    print(
        f"\n| Work at {RTT * 1000:g} ms round trip | E2B stand-in | Superserve stand-in | Target |\n|---|---|---|---|"
    )
    for name, (e2b, most) in figures[0].items():
        superserve = figures[1][name][0]
        target = "" if most is None else f"{most:.4g}: {'met' if max(e2b, superserve) <= most else 'MISSED'}"
        print(f"| {name} | {e2b:.3g} | {superserve:.3g} | {target} |")


def scale():
    peak = "int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) // 1024"
    print("\n| Input | First step, ms | Repeat step, ms | Guest's peak, MiB |\n|---|---|---|---|")
    for name, make, size in [
        *((f"{size} MB string", lambda size: logs(10) * (size // 10), size) for size in (10, 100)),
        *((f"{size:,} records", records, size) for size in (50_000, 500_000)),
    ]:
        step = length_of(make(size))
        with started(PEERS["ours"]) as box:
            once = seconds(step, box)
            again = statistics.median(time.sleep(2) or seconds(step, box) for _ in range(3))
            print(f"| {name} | {1000 * once:.0f} | {1000 * again:.3g} | {box.execute(peak)} |", flush=True)


if __name__ == "__main__":
    parts = {"local": local, "scale": scale, "memory": memory, "clouds": clouds, "docker": docker, "calls": whole_calls}
    parts |= {"warm": warm_calls, "ways": ways_in, "state": resuming, "mounts": mounts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("dspy", "dspy-monty-interpreter"))
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    print(f"{machine}, Python {platform.python_version()}, {versions}")
    for name, part in parts.items():
        if only in (None, name):
            part()
