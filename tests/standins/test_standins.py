"""The raw SDKs against the stand-ins: the awkward behaviour that other tests rely on is really there."""

import asyncio
import contextlib
import functools
import os
import subprocess
import sys
import time
from pathlib import Path

import e2b
import psutil
import pytest
import superserve

from .handle import PROJECT
from .support import eventually, in_loop

PYTHON = "superserve/python-3.11"


@pytest.fixture(params=["e2b", "superserve"])
def cloud(request, standins):
    return standins[request.param]


only_e2b = pytest.mark.parametrize("cloud", ["e2b"], indirect=True)
only_superserve = pytest.mark.parametrize("cloud", ["superserve"], indirect=True)


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


async def create(cloud, **options):
    if cloud.name == "e2b":
        return await e2b.AsyncSandbox.create(retries=0, **options)
    return await superserve.AsyncSandbox.create(**{"name": "test", "from_template": PYTHON, **options})


class Guest:
    """A command that has started, behind the same few names for both SDKs."""

    @classmethod
    async def start(cls, cloud, command, **options):
        self = cls()
        self.pieces = []
        self.sandbox = await create(cloud, **options)
        commands, command = self.sandbox.commands, f"echo ready; {command}"
        if cloud.name == "e2b":
            self.handle = await commands.run(
                command, background=True, stdin=True, timeout=0, on_stdout=self.pieces.append
            )
            self.send = functools.partial(commands.send_stdin, self.handle.pid)
        else:
            self.handle = await commands.spawn(command, on_stdout=self.pieces.append)
            self.send = self.handle.stdin.write
        self.end = asyncio.ensure_future(self.handle.wait())
        self.end.add_done_callback(lambda end: end.cancelled() or end.exception())
        await eventually(lambda: "ready\n" in "".join(self.pieces))
        return self

    @property
    def output(self):
        return "".join(self.pieces).partition("ready\n")[2]


@in_loop
async def test_guest_has_a_bare_python_and_nothing_of_the_host(cloud):
    script = "import importlib.util, os; print(importlib.util.find_spec('pip'), 'SSL_CERT_FILE' in os.environ)"
    guest = await Guest.start(cloud, f'python3 -c "{script}"')
    await guest.end
    assert guest.output == "None False\n"
    assert "".join(guest.pieces).startswith("Welcome") == (cloud.name == "e2b")
    option = "template" if cloud.name == "e2b" else "from_template"
    guest = await Guest.start(cloud, "python3 -V; echo $?", **{option: "no-python"})
    await guest.end
    assert guest.output == "127\n"


@in_loop
async def test_data_is_delayed_cut_counted_and_recorded(cloud):
    cloud.set(chunk=1021, rtt=0.04, record=True)
    guest = await Guest.start(cloud, "exec cat")
    text, sent = "é" * 50_000, time.monotonic()
    await guest.send(text)
    await eventually(lambda: guest.output == text)
    assert time.monotonic() - sent >= 0.04
    assert max(map(len, guest.pieces)) <= 1021
    assert min(cloud.stats()["bytes_in"], cloud.stats()["bytes_out"]) > 100_000
    assert cloud.saw(text) and cloud.saw("exec cat") and not cloud.saw("something else")


@in_loop
async def test_uploads_stay_inside_the_sandbox(cloud, tmp_path):
    sandbox = await create(cloud)
    target, data = Path(cloud.sandboxes()[0]["root"], "tmp/new/file"), b"\r\n\r\n" + os.urandom(4 * 2**20) + b"\r\n"
    await sandbox.files.write(str(target), data)
    assert target.read_bytes() == data
    with pytest.raises(Exception, match="outside"):
        await sandbox.files.write(str(tmp_path / "file"), b"")


@in_loop
async def test_a_child_holds_back_the_exit_and_dies_with_the_sandbox(cloud):
    script = "import subprocess; print(subprocess.Popen(['sleep', '99'], start_new_session=True).pid)"
    guest = await Guest.start(cloud, f'exec python3 -c "{script}"')
    await eventually(lambda: guest.output and cloud.sandboxes()[0]["pids"] == [int(guest.output)])
    await asyncio.sleep(0.05)
    assert not guest.end.done()
    root = Path(cloud.sandboxes()[0]["root"])
    await guest.sandbox.kill()
    assert not is_alive(int(guest.output)) and not root.exists()


