"""What is particular to the container backends, on the real engines. tests/engines/plugin.py says which."""

import functools
import json
import logging
import os
import pickle
import re
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import uuid

import psutil
import pytest
from dspy import CodeInterpreterError

from sandbox_rlm import cli
from sandbox_rlm.backends import KubernetesBackend
from tests.engines import registry as test_registry
from tests.engines.images import wait_for_compiling, without_bytecode
from tests.guest import test_memory
from tests.standins.support import warnings_in
from tests.support import error_of, eventually, run_python, terminal

not_on_a_cluster = pytest.mark.engines("docker", "podman", "gvisor")


@pytest.fixture
def contained(engine, interpreters):
    return lambda *args, caps={}, **options: interpreters(*args, backend=engine.backend(**caps), **options)


@pytest.fixture
def registry(engine):
    if address := os.environ.get("SANDBOX_RLM_TEST_REGISTRY"):
        yield address
    elif engine.cluster:
        pytest.skip("The cluster's nodes cannot reach a registry on this machine's loopback.")
    else:
        with test_registry.server() as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            yield f"localhost:{server.server_port}"
            server.shutdown()


def clients(word):
    """The processes of the engine's program that have this word on their command line."""
    found = psutil.process_iter(["name", "cmdline"])
    ours = [each for each in found if each.info["name"] in ("docker", "podman", "kubectl")]
    return [each for each in ours if word in " ".join(each.info["cmdline"] or ())]


@pytest.mark.any_engine
def test_by_default_the_guest_has_no_rights_and_no_way_out(engine, contained, monkeypatch):
    monkeypatch.setenv("HOST_ONLY", "1")
    box = contained()
    box("import os, socket, subprocess")
    status = box(
        "dict(line.replace(':', ' ').split()[:2] for line in open('/proc/self/status') if len(line.split()) > 1)"
    )
    assert box("0 not in (os.getuid(), os.getgid(), *os.getgroups()) and 'HOST_ONLY' not in os.environ")
    assert int(status["CapEff"], 16) == int(status["CapBnd"], 16) == 0
    assert box("import ctypes; ctypes.CDLL(None).prctl(39, 0, 0, 0, 0)") == 1  # no new privileges
    assert box("bool(os.statvfs('/').f_flag & os.ST_RDONLY)") or engine.is_gvisor
    assert "Read-only" in error_of(box, "open('/var/tmp/a', 'w')")
    assert box("os.path.exists(path), os.path.exists('/var/run/secrets')", {"path": __file__}) == (False, False)
    if engine.cluster:
        assert "PermissionError" in error_of(box, "socket.socket()")
        filters = "[open(f'/proc/{pid}/status').read().split('Seccomp_filters:')[1].split()[0] for pid in pids]"
        assert min(map(int, box(f"pids = filter(str.isdigit, os.listdir('/proc'))\n{filters}"))) >= 2
    else:
        assert box("[name for _, name in socket.if_nameindex()]") == ["lo"]
    script = "open('a', 'w').write('#!/bin/sh\\necho ran'); os.chmod('a', 0o700)"
    assert box(f"{script}\nsubprocess.check_output('./a', text=True)") == "ran\n"
    assert box("subprocess.run('sleep 0 &', shell=True); os.listdir()") == ["a"]
    eventually(lambda: "Z" not in box("subprocess.getoutput('cat /proc/*/status | grep State')"))


@pytest.mark.any_engine
def test_variables_code_and_data_leave_no_trace_in_the_engine(engine, contained):
    secret = uuid.uuid4().hex
    env = {"KEY": f"{secret} é='\"$(a)\n", "EMPTY": "", "PYTHONHASHSEED": "0", "LARGE": "x" * 100_000}
    box = contained(env=env)
    assert box("import os, sys; {name: os.environ[name] for name in names}", {"names": list(env)}) == env
    assert box("sys.flags.hash_randomization") == 0
    box(f"print({secret!r}); os.system('echo $KEY > /proc/1/fd/1; echo $KEY > /proc/1/fd/2')")
    assert clients(box.sandbox_id) and not clients(secret)
    assert max(len(subprocess.list2cmdline(each.cmdline())) for each in clients(box.sandbox_id)) < 8000  # for Windows
    if engine.cluster:
        records = engine.ask("get", "jobs,pods,events", "-ojson")
        assert engine.ask("logs", f"job/{box.sandbox_id}", "--all-containers") == ""
    else:
        [found] = json.loads(records := engine.ask("inspect", box.sandbox_id))
        assert found["HostConfig"]["LogConfig"]["Type"] == "none"
        assert [each for each in found["Mounts"] if each["RW"] or box.sandbox_id not in each["Source"]] == []
    assert box.sandbox_id in records and secret not in records
    box.shutdown()
    eventually(lambda: box.sandbox_id not in engine.objects() and not clients(box.sandbox_id))


