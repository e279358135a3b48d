"""Getting a sandbox."""

import logging
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import dspy
import pytest

from sandbox_rlm import SandboxInterpreter
from sandbox_rlm.backends import E2BBackend, SuperserveBackend
from tests.support import Scripted, error_of, eventually, run_python, soon, terminal

BACKENDS = {"e2b": E2BBackend, "superserve": SuperserveBackend}


def requests(provider, op):
    return [request for request in provider.requests() if request["op"] == op]


@pytest.mark.once
def test_nothing_is_allocated_before_the_first_use(cloud, provider):
    threads = set(threading.enumerate())
    box = cloud()
    box.provide_dspy()
    box.shutdown()
    assert provider.requests() == [] and set(threading.enumerate()) <= threads


def test_a_sandbox_is_tagged_logged_and_closed_to_the_network(cloud, provider, caplog):
    caplog.set_level(logging.INFO, "sandbox_rlm")
    box = cloud(sandbox_timeout=90.5)
    box.start()
    [sandbox] = provider.sandboxes()
    assert sandbox["id"] == box.sandbox_id
    assert {"sandbox_rlm": "1", "dspy_session": box.session_id}.items() <= sandbox["metadata"].items()
    assert f"sandbox_id={box.sandbox_id}, session_id={box.session_id}" in caplog.text
    expected = {
        "e2b": {"timeout": 91, "allow_internet_access": False, "network": {"allowPublicTraffic": False}},
        "superserve": {"timeout_seconds": 91, "auto_delete_seconds": 0, "preview_access": "private"},
    }
    assert expected[provider.name].items() <= sandbox["request"].items()


def test_superserve_confirms_its_deny_rule_and_the_worker_shuts_its_sockets(standins, interpreters):
    provider = standins["superserve"]
    provider.fail("network", 500)
    box = interpreters(backend="superserve")
    assert "PermissionError" in error_of(box, "import socket; socket.socket()")
    assert box("import os, sys; os.system(f'{sys.executable} -c \"import socket; socket.socket()\"')") != 0
    updates = [(r["status"], r["body"]["network"]["deny_out"]) for r in requests(provider, "network")]
    assert updates == [(500, ["0.0.0.0/0"]), (204, ["0.0.0.0/0"])]
    assert interpreters(backend="superserve", network=True)("import socket; socket.socket().close()") is None
    provider.fail("network", 500, times=None)
    with terminal("Gave up"):
        interpreters(backend="superserve", start_timeout=1).start()


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a system-call filter")
def test_the_worker_refuses_to_start_if_it_cannot_shut_its_sockets(standins, interpreters, tmp_path):
    (tmp_path / "ctypes.py").write_text("raise ImportError('this Python has no ctypes')")
    with terminal("(?s)did not start.*Cannot turn the network off"):
        interpreters(backend="superserve", env={"PYTHONPATH": str(tmp_path)}).start()


def test_an_allow_list_denies_the_rest(provider, interpreters):
    interpreters(backend=BACKENDS[provider.name](allow_out=["example.com"]), network=True).start()
    network = provider.sandboxes()[0]["request"]["network"]
    resolvers = ["1.1.1.1/32", "8.8.8.8/32"] if provider.name == "superserve" else []
    assert [value for value in network.values() if isinstance(value, list)] == [
        ["example.com", *resolvers],
        ["0.0.0.0/0"],
    ]


@pytest.mark.parametrize("op", ["create", "run", "upload"])
@pytest.mark.parametrize("status", [429, 503, None])
def test_passing_faults_are_retried_and_logged(cloud, provider, caplog, op, status):
    provider.fail(op, status, times=2)
    assert cloud(files={"a": b"1"})("open('a').read()") == "1"
    assert "Waiting up to" in caplog.text and provider.stats()["created"] == 1


def test_eight_calls_share_a_quota_of_two(provider, caplog):
    provider.set(quota=2)
    rlm = dspy.RLM("n -> answer: int", interpreter_factory=SandboxInterpreter.factory(backend=provider.name))

    def call(n):
        with dspy.context(lm=Scripted(n=["SUBMIT(2 * n)"])):
            return rlm(n=n).answer

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(call, range(8))) == [2 * n for n in range(8)]
    assert f"get a sandbox from {provider.name}" in caplog.text


@pytest.mark.once
def test_retries_end_at_start_timeout_with_the_reason(cloud, provider):
    provider.set(quota=0)
    with terminal("Gave up.*RateLimit.*fewer calls"):
        cloud(start_timeout=2).start()


def test_a_bad_key_or_template_fails_at_once(cloud, provider, interpreters):
    key = provider.api_key[:-4] + "0000"
    with terminal("Check the API key") as raised:
        interpreters(backend=BACKENDS[provider.name](api_key=key)).start()
    assert key not in str(raised.value) and raised.value.__cause__.__suppress_context__
    with terminal("Check the.* template"):
        cloud(template="no-such-template").start()
    assert len(requests(provider, "create")) == 2


