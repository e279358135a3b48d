"""What is sent of a directory, and what stays behind."""

import os
import subprocess
import sys

import pytest

from sandbox_rlm import Directory, File
from tests.backends.kernels import NO_NAMESPACES, patch_launcher
from tests.support import terminal

KEY = f"-----BEGIN OPENSSH PRIVATE KEY-----\n{'SECRET' * 10}\n"
CREDENTIALS = """.env .env.local app/.ENV.production prod.env .netrc .npmrc .pypirc .ssh/config .aws/credentials
    cert.p12 .docker/config.json .streamlit/secrets.toml .git-credentials any/pyvenv.cfg any/lib/x.py"""
LOOKALIKES = ".env.example .env.sample env/app.py talk.key ca.pem config.json .envoy/a .docker/Dockerfile"
STAY = dict.fromkeys(CREDENTIALS.split(), "SECRET") | dict.fromkeys(["tls.key", "deploy", "account.json"], KEY)
GO = dict.fromkeys(LOOKALIKES.split(), "data")
LIST = "import pathlib; {str(p.relative_to('data')): p.read_text() for p in pathlib.Path('data').rglob('*') if %s}"


def write(top, files):
    for name, text in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)
    return top


def test_credentials_and_environments_stay_behind_unless_named(interpreters, tmp_path, caplog):
    top = write(tmp_path / "repo", STAY | GO)
    (top / "settings").symlink_to(".env")
    (top / "far").symlink_to(write(tmp_path, {".aws/config": "SECRET"}) / ".aws/config")
    os.mkfifo(top / "pipe")
    for command in ("init -q", "remote add origin https://me:SECRET@example.org/r", "config http.extraheader SECRET"):
        subprocess.run(["git", *command.split()], cwd=top, check=True)
    files = {"data/.npmrc": File(top / ".npmrc"), "data": Directory(top, follow_links=True)}
    box = interpreters(files=files, output_fields=[{"name": "answer"}])
    told = box("import subprocess; print(subprocess.getoutput('git -C data remote get-url origin; grep -rl SECRET .'))")
    assert told.startswith("https://example.org/r\n./data/.npmrc\n[Sandbox] Left out")
    assert "'data/.env' (credentials)" in told and ".npmrc'" not in told + caplog.text
    for name in ("data/any", "data/settings", "data/far", "data/pipe", "data/tls.key"):
        assert repr(name) in caplog.text
    box.output_fields = None
    assert box(LIST % "p.is_file() and '.git' not in p.parts") == GO | {".npmrc": "SECRET"}


def test_a_link_to_outside_is_followed_or_excluded_but_never_dropped(interpreters, tmp_path):
    write(tmp_path, {"blobs/1": "one", "top/real": "real", "top/a.log": "", "top/sub/raw/x": "", "top/raw": "kept"})
    top = tmp_path / "top"
    for name, target in {"inside": "real", "model": "../blobs/1", "all": "../blobs", "sub/up": ".."}.items():
        (top / name).symlink_to(target)
    with terminal(r"'data/all' is a link to outside.*follow_links=True.*exclude=\['all'\].*sandbox_id=None"):
        interpreters(files={"data": top}).start()
    box = interpreters(files={"data": Directory(top, exclude=["*.log", "sub/raw/"], follow_links=True)})
    assert box(LIST % "p.is_file()") == {
        "real": "real",
        "inside": "real",
        "model": "one",
        "all/1": "one",
        "raw": "kept",
    }
    assert box("import os; os.readlink('data/inside'), os.readlink('data/sub/up')") == ("real", "..")
    (tmp_path / "blobs/again").symlink_to(".")
    with terminal("'data/all/again' is a link to a folder that holds it"):
        interpreters(files={"data": Directory(top, follow_links=True)}).start()
    (top / "model").unlink()
    (tmp_path / "blobs/again").unlink()
    (top / "model").symlink_to("../missing")
    with terminal("'data/model' cannot be read"):
        interpreters(files={"data": Directory(top, follow_links=True)}).start()


def test_a_wrong_path_is_refused_at_once(tmp_path):
    for kind, path, error in [
        (File, tmp_path / "none", "no file or directory"),
        (File, tmp_path, "Use Directory"),
        (Directory, __file__, "Use File"),
        (Directory, "", "no file or directory"),
        (File, b"data", "must be a string"),
    ]:
        with pytest.raises((OSError, ValueError, TypeError), match=error):
            kind(path)


@pytest.mark.skipif(sys.platform != "linux", reason="Landlock is Linux's")
@pytest.mark.parametrize("more", ["pass", NO_NAMESPACES])
def test_files_arrive_where_the_guest_cannot_rename_across_folders(more, interpreters, tmp_path, monkeypatch):
    patch_launcher(monkeypatch, tmp_path, f"landlock.version = lambda: 1; {more}")
    top = write(tmp_path / "top", {"deep/run": "text"})
    (top / "deep/run").chmod(0o755)
    (top / "link").symlink_to("deep/run")
    box = interpreters(files={"data": top})
    assert box(LIST % "p.is_file()") == {"deep/run": "text", "link": "text"}
    look = "import os; os.listdir(), os.readlink('data/link'), os.access('data/link', os.X_OK)"
    assert box(look) == (["data"], "deep/run", True)
