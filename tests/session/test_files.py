"""`files`, `output_dir`, `write_file`, `read_file` and `packages`."""

import random
import sys
import zipfile
from unittest.mock import ANY

import pytest

from sandbox_rlm import File
from sandbox_rlm.backends import BY_NAME
from tests.support import error_of, terminal

AWKWARD = {
    "a/x.txt": b"first\r\n",
    "b/x.txt": b"\xff\xfes\x00e\x00",
    "empty": b"",
    ".hidden": b"\xef\xbb\xbf",
    "it's a name $(x) é.csv" if sys.platform == "win32" else 'it\'s a "name" $(x) é\n.csv': bytes(range(256)),
    "-rf/" + "long" * 50: b"x",
}
READ_TREE = """
import pathlib
{p.relative_to(top).as_posix(): p.read_bytes() for p in pathlib.Path(top).rglob('*') if p.is_file()}
"""
WRITE_OUTPUTS = """
for name, data in files.items():
    (path := pathlib.Path('outputs', name)).parent.mkdir(exist_ok=True)
    path.write_bytes(data)
"""


def tree(top):
    return {path.relative_to(top).as_posix(): path.read_bytes() for path in top.rglob("*") if path.is_file()}


def saved(output_dir, box):
    [directory] = output_dir.iterdir()
    assert directory.name.endswith(f"-{box.session_id}")
    return tree(directory)


def test_files_directories_and_bytes_arrive_byte_for_byte(make, tmp_path):
    for name, data in AWKWARD.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    (tmp_path / "nothing").mkdir()
    box = make(files={"data": tmp_path, "deep/one.txt": str(tmp_path / "a/x.txt"), "given": b"\0"})
    assert box(READ_TREE, {"top": "data"}) == AWKWARD
    assert box("import os; os.listdir('data/nothing')") == []
    assert (box.read_file("deep/one.txt"), box.read_file("given")) == (b"first\r\n", b"\0")


def test_write_file_and_read_file(make):
    data = random.Random(0).randbytes(9 * 2**20)
    box = make({"deliver": lambda: box.write_file("from_tool.txt", "é")})
    box.write_file("new/data.bin", data)
    assert box("import os; os.chdir('new'); os.path.getsize('data.bin')") == len(data)
    assert box.read_file("new/data.bin") == data
    assert box("deliver(); open('../from_tool.txt').read()") == "é"
    box("os.mkfifo('pipe')")
    for path, error in {"missing": FileNotFoundError, "new": IsADirectoryError, "new/pipe": OSError}.items():
        with pytest.raises(error, match=path):
            box.read_file(path)
    with pytest.raises(IsADirectoryError):
        box.write_file("new", b"")
    for path in ("../up", "/etc/passwd", "", "a\0"):
        with pytest.raises(ValueError, match="working directory"):
            box.write_file(path, b"")
    assert box("1") == 1


def test_a_file_that_was_rewritten_is_sent_again(box, tmp_path):
    path = tmp_path / "a.txt"
    for text in ("one", "two", "six"):
        path.write_text(text)
        assert box("f.read_text()", {"f": File(path)}) == text
    assert box("import os; f.read_text(), len(os.listdir('sandbox_inputs'))", {"f": File(path)}) == ("six", 3)


DIE_AFTER = """
import os
def die(*args, real=getattr(os, name), mark=f'died-{name}'):
    real(*args)
    open(mark, 'w').close()
    os._exit(1)
setattr(os, name, die)
"""


@pytest.mark.parametrize("name", ["utime", "replace", "rmdir"])
@pytest.mark.parametrize("size", [1000, 2**20])
def test_an_upload_survives_the_workers_death_at_any_point(box, name, size, monkeypatch):
    monkeypatch.setattr("sandbox_rlm.transfer.files.PIECE", 300_000)
    monkeypatch.setattr("sandbox_rlm.transfer.files._LARGEST_BATCH", 300_000)
    data = random.Random(0).randbytes(size)
    box(DIE_AFTER, {"name": name})
    box.write_file("data", data)
    assert box.read_file("data") == data
    assert "died" in error_of(box, "1")
    assert box("import os; sorted(os.listdir())") == ["data", f"died-{name}"]


def test_a_failed_send_leaves_nothing_and_can_be_repeated(interpreters, tmp_path):
    box, size = interpreters(), 9 * 2**20
    (path := tmp_path / "large").write_bytes(bytes(size))
    box.write_file("large", b"old")
    box(
        "import os, resource; utime = os.utime\n"
        "def fail(path, times):\n"
        "    if os.path.getsize(path) > 6e6: raise MemoryError\n"
        "os.utime = fail"
    )
    with pytest.raises(OSError, match="MemoryError"):
        box.write_file("large", bytes(size))
    assert "'large' could not be sent" in error_of(box, "1", {"f": File(path)})
    box("os.utime, leaked = utime, []; resource.setrlimit(resource.RLIMIT_NOFILE, (99, 99))")
    error_of(box, "while True: leaked.append(open('large'))")
    assert "Too many open files" in error_of(box, "1", {"f": File(path)})
    assert box("del leaked; os.listdir(), open('large').read()") == (["large"], "old")
    assert box("f.stat().st_size", {"f": File(path)}) == size


