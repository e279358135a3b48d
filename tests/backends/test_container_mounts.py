"""Mounts and lent packages on the real engines. The decoys are files and sockets that the tests make."""

import json
import logging
import os
import re
import socket
import subprocess
import sys
import uuid
from types import SimpleNamespace

import pytest

from sandbox_rlm import Directory, SandboxInterpreter
from sandbox_rlm.backends import VolumeClaim
from sandbox_rlm.backends.containers import docker
from sandbox_rlm.cache import cache_directory
from sandbox_rlm.packages import host_dspy
from tests.backends.test_local_mounts import METADATA, PRELUDE, WRITES, state_of
from tests.packages.wheels import make_wheel
from tests.support import eventually, terminal
from tests.transfer.test_sources import write

on_an_engine = pytest.mark.engines("docker", "podman", "gvisor")
on_a_cluster = pytest.mark.engines("kubernetes")
HELPERS = PRELUDE.replace("input()", "'data'")
LAYERS = "/sandbox-rlm-layers"


@pytest.fixture
def contained(engine, interpreters):
    return lambda **options: interpreters(backend=engine.backend(), **options)


@pytest.fixture
def data(tmp_path):
    """Anyone may write it, so only the mount stands in the way."""
    top = write(tmp_path / 'odd, "name": a=b', {"sub/a.txt": "data"})
    for path in (top, top / "sub", top / "sub/a.txt"):
        path.chmod(0o777)
    return top


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SANDBOX_RLM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def wheels(cache, tmp_path, monkeypatch):
    """They are all that the index has, so DSPy must need nothing."""
    (index := tmp_path / "index").mkdir()
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_FIND_LINKS", str(index))
    monkeypatch.setattr(host_dspy, "requirements", list)
    return {name: make_wheel(index, name) for name in ("first", "second")}


@pytest.fixture(params=["refuses", "binds an empty directory"])
def other_disk(request, tmp_path, monkeypatch):
    """The engine finds other things than the host at the same paths. Gives the paths that it was asked to bind."""
    asked, bind, theirs = [], docker._bind, tmp_path / "theirs"
    if request.param != "refuses":
        theirs.mkdir()
    monkeypatch.setattr(docker, "_bind", lambda source, target: asked.append(source) or bind(theirs, target))
    monkeypatch.setattr(docker, "_refuse_binds", set())
    return asked


