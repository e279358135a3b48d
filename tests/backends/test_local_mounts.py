"""Mounts on the local backend, in each way that it confines. The decoys are files and sockets that the tests make."""

import asyncio
import os
import socket
import sys
import tempfile
import textwrap

import pytest

from sandbox_rlm.backends import BackendError, LocalBackend, Mount, Spec
from tests.backends.kernels import NO_NAMESPACES, imitating_macos, patch_launcher, starting

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these tests stand in for other kernels with seccomp")

MODES = {
    "namespaces": "",
    "no private /proc": "from sandbox_rlm.backends.local import namespaces; namespaces.mount_proc = lambda: False",
    "first landlock": "landlock.version = lambda: 1",
    "no namespaces": NO_NAMESPACES,
    "first landlock, no namespaces": f"landlock.version = lambda: 1; {NO_NAMESPACES}",
    "macOS": None,
}

PRELUDE = """
import os, socket, sys
top = input()

def fails(action, *arguments):
    try:
        action(*arguments)
    except OSError:
        return True
    return False

def gives_nothing(path):
    try:
        return not (os.listdir(path) if os.path.isdir(path) else open(path).read())
    except OSError:
        return True
"""

WRITES = """
file = top + "/sub/a.txt"
assert open(file).read() == "data" and os.listdir(top + "/sub") == ["a.txt"]
for mode in ("w", "a", "r+"):
    assert fails(open, file, mode), mode
assert fails(os.open, file, os.O_RDONLY | os.O_TRUNC)
assert fails(os.truncate, file, 0)
assert fails(open, top + "/new", "w")
assert fails(os.mkdir, top + "/new")
assert fails(os.symlink, "x", top + "/new")
assert fails(os.unlink, file)
assert fails(os.rename, file, top + "/sub/b.txt")
assert fails(os.rename, file, "taken")
assert fails(os.link, file, "linked")
assert fails(open, f"/proc/self/fd/{os.open(file, os.O_RDONLY)}", "w")
"""
METADATA = """
assert fails(os.chmod, file, 0o600) and fails(os.utime, file, (0, 0)) and fails(os.setxattr, file, "user.x", b"x")
"""


@pytest.fixture(autouse=True, params=["cold", "warm"])
def starts(request, monkeypatch):
    with starting(monkeypatch, request.param):
        yield


@pytest.fixture(params=MODES)
def mode(request, monkeypatch, tmp_path):
    patch_launcher(
        monkeypatch, tmp_path, imitating_macos(tmp_path) if request.param == "macOS" else MODES[request.param] or "0"
    )
    if request.param != "macOS" and "no namespaces" not in request.param and run("print(os.getpid())") != "1\n":
        pytest.skip("this machine denies user namespaces")
    return request.param


@pytest.fixture
def data(tmp_path):
    top = tmp_path / 'odd, "name": here'
    (top / "sub").mkdir(parents=True)
    (top / "sub/a.txt").write_text("data")
    (top / "sub/a.txt").chmod(0o666)
    return top


def run(code, source=None, hidden=(), **settings):
    """All that the code printed, with `top` as the mount's path."""

    async def main():
        mounts = (Mount("data", str(source), hidden),) if source else ()
        box, output = await LocalBackend(**settings).create(Spec(None, False, {}, 60, {}, mounts=mounts)), bytearray()
        try:
            await box.run(["-u", "-X", "utf8", "-c", PRELUDE + textwrap.dedent(code)], output.extend, output.extend)
            await box.send(f"{box.mounted.get('data')}\n".encode())
            await asyncio.wait_for(box.wait(), 60)
        finally:
            await box.close()
        return output.decode()

    return asyncio.run(main())


def state_of(top):
    return {path: (path.lstat().st_ctime_ns, path.is_file() and path.read_bytes()) for path in [top, *top.rglob("*")]}


def test_a_mount_cannot_be_written_and_outlasts_its_sandbox(mode, data):
    before = state_of(data)
    # The imitation of macOS has only Landlock, which does not cover metadata.
    assert run(WRITES + METADATA * (mode != "macOS") + "print('held')", data) == "held\n"
    assert state_of(data) == before


def test_a_mount_cannot_be_escaped(mode, data, tmp_path):
    (decoy := tmp_path / "decoy").write_text("decoy")
    (data / "absolute").symlink_to(decoy)
    (data / "relative").symlink_to("../decoy")
    (data / "up").symlink_to("..")
    (data / "inner").symlink_to("sub/a.txt")
    code = f"""
        assert open(top + "/inner").read() == "data"
        for path in ("absolute", "relative", "up/decoy", "../decoy", "sub/../../decoy"):
            assert fails(open, top + "/" + path), path
        assert fails(open, {str(decoy)!r})
        assert fails(os.listdir, {str(tmp_path)!r})
        print("held")
    """
    assert run(code, data) == "held\n"


def test_a_file_is_mounted_without_its_neighbours(mode, data):
    (data / "sub/decoy").write_text("decoy")
    code = """
        assert fails(open, top, "a") and fails(open, os.path.dirname(os.path.realpath(top)) + "/decoy")
        print(os.path.basename(top), open(top).read())
    """
    assert run(code, data / "sub/a.txt") == "a.txt data\n"


def test_what_must_be_hidden_is_hidden_or_the_start_is_refused(mode, data, monkeypatch):
    (data / ".env").write_text("decoy")
    (data / "sub/.ssh").mkdir()
    (data / "sub/.ssh/key").write_text("decoy")
    monkeypatch.chdir(data)
    code = f"""
        for name in (".env", "sub/.ssh", "sub/.ssh/key"):
            assert gives_nothing(top + "/" + name) and gives_nothing({str(data)!r} + "/" + name), name
        assert fails(open, top + "/.env", "w") and fails(open, top + "/sub/.ssh/new", "w")
        assert fails(lambda: socket.socket(socket.AF_UNIX).connect(top + "/socket"))
        print(open(top + "/sub/a.txt").read())
    """
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
        listener.listen()
        output = run(code, data, hidden=(".env", "sub/.ssh", "socket", "since deleted"))
    if "no namespaces" in mode:
        assert output.startswith("mounts['data'] holds '.env', 'sub/.ssh', 'socket' and 1 more") and "files=" in output
    else:
        assert output == "data\n"


def test_macos_refuses_to_start_if_its_profile_hides_nothing(data, monkeypatch, tmp_path):
    (data / ".env").write_text("decoy")
    module = "sys.modules['sandbox_rlm.backends.local.macos']"
    without_denials = (
        "lambda plan, real=m.profile_arguments: [x.replace('(deny file-r', '(allow file-r') for x in real(plan)]"
    )
    patch_launcher(
        monkeypatch, tmp_path, f"{imitating_macos(tmp_path)}; m = {module}; m.profile_arguments = {without_denials}"
    )
    assert "could still read '.env' in mounts['data']" in run("print('ran')", data, hidden=(".env",))


def test_a_mount_does_not_count_against_the_disk_cap(mode, data):
    (data / "large").write_bytes(os.urandom(2**20) * 24)
    code = """
        import time
        os.symlink(top, "data")
        for number in range(3):
            with open(str(number), "wb") as file:
                file.write(bytes(2**21))
            time.sleep(0.2)
        print(len(open("data/large", "rb").read()) >> 20)
    """
    assert run(code, data, scratch_mb=16) == "24\n"
    assert (data / "large").exists()


def test_the_directory_of_all_sandboxes_cannot_be_mounted():
    with pytest.raises(BackendError, match=r"mounts\['data'\] holds the temporary directory"):
        run("", os.path.realpath(tempfile.gettempdir()))
