"""`mounts`: the same program on every backend, whether the guest reads in place or gets a copy."""

import dataclasses
import logging
import os
import pickle
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import dspy
import pytest

from sandbox_rlm import Directory, File, SandboxInterpreter
from sandbox_rlm.backends import LocalBackend, Mount, VolumeClaim
from sandbox_rlm.packages import Packages
from sandbox_rlm.transfer import mounts
from tests.backends.kernels import NO_NAMESPACES, patch_launcher
from tests.standins.support import warnings_in
from tests.support import run_rlm, terminal
from tests.transfer.test_sources import write

IN_PLACE = ("local", "docker", "podman")
READ_ALL = """
import os
def read(path):
    try:
        return open(path).read()
    except OSError:
        return ""
paths = [f"{folder}/{name}" for folder, _, names in os.walk("data") for name in names]
{path: read(path) for path in paths if read(path)}
"""


class Ask(dspy.Signature):
    table: File = dspy.InputField()
    folder: Directory = dspy.InputField()
    answer: str = dspy.OutputField()
    back: Directory = dspy.OutputField()


@pytest.fixture
def data(tmp_path):
    return write(tmp_path / 'odd, "name": a=b', {"a.csv": "one", "sub/b.csv": "two"})


@pytest.fixture
def in_place(backend_name):
    return backend_name in IN_PLACE


@pytest.fixture
def can_hide(backend_name, make):
    if backend_name == "local" and sys.platform == "linux" and make()("import os; os.getppid()") != 1:
        pytest.skip("this machine denies user namespaces")


def test_a_directory_and_a_file_have_their_paths_and_the_host_keeps_them(make, data, in_place, caplog):
    caplog.set_level(logging.INFO, "sandbox_rlm")
    (data / "link.csv").symlink_to("sub/b.csv")
    box = make(mounts={"data": data, "in/é, one: .csv": str(data / "a.csv")}, files={"in/note": b"three"})
    assert box(READ_ALL) == {"data/a.csv": "one", "data/sub/b.csv": "two", "data/link.csv": "two"}
    assert box("[open(f'in/{name}').read() for name in sorted(os.listdir('in'))]") == ["three", "one"]
    assert ("Copying mounts['data']" not in caplog.text) == in_place
    (data / "a.csv").write_text("new")
    assert box("open('data/a.csv').read()") == ("new" if in_place else "one")
    box("import subprocess; subprocess.run('rm -rf data/* ./*', shell=True)")
    box.shutdown()
    assert sorted(path.name for path in data.rglob("*")) == ["a.csv", "b.csv", "link.csv", "sub"]


def test_a_mount_gives_away_no_more_than_a_copy(make, data, can_hide, caplog):
    write(data, {"repo/.gitignore": "private\n", "repo/code.py": "pass", "repo/prod.env": "SECRET"})
    for command in ("init -q", "add .", "-c user.name=a -c user.email=a@b commit -qm SECRET"):
        subprocess.run(["git", *command.split()], cwd=data / "repo", check=True)
    key = f"-----BEGIN PRIVATE KEY-----\n{'SECRET' * 10}"
    write(data, dict.fromkeys([".env", "sub/.ssh/id", "repo/private/a", "a.log", "raw/a"], "SECRET") | {"a.pem": key})
    write(data, {".npmrc": "wanted"})
    (data / "settings").symlink_to(".env")
    (data / "far").symlink_to(write(data.parent, {"outside": "SECRET"}) / "outside")
    os.mkfifo(data / "pipe")
    source = Directory(data, exclude=["*.log", "raw", "far"], include=[".npmrc"])
    shown = {"a.csv": "one", "sub/b.csv": "two", ".npmrc": "wanted", "repo/.gitignore": "private\n"}
    assert make(mounts={"data": source})(READ_ALL) == {
        f"data/{name}": text for name, text in (shown | {"repo/code.py": "pass"}).items()
    }
    [warning] = [each for each in warnings_in(caplog) if "Not sent" in each]
    assert "'data/.env' (credentials)" in warning and "'data/a.pem'" in warning and "a.log" not in warning