@pytest.fixture
def claim(engine, data):
    """The name of a claim on `data`. The test cluster's node is this machine."""
    name = f"data-{uuid.uuid4().hex[:8]}"
    both = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    volume = both | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(data.parent), "type": "Directory"}}
    request = both | {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": name}
    data.parent.chmod(0o755)
    data.rename(data.with_name("plain"))
    for kind, spec in (("PersistentVolume", volume), ("PersistentVolumeClaim", request)):
        manifest = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
        engine.cluster.admin("create", "--filename=-", input=json.dumps(manifest))
    yield name
    engine.cluster.admin("delete", "--wait=false", "pvc,pv", name)


@on_an_engine
def test_a_mount_cannot_be_written(contained, data):
    before = state_of(data)
    with contained(mounts={"data": data, "one.txt": data / "sub/a.txt"}) as box:
        assert box(HELPERS + WRITES + METADATA + "fails(open, 'one.txt', 'a')") is True
        name = box.sandbox_id
    assert state_of(data) == before
    assert not list(cache_directory().rglob(f"*{name}"))


@on_an_engine
def test_a_mount_cannot_be_escaped(contained, data, tmp_path, monkeypatch):
    decoy = write(tmp_path, {"decoy": "decoy"}) / "decoy"
    (data / "out-absolute").symlink_to(decoy)
    (data / "out-relative").symlink_to("../decoy")
    monkeypatch.chdir(data)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
        listener.listen()
        os.chmod("socket", 0o777)
        box = contained(mounts={"data": Directory(data, exclude=["out-*"])})
        box(HELPERS)
        for path in ("data/out-absolute", "data/out-relative", "data/../decoy", str(decoy)):
            assert box("fails(open, path)", {"path": path}) is True
        assert box("fails(socket.socket(socket.AF_UNIX).connect, 'data/socket')") is True
        assert box("fails(open, 'data/socket', 'w')") is True


@pytest.mark.engines("podman")  # the tests run in its namespaces, where a new file system is theirs alone
def test_a_file_system_inside_a_mount_is_read_only_too(contained, data):
    (inner := data / "in ner").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=777", "tmpfs", inner]).returncode:
        pytest.skip("it needs the right to mount")
    try:
        write(inner, {"b.txt": "inner"})
        with contained(mounts={"data": data}) as box:
            box(HELPERS)
            assert box("[open('data/in ner/b.txt').read(), fails(open, 'data/in ner/new', 'w')]") == ["inner", True]
    finally:
        subprocess.run(["umount", "--lazy", inner], check=True)


@on_an_engine
def test_an_engine_that_does_not_see_the_hosts_disk_gets_a_copy(contained, data, other_disk, caplog):
    caplog.set_level(logging.INFO, "sandbox_rlm")
    box = contained(mounts={"data": data})
    assert box("import os; [os.path.islink('data'), open('data/sub/a.txt').read()]") == [False, "data"]
    assert "Copying mounts['data']" in caplog.text


@on_an_engine
def test_packages_are_lent_read_only_and_only_to_the_container_that_asked(contained, wheels, cache):
    umask = os.umask(0o077)
    try:
        box, other = contained(packages=[wheels["first"]], installable=["second"]), contained()
        box(HELPERS)
        files = box("import first, second; [first.__file__, second.__file__, second.__cached__]")
    finally:
        os.umask(umask)
    assert all(file.startswith(f"{LAYERS}/") and box(f"bool(open({file!r}, 'rb').read())") for file in files)
    assert box("fails(open, first.__file__, 'a'), fails(os.mkdir, top + '/new')", {"top": LAYERS}) == (True, True)
    assert re.search(rf" {LAYERS} \S+ ro\b", box("open('/proc/self/mounts').read()"))
    assert other(f"import os; os.listdir({LAYERS!r})") == [".proof"]
    assert {path.stat().st_mode & 0o777 for path in cache.glob("shared/sandbox-*")} == {0o700}
    box.shutdown(), other.shutdown()
    eventually(lambda: not list(cache.glob("shared/sandbox-*")))
    assert len(list(cache.glob("*-layer/spare-*"))) == 2
    again = contained(packages=[wheels["first"]], installable=["second"])
    assert again("import first, second; [first.__file__, second.__file__, second.__cached__]") == files
    assert not list(cache.glob("*-layer/spare-*"))


@on_an_engine
def test_an_engine_that_does_not_see_the_hosts_disk_gets_uploads(contained, wheels, cache, other_disk):
    for _ in range(2):
        assert contained(packages=[wheels["first"]])("import first; first.__file__").startswith("/tmp/")
    assert len(other_disk) == 1 and not list(cache.glob("shared/sandbox-*"))


@on_an_engine
def test_another_python_gets_uploads(contained, wheels, monkeypatch):
    monkeypatch.setattr(docker, "importlib", SimpleNamespace(util=SimpleNamespace(MAGIC_NUMBER=b"other")))
    assert contained(packages=[wheels["first"]])("import first; first.__file__").startswith("/tmp/")


@on_an_engine
def test_a_snapshot_holds_its_packages_and_its_copies_borrow_more(engine, wheels, cache):
    factory = SandboxInterpreter.factory(backend=engine.backend(), packages=[wheels["first"]], installable=["second"])
    with factory.prepare() as prepared, prepared() as box:
        assert not list(cache.glob("*-layer"))
        files = box.execute("import first, second; [first.__file__, second.__file__]")
    assert [file.startswith(LAYERS) for file in files] == [False, True]


@on_an_engine
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_hosts_layers_do_not_outlast_it_for_ever(engine, contained, cache, is_killed):
    contained()("1")
    [live] = cache.glob("shared/sandbox-*")
    script = f"import os, sandbox_rlm; (box := sandbox_rlm.SandboxInterpreter(backend={engine.name!r})).execute('1')"
    ended = subprocess.run([sys.executable, "-c", script + "; os.kill(os.getpid(), 9)" * is_killed])
    left = set(cache.glob("shared/sandbox-*")) - {live}
    assert (ended.returncode, len(left)) == ((-9, 1) if is_killed else (0, 0))
    for directory in (live, *left):
        os.utime(directory, (0, 0))
    contained()("1")
    eventually(lambda: not any(directory.exists() for directory in left))
    assert (live / "layers/.proof").exists()


@on_an_engine
def test_a_container_hides_so_many_things_and_no_more(contained, data):
    write(data, {f"{number}.env": "decoy" for number in range(200)})
    box = contained(mounts={"data": data})
    assert box("import glob; [open(path).read() for path in glob.glob('data/*.env')]") == [""] * 200
    write(data, {"last.env": "decoy"})
    with terminal(r"mounts\['data'\] has 201 things to hide"):
        contained(mounts={"data": data}).start()


@on_a_cluster
def test_a_claim_is_read_in_place_and_cannot_be_written(contained, claim, tmp_path):
    before = state_of(tmp_path / "plain")
    box = contained(mounts={"data": VolumeClaim(claim, "plain"), "all": VolumeClaim(claim)})
    assert box(HELPERS + WRITES + METADATA + "open('all/plain/sub/a.txt').read()") == "data"
    assert box("os.listdir('data/..')") == ["data"]
    assert state_of(tmp_path / "plain") == before


@on_a_cluster
def test_a_claim_that_is_missing_or_holds_a_credential_stops_the_start(contained, claim, tmp_path):
    with terminal('persistentvolumeclaim "absent" not found'):
        contained(mounts={"data": VolumeClaim("absent")}).start()
    write(tmp_path / "plain", {"sub/.env": "wanted", ".env.example": ""})
    with terminal("'data/sub/.env' would stay behind in a copy"):
        contained(mounts={"data": VolumeClaim(claim, "plain")}).start()
    box = contained(mounts={"data": VolumeClaim(claim, "plain", include=[".env"])})
    assert box("open('data/sub/.env').read()") == "wanted"
