"""Running out of memory is an error in the step, on every backend."""

import pytest

from sandbox_rlm.backends import LocalBackend
from tests.support import error_of

LEAK = "x = {}\nfor i in range(10**9): x[i] = {'id': i, 'tags': [str(i)]}"
POOL = """
import multiprocessing, time
def hog(_):
    held = b'x' * 100_000_000
    time.sleep(600)
multiprocessing.Pool(4).map(hog, range(4))
"""


@pytest.fixture(params=["local", "e2b", "superserve"])
def small(request, standins, interpreters):
    """A guest with 200 MiB, in which a result has been paid for."""
    if request.param == "local":
        box = interpreters(backend=LocalBackend(memory_mb=200), execution_timeout=60)
    else:
        standins[request.param].set_or_skip(memory_mb=200)
        box = interpreters(backend=request.param, execution_timeout=60)
    box("paid_for = [42]")
    return box


def test_a_leak_raises_and_what_it_holds_can_be_deleted(small):
    guarded = "try:\n" + "    pass; str(1)\n" * 200 + "    " + LEAK.replace("\n", "\n    ") + "\nfinally: pass"
    for code in (LEAK, guarded):
        assert "MemoryError" in error_of(small, code)
        assert small("del x; paid_for") == [42]


def test_one_huge_allocation_and_a_pool_past_the_cap_are_recoverable(small):
    for code in ("x = b'x' * 2**30", POOL):
        message = error_of(small, code)
        assert "memory" in message.lower() and "timed out" not in message
        assert small("paid_for") == [42]