@pytest.mark.engines("docker", "kubernetes")
def test_the_network_can_be_turned_on(contained):
    box = contained(network=True)
    assert "eth0" in box("import socket; socket.socket().close(); [name for _, name in socket.if_nameindex()]")


@pytest.mark.engines("docker", "podman", "kubernetes")
def test_the_caps_hold_and_the_call_goes_on(contained):
    box = contained(caps={"memory_mb": 256, "scratch_mb": 20, "processes": 40, "cpus": 0.5})
    box("import os, subprocess, time; children = []")
    assert "No space left" in error_of(box, "with open('a', 'wb') as file: file.write(bytes(21 * 2**20))")
    assert "No space left" in error_of(box, "1", {"data": os.urandom(2**20)})
    box("os.remove('a')")
    assert box("len(data)", {"data": os.urandom(2**20)}) == 2**20
    spawn = "for _ in range(40): children.append(subprocess.Popen(['sleep', '60']))"
    assert "BlockingIOError" in error_of(box, spawn)
    assert box("len([(child.kill(), child.wait()) for child in children])") > 20
    spin = "began, used = time.monotonic(), time.process_time()\nwhile time.process_time() < used + 0.5: pass"
    assert box(f"{spin}\ntime.monotonic() - began") > 0.8


@pytest.mark.engines("docker", "podman", "kubernetes")
@pytest.mark.parametrize("case", [name for name in vars(test_memory) if name.startswith("test_")])
def test_running_out_of_memory(contained, case):
    box = contained(caps={"memory_mb": 200}, execution_timeout=60)
    box("paid_for = [42]")
    getattr(test_memory, case)(box)


@pytest.mark.any_engine
def test_process_pools_and_large_shared_memory_work(contained):
    box = contained()
    box("from multiprocessing import Pool, shared_memory")
    assert box("with Pool(2) as pool: sizes = pool.map(abs, [-1, -2])\nsizes") == [1, 2]
    box("block = shared_memory.SharedMemory(create=True, size=100 * 2**20); block.buf[:] = b'x' * block.size")
    assert box("block.buf[-1]") == ord("x")


@pytest.mark.engines("docker", "podman", "kubernetes")
def test_full_scratch_space_and_shared_memory_leave_room_for_a_new_worker(contained):
    box = contained(caps={"memory_mb": 400})
    for path in ("/dev/shm/a", "/tmp/a"):
        fill = f"with open({path!r}, 'wb', 0) as file:\n  while True: file.write(bytes(2**20))"
        assert re.search("No space left|almost out of memory", error_of(box, fill))
    assert "exit status 3" in error_of(box, "import os; os._exit(3)")
    assert box("import os; os.path.getsize('/dev/shm/a')") == 150 * 2**20


def test_killing_every_process_costs_no_more_than_a_worker(contained):
    box = contained({"double": lambda n: 2 * n})
    box("import os, time; x = [1]")
    assert "process that watches it" in error_of(box, "x.append(2); os.kill(-1, 9); time.sleep(60)")
    assert box("double(x)") == [1, 1]


def test_exit_deletes_the_sandbox_in_mid_step(engine):
    script = """
        import sys, threading, sandbox_rlm
        box = sandbox_rlm.SandboxInterpreter(backend=sys.argv[1])
        box('1')
        print(box.sandbox_id, end='')
        threading.Thread(target=box, args=['while True: pass'], daemon=True).start()
    """
    sandbox_id = run_python(script, engine.name)
    eventually(lambda: sandbox_id not in engine.objects())


