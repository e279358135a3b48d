"""Real libraries and commands, in one sandbox for each way of running them."""

import os
import sys
import textwrap

import pytest

from sandbox_rlm import SandboxInterpreter
from tests.backends.kernels import NO_NAMESPACES, patch_launcher
from tests.programs.programs import COMMANDS, LIBRARIES, PACKAGES, PRELUDE
from tests.support import error_of, eventually


@pytest.fixture(scope="module", params=["namespaces", "no namespaces"] if sys.platform == "linux" else ["macOS"])
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def local(mode, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if mode == "no namespaces":
            patch_launcher(patch, tmp_path_factory.mktemp("launcher"), NO_NAMESPACES)
        box = SandboxInterpreter(backend="local")
        box(PRELUDE)
    with box:
        if mode == "namespaces" and box("os.getppid()") != 1:
            pytest.skip("this machine denies user namespaces")
        yield box


@pytest.mark.parametrize("name", LIBRARIES)
def test_library(local, name):
    local(textwrap.dedent(LIBRARIES[name]))


@pytest.mark.parametrize("name", COMMANDS)
def test_command(local, name):
    if not local(f"import shutil; shutil.which({name!r})"):
        pytest.skip(f"{name} is not installed in a system directory")
    local(textwrap.dedent(COMMANDS[name]))


def test_tmp_works_or_the_error_names_a_place_that_does(local, mode):
    code = "open('/tmp/written-by-the-guest', 'w').close()"
    if mode == "namespaces":
        local(code)
        code = "open('/usr/x', 'w')"
    place = local("os.environ['TMPDIR']")
    assert f"write files under the working directory or {place}" in error_of(local, code)
    local(f"open('{place}/x', 'w').close()")


def test_a_terminal_works_or_the_error_says_to_use_pipes(local, mode):
    code = "import pty; ours, theirs = pty.openpty(); subprocess.run('tty', stdin=theirs, stdout=theirs)"
    if mode == "no namespaces":
        assert "Use pipes" in error_of(local, code)
    else:
        assert local(f"{code}; os.read(ours, 99)").startswith(b"/dev/")


def test_proc_works_or_the_error_says_what_to_use(local, mode):
    for code in ("import psutil; psutil.Process().memory_info().rss", "len(open('/proc/self/status').read())"):
        if mode == "no namespaces":
            assert "use resource.getrusage()" in error_of(local, code)
        elif mode == "namespaces":
            assert local(code) > 0


def test_the_error_from_a_manager_says_what_to_use(local):
    assert "Use a Queue" in error_of(local, "import multiprocessing; multiprocessing.Manager()")


@pytest.mark.timeout(600)
def test_libraries_work_when_shipped_to_a_cloud(interpreters, standins):
    """All of them come to several hundred MB, so by default only the light ones go."""
    names = list(LIBRARIES) if os.environ.get("SANDBOX_RLM_TEST_SHIP_ALL") else ["duckdb", "sqlite", "pytest"]
    box = interpreters(backend="e2b", packages=[each for name in names for each in PACKAGES[name]], start_timeout=400)
    box(PRELUDE)
    for name in names:
        box(textwrap.dedent(LIBRARIES[name]))
    box.shutdown()
    eventually(lambda: not standins["e2b"].sandboxes(), seconds=120)


@pytest.mark.parametrize("name", ["local", "e2b"])
def test_a_torch_loader_that_would_hang_says_what_to_use(interpreters, name):
    """torch is too large to install here, so this has only the shape of its loader."""
    loader = b"class DataLoader:\n num_workers = 0\n def __iter__(self): return iter([42])"
    files = {"torch/__init__.py": b"", "torch/utils/data/dataloader.py": loader}
    box = interpreters(backend=name, files=files, setup="import sys; sys.path.insert(0, '')")
    assert box("from torch.utils.data.dataloader import DataLoader; loader = DataLoader(); [*loader]") == [42]
    if name == "local":
        assert "num_workers=0" in error_of(box, "loader.num_workers = 2; [*loader]")
    else:
        assert box("loader.num_workers = 2; [*loader]") == [42]
