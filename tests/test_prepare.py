"""factory.prepare(): set-up is paid for once, each call gets a private copy, and nothing is left."""

import copy
import json
import pickle
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import dspy
import pytest

from sandbox_rlm import SandboxInterpreter, cli
from sandbox_rlm.backends import resolve
from sandbox_rlm.backends.base import CanSnapshot
from sandbox_rlm.lifecycle import our_snapshots
from tests.standins.support import warnings_in
from tests.support import PROJECT, Scripted, error_of, eventually, run_rlm, terminal

LOOK = "import os, six; [open('repo/a.txt').read(), started, hasattr(six, 'marked'), os.path.exists('left')]"
SPOIL = """
import contextlib
open('repo/a.txt', 'w').write('changed'), open('left', 'w').close()
with contextlib.suppress(OSError):  # an image's packages are read-only
    with open(six.__file__, 'a') as file:
        file.write('\\nmarked = 1')
"""


@pytest.fixture
def repo(tmp_path):
    (repo := tmp_path / "repo").mkdir()
    (repo / "a.txt").write_text("original")
    (repo / ".npmrc").write_text("//registry.example/:_authToken=secret")
    return repo


def leftovers(backend, log):
    """Of the snapshots that `log` tells of. On an engine, other tests and the user may have their own."""
    if not isinstance(backend := resolve(backend), CanSnapshot):
        return []
    [name] = re.findall(r"Took the snapshot (\S+)", log)
    return [each.id for each in our_snapshots(backend) if each.id == name]


def test_each_call_gets_a_private_copy_that_works_as_any_sandbox(backend, without_dspy, repo, tmp_path, caplog):
    caplog.set_level("INFO", "sandbox_rlm")
    options = {"files": {"repo": repo, "glob.py": b"1/0"}, "output_dir": tmp_path / "out", "env": {"WHO": "me"}}
    setup = "import os; started = os.environ['WHO'] + str(os.path.exists('ran')); open('ran', 'w').close()"
    factory = SandboxInterpreter.factory(backend=backend, packages=["six"], setup=setup, **options)
    fresh = ["original", "meFalse", False, False]

    def look(factory):
        with factory() as box:
            return box.execute(LOOK)

    with factory.prepare() as prepared:
        assert prepared.execution_instructions == factory.execution_instructions
        with prepared() as box:
            assert box.execute(LOOK) == fresh
            box.execute(SPOIL)
            assert "exit status 3" in error_of(box, "os._exit(3)")
            assert box.execute("[six.__name__, open('repo/a.txt').read()]") == ["six", "changed"]
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(look, [prepared, copy.deepcopy(prepared)])) == [fresh, fresh]

        with prepared.session() as chat:
            first = "kept = len(text); open('outputs/note.txt', 'w').write('hello')"
            result = run_rlm("text -> answer", chat, first, "SUBMIT('done')", text="x" * 100_000)
            assert "repo/.npmrc" in result.trajectory[0]["output"]
            assert run_rlm("text -> answer", chat, "SUBMIT(str(kept))", text="").answer == "100000"
        assert [path.read_text() for path in tmp_path.glob("out/*/note.txt")] == ["hello"]

        changed = prepared()
        changed.files = {}
        with changed:
            assert not changed.execute("os.path.exists('repo')")
        assert repr(pickle.loads(pickle.dumps(prepared))) == repr(factory)
    assert not leftovers(backend, caplog.text)
    assert look(prepared) == fresh