@pytest.mark.engines("docker")
def test_a_cap_that_the_engine_ignores_is_reported_once(contained, tmp_path, monkeypatch, caplog):
    said = "WARNING: Your kernel does not support PIDs limit capabilities or the cgroup is not mounted."
    (tmp_path / "docker").write_text(f'#!/bin/sh\n[ $1 = run ] && echo {said} >&2\nexec {shutil.which("docker")} "$@"')
    (tmp_path / "docker").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert contained()("1") == contained()("1") == 1
    assert caplog.text.count("does not enforce every cap") == 1 and said in caplog.text


@pytest.mark.engines("podman")
def test_podmans_remote_client_says_that_it_cannot_choose_a_runtime(contained, monkeypatch, tmp_path):
    monkeypatch.setenv("CONTAINER_HOST", f"unix://{tmp_path}/none")
    fails_quickly(contained(caps={"runtime": "runc"}), "remote client.*containers.conf")


@pytest.mark.engines("docker")
def test_the_clients_proxy_password_stays_out(contained, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"proxies": {"default": {"httpProxy": "http://me:password@localhost"}}}')
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    assert "proxy" not in contained()("import os; str(os.environ)").lower()


@pytest.mark.engines("gvisor")
def test_runtime_selects_gvisor(contained):
    assert "gVisor" in contained()("import subprocess; subprocess.getoutput('dmesg')")


HOST = """
import pickle, sys, sandbox_rlm
box = sandbox_rlm.SandboxInterpreter(backend=pickle.loads(bytes.fromhex(sys.argv[1])), sandbox_timeout=8)
box.tools["tell"] = lambda: print(box.sandbox_id, flush=True)
box('''
import contextlib, os, signal, time
tell()
while True:
    for pid in (1, -1):
        with contextlib.suppress(OSError): os.kill(pid, signal.SIGSTOP)
    with contextlib.suppress(OSError), open("/proc/1/fd/0", "w") as lease: lease.write("600\\\\n")
    time.sleep(0.1)
''')
"""