def test_inputs_under_a_mount_are_passed_by_reference(backend, data, can_hide, tmp_path):
    write(data, {"sub/.env": "SECRET"})
    factory = SandboxInterpreter.factory(backend=backend, mounts={"data": data}, output_dir=tmp_path / "out")
    assert "read-only" in factory.execution_instructions and "'data'" in factory.execution_instructions
    code = """
        import os
        assert not os.path.exists("sandbox_inputs") and table.read_text() == "one"
        SUBMIT(answer=f"{os.path.relpath(table)} {os.path.relpath(folder)}", back=folder)
    """
    result = run_rlm(Ask, factory, "print(1)", code, table=File(data / "a.csv"), folder=Directory(data / "sub"))
    assert "Left out of your files on purpose: 'data/sub/.env'" in result.trajectory[0]["output"]
    assert result.answer == "data/a.csv data/sub"
    assert result.back.path.is_relative_to(tmp_path / "out")
    assert {path.name: path.read_text() for path in result.back.path.iterdir()} == {"b.csv": "two"}


def test_an_input_that_the_mount_does_not_show_as_it_is_gets_a_copy(make, data, can_hide):
    write(data, {".env": "named"})
    box = make(mounts={"data": data, "single": (single := write(data.parent, {"single": "old"}) / "single")})
    box("import os")
    assert box("x.read_text()", {"x": File(data / ".env")}) == "named"
    assert box("sorted(os.listdir(x))", {"x": Directory(data, exclude=["a.*"])}) == ["sub"]
    assert box("sorted(os.listdir(x))", {"x": Directory(data, include=[".env"])}) == [".env", "a.csv", "sub"]
    write(data, {"a.csv": "changed", "sub/c.csv": "added", "new": "replaced"})
    (data / "new").replace(single)
    assert box("x.read_text()", {"x": File(data / "a.csv")}) == "changed"
    assert box("x.read_text()", {"x": File(single)}) == "replaced"
    assert box("sorted(os.listdir(x))", {"x": Directory(data / "sub")}) == ["b.csv", "c.csv"]


def test_an_input_is_still_there_after_code_deletes_the_mounts_name(make, data, in_place):
    box = make(mounts={"data": data})
    box("import os, subprocess; subprocess.run(['rm', '-r', 'data'])")
    assert box("x.read_text()", {"x": File(data / "a.csv")}) == "one"
    assert box("os.path.exists('sandbox_inputs')") != in_place


def test_prepare_copies_a_mount_at_most_once(backend, data, in_place, caplog, monkeypatch):
    monkeypatch.setattr(Packages, "_layers_for_dspy", lambda *_: [])
    caplog.set_level(logging.INFO, "sandbox_rlm")
    with SandboxInterpreter.factory(backend=backend, mounts={"data": data}).prepare() as prepared:
        for _ in range(2):
            with prepared() as box:
                code = "import os; [os.path.relpath(x), x.read_text()]"
                assert box(code, {"x": File(data / "a.csv")}) == ["data/a.csv", "one"]
    has_snapshots = "has no snapshots" not in caplog.text
    assert caplog.text.count("Copying mounts") == (0 if in_place else 1 if has_snapshots else 2)


@pytest.mark.once
def test_a_tree_is_looked_through_again_only_when_a_folder_has_changed(make, data, can_hide, monkeypatch):
    looks, look = [], mounts._look_through
    monkeypatch.setattr(mounts, "_look_through", lambda *arguments: looks.append(1) or look(*arguments))
    time.sleep(0.05)  # a folder that has only just changed is not trusted
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda box: box.start(), [make(mounts={"data": data}) for _ in range(3)]))
    assert len(looks) == 1
    write(data, {"sub/.env": "SECRET"})
    assert make(mounts={"data": data})(READ_ALL) == {"data/a.csv": "one", "data/sub/b.csv": "two"}


@pytest.mark.once
def test_what_cannot_be_mounted_stops_the_start(make, data, in_place):
    def refused(match, **options):
        with terminal(match):
            make(**options).start()

    refused(r"mounts\['data'\]: there is no file or directory at .*absent", mounts={"data": data / "absent"})
    refused(r"mounts\['sub'\] and a directory in files", mounts={"sub": data}, files={".": data})
    make(mounts={"sub": data}, files={".": Directory(data, exclude=["sub"])}).start()
    (data / "far").symlink_to(write(data.parent, {"outside": "x"}) / "outside")
    refused("'data/far' is a link to outside", mounts={"data": data})
    if in_place:
        refused("'data/far' is a link that is absolute or leaves", mounts={"data": Directory(data, follow_links=True)})
        refused('is a volume claim. Use backend="kubernetes"', mounts={"data": VolumeClaim("data")})


