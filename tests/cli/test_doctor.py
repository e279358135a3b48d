"""`sandbox-rlm doctor`. The stand-ins end a lease on time, so a short one shows all that a long one would."""

import json
import os
import signal
import sys
from pathlib import Path

import dspy
import pytest

from sandbox_rlm import backends
from sandbox_rlm.cli import main
from sandbox_rlm.cli.doctor import Examination
from tests.conftest import KEYS
from tests.standins.support import warnings_in
from tests.support import eventually, soon
from tests.third_party import make_backend

LEASE = 2
CHECKS = [
    "start",
    "python",
    "state",
    "tool call",
    "large input",
    "files",
    "process pool",
    "import dspy",
    "network",
    "reconnection",
    "restart",
    "lease renewal",
    "deletion",
]


@pytest.fixture
def doctor(capsys):
    """Runs the command, and gives its exit status, its report and its progress lines."""

    def run(backend, *arguments):
        status = main(["doctor", "--backend", backend, "--json", "--lease", f"{LEASE}s", *arguments])
        out, err = capsys.readouterr()
        return status, json.loads(out), err

    return run


def examine(backend, *middle, after=None, then=None, timeout=240):
    """The results by name, of these checks between the first and the last. `then` follows the check named `after`."""
    results = {}

    def show(result):
        results[result.name] = result
        if result.name == after:
            then()

    examination = Examination(backends.resolve(backend), None, LEASE, timeout)
    examination.checks = {name: examination.checks[name] for name in ("start", *middle, "deletion")}
    passed = examination.run(show)
    assert list(results) == list(examination.checks)
    assert passed == all(result.status in ("passed", "n/a") for result in results.values())
    assert all(bool(result.advice) == (result.status == "failed") for result in results.values())
    return results


def having(status, results):
    return [name for name, result in results.items() if result.status == status]


def test_a_healthy_backend_passes(doctor, backend, backend_name, standins, caplog):
    lease = ["--lease", "12s"] if backend_name == "kubernetes" else []  # a renewal there takes two runs of kubectl
    status, report, progress = doctor(backend_name, "--timeout", "4m", *lease)
    checks = {check["name"]: check for check in report["checks"]}
    local = {"lease renewal", "reconnection", *["network"] * (sys.platform == "darwin")}
    not_applicable = {"local": local, "superserve": set(), "kubernetes": set()}.get(backend_name, {"network"})
    expected = {name: "n/a" if name in not_applicable else "passed" for name in CHECKS}
    assert {name: check["status"] for name, check in checks.items()} == expected, progress
    assert (status, report["passed"], report["backend"]) == (0, True, backend_name)
    assert all(name in progress and (name in not_applicable or checks[name]["seconds"] >= 0) for name in CHECKS)
    assert report["versions"]["dspy"] == dspy.__version__ and "sandbox-rlm" in report["versions"]
    assert ("does not show" in checks["lease renewal"]["detail"]) == (backend_name == "superserve")
    notices_of_waits = ("The host is still", "Waiting")  # with a cold cache, or on a busy machine
    assert not [warning for warning in warnings_in(caplog) if not warning.startswith(notices_of_waits)]
    if provider := standins.get(backend_name):
        assert (provider.stats()["created"], provider.sandboxes()) == (1, [])
        assert provider.api_key not in json.dumps(report) + progress


@pytest.mark.parametrize(
    ("fault", "said"),
    [("key", "_API_KEY"), ("no key", "has no API key"), ("template", "template"), ("quota", "Gave up")],
)
@pytest.mark.once
def test_when_no_sandbox_can_be_had_the_rest_is_skipped(doctor, provider, monkeypatch, fault, said):
    wrong_key = "e2b_" + "0" * 40
    monkeypatch.setenv(KEYS[provider.name], {"key": wrong_key, "no key": ""}.get(fault, provider.api_key))
    provider.set(quota=0 if fault == "quota" else None)
    arguments = {"template": ["--template", "missing"], "quota": ["--timeout", "2s"]}.get(fault, [])
    status, report, progress = doctor(provider.name, *arguments)
    assert (status, report["passed"]) == (1, False)
    assert [check["status"] for check in report["checks"]] == ["failed"] + ["skipped"] * 12
    assert said in report["checks"][0]["detail"] and "What to do: " in progress
    assert wrong_key not in json.dumps(report) + progress


