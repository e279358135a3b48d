"""The rows of `make bench` for `mounts`: calls that each query one large Parquet file with DuckDB."""

import argparse
import collections
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import dspy
import duckdb

from sandbox_rlm import SandboxInterpreter
from tests.support import run_rlm

MOST = 1.2
BYTES_PER_ROW = 25  # the random columns do not compress
QUERY = "select count(*), round(avg(price), 3), round(avg(weight), 3) from read_parquet(?) where region < 50"
STEP = f"import duckdb\nSUBMIT(str(duckdb.execute({QUERY!r}, [path]).fetchone()))"
IN_THE_GUEST = "warehouse/sales.parquet"
OWN_BYTES = "import os; sum(os.lstat(f'{top}/{name}').st_size for top, _, names in os.walk('.') for name in names)"


def write_table(path, megabytes):
    columns = "range % 100 as region, random() as price, random() as weight, random() as margin"
    duckdb.sql(f"select {columns} from range({megabytes * 10**6 // BYTES_PER_ROW})").write_parquet(str(path))
    path.parent.chmod(0o755)


def docker_answers():
    return shutil.which("docker") and not subprocess.run(["docker", "ps"], capture_output=True).returncode


def row(name, factory, bare, table, calls):
    """The three take turns. Each one's first call is not counted."""
    expected, seconds = str(duckdb.execute(QUERY, [str(table)]).fetchone()), collections.Counter()
    kinds = {
        "ours": (factory, STEP, IN_THE_GUEST),
        "bare": (bare, f"SUBMIT({expected!r})", ""),
        "peer": (dspy.LocalInterpreter, STEP, str(table)),
    }
    for number in range(1 + calls):
        for kind, (interpreter, step, path) in kinds.items():
            began = time.perf_counter()
            assert run_rlm("path -> answer", interpreter, step, path=path).answer == expected
            seconds[kind] += (time.perf_counter() - began) * bool(number)
    free = shutil.disk_usage(table).free
    with factory() as box:
        box.execute(STEP, {"path": IN_THE_GUEST})
        disk = box.execute(OWN_BYTES) / 10**6, (free - shutil.disk_usage(table).free) / 10**6
    ratio = (seconds["ours"] - seconds["bare"]) / seconds["peer"]
    times = " | ".join(f"{seconds[kind]:.1f}" for kind in kinds)
    verdict = "met" if ratio <= MOST else "MISSED"
    print(f"| {name} | {times} | {ratio:.2f} | {MOST:g}: {verdict} | {disk[0]:.0f} | {disk[1]:.0f} |", flush=True)


def mounts(megabytes=1000, calls=20):
    with tempfile.TemporaryDirectory() as folder:
        write_table(table := Path(folder, "sales.parquet"), megabytes)
        print(
            f"\n| {calls} calls, {table.stat().st_size / 10**6:,.0f} MB of Parquet | Ours, s | Bare calls, s "
            "| `LocalInterpreter`, s | (Ours - bare) / peer | Target | Working directory, MB | Host's disk, MB |\n"
            + "|---" * 8
            + "|"
        )

        def factory(backend, **options):
            return SandboxInterpreter.factory(backend=backend, mounts={"warehouse": folder}, **options)

        row("Local", factory("local"), SandboxInterpreter.factory(backend="local"), table, calls)
        if not docker_answers():
            return print("\nDocker does not answer, so its rows are left out.")
        bare = SandboxInterpreter.factory(backend="docker")
        row("Docker", factory("docker"), bare, table, calls)
        with factory("docker", packages=["duckdb"]).prepare() as prepared:
            row("Docker, DuckDB from `prepare()`", prepared, bare, table, calls)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--calls", type=int, default=20)
    mounts(**vars(parser.parse_args()))
