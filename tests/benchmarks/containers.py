"""Docker's rows of `make bench`, and `make cluster-soak`."""

import argparse
import collections
import logging
import os
import pathlib
import random
import statistics
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import dspy

from examples.samples import generate_logs
from sandbox_rlm import SandboxInterpreter
from sandbox_rlm.backends import KubernetesBackend
from sandbox_rlm.backends.containers.base import DEFAULT_IMAGE
from tests.benchmarks.soak import parse_one_at_a_time
from tests.engines.cluster import Cluster
from tests.engines.images import wait_for_compiling, without_bytecode
from tests.support import Scripted, eventually

ROUNDS = 15
IMPORTS = "import asyncio, csv, json, pathlib, statistics; 1"
STEPS = ["total = sum(numbers)\nprint(total)", "SUBMIT(f'{total}:{llm_query(str(numbers[0]))}')"]


def docker():
    def bare_run(image=DEFAULT_IMAGE, code="pass"):
        began = time.perf_counter()
        # The default network would slow the peer alone.
        subprocess.run(["docker", "run", "--rm", "--network=none", image, "python3", "-c", code], check=True)
        return time.perf_counter() - began

    def first_result(image=None, code="1"):
        began = time.perf_counter()
        with SandboxInterpreter(backend="docker", template=image) as box:
            assert box.execute(code) == 1
            return time.perf_counter() - began

    def large_input(backend):
        with SandboxInterpreter(backend=backend) as box:
            box.execute("pass")
            began = time.perf_counter()
            assert box.execute("len(text)", {"text": text}) == 10**7
            return time.perf_counter() - began

    try:
        bare_run()
    except (OSError, subprocess.CalledProcessError):
        return print("\nDocker does not answer, so its rows are left out.")
    text = generate_logs(270_000).text[: 10**7]
    print("\n| Work on Docker | Ours, ms | Peer | Peer, ms | Ours / peer | Target |\n" + "|---" * 6 + "|")
    with without_bytecode("docker") as image:
        first_result(image)
        wait_for_compiling()
        run = "`docker run ... python3 -c`"
        for name, ours, peer, theirs, most in [
            ("Start to first result", first_result, run, bare_run, 1.5),
            ("The same, image with no bytecode", partial(first_result, image), run, partial(bare_run, image), 1.5),
            (
                "The same, and a few imports",
                partial(first_result, image, IMPORTS),
                run,
                partial(bare_run, image, IMPORTS),
                1,
            ),
            ("First step, 10 MB string", partial(large_input, "docker"), "Local", partial(large_input, "local"), 3),
        ]:
            a, b = map(statistics.median, zip(*[(ours(), theirs()) for _ in range(ROUNDS)], strict=True))
            verdict = f"{most:g}: {'met' if a / b <= most else 'MISSED'}"
            print(f"| {name} | {1000 * a:.0f} | {peer} | {1000 * b:.0f} | {a / b:.2f} | {verdict} |", flush=True)


def cluster_soak(context, calls=200, threads=32, quota=8):
    backend, asked = KubernetesBackend(context="cuttable"), collections.Counter()
    # The last in line may wait for most of the run.
    factory = SandboxInterpreter.factory(backend=backend, start_timeout=1800)
    rlm = dspy.RLM("numbers -> answer", interpreter_factory=factory)
    lm = Scripted(lambda prompt: asked.update([prompt]) or f"echo {prompt}", numbers=STEPS)
    finished, draw = threading.Event(), random.Random(0)

    def call(n):
        with dspy.context(lm=lm, disable_history=True, trace=None):
            return rlm(numbers=[n, 1, 2]).answer

    def cut():
        while not finished.wait(1):
            cluster.link.cut(lambda: draw.random() < 0.2)

    with tempfile.TemporaryDirectory() as folder, Cluster(context, pathlib.Path(folder)) as cluster:
        os.environ["KUBECONFIG"] = str(cluster.kubeconfig)
        cluster.set_quota(quota)
        began = time.monotonic()
        threading.Thread(target=cut, daemon=True).start()
        with ThreadPoolExecutor(threads) as pool:
            answers = list(pool.map(call, range(calls)))
        finished.set()
        seconds = time.monotonic() - began
        assert answers == [f"{n + 3}:echo {n}" for n in range(calls)] and set(asked.values()) == {1}
        eventually(lambda: not cluster.objects(), 60)
        print(f"kubernetes: {calls} right answers in {seconds:.0f} s, {cluster.link.cuts} connections cut, no pod left")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Many calls on a cluster, under a quota and with connections cut.")
    parser.add_argument("context")
    parser.add_argument("--calls", type=int, default=200)
    logging.getLogger("sandbox_rlm").setLevel(logging.ERROR)
    parse_one_at_a_time()
    cluster_soak(**vars(parser.parse_args()))
