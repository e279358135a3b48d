"""The two cloud backends, with the vendors' SDKs, against the awkward parts of each provider."""

import asyncio
import contextlib
import gc
import importlib
import os
import re
import shutil
import time
import warnings
from importlib import metadata

import psutil
import pytest

from sandbox_rlm import E2BInterpreter
from sandbox_rlm.backends import E2BBackend, SuperserveBackend
from sandbox_rlm.backends.base import DiskFull, SandboxGone, Spec, TryAgain
from tests.standins.support import eventually, in_loop, warnings_in
from tests.support import run_python, terminal

BACKENDS = {"e2b": E2BBackend, "superserve": SuperserveBackend}
ECHO = ["-uc", "import os\nprint('ready')\nwhile data := os.read(0, 65536): os.write(1, data)"]

only_e2b = pytest.mark.parametrize("provider", ["e2b"], indirect=True)
only_superserve = pytest.mark.parametrize("provider", ["superserve"], indirect=True)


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
        provider.set(disk_mb=1)
        with pytest.raises(DiskFull, match="larger disk"):
            await sandbox.upload(path, bytes(2**21))
        await sandbox.upload(path, b"small")
        provider.expire(sandbox.id)
        for attempt in (lambda: run(sandbox), lambda: run(sandbox), lambda: sandbox.upload(path, b"")):
            with pytest.raises(SandboxGone):
                await attempt()
        with pytest.raises(SandboxGone):
            await sandbox.renew(60)


def test_the_providers_logs_hold_nothing_of_the_users(cloud, provider):
    box = cloud({"look_up": lambda: "secret result"}, env={"TOKEN": "secret env"}, files={"secret.txt": b"secret file"})
    code = "import os; [text, look_up(), os.environ['TOKEN'], open('secret.txt').read(), len(large)]"
    values = box.execute(code, {"text": "secret input", "large": "secret" * 200_000})
    assert values == ["secret input", "secret result", "secret env", "secret file", 1_200_000]
    assert provider.logged("python3") and not provider.logged("secret") and not provider.logged("look_up")


@in_loop
async def test_an_allow_list_reaches_its_names_and_nothing_else(provider):
    hosts = ["api.example.com", "other.example.com", "192.0.2.1"]
    for allow_out, expected in [
        (["api.example.com"], ["connected", "accepted, then closed", "accepted, then closed"]),
        (["api.example.com", "8.8.8.0/24"], ["connected", "accepted, then closed", "accepted, then closed"]),
        (["192.0.2.0/24"], ["lookup times out", "lookup times out", "connected"]),  # DNS is no way out
        (None, ["lookup times out", "lookup times out", "accepted, then closed"]),
    ]:
        async with sandbox_of(provider, network=bool(allow_out), allow_out=allow_out) as sandbox:
            await run(sandbox)
            assert [provider.reach(sandbox.id, host) for host in hosts] == expected


def test_a_later_sdk_without_a_private_name_fails_at_once_with_both_versions(provider, tmp_path):
    name = {"e2b": "_queue", "superserve": "_ws"}[provider.name]
    [installed] = importlib.import_module(provider.name).__path__
    for module in shutil.copytree(installed, tmp_path / provider.name).rglob("command*.py"):
        module.write_text(re.sub(rf"\bself\.{name}\b", "self._renamed", module.read_text("utf-8")), "utf-8")
    script = """
        import sys; sys.path.insert(0, sys.argv[2])
        import sandbox_rlm
        try: sandbox_rlm.SandboxInterpreter(backend=sys.argv[1]).start()
        except Exception as error: print(error)
    """
    said = run_python(script, provider.name, str(tmp_path))
    assert f"cannot use {provider.name} {metadata.version(provider.name)}" in said and f"has no {name}." in said
    assert f"pip install {provider.name}=={BACKENDS[provider.name].tested_sdk_version}" in said
    assert [request["op"] for request in provider.requests()].count("run") == 1


@only_e2b
def test_e2b_behind_a_proxy_that_buffers_requests_names_it(cloud, provider, monkeypatch, caplog):
    monkeypatch.setattr("sandbox_rlm.connection.transport._ATTACH_SECONDS", 1)
    provider.set(buffers_requests=True)
    with terminal("proxy that buffers request bodies"):
        cloud(start_timeout=3).start()
    assert "proxy that buffers request bodies" in warnings_in(caplog)[0]