@in_loop
async def test_a_dropped_stream_kills_the_group_only_on_superserve_and_never_a_detached_child(cloud):
    bystander = await Guest.start(cloud, "exec cat")
    detach = "import os, time; os.setsid(); print('detached', flush=True); time.sleep(99)"
    guest = await Guest.start(cloud, f'sleep 99 & python3 -c "{detach}" & exec cat')
    await eventually(lambda: "detached" in guest.output)
    cloud.drop_streams(cloud.sandboxes()[1]["id"])
    with pytest.raises(Exception, match=r"(?i)connection|body"):
        await guest.end
    await bystander.send("still here")
    await eventually(lambda: bystander.output == "still here")
    await eventually(lambda: len(cloud.sandboxes()[1]["pids"]) == (3 if cloud.name == "e2b" else 1))
    pids = cloud.sandboxes()[1]["pids"]
    await guest.sandbox.kill()
    assert not any(map(is_alive, pids))


@in_loop
async def test_a_silenced_stream_stays_open_and_blocks_its_writer(cloud):
    guest = await Guest.start(cloud, "until [ -e go ]; do sleep 0.01; done; head -c 9000000 /dev/zero; touch done")
    home = Path(cloud.sandboxes()[0]["root"], "home")
    cloud.silence_streams()
    (home / "go").touch()
    await asyncio.sleep(0.3)
    assert not guest.output and not guest.end.done() and not (home / "done").exists()


@only_superserve
@in_loop
async def test_superserve_snapshots_pass_on_their_settings(cloud):
    guest = await Guest.start(cloud, "echo $FROM_SNAPSHOT", from_template=None, from_snapshot="any", timeout_seconds=9)
    await guest.end
    assert guest.output == "1\n" and cloud.reach(guest.sandbox.id, "example.com") == "lookup times out"
    assert cloud.reach(guest.sandbox.id, "192.0.2.1", 22) == "connected"


@only_superserve
@in_loop
async def test_a_guest_can_lack_shared_memory(cloud):
    cloud.set_or_skip(own_mounts=True)
    guest = await Guest.start(cloud, "python3 -c 'import multiprocessing as m; m.Lock()' 2>&1; stat -c %a /var/tmp")
    await guest.end
    assert "Error" in guest.output and guest.output.endswith("755\n")


@only_e2b
@in_loop
async def test_the_kernel_kills_a_guest_past_its_memory(cloud):
    cloud.set_or_skip(memory_mb=32)
    guest = await Guest.start(cloud, "python3 -c 'b\"x\" * 2**23'; echo $?; python3 -c 'b\"x\" * 2**26'; echo $?")
    await guest.end
    assert guest.output.split() == ["0", "137"]


@in_loop
async def test_lost_answers_and_limits(cloud):
    cloud.fail("create", status=None, after_effect=True)
    cloud.fail("create", status="ok", delay=0.1)
    cloud.set(quota=2)
    with pytest.raises(Exception, match=r"(?i)connect|request"):
        await create(cloud)
    abandoned = asyncio.create_task(create(cloud))
    await eventually(lambda: len(cloud.requests()) == 2)
    abandoned.cancel()
    await eventually(lambda: len(cloud.sandboxes()) == 2)
    with pytest.raises(Exception, match=r"maximum number of concurrent|sandbox limit"):
        await create(cloud)
    cloud.set(quota=None, creates_per_second=0.01)
    await create(cloud)
    with pytest.raises(Exception, match="Rate limit"):
        await create(cloud)
    assert [request["status"] for request in cloud.requests()] == [None, 201, 429, 201, 429]


@pytest.mark.parametrize(
    ("cloud", "options", "complaint"),
    [
        ("e2b", {"api_key": "e2b_" + "0" * 40}, "Invalid API key"),
        ("e2b", {"template": "unknown"}, "not found"),
        ("e2b", {"timeout": 60.0}, "type int"),
        ("e2b", {"timeout": 3601}, "Timeout"),
        ("superserve", {"api_key": "wrong"}, "Invalid API key"),
        ("superserve", {"from_template": "unknown"}, "not found"),
        ("superserve", {"timeout_seconds": 60.0}, "type int"),
        ("superserve", {"metadata": {"superserve.x": ""}}, "reserved"),
        ("superserve", {"network": superserve.NetworkConfig(deny_out=["::/0"])}, "IPv6"),
    ],
    indirect=["cloud"],
)
@in_loop
async def test_bad_creates_are_refused(cloud, options, complaint):
    with pytest.raises(Exception, match=complaint):
        await create(cloud, **options)


