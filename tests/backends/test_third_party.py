"""What docs/your-own-backend.md claims of its example, beyond the behaviour suite, and what it claimed in 0.1.0."""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
import uuid

import psutil
import pytest

from tests.stored import backend_0_1
from tests.support import eventually, terminal
from tests.third_party import BACKEND, bubblewrap, make_backend


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (directory := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


@pytest.fixture(params=["plain", "bubblewrap"])
def wrapper(request, tmp_path):
    if request.param == "plain":
        return []
    if not shutil.which("bwrap") or subprocess.run([*bubblewrap(), "python3", "-V"], cwd=tmp_path).returncode:
        pytest.skip("bwrap does not work here")
    return bubblewrap()


def test_it_runs_steps_and_leaves_no_process_or_file(interpreters, wrapper, scratch):
    mark = uuid.uuid4().hex

    def marked():
        return [each for each in psutil.process_iter(["cmdline"]) if mark in (each.info["cmdline"] or ())]

    box = interpreters(backend=pickle.loads(pickle.dumps(make_backend(*wrapper))), files={"locked/a": b"a"})
    assert box("len(text), open('locked/a').read()", {"text": "x" * 2**23}) == (2**23, "a")
    start = "subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(300)', mark])"
    box(f"import os, subprocess, sys; os.chmod('locked', 0); child = {start}", {"mark": mark})
    eventually(marked)
    box.shutdown()
    eventually(lambda: not marked())
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize("wrapper", ["bubblewrap"], indirect=True)
def test_under_bubblewrap_the_guest_sees_nothing_of_the_host(interpreters, wrapper, tmp_path, monkeypatch):
    monkeypatch.setenv("HOST_ONLY", "1")
    box = interpreters(backend=make_backend(*wrapper))
    box("import os, socket")
    assert box("os.path.exists(path), 'HOST_ONLY' in os.environ", {"path": str(tmp_path)}) == (False, False)
    assert box("os.readlink('/proc/self/ns/net')") != os.readlink("/proc/self/ns/net")


@pytest.mark.parametrize("options", [{"template": "base"}, {"network": True}])
def test_it_refuses_what_it_cannot_honour(interpreters, options):
    with terminal("Leave out template and network"):
        interpreters(backend=make_backend(), **options).start()


def test_it_is_as_short_as_the_page_says():
    assert len(list(filter(None, BACKEND.splitlines()))) == 31


@pytest.mark.parametrize(("wrapper", "said"), [(["/no/such/wrapper"], "No such file"), (["false"], "exit status 1")])
def test_a_broken_wrapper_is_reported_and_leaves_nothing(interpreters, scratch, wrapper, said):
    with terminal(said):
        interpreters(backend=make_backend(*wrapper)).start()
    assert list(scratch.iterdir()) == []


def test_the_example_of_0_1_still_works(interpreters, scratch):
    backend = backend_0_1.WrapperBackend(["env", f"PATH={os.path.dirname(sys.executable)}{os.pathsep}{os.defpath}"])
    box = interpreters({"twice": lambda n: 2 * n}, backend=backend, files={"a": b"a"}, sandbox_timeout=0.2)
    assert box("kept = twice(len(text)); kept, open('a').read()", {"text": "x" * 2**23}) == (2**24, "a")
    time.sleep(1.2)  # its `renew` does nothing, since nothing expires; a lease is at least a second
    assert box("kept") == 2**24
    box.shutdown()
    assert list(scratch.iterdir()) == []