@pytest.mark.once
@pytest.mark.parametrize("name", ["sub/b.csv", "sub"])
def test_what_the_guest_cannot_read_stops_the_start(make, data, in_place, name):
    if not in_place:
        pytest.skip("the host reads the files for a copy")
    (data / name).chmod(0)
    try:
        with terminal(f"cannot read 'data/{name}'.*chmod|'data/{name}' cannot be read"):
            make(mounts={"data": data}).start()
    finally:
        (data / name).chmod(0o755)
    assert make(mounts={"data": data})("open('data/sub/b.csv').read()") == "two"


@pytest.mark.skipif(sys.platform != "linux", reason="it stands in for another kernel with seccomp")
def test_without_namespaces_a_credential_stops_the_start(interpreters, data, monkeypatch, tmp_path):
    patch_launcher(monkeypatch, tmp_path, NO_NAMESPACES)
    write(data, {".env": "wanted"})
    with terminal(r"mounts\['data'\] holds '.env'.*include="):
        interpreters(backend="local", mounts={"data": data}).start()
    box = interpreters(backend="local", mounts={"data": Directory(data, include=[".env"])})
    assert box("open('data/.env').read()") == "wanted"


@dataclasses.dataclass
class WithClaims:
    """A backend on which every claim is one directory."""

    directory: str
    name = "with claims"

    async def create(self, spec):
        mounted = tuple(Mount(mount.name, self.directory) for mount in spec.mounts)
        return await LocalBackend().create(dataclasses.replace(spec, mounts=mounted))


@pytest.mark.skipif(sys.platform == "win32", reason="the local backend refuses on Windows")
@pytest.mark.parametrize("name", ["sub/.env", ".docker/config.json", "sub/.git", "server.pem", "pipe"])
def test_a_claim_is_looked_through_by_the_guest(interpreters, data, name):
    write(data, {".env.example": "", "public.pem": "a certificate", "lost+found/a": ""})
    (data / "lost+found").chmod(0)
    if name == "pipe":
        os.mkfifo(data / name)
    else:
        write(data, {name: f"-----BEGIN PRIVATE KEY-----\n{'A' * 60}" if name == "server.pem" else "text"})
    backend = WithClaims(str(data))
    with terminal(f"'data/{name}' would stay behind in a copy"):
        interpreters(backend=backend, mounts={"data": VolumeClaim("data")}).start()
    box = interpreters(backend=backend, mounts={"data": VolumeClaim("data", include=[name])})
    assert box("open('data/a.csv').read()") == "one"
    (data / "lost+found").chmod(0o700)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mounts": ["data"]}, "must be a dict"),
        ({"mounts": {"a": b"bytes"}}, "a host path or a VolumeClaim"),
        ({"mounts": {".": "x"}}, "inside the guest's working directory"),
        ({"mounts": {"/data": "x"}}, "inside the guest's working directory"),
        ({"mounts": {"a": "x", "./a": "y"}}, "overlap"),
        ({"mounts": {"a/b": "x", "a": "y"}}, "overlap"),
        ({"mounts": {"outputs/a": "x"}}, "outputs/ has to be writable"),
        ({"mounts": {"a": "x"}, "files": {"a/b": b""}}, r"files\['a/b'\] would lie in mounts\['a'\]"),
    ],
)
def test_a_wrong_option_is_refused_where_it_is_written(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SandboxInterpreter.factory(**options)


def test_a_saved_factory_loads_where_its_mounts_do_not_exist(data):
    given = {"a": data, "b": Directory(data, exclude=["x"]), "c": VolumeClaim("data", "2024", include=[".env"])}
    saved = pickle.dumps(SandboxInterpreter.factory(mounts=given))
    shutil.rmtree(data)
    interpreter = pickle.loads(saved)()
    assert interpreter.mounts == given
    with terminal("there is no file or directory"):
        interpreter.start()