@pytest.mark.once
def test_a_template_without_python_is_named_and_its_sandbox_deleted(provider, capsys):
    assert main(["doctor", "--backend", provider.name, "--template", "no-python"]) == 1
    out = capsys.readouterr().out
    assert "FAILED   start" in out and "Python 3.10 or later" in out and "passed   deletion" in out
    assert out.count("\nskipped") == 11 and provider.sandboxes() == []


def test_a_template_on_the_local_backend_is_a_message(capsys):
    assert main(["doctor", "--template", "base"]) == 1
    assert "has no templates" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("check", "fault", "said"),
    [
        ("reconnection", lambda provider: provider.fail("run", 503, times=None), "connection"),
        ("restart", lambda provider: provider.expire(provider.sandboxes()[0]["id"]), "expired"),
        ("lease renewal", lambda provider: provider.fail("renew", 500, times=None), "Last refusal"),
        ("lease renewal", lambda provider: provider.fail("renew", 204, times=None), "did not outlive"),
    ],
    ids=["cut", "expired", "renewal refused", "renewal ignored"],
)
@pytest.mark.once
def test_a_lost_sandbox_fails_one_check_and_skips_those_that_need_it(provider, check, fault, said):
    results = examine(provider.name, "python", check, "state", after="python", then=lambda: fault(provider), timeout=4)
    assert (having("failed", results), having("skipped", results)) == ([check], ["state"])
    assert said in results[check].detail and results["deletion"].status == "passed"


@pytest.mark.once
def test_a_guest_that_stays_silent_fails_at_the_timeout(provider, quick_heartbeats):
    def silence_for_good():
        provider.silence_streams()
        provider.fail("run", 503, times=None)  # or the check would pass on a new connection

    results = examine(provider.name, "state", "tool call", after="state", then=silence_for_good, timeout=5)
    assert having("failed", results) == ["tool call"] and provider.sandboxes() == []
    assert "Lost the connection" in results["tool call"].detail


@pytest.mark.parametrize("status", [500, 204], ids=["refused", "ignored"])
@pytest.mark.once
def test_a_sandbox_that_stays_fails_and_the_advice_removes_it(provider, status, monkeypatch):
    monkeypatch.setattr("sandbox_rlm.lifecycle.manager._DELETE_SECONDS", 0)

    def spoil():
        provider.fail("delete", status, times={500: 2, 204: 1}[status])

    deletion = examine(provider.name, after="start", then=spoil)["deletion"]
    assert deletion.status == "failed" and "still in the provider's list" in deletion.detail
    assert main(deletion.advice.split("`")[-2].split()[1:]) == 0 and provider.sandboxes() == []


@pytest.mark.once
def test_a_failure_that_leaves_the_sandbox_skips_nothing(provider):
    provider.fail("upload", 507, times=None)
    provider.fail("list", 401, times=None)
    results = examine(provider.name, "large input", "files", "state")
    assert (having("failed", results), having("skipped", results)) == (["large input", "files", "deletion"], [])
    assert "disk" in results["large input"].detail and "disk" in results["files"].detail
    assert provider.sandboxes() == []


def test_open_sockets_and_a_list_that_shows_nothing_both_fail():
    class ListsNothing:
        name, create = "careless", staticmethod(make_backend().create)

        def list(self, tags):
            return []

        def delete(self, sandbox_id):
            pass

    results = examine(ListsNothing(), "network")  # it confines nothing here
    assert having("failed", results) == ["network", "deletion"]
    assert "AF_INET SOCK_STREAM" in results["network"].detail and "cannot be confirmed" in results["deletion"].detail


@pytest.mark.once
def test_ctrl_c_deletes_the_sandbox(provider, capsys):
    provider.fail("upload", "ok", delay=5)

    def press_during_the_upload():
        eventually(lambda: any(request["op"] == "upload" for request in provider.requests()))
        os.kill(os.getpid(), signal.SIGINT)

    soon(press_during_the_upload, 0)
    assert main(["doctor", "--backend", provider.name]) == 130
    assert "passed   tool call" in capsys.readouterr().out and provider.sandboxes() == []


def test_the_report_has_no_secrets_or_paths(doctor, monkeypatch):
    class Talkative(backends.LocalBackend):
        async def create(self, spec):
            raise backends.BackendError(
                f"{Path.home()}/a {Path.cwd()}/b hunter2hunter2 https://me:pw@proxy.invalid/tmp"
            )

    monkeypatch.setenv("SOME_TOKEN", "hunter2hunter2")
    monkeypatch.setitem(backends.BY_NAME, "local", Talkative)
    assert doctor("local")[1]["checks"][0]["detail"].startswith("~/a <cwd>/b *** https://***@proxy.invalid/tmp ")