@pytest.mark.parametrize("how", [pytest.param(signal.SIGKILL, marks=pytest.mark.any_engine), signal.SIGSTOP])
def test_nothing_outlives_the_host_whatever_the_guest_does(engine, how):
    """A host that is stopped is like one whose machine vanished: its connections stay open."""
    command = [sys.executable, "-c", HOST, pickle.dumps(engine.backend()).hex()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as host:
        try:
            sandbox_id = host.stdout.readline().strip()
            assert sandbox_id and sandbox_id in engine.objects()
            host.send_signal(how)
            eventually(lambda: sandbox_id not in engine.objects(), 30)
        finally:
            host.kill()
    eventually(lambda: not clients(sandbox_id))


def test_a_step_outlasts_the_lease_and_an_idle_sandbox_does_not(engine, contained, caplog):
    box = contained(sandbox_timeout=6)
    assert box("import time; time.sleep(9); 1") == 1
    eventually(lambda: box.sandbox_id not in engine.objects(), 30)
    with terminal("expired.*sandbox_timeout"):
        box("1")
    assert not [warning for warning in warnings_in(caplog) if not warning.startswith("Waiting")]  # for a slow pod


def test_a_step_survives_the_loss_of_its_exec_and_runs_once(contained):
    calls = []

    def cut():
        calls.append(1)
        [client] = [each for each in clients(box.sandbox_id) if "exec" in each.cmdline()]
        client.kill()
        return "x" * 10**6

    box = contained({"cut": cut})
    assert box("len(cut())") == 10**6 and calls == [1]


def test_list_and_reap(engine, contained, capsys):
    def command(*arguments):
        assert cli.main([*arguments, "--backend", engine.name]) == 0
        return capsys.readouterr().out

    box = contained()
    box("1")
    assert f"{box.sandbox_id}  {box.session_id}" in command("list")
    assert "matches" in command("reap", "--session", box.session_id, "--older-than", "1h")
    assert "Deleted 1 of 1" in command("reap", "--session", box.session_id)
    with terminal("deleted"):
        box("import time; time.sleep(60)")
    assert box.sandbox_id not in command("list")
    engine.backend().delete(box.sandbox_id)


def fails_quickly(box, said):
    """The start's patience is never used up, so a failure that was retried would time the test out."""
    with terminal(said):
        box.start()


@not_on_a_cluster
def test_an_image_with_no_bytecode_is_compiled_for_later_guests(engine, contained, monkeypatch, tmp_path):
    monkeypatch.setenv("SANDBOX_RLM_CACHE", str(tmp_path))
    compiles = """
        import sys
        compiled = []
        sys.addaudithook(lambda event, args: event == "compile" and compiled.append(args[1]))
        import fractions
        fractions.__file__ in compiled
    """
    with without_bytecode(engine.name) as image:
        with contained(template=image) as box:
            assert box(textwrap.dedent(compiles)) is True
        wait_for_compiling()
        with contained(template=image) as box:
            assert box(textwrap.dedent(compiles)) is False
            assert "Read-only" in error_of(box, "import os; os.mkdir(os.environ['SANDBOX_RLM_BYTECODE'] + '/x')")
        [damaged] = tmp_path.glob("*/image-bytecode/**/fractions.py.*.pyc")
        damaged.write_bytes(bytes(damaged.stat().st_size))
        with contained(template=image) as box:
            assert box("import fractions; fractions.Fraction(1, 2) * 4 == 2")


def test_a_missing_image_and_one_without_python_say_so(contained, registry, caplog):
    fails_quickly(contained(template=f"{registry}/missing"), "Could not pull .*missing.* Check the image's name")
    fails_quickly(contained(template="--privileged"), "Check the image's name")
    with caplog.at_level(logging.WARNING):
        fails_quickly(contained(template=f"{registry}/slow/{uuid.uuid4().hex}"), "an image that has Python 3.10")
    assert "pulling" in caplog.text.lower()


def advised_backend(box):
    """The backend that the error from starting `box` tells the user to write."""
    with pytest.raises(CodeInterpreterError) as raised:
        box.start()
    return eval(re.search(r"KubernetesBackend\(.*}\)", str(raised.value))[0], {"KubernetesBackend": KubernetesBackend})


@not_on_a_cluster
def test_a_stopped_engine_and_an_unknown_runtime_say_so(engine, interpreters, monkeypatch, tmp_path):
    backend = engine.backend()
    backend.runtime = "missing"
    fails_quickly(interpreters(backend=backend), "Install that runtime")
    monkeypatch.setenv({"docker": "DOCKER_HOST", "podman": "CONTAINER_HOST"}[engine.name], f"unix://{tmp_path}/none")
    fails_quickly(interpreters(backend=engine.name), "Start the engine")


@pytest.mark.engines("kubernetes")
class TestKubernetes:
    """Like every test on a cluster, these run under the manual's Role and the "restricted" Pod Security level."""

    def test_refusals_say_why(self, engine, contained, monkeypatch, tmp_path):
        for caps, said in [
            ({"namespace": "kube-public"}, "cannot create resource.*Ask for the Role"),
            ({"context": "missing"}, "context"),
            ({"runtime_class": "missing"}, "kubectl get runtimeclass"),
            ({"pod": {"spec": {"hostPID": True}}}, "violates PodSecurity"),
            ({"pod": {"spec": {"nodeSelecter": {}}}}, "unknown field.*nodeSelecter"),
        ]:
            fails_quickly(contained(caps=caps), said)
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            config = json.loads(engine.cluster.kubeconfig.read_text())
            config["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{closed.getsockname()[1]}"
            (tmp_path / "config").write_text(json.dumps(config))
            monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
            fails_quickly(contained(), "refused.*reaches your cluster")

    def test_the_users_settings_reach_the_pod(self, engine, contained, request):
        name = engine.cluster.namespace
        kind = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": name}, "handler": "runc"}
        engine.cluster.admin("create", "--filename=-", input=json.dumps(kind))
        request.addfinalizer(functools.partial(engine.ask, "delete", "runtimeclass", name))
        spec = {
            "nodeSelector": {"kubernetes.io/os": "linux"},
            "imagePullSecrets": [{"name": "registry"}],
            "securityContext": {"runAsUser": 1234, "runAsGroup": None},
            "containers": [{"name": "sandbox", "resources": {"requests": {"memory": "100Mi"}}}],
        }
        box = contained(caps={"runtime_class": name, "pod": {"metadata": {"labels": {"team": name}}, "spec": spec}})
        assert box("import os; os.getuid()") == 1234
        [pod] = json.loads(engine.ask("get", "pods", "-ojson", f"--selector=team={name},sandbox_rlm=1"))["items"]
        assert pod["spec"]["runtimeClassName"] == name and pod["spec"]["imagePullSecrets"] == spec["imagePullSecrets"]
        assert pod["spec"]["containers"][0]["resources"] == {
            "requests": {"cpu": "100m", "memory": "100Mi"},
            "limits": {"cpu": "2", "memory": "4Gi"},
        }

    def test_the_role_allows_exec_over_a_websocket(self, engine):
        asked = subprocess.run(["kubectl", "auth", "can-i", "get", "pods", "--subresource=exec"], capture_output=True)
        assert asked.stdout == b"yes\n"

    def test_a_registry_that_fails_at_first_is_waited_for(self, contained, registry, caplog):
        with terminal("an image that has Python 3.10"):  # so it was pulled
            contained(template=f"{registry}/flaky/{uuid.uuid4().hex}").start()
        assert "Could not pull" in caplog.text

    def test_the_advice_on_a_limit_range_makes_it_start(self, engine, contained, interpreters, request):
        limits = {"limits": [{"type": "Container", "min": {"cpu": "50m", "memory": "64Mi"}}]}
        limit_range = {"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "least"}, "spec": limits}
        engine.cluster.admin("create", "--filename=-", input=json.dumps(limit_range))
        request.addfinalizer(functools.partial(engine.ask, "delete", "limitrange", "least"))
        assert interpreters(backend=advised_backend(contained()))("1") == 1

    def test_the_advice_on_assigned_user_ids_leaves_ours_out(self, engine, contained, interpreters, request):
        engine.cluster.require_user(user := 1000650000)
        request.addfinalizer(lambda: engine.cluster.require_user(None))
        backend = advised_backend(contained())
        assert backend.pod["spec"]["securityContext"] == {"runAsUser": None, "runAsGroup": None}
        backend.pod["spec"]["securityContext"]["runAsUser"] = user  # as OpenShift would now
        assert interpreters(backend=backend)("import os; open('a', 'w').close(); os.getuid()") == user

    def test_a_full_quota_is_waited_for(self, engine, contained, caplog, request):
        eventually(lambda: not engine.objects(), 60)
        engine.cluster.set_quota(1)
        request.addfinalizer(lambda: engine.cluster.set_quota(None))
        first = contained()
        first.start()
        threading.Thread(
            target=lambda: eventually(lambda: "exceeded quota" in caplog.text) and first.shutdown()
        ).start()
        assert contained()("1") == 1 and "Waiting up to" in caplog.text

    def test_an_unschedulable_pod_is_waited_for_and_ends_without_its_host(self, engine, contained):
        caps = {"pod": {"spec": {"nodeSelector": {"no-such": "node"}}}}
        with terminal("Gave up .* No node can take the pod"):
            contained(caps=caps, start_timeout=8).start()
        eventually(lambda: not engine.objects(), 60)
        with subprocess.Popen([sys.executable, "-c", HOST, pickle.dumps(engine.backend(**caps)).hex()]) as host:
            eventually(lambda: "pod/" in engine.objects(), 60)
            host.kill()
        eventually(lambda: not engine.objects(), 30)

    def test_cut_connections_lose_nothing(self, engine, contained):
        def cut():
            engine.cluster.link.cut()
            return os.urandom(10**6).hex()

        box = contained({"cut": cut}, caps={"context": "cuttable"})
        assert box("[len(cut()) for _ in range(3)]") == [2 * 10**6] * 3
        assert engine.cluster.link.cuts >= 3