@pytest.mark.once
def test_a_prepared_call_finds_dspy_and_bytecode_and_uploads_nothing(provider, repo):
    with SandboxInterpreter.factory(backend=provider.name, files={"repo": repo}).prepare() as prepared:
        shutil.rmtree(repo)
        before = provider.stats()["bytes_in"]
        with prepared() as box:
            spec = "import importlib.util, os; os.path.exists(importlib.util.find_spec('tqdm').cached)"
            assert box.execute(spec) and box.execute("open('repo/a.txt').read()") == "original"
            assert box.execute("import dspy; dspy.__version__") == dspy.__version__
        assert provider.stats()["bytes_in"] - before < 30_000
        if hasattr(dspy, "InterpreterPool"):  # DSPy 3.4 has no nested RLMs
            outer = "open('repo/a.txt', 'w').close(); SUBMIT(dspy.RLM('inner -> answer')(inner=1).answer)"
            lm = Scripted(inner=["SUBMIT(open('repo/a.txt').read())"])
            assert run_rlm("outer -> answer", prepared, outer, lm=lm, outer=1).answer == "original"


@pytest.mark.once
@pytest.mark.skipif(not hasattr(dspy, "InterpreterPool"), reason="DSPy 3.4 has no pools")
def test_a_pool_hands_out_prepared_sandboxes(provider, without_dspy):
    with SandboxInterpreter.factory(backend=provider.name, files={"a": b"1"}).prepare() as prepared:
        with dspy.InterpreterPool(prepared, size=1) as pool:
            assert run_rlm("q -> answer", pool, "SUBMIT(open('a').read())", q="").answer == "1"
        assert [request["op"] for request in provider.requests()].count("upload") == 1


def test_a_copy_inherits_only_files_and_a_lost_answer_leaves_nothing(provider, without_dspy):
    factory = SandboxInterpreter.factory(backend=provider.name)
    provider.fail("snapshot", None, after_effect=True)
    with factory.prepare() as prepared:
        box = prepared()
        box.sandbox_timeout = 77
        assert box.execute("open('.inherited-processes').read()") == "" and len(provider.snapshots()) == 1
        [sandbox] = [each for each in provider.sandboxes() if each["id"] == box.sandbox_id]
        assert sandbox["metadata"]["dspy_session"] == box.session_id
        assert 77 in (sandbox["request"].get("timeout"), sandbox["settings"].get("timeout_seconds"))
        assert provider.reach(box.sandbox_id, "example.com") == "lookup times out"
        box.execute("kept = 1")
        provider.drop_streams()
        assert box.execute("kept") == 1
    with terminal(r"prepare\(\) block"):
        box.execute("1")
    provider.fail("snapshot", 400, after_effect=True)
    with terminal("Could not prepare"):
        factory.prepare()
    assert not provider.snapshots()
    eventually(lambda: not provider.sandboxes())


def test_a_quota_of_one_is_enough(provider, without_dspy, caplog):
    provider.set(quota=1)
    with SandboxInterpreter.factory(backend=provider.name, files={"a": b"1"}).prepare() as prepared:
        for _ in range(2):
            with prepared() as box:
                assert box.execute("open('a').read()") == "1"
    assert not warnings_in(caplog) and not provider.snapshots() and not provider.sandboxes()


@pytest.mark.parametrize("provider", ["superserve"], indirect=True)
@pytest.mark.parametrize("op", ["update", "activate", "pause"])
def test_superserve_leaves_no_marker_whichever_request_fails(provider, without_dspy, op):
    factory = SandboxInterpreter.factory(backend=provider.name)
    provider.set(quota=1)
    provider.fail(op, None, after_effect=True)
    with factory.prepare() as prepared, prepared() as box:
        assert box.execute("1") == 1 and len(provider.snapshots()) == 1
    for after_effect in (False, True):
        provider.fail(op, 400, after_effect=after_effect)
        with terminal("Could not prepare"):
            factory.prepare()
    assert not provider.snapshots() and not provider.sandboxes()


@pytest.mark.parametrize("provider", ["superserve"], indirect=True)
def test_superserves_limit_on_snapshots_is_not_waited_for(provider, without_dspy):
    provider.set(snapshot_quota=0)
    with terminal("snapshot limit. Delete some snapshots"):
        SandboxInterpreter.factory(backend=provider.name).prepare()
    assert [request["op"] for request in provider.requests()].count("snapshot") == 1 and not provider.sandboxes()


