"""Runs a script in a process of its own, forked from one that has imported DSPy. That saves a second each time."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

_processes = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
_processes.set_forkserver_preload(["sandbox_rlm", "dspy.predict.rlm", "dspy.teleprompt", "dspy.utils.dummies"])


def run_script(script, *arguments, cwd):
    """As `subprocess.run([sys.executable, script, ...])` would, with its output as text and an empty cache for DSPy."""
    command = [str(script), *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder:
        process = _processes.Process(target=_main, args=(command, cwd, dict(os.environ), folder))
        process.start()
        try:
            process.join()
        finally:
            process.kill()
        out, err = (Path(folder, name).read_text(encoding="utf-8") for name in ("1", "2"))
    return subprocess.CompletedProcess(command, process.exitcode, out, err)


def _main(command, cwd, environment, folder):
    import dspy

    for descriptor in (1, 2):
        with open(f"{folder}/{descriptor}", "wb") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    dspy.configure_cache(disk_cache_dir=f"{folder}/cache")
    sys.argv[:] = command
    sys.path.insert(0, os.path.dirname(command[0]))
    runpy.run_path(command[0], run_name="__main__")