@only_e2b
def test_e2b_logs_no_traceback_when_it_is_shut_down_while_reconnecting(cloud, provider, caplog):
    box = cloud()
    box("1")
    provider.fail("run", "ok", delay=5)
    provider.drop_streams()
    asyncio.run(eventually(lambda: [request["op"] for request in provider.requests()].count("run") == 2))
    box.shutdown()
    gc.collect()  # which is when asyncio reports a task's error
    assert [record.name for record in caplog.records] == ["sandbox_rlm"]


@only_e2b
@in_loop
async def test_e2b_attempts_with_one_key_share_a_sandbox(provider):
    provider.fail("create", 502, after_effect=True)
    for _ in range(2):
        with contextlib.suppress(TryAgain):
            async with sandbox_of(provider, idempotency_key="one-key"):
                pass
    assert provider.stats()["created"] == 1 and not provider.sandboxes()


@only_e2b
@in_loop
async def test_e2b_uploads_may_outlast_the_sdks_time_limit(provider, monkeypatch):
    async with sandbox_of(provider) as sandbox:
        monkeypatch.setattr(sandbox._sandbox.connection_config, "request_timeout", 0.1)  # in place of 60 s
        provider.fail("upload", "ok", delay=0.2)
        await sandbox.upload(provider.sandboxes()[0]["root"] + "/tmp/file", b"data")
        monkeypatch.undo()
    assert [request["status"] for request in provider.requests() if request["op"] == "upload"] == [200]


@only_e2b
def test_e2b_in_a_child_forked_after_use_fails_at_once_with_the_cause(provider):
    assert E2BBackend().list({}) == []
    with warnings.catch_warnings(action="ignore"):  # Python warns of forking with threads
        child = os.fork()
    if child == 0:
        try:
            with terminal("forked after the SDK was used.*spawn"):
                E2BInterpreter(start_timeout=20).start()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0 and len(provider.requests()) == 1


@only_superserve
@in_loop
async def test_superserve_leaves_a_paused_sandbox_paused(provider):
    async with sandbox_of(provider) as sandbox:
        await run(sandbox)
        provider.pause(sandbox.id)
        with pytest.raises(SandboxGone, match="paused"):
            await run(sandbox)
        assert provider.sandboxes()[0]["state"] == "paused"


@only_superserve
def test_superserve_names_a_spent_allowance_in_mid_step_and_at_the_next_start(cloud, provider):
    box = cloud({"spend": lambda: provider.set(allowance_is_spent=True)})
    with terminal("when its allowance is spent"):
        box("import time; spend(); time.sleep(60)")
    with terminal("allowance is spent. Wait until it resets"):
        cloud().start()
    assert [request["status"] for request in provider.requests() if request["op"] == "create"] == [201, 402]


@only_superserve
@in_loop
async def test_superserve_takes_no_rules_or_timeout_from_a_snapshot(provider):
    async with sandbox_of(provider, network=True, snapshot="made offline") as sandbox:
        assert provider.reach(sandbox.id, "example.com") == "connected"
        assert provider.sandboxes()[0]["settings"]["timeout_seconds"] == 60


@only_superserve
def test_superserve_starts_quietly_before_it_is_active_and_runs_process_pools(cloud, provider, caplog):
    provider.set_or_skip(own_mounts=True, starting_seconds=0.5)
    code = "import multiprocessing\nwith multiprocessing.Pool(2) as pool: sizes = pool.map(len, [data])\nsizes"
    assert cloud().execute(code, {"data": "x" * 2**20}) == [2**20]
    statuses = [request["status"] for request in provider.requests() if request["op"] == "network"]
    assert (statuses[0], statuses[-1]) == (409, 204)
    assert not warnings_in(caplog)


@only_superserve
def test_superserve_without_seccomp_runs_code_only_if_the_network_is_allowed(cloud, provider):
    provider.set_or_skip(seccomp=False)
    with terminal("(?s)Cannot turn the network off.*network=True"):
        cloud().start()
    assert cloud(network=True)("1") == 1