def test_listing_is_filtered_and_paged(cloud):
    tags = {"a b": "c&d=%41"}
    ids = [cloud.plant(tags, age) for age in range(3)]
    cloud.plant({})
    cloud.set(page_size=2)
    if cloud.name == "e2b":
        pager = e2b.Sandbox.list(e2b.SandboxQuery(metadata=tags))
        pages = [[each.sandbox_id for each in pager.next_items()] for _ in range(2)]
    else:
        pages = [[each.id for each in superserve.Sandbox.list(metadata=tags, offset=offset)] for offset in (0, 2)]
    assert pages == [ids[:2], ids[2:]]


@only_e2b
@in_loop
async def test_e2b_command_timeout_kills(cloud):
    cloud.set(command_timeout_scale=0.002)
    with pytest.raises(e2b.TimeoutException):
        await (await create(cloud)).commands.run("exec sleep 99")
    assert cloud.sandboxes()[0]["pids"] == []


@only_e2b
@in_loop
async def test_e2b_clamps_renewal_silently(cloud):
    guest = await Guest.start(cloud, "exec cat")
    cloud.set(lifetime_cap=0.2)
    await guest.sandbox.set_timeout(999)
    with pytest.raises(e2b.SandboxNotRunningException):
        await guest.end
    with pytest.raises(e2b.SandboxNotFoundException):
        await guest.sandbox.set_timeout(1)


@only_e2b
@in_loop
async def test_e2b_concurrent_unary_input_has_no_order_and_is_logged(cloud):
    guest = await Guest.start(cloud, "exec cat")
    lines = [f"{number:03}" for number in range(100)]
    await asyncio.gather(*(guest.send(line + "\n") for line in lines))
    await eventually(lambda: sorted(guest.output.split()) == lines)
    assert guest.output.split() != lines and cloud.logged("042\n")


@only_superserve
@in_loop
async def test_superserve_update_does_not_restart_the_clock(cloud):
    guest = await Guest.start(cloud, "exec cat", timeout_seconds=99)
    await asyncio.sleep(1)
    await guest.sandbox.update(timeout_seconds=1)
    await asyncio.sleep(0.05)
    assert cloud.sandboxes()[0]["state"] == "paused"
    result = await guest.end
    assert result.exit_code == 0 and "lost" in result.stderr
    await guest.sandbox.files.write(cloud.sandboxes()[0]["root"] + "/tmp/file", b"")
    assert [request["op"] for request in cloud.requests()[-3:]] == ["upload", "activate", "upload"]
    await guest.sandbox.update(auto_delete_seconds=0)
    await eventually(lambda: not cloud.sandboxes())


@only_superserve
@in_loop
async def test_superserve_full_stdin_blocks_signals_and_pongs(cloud):
    cloud.set(ping_interval=0.45)
    guest = await Guest.start(cloud, "exec sleep 99")
    await guest.send(bytes(200_000))
    await guest.handle.kill("SIGTERM")
    with pytest.raises(superserve.SandboxError, match="closed before"):
        await guest.end


@only_superserve
@in_loop
async def test_superserve_oversize_commands(cloud):
    commands = (await create(cloud)).commands
    result = await (await commands.spawn("#" * 2**17)).wait()
    assert result.exit_code == 0 and "too long" in result.stderr
    with pytest.raises(Exception, match=r"size limit|1009"):
        await (await commands.spawn("#" * 2**22)).wait()


def test_everything_dies_with_the_test_process():
    script = """
import os, e2b
from tests.standins import StandIn
cloud = StandIn("e2b")
os.environ.update(cloud.env)
print(e2b.Sandbox.create().commands.run("exec sleep 99", background=True).pid, cloud.sandboxes()[0]["root"], flush=True)
os._exit(0)
"""
    # The server shares the script's stderr, so this returns only once the server has gone too.
    pid, root = subprocess.run([sys.executable, "-c", script], cwd=PROJECT, capture_output=True).stdout.decode().split()
    assert not is_alive(int(pid)) and not Path(root).parent.exists()
