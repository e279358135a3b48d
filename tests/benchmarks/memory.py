"""What inputs cost in memory, in the guest and on the host. Each figure is from a process of its own."""

import json
import threading

from sandbox_rlm import SandboxInterpreter
from tests.support import run_python

PEAK = "int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) / 1024"
RESIDENT = PEAK.replace("VmHWM", "VmRSS")
TEXT = "'x' * (50 * 2**20 - 4) + '😀'"
DICTS = "[{'id': n, 'name': f'user-{n}', 'score': n / 7} for n in range(650_000)]"
RECORDS = "[{'id': n + 10**6} for n in range(5_500_000)]"


def needed(source):
    """MiB that a bare Python takes to hold the value."""
    return float(run_python(f"before = {RESIDENT}\nvalue = {source}\nprint({RESIDENT} - before)"))


def guest_peak(source):
    """Over three steps. The second changes the input where it can, so that the third has to renew it."""
    value = eval(source)
    with SandboxInterpreter(backend="local", execution_timeout=None) as box:
        for code in ("len(value)", "if type(value) is list: value.reverse()\nlen(value)", "len(value)"):
            assert box.execute(code, {"value": value}) == len(value)
        return box.execute(PEAK)


def added_to_host(calls=32):
    text, all_started = "x" * 32_000_000, threading.Barrier(calls)
    lengths = []

    def call():
        with SandboxInterpreter(backend="local", start_timeout=300) as box:
            all_started.wait()
            lengths.extend(box.execute("len(text)", {"text": text}) for _ in range(3))

    before = eval(RESIDENT)
    threads = [threading.Thread(target=call) for _ in range(calls)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert lengths == [len(text)] * 3 * calls
    return eval(PEAK) - before


def in_new_process(call):
    return json.loads(run_python(f"from tests.benchmarks.memory import *\nprint({call})"))


def memory():
    print("\n| Memory, MiB | The values need | Ours | Target |\n|---|---|---|---|")
    for name, source in [("50 MiB of text with one emoji", TEXT), ("650,000 small dicts", DICTS)]:
        need, peak = needed(source), in_new_process(f"guest_peak({source!r})")
        most = 1.6 * need + 30
        print(f"| Guest's peak, {name} | {need:.0f} | {peak:.0f} | {most:.0f}: {'met' if peak <= most else 'MISSED'} |")
    peak = in_new_process(f"guest_peak({RECORDS!r})")
    print(f"| Guest's peak, 5.5 million small records | {needed(RECORDS):.0f} | {peak:.0f} | Every step works: met |")
    added = in_new_process("added_to_host()")
    verdict = "met" if added <= 400 else "MISSED"
    print(f"| Added to the host by 32 calls at once on one 32 MB string | | {added:.0f} | 400: {verdict} |", flush=True)
