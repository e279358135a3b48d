"""The two cloud backends, with the vendors' SDKs, against the awkward parts of each provider."""

import asyncio
import contextlib
import time

import psutil
import pytest

from sandbox_rlm.backends import E2BBackend, SuperserveBackend
from sandbox_rlm.backends.base import DiskFull, SandboxGone, Spec, TryAgain
from tests.standins.support import eventually, in_loop

BACKENDS = {"e2b": E2BBackend, "superserve": SuperserveBackend}
ECHO = ["-uc", "import os\nprint('ready')\nwhile data := os.read(0, 65536): os.write(1, data)"]


@contextlib.asynccontextmanager
async def sandbox_of(provider, network=False, idempotency_key="", **settings):
    spec = Spec(None, network, {}, 60, {}, idempotency_key)
    sandbox = await BACKENDS[provider.name](**settings).create(spec)
    try:
        yield sandbox
    finally:
        await sandbox.close()


async def run(sandbox, arguments=ECHO):
    """What the process prints after its first line, as it grows."""
    printed = bytearray()
    await sandbox.run(arguments, printed.extend, lambda data: None)
    await eventually(lambda: printed.endswith(b"ready\n"))
    printed.clear()
    return printed


@in_loop
async def test_run_again_after_each_kind_of_loss_leaks_nothing(provider):
    losses = [
        lambda: provider.drop_streams(sandbox.id),
        lambda: provider.fail("send", 429),
        lambda: provider.fail("send", 503, after_effect=True),
        lambda: provider.fail("send", None),
        lambda: provider.fail("output", None),
    ]
    tasks, sockets = asyncio.all_tasks(), len(psutil.Process().net_connections())
    async with sandbox_of(provider) as sandbox:
        for lose in losses:
            printed = await run(sandbox)
            await sandbox.send(b"one")
            await eventually(lambda printed=printed: printed == b"one")
            lose()
            with pytest.raises(TryAgain):
                await sandbox.send(b"a whole line\n")
                await sandbox.wait()
        assert printed == b"onea whol"

        await run(sandbox)
        provider.silence_streams(sandbox.id)
        provider.fail("run", None, times=2, after_effect=True)
        with pytest.raises(TryAgain):
            await run(sandbox)
        with contextlib.suppress(TryAgain):  # Superserve's SDK has used up both faults
            await run(sandbox)
        printed = await run(sandbox)
        await sandbox.send(b"two")
        await eventually(lambda: printed == b"two" and len(provider.sandboxes()[0]["pids"]) == 1)
    await eventually(lambda: asyncio.all_tasks() == tasks)
    assert len(psutil.Process().net_connections()) <= sockets + 4  # E2B's SDK keeps a few idle ones for later


@in_loop
async def test_an_exit_status_is_not_hidden_by_the_input_that_it_broke(provider):
    async with sandbox_of(provider) as sandbox:
        for status in (0, 127):
            await sandbox.run(["-c", f"exit({status})"], lambda data: None, lambda data: None)
            for _ in range(3):
                await sandbox.send(bytes(100_000))
            assert await sandbox.wait() == f"exit status {status}"


@in_loop
async def test_input_that_nobody_reads_holds_up_send_but_not_the_next_run(provider):
    async with sandbox_of(provider) as sandbox:
        await run(sandbox, ["-uc", "import time; print('ready'); time.sleep(60)"])
        with pytest.raises(TimeoutError):
            for _ in range(200):
                await asyncio.wait_for(sandbox.send(bytes(2**20)), 0.3)
        began = time.monotonic()
        await run(sandbox)
        assert time.monotonic() - began < 9  # a goodbye on the blocked connection would take 10 s


@in_loop
async def test_a_full_disk_and_a_deleted_sandbox_have_their_own_errors(provider):
    async with sandbox_of(provider) as sandbox:
        path = provider.sandboxes()[0]["root"] + "/tmp/file"
        provider.fail("upload", 507)
        with pytest.raises(DiskFull, match="larger disk"):
            await sandbox.upload(path, bytes(2**21))
        await sandbox.upload(path, b"small")
        provider.expire(sandbox.id)
        for attempt in (lambda: run(sandbox), lambda: run(sandbox), lambda: sandbox.upload(path, b"")):
            with pytest.raises(SandboxGone):
                await attempt()
        with pytest.raises(SandboxGone):
            await sandbox.renew(60)