@pytest.mark.engines("docker", "podman", "gvisor")
def test_a_prepared_container_keeps_its_confinement(engine, without_dspy):
    options = {"backend": engine.backend(scratch_mb=16), "packages": ["six"], "env": {"TOKEN": "hush-hush"}}
    with SandboxInterpreter.factory(**options).prepare() as prepared, prepared() as box:
        is_flagged = box.execute("import os, six; os.statvfs(six.__file__).f_flag & os.ST_RDONLY")
        assert is_flagged or engine.is_gvisor  # whose statvfs leaves the flag out
        for change in ("os.chmod(six.__file__, 0o666)", "open(six.__file__, 'a')", "os.unlink(six.__file__)"):
            assert re.search("Read-only file system|PermissionError", error_of(box, change))
        assert "No space" in error_of(box, "open('large', 'wb').write(bytes(17 * 2**20))")
        [about] = json.loads(engine.ask("container", "inspect", box.sandbox_id))
        assert about["HostConfig"]["ReadonlyRootfs"]
        assert [(each["Destination"], each["RW"]) for each in about["Mounts"]] == [("/sandbox-rlm-layers", False)]
        assert "hush-hush" not in engine.ask("image", "inspect", about["Image"])
    assert about["Image"].removeprefix("sha256:") not in engine.ask("images", "--all", "--quiet", "--no-trunc")


HOST = """
import logging, sys
from sandbox_rlm import SandboxInterpreter
from sandbox_rlm.packages import Packages
logging.basicConfig()
logging.getLogger("sandbox_rlm").setLevel("INFO")
Packages._layers_for_dspy = lambda *_: []
box = SandboxInterpreter.factory(backend=sys.argv[1]).prepare()()
print(box.execute("1"), box.session_id, flush=True)
sys.stdin.read()
"""


def host(name):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", HOST, name], cwd=PROJECT, text=True, **pipes)


@pytest.mark.once
@pytest.mark.parametrize("ending", ["exit", "Ctrl-C during the request"])
def test_it_is_deleted_when_the_host_ends_without_closing_it(provider, ending):
    provider.fail("snapshot", "ok", delay=0.5 * (ending != "exit"))
    with host(provider.name) as process:
        if ending != "exit":
            eventually(lambda: any(request["op"] == "snapshot" for request in provider.requests()))
            process.send_signal(2)
        process.communicate(timeout=60)
    assert process.returncode == (0 if ending == "exit" else -2)
    assert not provider.snapshots() and not provider.sandboxes()
    assert ending != "exit" or [each["status"] for each in provider.requests() if each["op"] == "snapshot"] == [201]


def test_list_and_reap_find_what_a_killed_host_left(backend_name, backend, standins, capsys):
    if not isinstance(resolve(backend), CanSnapshot):
        pytest.skip("It has no snapshots.")
    with host(backend_name) as process:
        result, session_id = process.stdout.readline().split()
        log = next(line for line in process.stderr if "Took the snapshot" in line)
        process.kill()
    [name] = leftovers(backend, log)
    assert result == "1" and cli.main(["list", "--backend", backend_name]) == 0
    assert f"{name}  {name[-32:]}" in capsys.readouterr().out.partition("SNAPSHOT")[2]
    reap = ["reap", "--backend", backend_name]
    assert cli.main([*reap, "--session", name[-32:], "--older-than", "1h"]) == 0 and leftovers(backend, log)
    if backend_name in standins:
        assert cli.main([*reap, "--all"]) == 0
    else:  # an engine is shared, so --all would delete other people's sandboxes
        assert cli.main([*reap, "--session", session_id]) == cli.main([*reap, "--session", name[-32:]]) == 0
    assert not leftovers(backend, log)
    assert not any(provider.snapshots() or provider.sandboxes() for provider in standins.values())
