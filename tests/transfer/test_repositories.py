"""What is sent of a git repository, and what comes back. Each planted command only makes a file."""

import logging
import os
import pickle
import shutil
import subprocess

import dspy
import pytest

from sandbox_rlm import Directory, SandboxInterpreter
from sandbox_rlm.protocol.listing import Entry
from sandbox_rlm.transfer import git_folders, mirror
from sandbox_rlm.transfer.sources import select
from tests.support import Scripted, run_rlm, terminal
from tests.transfer.test_sources import KEY, write

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git")

GIT = "git -c user.name=A -c user.email=a@example.org -c protocol.file.allow=always"
SHELL = f"""
import subprocess
def sh(command, cwd='repo'):
    done = subprocess.run('git() {{ command {GIT} "$@"; }}; ' + command, shell=True, cwd=cwd, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()
"""
EVERYTHING = "git cat-file --batch-all-objects --batch | tr -cd '[:print:]\\n'; grep -r SECRET . || true"


class Edit(dspy.Signature):
    repo: Directory = dspy.InputField()
    edited: Directory = dspy.OutputField()


@pytest.fixture(autouse=True)
def users_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("SANDBOX_RLM_BACKEND", "local")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(write(tmp_path, {"gitconfig": ""}) / "gitconfig"))
    return tmp_path / "gitconfig"


