"""The host's side of the container backends. It needs no engine and no fixture of ours, so it runs on Windows too."""

import asyncio
import copy
import os
import pickle
import sys
from types import SimpleNamespace

import pytest

from sandbox_rlm import SandboxInterpreter, keys
from sandbox_rlm.backends import BackendError, DockerBackend, KubernetesBackend, PodmanBackend, Spec, Throttled
from sandbox_rlm.backends.containers import manifests, scripts
from sandbox_rlm.backends.containers.program import Program, ignore
from sandbox_rlm.backends.containers.quota import Quota
from tests.support import terminal


@pytest.mark.parametrize(
    ("kind", "settings", "said"),
    [
        (DockerBackend, {"memory_mb": "4g"}, "whole number"),
        (DockerBackend, {"cpus": float("nan")}, "cpus must be from"),
        (PodmanBackend, {"processes": 1}, "processes must be from 32"),
        (PodmanBackend, {"memory_mb": 512, "scratch_mb": 512}, "part of memory_mb"),
        (DockerBackend, {"runtime": ""}, "must be a name"),
        (KubernetesBackend, {"namespace": 1}, "must be a string"),
        (KubernetesBackend, {"pod": {"nodeSelector": {}}}, '"metadata", "spec" or both'),
        (KubernetesBackend, {"pod": {"spec": {"a": {1}}}}, "only what JSON can"),
    ],
)
def test_bad_settings_are_refused(kind, settings, said):
    with pytest.raises((TypeError, ValueError), match=said):
        kind(**settings)


@pytest.mark.parametrize("kind", [DockerBackend, PodmanBackend, KubernetesBackend])
def test_a_missing_program_is_named(kind, monkeypatch, tmp_path):
    backend = pickle.loads(pickle.dumps(kind(cpus=0.5)))
    assert repr(backend).startswith(f"{kind.__name__}(memory_mb=4096, cpus=0.5")
    monkeypatch.setenv("PATH", str(tmp_path))
    with terminal("no `(docker|podman|kubectl)` on the PATH. Install it"):
        SandboxInterpreter(backend=backend).start()


def test_pod_settings_can_allow_eviction_and_replace_our_shared_memory():
    mount = {"name": "own", "mountPath": "/dev/shm"}
    settings = {
        "metadata": {"annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": None}},
        "spec": {"containers": [{"name": "sandbox", "volumeMounts": [mount]}]},
    }
    pod = manifests.pod(KubernetesBackend(), Spec(None, False, {}, 60, {}), settings)
    assert pod["metadata"]["annotations"] == {}
    assert pod["spec"]["containers"][0]["volumeMounts"] == [{"name": "scratch", "mountPath": "/tmp"}, mount]


def test_a_program_gets_its_arguments_and_input_unchanged_and_can_be_killed():
    python = Program(sys.executable, [("quota", Throttled, "Wait.")], ["-c"])
    echo = "import sys; sys.stdout.buffer.write(sys.argv[1].encode() + sys.stdin.buffer.read())"
    argument, data = scripts.source("launch") + '%PATH% "é" \\', os.urandom(10**6).hex() + "\r\n\n"

    async def use():
        assert await python.ask(echo, argument, stdin=data) == argument + data
        with pytest.raises(Throttled, match=r"over quota\. Wait\."):
            await python.ask("raise SystemExit('over quota')", stdin=data)
        process = await python.start(["import time; time.sleep(600)"], ignore, ignore)
        writing = asyncio.create_task(process.write(data.encode()))
        await process.kill()
        await writing
        assert await process.wait() != 0

    asyncio.run(use())
    assert python.ask_blocking(echo, argument) == argument


def test_after_a_refusal_calls_ask_for_a_pod_one_at_a_time(monkeypatch):
    def is_refused():
        try:
            with quota.asking():
                return False
        except Throttled as error:
            return str(error) == "full"

    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr("sandbox_rlm.backends.containers.quota.time", clock)
    quota, now = Quota(), 0
    with pytest.raises(Throttled), quota.asking():
        assert not is_refused()
        raise Throttled("full")
    assert is_refused()
    now = 2
    with quota.asking():
        assert is_refused()
    assert not is_refused()
    now = 100
    with quota.asking():
        assert not is_refused()


def test_a_secret_in_a_pods_env_is_copied_but_not_saved(monkeypatch):
    env = [{"name": "GITHUB_TOKEN", "value": "a-secret"}, {"name": "STAGE", "value": "test"}]
    backend = KubernetesBackend(pod={"spec": {"containers": [{"name": "sandbox", "env": env}]}})
    saved = pickle.dumps(backend)
    assert b"a-secret" not in saved and copy.deepcopy(backend) == copy.copy(backend) == backend
    monkeypatch.delenv("GITHUB_TOKEN", raising=False)
    monkeypatch.setenv("PATH", "")  # no kubectl
    with pytest.raises(BackendError, match="Set the environment variable GITHUB_TOKEN"):
        asyncio.run(pickle.loads(saved).create(Spec(None, False, {}, 60, {})))
    monkeypatch.setenv("GITHUB_TOKEN", "a-secret")
    assert keys.with_secrets(pickle.loads(saved).pod) == backend.pod
