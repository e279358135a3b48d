"""The host's cache, and what local guests share from it."""

import os
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sandbox_rlm.cache_location import shared_directory
from sandbox_rlm.transfer import bytecode, cache
from tests.backends.kernels import NO_NAMESPACES, patch_launcher
from tests.support import error_of, eventually
from tests.transfer.wheels import make_wheel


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
        with cache.cached("layer", "b", build, shared=True) as folder:
            (folder / "package/module.py").unlink()


def test_what_was_used_longest_ago_is_evicted_unless_it_is_in_use(root, monkeypatch):
    monkeypatch.setenv("SANDBOX_RLM_CACHE_MB", "1")
    with cache.cached("file", "held", lambda path: path.write_bytes(b"x"), shared=True) as held:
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


@pytest.mark.parametrize("namespaces", [True, False] if sys.platform == "linux" else [True])
def test_local_guests_share_compiled_packages_and_cannot_change_them(namespaces, interpreters, tmp_path, monkeypatch):
    if not namespaces:
        patch_launcher(monkeypatch, tmp_path, NO_NAMESPACES)
    wheel = make_wheel(tmp_path, "kept", files={"tool.py": "def main(): print('ran')"}, scripts="tool = tool:main")
    first = interpreters(packages=[wheel])
    module, compiled = map(Path, first("import fcntl, kept, os; [kept.__file__, kept.__spec__.cached]"))
    assert module.is_relative_to(shared_directory()) and compiled.exists()
    for change in ("open(kept.__file__, 'w')", "os.unlink(kept.__spec__.cached)", "open(kept.__file__ + 'c', 'w')"):
        assert re.search("PermissionError|Read-only", error_of(first, change))
    before = module.stat().st_ctime_ns
    for change in ("os.chmod(kept.__file__, 0)", "os.utime(kept.__file__, (0, 0))"):
        first(f"try: {change}\nexcept OSError: pass")
    assert module.stat().st_ctime_ns == before
    first("seal = open(path); fcntl.flock(seal, fcntl.LOCK_EX)", {"path": str(module.parents[1] / "seal")})
    second = interpreters(packages=[wheel])
    assert second("import kept, subprocess; [kept.__file__, subprocess.getoutput('tool')]") == [str(module), "ran"]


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
    [compiled] = root.glob(f"shared/bytecode{tmp_path}/**/*.pyc")
    compiled.write_bytes(compiled.read_bytes()[:30])
    assert call() == [1, True]
    (site / "bare.py").write_text("value = 22")
    assert call() == [22, True] and sorted(os.listdir(site)) == ["bare.py", "link.py"]