def test_a_file_needs_little_more_than_its_size_and_one_too_large_is_refused_at_once(interpreters, backend, tmp_path):
    small = BY_NAME[backend] if backend in ("local", "docker", "podman", "kubernetes") else None
    if not small:
        pytest.skip("its disk has no set size")
    box = interpreters(backend=small(scratch_mb=40))
    for name, size in {"fits": 33, "later": 20, "never": 1000}.items():
        with (tmp_path / name).open("wb") as file:
            file.truncate(size * 2**20)
    with terminal("need 1,000 MiB, and the sandbox's whole disk has 40 MiB.*scratch_mb"):
        box("1", {"f": File(tmp_path / "never")})
    assert box("kept = f; f.stat().st_size", {"f": File(tmp_path / "fits")}) == 33 * 2**20
    assert "scratch_mb" in error_of(box, "1", {"f": File(tmp_path / "later")})
    assert box("import os; kept.unlink(); os.listdir()") == ["sandbox_inputs"]
    assert box("f.stat().st_size", {"f": File(tmp_path / "later")}) == 20 * 2**20


def test_outputs_are_saved_after_each_step_that_changes_them(make, tmp_path):
    box = make(output_dir=tmp_path / "out")
    box("import os, pathlib, shutil")
    assert not (tmp_path / "out").exists()
    files = AWKWARD | {"large": random.Random(0).randbytes(9 * 2**20)}
    box(WRITE_OUTPUTS, {"files": files})
    assert saved(tmp_path / "out", box) == files
    for text in (b"one", b"two"):
        error_of(box, f"{WRITE_OUTPUTS}1 / 0", {"files": {"empty": text}})
        assert saved(tmp_path / "out", box)["empty"] == text
    box("os.remove('outputs/large'); os.remove('outputs/empty')")
    box(
        f"{WRITE_OUTPUTS}SUBMIT(1)",
        {"files": {"empty/now": b"3"}},
    )
    assert "died" in error_of(box, "pathlib.Path('outputs/last').write_text('4'); os._exit(1)")
    del files["empty"], files["large"]
    assert saved(tmp_path / "out", box) == files | {"empty/now": b"3", "last": b"4"}


@pytest.mark.once
def test_files_left_open_arrive_whole_or_hold_up_the_answer(make, tmp_path):
    box = make(output_dir=tmp_path)
    box("""
import csv, logging, mmap, os, sqlite3, zipfile
text = open('outputs/text', 'w'); text.write('report')
rows = csv.writer(open('outputs/rows', 'w', newline='')); rows.writerow([1, 2])
log = logging.FileHandler('outputs/log')
file = open('outputs/map', 'w+b'); file.truncate(5); memory = mmap.mmap(file.fileno(), 0); memory[:] = b'first'
archive = zipfile.ZipFile('outputs/a.zip', 'w'); archive.writestr('x', 'y')
""")
    box("_ = text.write('!'); memory[:] = b'later'")
    whole = {"text": b"report!", "rows": b"1,2\r\n", "log": b"", "map": b"later"}
    assert saved(tmp_path, box) == whole | {"a.zip.unfinished": ANY}
    assert "'outputs/a.zip' for the user: it is still open" in error_of(box, "SUBMIT(1)")
    assert box("archive.close(); SUBMIT(1)").output == {"output": 1}
    assert saved(tmp_path, box) == whole | {"a.zip": ANY}
    assert zipfile.ZipFile(next(tmp_path.glob("*/a.zip"))).read("x") == b"y"


@pytest.mark.once
def test_outputs_past_the_limit_are_refused_until_they_are_removed(make, tmp_path):
    box = make(output_dir=tmp_path)
    code = "import os; open('outputs/small', 'w').write('ok'); open('outputs/huge', 'w').truncate(2**30); SUBMIT(1)"
    assert "'outputs/huge' for the user: the limit is 1024 MiB" in error_of(box, code)
    assert "call SUBMIT again" in error_of(box, "SUBMIT(1)")
    assert box("os.remove('outputs/huge'); SUBMIT(1)").output == {"output": 1}
    assert saved(tmp_path, box) == {"small": b"ok"}


def test_packages_can_be_imported_by_steps_and_their_subprocesses(make):
    box = make(packages=["tomli-w==1.1.0", "msgpack>=1"])
    assert box("import msgpack, tomli_w; tomli_w.__version__, msgpack.packb(1)") == ("1.1.0", b"\x01")
    assert box("import subprocess, sys; subprocess.run([sys.executable, '-c', 'import tomli_w']).returncode") == 0


@pytest.mark.once
def test_a_package_that_does_not_exist_fails_at_start(make):
    with terminal("(?s)tomli-w.*Check the names and versions"):
        make(packages=["tomli-w==999"]).start()
