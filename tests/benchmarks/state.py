"""Conversations in a state directory: their rows of `make bench`, and a check that kills the host again and again.

python -m tests.benchmarks.state 200 --seed 1
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from unittest import mock

from sandbox_rlm import SandboxInterpreter
from tests.standins import StandIn

ROUNDS = 5
FILL = """
import os, random
blob = random.Random(0).randbytes(40_000_000)
rows = [{"id": n, "text": f"{n:0>180}"} for n in range(50_000)]
for n in range(1000):
    os.makedirs(f"files/{n % 20}", exist_ok=True)
    with open(f"files/{n % 20}/{n}.txt", "w") as file:
        file.write(f"{n:9}\\n" * 400)
"""
# Every part of the state says which turn wrote it. The turn's own number is the result.
CHECK = """
import os, random
if "turns" not in globals():
    assert not os.listdir()
    turns = same = []
n = len(turns)
if n:
    assert turns is same and turns == list(range(1, n + 1)) and given == n
    assert blob == random.Random(n).randbytes(1_500_000) == open("blob", "rb").read()[::-1]
    files = {int(name): int(open(f"files/{name}").read()) for name in os.listdir("files")}
    assert files == dict.fromkeys(range(n, n + 30), n)
n
"""
ADVANCE = """
turns.append(given)
blob = random.Random(given).randbytes(1_500_000)
open("blob", "wb").write(blob[::-1])
os.remove(f"files/{n}") if n else os.mkdir("files")
for k in range(30):
    open(f"files/{given + k}", "w").write(f"{given}")
"""


def resuming():
    def turn(backend, state, code):
        """The seconds until the step's result, and those after it."""
        began = time.perf_counter()
        with SandboxInterpreter.factory(backend=backend).session(state=state) as chat, chat() as box:
            box.execute(code)
            answered = time.perf_counter()
        return answered - began, time.perf_counter() - answered

    def typical(state, code):
        return map(statistics.median, zip(*(turn("local", state, code) for _ in range(ROUNDS)), strict=True))

    def row(what, figure, target=None):
        verdict = f"{target}: {'met' if figure < target else 'MISSED'}" if target else ""
        print(f"| {what} | {figure:.3g} | {verdict} |")

    print("\n| A conversation with 50 MB of variables and 1,000 files | Figure | Target |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as state:
        start, end = typical(None, "pass")
        _, first_save = turn("local", state, FILL)
        resume, save = typical(state, "assert len(blob) + len(rows) == 40_050_000")
        row("The first save adds locally, in seconds", first_save - end)
        row("Resuming adds locally, in seconds", resume - start, target=1)
        row("Saving a turn that changes nothing adds locally, in seconds", save - end)
        for name in ("e2b", "superserve"):
            with _standin(name) as cloud:
                turn(name, state, "assert len(blob) + len(rows) == 40_050_000")
                moved = cloud.stats()["bytes_out"] / 1000
                row(f"Such a turn, with its resuming, moves out of {name}, in KB", moved, target=100)


def kill_the_host(turns, seed, backends):
    """Until `turns` have been saved. A turn must open the last whose save returned, or one that was being saved."""
    chance, saved, may_be_saved, kills, kills_in_saves, opened = random.Random(seed), 0, 0, 0, 0, 0
    with tempfile.TemporaryDirectory() as state:
        while saved < turns:
            events, sender = multiprocessing.Pipe(duplex=False)
            arguments = state, backends, chance.random(), sender
            host = multiprocessing.get_context("fork").Process(target=_be_the_host, args=arguments)
            host.start()
            sender.close()
            # Saves are short, so the moment is counted from one of the host's events.
            events_left, delay = chance.randint(1, 9), chance.choice([0.02, 0.1, 0.4]) * chance.random()
            is_killed = False
            with events, contextlib.suppress(EOFError):
                while True:
                    event, number = events.recv()
                    if event == "opened":
                        assert number in (saved, may_be_saved), f"turn {number} was opened after turn {saved}"
                        saved = may_be_saved = number
                        opened += 1
                    elif event == "saving":
                        may_be_saved = number
                    else:
                        saved = number
                    events_left -= 1
                    if not events_left:
                        time.sleep(delay)
                        host.kill()
                        is_killed = True
            host.join()
            assert is_killed and host.exitcode == -9, "the host failed by itself"
            kills, kills_in_saves = kills + 1, kills_in_saves + (event == "saving")
        with SandboxInterpreter.factory(backend=backends[0]).session(state=state) as chat, chat() as box:
            assert box.execute(CHECK) in (saved, may_be_saved)
    print(f"{saved} turns saved and {opened} opened whole, with {kills} kills, {kills_in_saves} of them in a save.")


def _be_the_host(state, backends, seed, sender):
    chance = random.Random(seed)
    while True:
        with SandboxInterpreter.factory(backend=chance.choice(backends)).session(state=state) as chat:
            box = chat()
            sender.send(("opened", number := box.execute(CHECK)))
            box.execute(ADVANCE, {"given": number + 1})
            sender.send(("saving", number + 1))
            box.shutdown()
        sender.send(("saved", number + 1))


@contextlib.contextmanager
def _standin(name):
    with StandIn(name) as cloud, mock.patch.dict(os.environ, cloud.env):
        yield cloud


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("turns", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backends", nargs="+", default=["local", "e2b", "superserve"], help="a cloud is its stand-in")
    options = parser.parse_args()
    with _standin("e2b"), _standin("superserve"):
        import e2b  # noqa: F401  (once, and not in every host)
        import superserve  # noqa: F401

        kill_the_host(options.turns, options.seed, options.backends)