def sh(command, cwd):
    script = f'git() {{ command {GIT} "$@"; }}; {command}'
    done = subprocess.run(script, shell=True, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def committed(top, files, options=""):
    sh(f"git init -q -b main {options} && git add -f . && git commit -qm First", write(top, files))
    return top


@pytest.fixture
def sent(interpreters):
    """Sends a directory as `repo`, and gives a way to run commands in the guest's copy."""

    def send(source):
        box = interpreters(files={"repo": source})
        box(SHELL)
        return lambda command: box("sh(command)", {"command": command})

    return send


@pytest.fixture
def returned(tmp_path):
    """Has the model run commands in a directory, and submit it."""

    def run(source, *commands, **options):
        factory = SandboxInterpreter.factory(output_dir=tmp_path / "out", **options)
        steps = [f"{SHELL}print(sh({command!r}, repo))" for command in commands]
        result = run_rlm(Edit, factory, *steps, "SUBMIT(repo)", repo=Directory(source))
        assert not (errors := [step["output"] for step in result.trajectory if "Error" in step["output"]]), errors[0]
        return result.edited.path

    return run


def test_the_model_runs_a_projects_tests_and_changes_one_file(backend, tmp_path, caplog):
    top = write(tmp_path / "project", {"run-tests": '#!/bin/sh\nexec "$1" -m unittest -q 2>&1\n'})
    (top / "run-tests").chmod(0o755)
    for name, target in {"current": "./fixtures/", "rate": "current/rate.txt", "later": "build/x", "up": "."}.items():
        (top / name).symlink_to(target)
    test = "import tax, unittest\nclass T(unittest.TestCase):\n def test(_): assert tax.RATE == int(*open('rate'))"
    files = {"tax.py": "RATE = 1\n", "test_tax.py": test, "fixtures/rate.txt": "20", "fixtures/old.log": ""}
    committed(top, files | {".gitignore": "*.log\n*.tfvars\n.env\n__pycache__\n"})
    write(top, {"prod.tfvars": "SECRET", ".env": "SECRET"})
    lm, run = Scripted(), "print(sh(f'./run-tests {sys.executable} || true', repo))"
    result = run_rlm(
        Edit,
        SandboxInterpreter.factory(backend=backend),
        f"{SHELL}import sys; {run}",
        f"(repo / 'tax.py').write_text('RATE = 20\\n'); {run}",
        "SUBMIT(repo)",
        lm=lm,
        repo=Directory(top),
    )
    try:
        first, second, _ = (step["output"] for step in result.trajectory)
        assert "FAILED" in first and "'sandbox_inputs/1/project/prod.tfvars' (ignored by git)" in first
        assert second.strip().endswith("OK") and "prod.tfvars" not in str(lm.history[0]["messages"])
        assert sh("git status --short && git fsck --no-dangling", result.edited.path) == " M tax.py\n"
        assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []
    finally:
        shutil.rmtree(result.edited.path.parents[1])


def test_the_guest_gets_a_clone_and_the_uncommitted_work(sent, tmp_path, users_settings, caplog):
    caplog.set_level(logging.INFO, "sandbox_rlm")
    top = committed(tmp_path / "top", {".gitignore": "*.tfvars\nbuild/\n", "a": "1", "gone": "", "kept.tfvars": ""})
    users_settings.write_text(f"[core]\nexcludesFile = {write(tmp_path, {'ignore': '*.mine'}) / 'ignore'}\n")
    sh(
        """git tag -a v1 -m v1 && git branch other && git remote add origin https://me:SECRET@example.org/r
        echo SECRET > a && git stash -q && echo SECRET2 > a && git commit -qam Oops && git reset -q --hard HEAD~
        git config my.note SECRET && echo SECRET > .git/hooks/pre-push && echo local > .git/info/exclude
        git gc -q && echo 2 > a && git add a && echo 3 > a && rm gone && mkdir empty""",
        top,
    )
    hidden = ["prod.tfvars", "build/x/y", "new/deep/x.tfvars", "x.mine", "local"]
    write(top, dict.fromkeys(hidden, "SECRET") | {"new/deep/é\n*.txt": ""})
    guest = sent(top)
    assert "SECRET" not in guest(EVERYTHING)
    for command in ("git status --short -uall", "git diff --cached", "git log --decorate --oneline main", "ls empty"):
        assert guest(command) == sh(command, top)
    assert guest("git fsck --no-dangling; git stash list; git remote get-url origin") == "https://example.org/r\n"
    assert "'repo/build' (ignored by git)" in caplog.text and "'repo/.git' (only its stashes" in caplog.text
    assert {record.levelname for record in caplog.records if "Not sent" in record.message} == {"INFO"}


def test_a_committed_credential_goes_as_committed(sent, tmp_path, caplog):
    files = {".env": "KEY=old\n", "test.pem": KEY.replace("SECRET", "public"), ".aws/config": "old", "v/pyvenv.cfg": ""}
    top = committed(tmp_path / "top", files)
    write(top, {".env": "SECRET1", ".npmrc": "SECRET", ".aws/new": "SECRET", "big.log": "SECRET", "deploy": KEY})
    sh("git add . && echo SECRET2 > .env", top)
    guest = sent(Directory(top, exclude=["*.log"]))
    assert "SECRET" not in guest(EVERYTHING)
    assert guest("git status --short; cat .env .aws/config") == "KEY=old\nold"
    assert "credentials: 'repo/.aws/config', 'repo/.env', 'repo/test.pem'." in caplog.text
    assert "'repo/.env' (only its uncommitted changes)" in caplog.text and "'repo/.npmrc' (cred" in caplog.text
    assert sent(Directory(top, exclude=[".git"]))("ls -A") == "big.log\n"


def test_include_sends_what_would_stay(sent, tmp_path):
    top = committed(tmp_path / "top", {".gitignore": "data/\ncache/\n", ".env": "old"})
    names = ["data/a.csv", "data/.env", "cache/deep/b.csv", "cache/deep/c.bin", ".npmrc", "cache/x.csv", ".env"]
    write(top, dict.fromkeys([*names, ".git/hooks/pre-push"], "new"))
    source = Directory(top, exclude=["x.*"], include=["data", "*.csv", ".npmrc", "/.env", ".git/hooks", "config"])
    assert sent(source)("grep -rlx new . | LC_ALL=C sort").split() == [
        "./.env",
        "./.git/hooks/pre-push",
        "./.npmrc",
        "./cache/deep/b.csv",
        "./data/a.csv",
    ]
    sh("git stash -q", top)
    assert sent(Directory(top, include=".git"))("git stash list").startswith("stash@{0}")
    with pytest.raises(TypeError, match="include must be a list of patterns"):
        Directory(top, include=None)
    older = Directory(top)
    del vars(older)["include"]
    assert pickle.loads(pickle.dumps(older)) == Directory(top) and str(older) == str(Directory(top))


@pytest.mark.parametrize(
    "make",
    [
        "git -C origin worktree add -q ../top",
        "git clone -q --depth 1 file://$PWD/origin top",
        "git -C origin config uploadpack.allowFilter 1 && git clone -q --filter=blob:none file://$PWD/origin top",
        "git clone -q --shared origin top && git -C top checkout -q --detach",
        "git clone -q origin top && git -C top update-index --split-index",
        "git clone -q origin top && git -C top sparse-checkout set --sparse-index elsewhere",
        "git clone -q -c core.autocrlf=true origin top",
        "git init -q top && cd top && cp ../origin/.gitignore . && git add .",
        "git init -q --object-format=sha256 top && cd top && cp ../origin/.giti* . && git add . && git commit -qm 1",
        "git clone origin top; cd top; git checkout -b b HEAD~; echo 3 >d/a; git commit -am 3; ! git merge main",
        "git clone origin top; cd top; git submodule add ../origin sub && git commit -m 3 && echo SECRET >sub/x.log",
        "git clone -q origin top && git clone -q origin top/inner && echo SECRET > top/inner/x.log",
    ],
    ids="worktree shallow partial shared split sparse crlf no-commit sha256 conflict submodule nested".split(),  # noqa: SIM905
)
def test_each_kind_of_repository_is_the_same_in_the_guest_and_when_it_is_back(make, returned, tmp_path):
    sh("echo 2 > d/a && git commit -qam Second", committed(tmp_path / "origin", {"d/a": "1\n", ".gitignore": "*.log"}))
    sh(make, tmp_path)
    top = write(tmp_path / "top", {"x.log": "SECRET"})
    state = "git status --short; git log --format=%H; git ls-files --stage; git rev-parse -q --verify MERGE_HEAD; :"
    back = returned(top, f"({state}) > ../state; ! grep -r SECRET . && mv ../state guest.log")
    assert (back / "guest.log").read_text() == sh(state, top)
    assert sh(state.replace("git status", f"git -c core.autocrlf={'crlf' in make} status"), back) == sh(state, top)


def test_only_a_work_tree_at_or_below_the_directory_counts(tmp_path):
    top = committed(tmp_path / "top", {"data/.gitignore": "*.csv"})
    write(top, {"data/a.csv": ""})
    write(tmp_path / "broken", {".git": "gitdir: ../nowhere", ".gitignore": "*.csv", "a.csv": ""})
    assert "'a.csv'" in str(Directory(top / "data"))
    held_back = {item.name: item.held_back for item in select(Directory(tmp_path), "") if not item.is_sent}
    assert held_back == {
        "top/data/a.csv": "ignored by git",
        "broken/a.csv": "ignored by git",
        "broken/.git": "it is broken, or leads to another folder's repository",
    }


@pytest.mark.parametrize(
    "make",
    [
        "echo gitdir: ../private/.git > .git",
        "ln -s ../private/.git .git",
        "mkdir .git && cp ../private/.git/HEAD .git && echo ../../private/.git > .git/commondir",
        "git init -q && ln -s ../../private/a .git/MERGE_MSG",
    ],
)
def test_a_download_cannot_bring_along_another_repository_or_file(make, sent, tmp_path):
    committed(tmp_path / "private", {"a": "SECRET"})
    sh(make, write(tmp_path / "download", {"b": ""}))
    assert "SECRET" not in sent(tmp_path / "download")(EVERYTHING)
    if "MERGE_MSG" not in make:
        assert "SECRET" in sent(Directory(tmp_path / "download", follow_links=True))(EVERYTHING)


def test_a_host_without_git_is_told_to_install_it(interpreters, tmp_path, monkeypatch):
    top = committed(tmp_path / "top", {"a": ""})
    monkeypatch.setenv("PATH", str(tmp_path))
    assert str(Directory(top)) == "<Directory 'top'>, which cannot be sent"
    with terminal("'repo' is a git repository, and git is not installed on the host"):
        interpreters(files={"repo": top}).start()


def test_a_new_commit_or_staged_change_is_sent_again(interpreters, tmp_path):
    top, box = committed(tmp_path / "top", {"a": ""}), interpreters()
    box(SHELL)
    look = "sh('git status --short; git log --format=%s', repo)"
    for command, seen in [
        ("echo 1 > a", " M a\nFirst\n"),
        ("git add a", "M  a\nFirst\n"),
        ("git commit -qm 2", "2\nFirst\n"),
    ]:
        sh(command, top)
        assert box(look, {"repo": Directory(top)}) == seen


def test_sending_runs_nothing_that_the_repository_names_and_writes_nothing_in_it(sent, tmp_path, monkeypatch):
    top = committed(tmp_path / "top", {".gitattributes": "* filter=f diff=f", "a": "1", ".env": "old"})
    committed(top / "inner", {"a": "1"})
    sh("git add inner && echo 2 > a && echo new > .env", top)
    for repository in (top, top / "inner"):
        for hook in ("post-index-change", "reference-transaction"):
            write(repository, {f".git/hooks/{hook}": f"#!/bin/sh\ntouch {tmp_path}/ran"})
        sh("chmod +x .git/hooks/*", repository)
        for key in ("core.fsmonitor", "filter.f.clean", "filter.f.smudge", "diff.f.textconv", "core.pager"):
            sh(f"git config {key} 'touch {tmp_path}/ran; cat'", repository)
    before = {path: path.stat().st_mtime_ns for path in top.rglob("*")}
    monkeypatch.setenv("GIT_INDEX_FILE", str(top / ".git/index"))  # as in a hook
    assert "'a'" in str(Directory(top)) and " M a" in sent(top)("git status --short")
    assert not (tmp_path / "ran").exists() and before == {path: path.stat().st_mtime_ns for path in top.rglob("*")}


def test_the_models_commits_modes_and_links_come_back(returned, tmp_path, caplog):
    top = committed(tmp_path / "top", {"a": "1"})
    sh("git init -q --bare fixture.git && touch fixture.git/objects/.keep fixture.git/refs/.keep", top)
    sh("rm fixture.git/*/.keep; git -C fixture.git fetch -q .. main:main && git add . && git commit -qm Fixture", top)
    work = (
        "git config user.name M && git checkout -qb fix && chmod +x a && ln -s a b && git add . && git commit -qm Fix"
    )
    back = returned(top, work, "git gc -q && echo 2 > a && git stash -q && echo 3 > c && git add c")
    assert sh("git status -sb; git log --format=%s; git stash list --format=%gd", back) == (
        "## fix\nA  c\nFix\nFixture\nFirst\nstash@{0}\n"
    )
    assert os.access(back / "a", os.X_OK) and os.readlink(back / "b") == "a" and not caplog.text


@pytest.mark.parametrize("way", ["submitted", "outputs"])
def test_no_setting_or_hook_of_the_guests_runs_on_the_host(way, returned, tmp_path, caplog):
    mark = tmp_path / "ran"
    plant = f"""
        set -e; new() {{ git init -q $1; git -C $1 commit -q --allow-empty -m 1; }}
        arm() {{
            printf '#!/bin/sh\\ntouch {mark}' > $1/hooks/post-index-change; chmod +x $1/hooks/post-index-change
            printf '[core]\\nbare = false\\nworktree = .\\nfsmonitor = touch {mark}\\n' >> $1/config
        }}
        for name in deep/er bare pointer linked common upper sub; do new $name; done; git add sub
        for name in bare pointer linked common upper; do mv $name/.git $name/store; arm $name/store; done
        echo 'gitdir: store' > pointer/.git; ln -s store linked/.git; mv upper/store upper/.GIT
        mkdir common/.git common/other; cp common/store/HEAD common/.git; mv common/store/HEAD common/other
        echo ../store | tee common/.git/commondir > common/other/commondir
        arm deep/er/.git; arm sub/.git; arm .git
    """
    copy = ['cp -a . "$(cd ../../..; pwd)/outputs/copy"'] * (way == "outputs")
    back = returned(committed(tmp_path / "top", {"a": ""}), plant, *copy)
    back = next(tmp_path.glob("out/*/copy")) if copy else back
    assert sh("git log --format=%s", back / "deep/er") == "1\n"
    for folder in [back, *(path for path in back.rglob("*") if path.is_dir())]:
        subprocess.run(["git", "status"], cwd=folder, capture_output=True)
    assert not mark.exists() and "Not copied from the sandbox" in caplog.text
    assert sh("grep -rl fsmonitor . | grep -v sample", back) == "./common/store/config\n"  # nothing leads there now


def test_a_folder_that_becomes_a_repository_loses_the_settings_that_it_had(interpreters, tmp_path):
    box = interpreters(output_dir=tmp_path / "out")
    box(f"{SHELL}sh('mkdir hooks objects refs; echo mine | tee config > hooks/pre-push', 'outputs')")
    [host] = (tmp_path / "out").iterdir()
    assert (host / "config").read_text() == "mine\n"
    box("sh('echo ref: refs/heads/main > HEAD', 'outputs')")
    assert "mine" not in (host / "config").read_text() and not (host / "hooks/pre-push").exists()
    box("sh('rm HEAD', 'outputs')")
    assert (host / "config").read_text() == (host / "hooks/pre-push").read_text() == "mine\n"


def test_an_index_cannot_have_a_checkout_write_settings(returned, tmp_path):
    forge = (
        "import hashlib; old = open('.git/index', 'rb').read()[:-20].replace(b'_git/config', b'.git/config');"
        "open('.git/index', 'wb').write(old + hashlib.sha1(old).digest())"
    )
    top = committed(tmp_path / "top", {"_git/config": "[my]\nsetting = 1\n", "a": ""})
    back = returned(top, f'python3 -c "{forge}" && git ls-files | grep -F .git/config')
    assert sh("git checkout -q . && git ls-files", back) == "a\n" and "my" not in (back / ".git/config").read_text()


@pytest.mark.parametrize("name", [".GIT", ".Git.", ".git ", ".g\u200cit"])
def test_names_that_some_disk_takes_for_git(name):
    names = [f"a/{name}/hooks/pre-push", f"b/{name}", f"a/{name}/CONFIG", "c/Head", "C/commonDir"]
    assert git_folders.screen(dict.fromkeys([*names, "d/config"], Entry("file"))).left_out == set(names)


def test_the_host_makes_no_link_that_leads_outside_and_writes_through_none(tmp_path):
    class Guest:
        def deadline(self):
            return 0

    links = {"d/up": "..", "far": "/etc", "above": "../x", "through": "d/up/..", "d/up/inside": "../../x", "g": ".git"}
    listing = {"d": Entry("folder")} | {name: Entry("link", link=target) for name, target in links.items()}
    problems = mirror.Mirror(Guest(), "", tmp_path / "copy").update(listing)
    assert problems.keys() == {"far", "above", "through", "d/up/inside"}
    assert sorted(os.listdir(tmp_path / "copy")) == ["d"] and os.readlink(tmp_path / "copy/d/up") == ".."