def test_a_missing_key_or_sdk_says_what_to_do(cloud, provider, monkeypatch):
    monkeypatch.delenv(BACKENDS[provider.name].key_variable)
    with terminal(f"Set {provider.name.upper()}_API_KEY"):
        cloud().start()
    monkeypatch.setitem(sys.modules, provider.name, None)
    with terminal(f"pip install {provider.name}"):
        cloud().start()


@pytest.mark.parametrize("status", [502, None])
def test_a_create_whose_answer_was_lost_leaves_no_second_sandbox(cloud, provider, status):
    provider.set(idempotent=False)
    provider.fail("create", status, after_effect=True)
    box = cloud()
    assert box("1") == 1
    assert [sandbox["id"] for sandbox in provider.sandboxes()] == [box.sandbox_id]
    assert provider.stats()["created"] == 2


@pytest.mark.parametrize("how", ["timeout", "shutdown", "ctrl-c"])
@pytest.mark.once
def test_a_cancelled_create_leaves_no_sandbox(cloud, provider, how):
    provider.fail("create", "ok", delay=3)
    box, main = cloud(start_timeout=1 if how == "timeout" else 60), threading.main_thread().ident

    def cancel():
        eventually(lambda: requests(provider, "create"))
        {"shutdown": box.shutdown, "ctrl-c": lambda: signal.pthread_kill(main, signal.SIGINT)}.get(how, int)()

    soon(cancel, 0)
    with pytest.raises(KeyboardInterrupt) if how == "ctrl-c" else terminal("start_timeout|shut down"):
        box.start()
    eventually(lambda: provider.stats()["created"] == 1 and not provider.sandboxes())
    if how == "ctrl-c":
        assert box("1") == 1


def test_a_failed_upload_after_create_leaves_no_sandbox(cloud, provider):
    provider.fail("upload", 507, times=None)
    with terminal("larger disk"):
        cloud(files={"a": b"1"}).start()
    assert provider.sandboxes() == []


@pytest.mark.once
def test_wrong_paths_fail_before_a_sandbox_is_paid_for(cloud, provider, tmp_path):
    (tmp_path / "file").touch()
    with terminal("no file or directory"):
        cloud(files={"a": tmp_path / "missing"}).start()
    with terminal("has to be a directory"):
        cloud(files={"a": b"", "a/b": b""}).start()
    with terminal("output_dir"):
        cloud(output_dir=tmp_path / "file" / "below").start()
    assert provider.requests() == []


def test_provider_only_settings_reach_the_provider(standins, interpreters):
    interpreters(backend=E2BBackend(cpu_count=4, memory_mb=2048), template="custom").start()
    assert {"cpuCount": 4, "memoryMB": 2048}.items() <= standins["e2b"].sandboxes()[0]["request"].items()
    assert interpreters(backend=SuperserveBackend(snapshot="saved"))("1") == 1
    request = standins["superserve"].sandboxes()[0]["request"]
    assert request["from_snapshot"] == "saved" and "from_template" not in request
    with terminal("template or snapshot"):
        interpreters(backend=SuperserveBackend(snapshot="missing")).start()


@pytest.mark.once
def test_a_guest_whose_usual_places_are_not_writable_uses_another_or_says_so(cloud, tmp_path):
    assert cloud(env={"TMPDIR": "/proc/missing"})("1") == 1
    (tmp_path / "sitecustomize.py").write_text(
        "import os\ndef fail(*_, **__): raise OSError(30, 'Read-only')\nos.makedirs = fail"
    )
    with terminal("(?s)did not start[^.]*. Its last output:.*nowhere to write.*/var/tmp: Read-only.*TMPDIR"):
        cloud(env={"PYTHONPATH": str(tmp_path)}).start()


@pytest.mark.once
def test_a_python_that_lacks_a_module_fails_the_start(cloud, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['queue'] = None")
    with terminal("(?s)did not start.*ModuleNotFoundError.*queue"):
        cloud(env={"PYTHONPATH": str(tmp_path)}).start()


def test_running_out_of_descriptors_names_the_limit_and_leaks_nothing(tmp_path):
    script = """
        import resource, threading, sandbox_rlm
        from concurrent.futures import ThreadPoolExecutor
        sandbox_rlm.SandboxInterpreter().__enter__().shutdown()
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        boxes = [sandbox_rlm.SandboxInterpreter() for _ in range(32)]
        def call(box):
            try: return box('"ran"')
            except Exception as error: return 'named' if 'ulimit -n' in str(error) else repr(error)
        print(*sorted(set(ThreadPoolExecutor(32).map(call, boxes)) - {'ran'}))
        for box in boxes: box.shutdown()
    """
    assert run_python(script, env=os.environ | {"TMPDIR": str(tmp_path)}) == "named\n"
    eventually(lambda: not list(tmp_path.iterdir()))


def test_under_gevent_one_sandbox_works_and_a_second_fails_at_once_with_the_cause():
    script = """
        from gevent import monkey; monkey.patch_all()
        import sandbox_rlm
        first, second = sandbox_rlm.SandboxInterpreter(), sandbox_rlm.SandboxInterpreter()
        print(first('1'))
        try: second('2')
        except Exception as error: print('gevent' in str(error), first('3'))
    """
    assert run_python(script) == "1\nTrue 3\n"
