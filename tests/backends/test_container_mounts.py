"""Mounts on the real engines. The decoys are files and sockets that the tests make."""

import json
import logging
import os
import socket
import subprocess
import uuid

import pytest

from sandbox_rlm import Directory
from sandbox_rlm.backends import VolumeClaim
from sandbox_rlm.backends.containers import docker
from sandbox_rlm.cache import cache_directory
from tests.backends.test_local_mounts import METADATA, PRELUDE, WRITES, state_of
from tests.support import terminal
from tests.transfer.test_sources import write

on_an_engine = pytest.mark.engines("docker", "podman", "gvisor")
on_a_cluster = pytest.mark.engines("kubernetes")
HELPERS = PRELUDE.replace("input()", "'data'")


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
def test_an_engine_that_does_not_see_the_hosts_disk_gets_a_copy(contained, data, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "sandbox_rlm")
    monkeypatch.setattr(docker, "_make_blanks", lambda name: tmp_path / "only-on-the-host")
    box = contained(mounts={"data": data})
    assert box("import os; [os.path.islink('data'), open('data/sub/a.txt').read()]") == [False, "data"]
    assert "Copying mounts['data']" in caplog.text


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
