"""Images that the tests and benchmarks make from the default one."""

import contextlib
import subprocess
import threading
import uuid

from sandbox_rlm.backends.containers.base import DEFAULT_IMAGE


@contextlib.contextmanager
def without_bytecode(program):
    """Its standard library is as in the official images."""

    def ask(*arguments):
        subprocess.run([program, *arguments], check=True, capture_output=True)

    name = f"no-bytecode-{uuid.uuid4().hex[:8]}"
    ask(
        "run",
        f"--name={name}",
        "--network=none",
        DEFAULT_IMAGE,
        "sh",
        "-c",
        "find /usr/local -name '*.pyc' | xargs rm -f",
    )
    try:
        ask("commit", name, f"localhost/{name}")
    finally:
        ask("rm", name)
    try:
        yield f"localhost/{name}"
    finally:
        ask("rmi", "--force", f"localhost/{name}")


def wait_for_compiling():
    for thread in threading.enumerate():
        if thread.name == "sandbox-rlm-bytecode":
            thread.join()
