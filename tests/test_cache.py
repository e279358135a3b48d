"""The host's cache, and what local guests share from it."""

import os
import re
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sandbox_rlm import cache
from sandbox_rlm.cache import bytecode_directory, cache_directory
from sandbox_rlm.packages import bytecode
from tests.backends.kernels import NO_NAMESPACES, patch_launcher
from tests.packages.wheels import make_wheel
from tests.support import error_of, eventually, run_python


@pytest.fixture
def root(monkeypatch, tmp_path):
    monkeypatch.setenv("SANDBOX_RLM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def use(key, size=400_000):
    with cache.cached("file", key, lambda path: path.write_bytes(bytes(size))) as path:
        return path


def test_a_damaged_entry_is_rebuilt(root):
    path = use("a", 3)
    for damage in (lambda: path.write_bytes(b"\0"), lambda: path.write_bytes(b"abc"), path.unlink):
        damage()
        assert use("a", 3).read_bytes() == bytes(3)
    path.with_name("seal").unlink()
    assert use("a", 4).read_bytes() == use("a", 5).read_bytes() == bytes(4)

    def build(folder):
        (folder / "package").mkdir(parents=True)
        (folder / "package/module.py").touch()

    for _ in range(2):
        with cache.cached("layer", "b", build) as folder:
            (folder / "package/module.py").unlink()


def test_what_was_used_longest_ago_is_evicted_unless_it_is_in_use(root, monkeypatch):
    monkeypatch.setenv("SANDBOX_RLM_CACHE_MB", "1")
    with cache.cached("file", "held", lambda path: path.write_bytes(b"x")) as held:
        (root / "not ours").write_bytes(bytes(2_000_000))
        (abandoned := root / ".building-killed").mkdir()
        first, second = use(1), use(2)
        for age, path in enumerate([abandoned, *(each.with_name("seal") for each in (held, first, second))]):
            os.utime(path, (age, age))
        use(1)
        third = use(3)
        assert [path.exists() for path in (held, first, second, third, abandoned)] == [True, True, False, True, False]
    use(4, 2_000_000)
    assert not held.exists() and (root / "not ours").exists()


def test_builders_that_race_end_up_with_one_entry(root, monkeypatch):
    class Unshared(dict):  # as in separate processes
        def __missing__(self, key):
            return threading.Lock()

    monkeypatch.setattr(cache, "_building", Unshared())
    together = threading.Barrier(4)

    def read(number):
        with cache.cached("file", "key", lambda path: (path.write_text(str(number)), together.wait())) as path:
            return path.read_text()

    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(read, range(4)))) == 1
    assert len(list(root.glob("*-*"))) == 1


def on_host(box, path):
    """With namespaces, a guest has a path of its own for the layers that it is lent."""
    return Path(path.replace("/sandbox-rlm/layers", box._session._repl.connection.sandbox.layer_directory))


@pytest.mark.parametrize("namespaces", [True, False] if sys.platform == "linux" else [True])
def test_local_guests_share_compiled_packages_and_cannot_change_them(namespaces, interpreters, tmp_path, monkeypatch):
    if not namespaces:
        patch_launcher(monkeypatch, tmp_path, NO_NAMESPACES)
    wheel = make_wheel(tmp_path, "kept", files={"tool.py": "def main(): print('ran')"}, scripts="tool = tool:main")
    first = interpreters(packages=[wheel])
    paths = first("import fcntl, kept, os; [kept.__file__, kept.__spec__.cached]")
    module, compiled = (on_host(first, path) for path in paths)
    assert module.is_relative_to(cache_directory()) and compiled.exists()
    for change in ("open(kept.__file__, 'w')", "os.unlink(kept.__spec__.cached)", "open(kept.__file__ + 'c', 'w')"):
        assert re.search("PermissionError|Read-only", error_of(first, change))
    before = module.stat().st_ctime_ns
    for change in ("os.chmod(kept.__file__, 0)", "os.utime(kept.__file__, (0, 0))"):
        first(f"try: {change}\nexcept OSError: pass")
    assert module.stat().st_ctime_ns == before
    first("layer = os.open(os.path.dirname(kept.__file__), os.O_RDONLY); fcntl.flock(layer, fcntl.LOCK_EX)")
    second = interpreters(packages=[wheel])
    path, output = second("import kept, subprocess; [kept.__file__, subprocess.getoutput('tool')]")
    assert module.samefile(on_host(second, path)) and output == "ran"


