"""The rows of `make bench` that time whole RLM calls, with a scripted model whose thinking time is taken off."""

import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
import venv
from pathlib import Path
from unittest import mock

import dspy

from sandbox_rlm import SandboxInterpreter
from tests.standins import StandIn
from tests.support import PROJECT, Scripted, eventually, run_rlm

THINKING = 0.3
ROUNDS = 7
IMPORTS = "import dspy, pandas"
PLAIN = ["print(len(numbers))", "total = sum(numbers)\nprint(total)", "SUBMIT(str(total))"]
WITH_PANDAS = ["import pandas\nprint(len(numbers))", "total = int(pandas.Series(numbers).sum())", PLAIN[-1]]
WITH_BOTH = [f"{IMPORTS}\nprint(dspy.Example(n=len(numbers)))", *WITH_PANDAS[1:]]


class Thinking(Scripted):
    paused = 0

    def _use_example(self, messages):
        began = time.perf_counter()
        time.sleep(THINKING)
        self.paused += time.perf_counter() - began
        return super()._use_example(messages)


def call(factory, steps):
    lm, began = Thinking(), time.perf_counter()
    assert run_rlm("numbers -> answer", factory, *steps, lm=lm, numbers=list(range(100))).answer == "4950"
    return time.perf_counter() - began - lm.paused


def compare(name, ours, peer, theirs, steps, most, settle=lambda: None):
    """They take turns. Each one's first call is not counted."""
    samples = [[(settle(), call(factory, steps))[1] for factory in (ours, theirs)] for _ in range(1 + ROUNDS)]
    a, b = map(statistics.median, zip(*samples[1:], strict=True))
    target = "" if most is None else f"{most:g}: {'met' if a / b <= most else 'MISSED'}"
    print(f"| {name} | {1000 * a:.0f} | {peer} | {1000 * b:.0f} | {a / b:.2f} | {target} |", flush=True)


def pooled():
    def until_ready():
        eventually(lambda: ours._ready.qsize() and theirs._ready.qsize(), 60)

    factory = SandboxInterpreter.factory(backend="local", setup=IMPORTS)
    with dspy.InterpreterPool(factory) as ours, dspy.InterpreterPool(dspy.LocalInterpreter) as theirs:
        name = "Pooled, imports dspy and pandas, with `setup`"
        compare(name, ours, "Pooled `LocalInterpreter`", theirs, WITH_BOTH, 0.2, until_ready)


def environment_without_bytecode(folder):
    """Its pandas is as uv would leave it. Everything else comes from this environment."""
    venv.create(folder, symlinks=True)
    [site], ours = folder.glob("lib/*/site-packages"), Path(sysconfig.get_path("purelib"))
    for name in ("pandas", "numpy", "numpy.libs", "dateutil", "pyarrow"):
        if (ours / name).exists():
            shutil.copytree(ours / name, site / name, ignore=shutil.ignore_patterns("__pycache__", "tests"))
    (site / "rest.pth").write_text(f"import site; site.addsitedir({str(ours)!r})\n")
    return folder / "bin/python"


def without_bytecode(peers_python):
    """This runs in one such environment. The peer writes bytecode as it imports, so it has another."""

    def peer():
        with mock.patch.object(sys, "executable", peers_python):
            (box := dspy.LocalInterpreter()).start()
        return box

    def until_compiled():
        eventually(lambda: all(thread.name != "sandbox-rlm-bytecode" for thread in threading.enumerate()), 120)

    name, ours = "Repeat call, imports pandas, installed with no bytecode", SandboxInterpreter.factory(backend="local")
    compare(name, ours, "`LocalInterpreter`", peer, WITH_PANDAS, 1.3, until_compiled)


def prepared(name, backend, provider=None):
    """Gives the bytes sent. A bare sandbox has no pandas, so the timed calls do not import it."""
    bare = SandboxInterpreter.factory(backend=backend)
    with SandboxInterpreter.factory(backend=backend, packages=["pandas"]).prepare() as factory:
        # Between calls a stand-in copies a disk, which a provider would not do, nor on our cores.
        compare(f"Prepared with pandas, {name}", factory, "A bare call", bare, PLAIN, 1.5, lambda: time.sleep(3))
        before = provider.stats()["bytes_in"] if provider else 0
        call(factory, WITH_BOTH)
        return provider and provider.stats()["bytes_in"] - before


def local_calls():
    local = SandboxInterpreter.factory(backend="local")
    compare("Plain", local, "`LocalInterpreter`", dspy.LocalInterpreter, PLAIN, None)
    pooled()
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = (environment_without_bytecode(Path(folder, name)) for name in ("ours", "theirs"))
        script = f"from tests.benchmarks.calls import without_bytecode; without_bytecode({str(theirs)!r})"
        env = os.environ | {"SANDBOX_RLM_CACHE": f"{folder}/cache"}
        subprocess.run([ours, "-c", script], cwd=PROJECT, env=env, check=True)


def prepared_calls():
    if shutil.which("docker") and not subprocess.run(["docker", "ps"], capture_output=True).returncode:
        prepared("Docker", "docker")
    sent = []
    for name, backend in (("E2B stand-in", "e2b"), ("Superserve stand-in", "superserve")):
        with StandIn(backend) as provider, mock.patch.dict(os.environ, provider.env):
            sent.append(prepared(name, backend, provider))
    verdict = "met" if max(sent) <= 100_000 else "MISSED"
    print("\n| Work | E2B stand-in | Superserve stand-in | Target |\n|---|---|---|---|")
    print(f"| Bytes sent by a prepared call that uses pandas and dspy | {sent[0]} | {sent[1]} | 100000: {verdict} |")


def whole_calls():
    print("\n| Whole call | Ours, ms | Peer | Peer, ms | Ours / peer | Target |\n" + "|---" * 6 + "|")
    local_calls()
    prepared_calls()
