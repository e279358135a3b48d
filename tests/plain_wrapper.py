"""Does what docs/your-own-backend.md asks of a wrapper, but confines nothing. Only the tests' code runs under it."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile

import psutil

with tempfile.TemporaryDirectory(prefix="wrapped-", dir=sys.argv[1]) as folder:
    for name in ("home", "tmp"):
        os.mkdir(f"{folder}/{name}")
    env = os.environ | {"HOME": f"{folder}/home", "TMPDIR": f"{folder}/tmp"}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        sys.exit(subprocess.Popen([sys.executable, *sys.argv[3:]], cwd=env["HOME"], env=env).wait())
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