@pytest.mark.parametrize("namespaces", [True, False] if sys.platform == "linux" else [True])
def test_a_guest_cannot_read_what_was_cached_for_another(namespaces, root, interpreters, tmp_path, monkeypatch):
    if not namespaces:
        patch_launcher(monkeypatch, tmp_path, NO_NAMESPACES)
    stranger, wheel = interpreters(), make_wheel(tmp_path, "private")
    stranger.start()
    owners = [interpreters(packages=[wheel]) for _ in range(2)]
    for owner in owners:
        owner("import private")
    owners[0].shutdown()
    paths = list(root.rglob("private.py"))
    assert len(paths) == 3  # the entry, a spare, and a copy that is in use
    for path in paths:
        assert re.search("PermissionError|FileNotFoundError", error_of(stranger, f"open({str(path)!r})"))


def test_a_closed_sandbox_leaves_its_copy_of_a_layer_for_the_next(root, interpreters, tmp_path):
    wheel, directories = make_wheel(tmp_path, "kept"), []
    for _ in range(2):
        with interpreters(packages=[wheel]) as box:
            directories.append(box("import kept, os; os.stat(os.path.dirname(kept.__file__)).st_ino"))
        [spare] = root.glob("*-layer/spare-*")
        assert spare.stat().st_ino == directories[0] and not list(root.glob("shared/sandbox-local-*"))
    assert directories[0] == directories[1]


@pytest.mark.parametrize("keeps_time", [False, True])
def test_bytecode_that_was_zeroed_breaks_no_import(root, interpreters, tmp_path, keeps_time):
    wheel = make_wheel(tmp_path, "kept")
    with interpreters(packages=[wheel]) as box:
        box("import kept")
    [compiled] = root.glob("*-layer/layer/__pycache__/kept.*")
    before, status = compiled.read_bytes(), compiled.stat()
    compiled.write_bytes(zeroed := before[:16].ljust(len(before), b"\0"))
    if keeps_time:
        os.utime(compiled, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert interpreters(packages=[wheel])("import kept; kept.__name__") == "kept"
    assert keeps_time or compiled.read_bytes() != zeroed


def test_a_copy_of_the_cache_with_other_times_is_not_rebuilt(root, tmp_path):
    def build(folder):
        folder.mkdir()
        (folder / "module.py").write_text("first")

    with cache.cached("layer", "key", build) as folder:
        os.utime(folder / "module.py", (1, 1))
    assert (cache.lend("layer", "key", None, tmp_path) / "module.py").read_text() == "first"


def test_the_directory_of_a_killed_sandbox_is_removed_and_that_of_an_old_one_is_not(root, interpreters):
    interpreters()("1")
    [live] = root.glob("shared/sandbox-*")
    shutil.copytree(live, killed := root / "shared/sandbox-killed")
    for directory in (live, killed):
        os.utime(directory, (0, 0))
    cache.trim()
    assert live.exists() and not killed.exists()


def test_bytecode_is_kept_apart_for_each_set_of_installed_packages(root, tmp_path, monkeypatch):
    directories = [bytecode_directory()]
    (site := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(site)
    directories.append(bytecode_directory())
    (site / "private").mkdir()
    assert len({*directories, bytecode_directory()}) == 3


@pytest.mark.skipif(sys.platform == "win32", reason="it cannot fork")
def test_a_child_that_is_forked_during_a_build_does_not_wait_for_it(root):
    script = """
        import os, signal, threading
        from sandbox_rlm import cache

        def use(build):
            with cache.cached("file", "key", build) as path:
                return path.read_text()

        building, forked = threading.Event(), threading.Event()
        threading.Thread(target=use, args=[lambda path: (path.touch(), building.set(), forked.wait())]).start()
        building.wait()
        if os.fork() == 0:
            signal.alarm(30)
            print(use(lambda path: path.write_text("built")), flush=True)
            os._exit(0)
        os.wait()
        forked.set()
    """
    assert run_python(script) == "built\n"


def test_the_host_compiles_what_a_local_guest_had_to_and_nothing_private(root, interpreters, tmp_path, monkeypatch):
    (site := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(site)
    (secret := tmp_path / "secret.py").write_text("key = 1")
    (site / "link.py").symlink_to(secret)
    step = (
        "import sys; sys.path.append(site); compiled = []\n"
        "sys.addaudithook(lambda event, args: event == 'compile' and compiled.append(args[1]))\n"
        "import bare; [bare.value, bare.__file__ in compiled]"
    )

    def call():
        result = interpreters()(step, {"site": str(site)})
        eventually(lambda: "sandbox-rlm-bytecode" not in [thread.name for thread in threading.enumerate()])
        return result

    bytecode.compile_later([str(secret), f"{site}/link.py", f"{site}/../secret.py"])
    (site / "bare.py").write_text("value = 1")
    assert [call(), call()] == [[1, True], [1, False]]
    [compiled] = root.glob(f"shared/*-bytecode/*{tmp_path}/**/*.pyc")
    compiled.write_bytes(compiled.read_bytes()[:30])
    assert call() == [1, True]
    (site / "bare.py").write_text("value = 22")
    assert call() == [22, True] and sorted(os.listdir(site)) == ["bare.py", "link.py"]
