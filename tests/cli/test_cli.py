"""`sandbox-rlm list` and `sandbox-rlm reap`."""

import os
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest

from sandbox_rlm import backends
from sandbox_rlm.cli import main
from sandbox_rlm.lifecycle import OURS, SESSION_TAG
from tests.conftest import KEYS

HOUR = 3600
COMMAND = Path(sys.executable).with_name("sandbox-rlm")


@pytest.fixture
def cli(capsys):
    """Gives the exit status, stdout and stderr."""

    def run(*arguments):
        try:
            status = main(arguments)
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def reap(cli, provider):
    return lambda *arguments: cli("reap", "--backend", provider.name, *arguments)


def plant(provider, session="s", age=0):
    return provider.plant({**OURS, SESSION_TAG: session}, age)


def alive(provider):
    return {sandbox["id"] for sandbox in provider.sandboxes()}


def test_list_shows_ours_oldest_first(cli, provider, cloud):
    provider.set(page_size=2)
    box = cloud()
    box.start()
    old, older = plant(provider, "old", 2 * HOUR + 300), plant(provider, "older", 49 * HOUR)
    provider.plant({SESSION_TAG: "a vendor's recipe"})
    status, out, _ = cli("list", "--backend", provider.name)
    header, *rows = map(str.split, out.splitlines())
    assert (status, header) == (0, ["SANDBOX", "SESSION", "AGE"])
    assert rows[:2] == [[older, "older", "2d1h"], [old, "old", "2h5m"]]
    assert [row[:2] for row in rows[2:]] == [[box.sandbox_id, box.session_id]]


def test_finding_nothing_is_a_success(cli, reap, provider):
    assert cli("list", "--backend", provider.name) == (
        0,
        f"No sandbox on {provider.name} was made by sandbox-rlm.\n",
        "",
    )
    assert reap("--all") == (0, f"No sandbox on {provider.name} matches.\n", "")


def test_reap_all_follows_paging_and_spares_strangers(reap, provider):
    provider.set(page_size=2)
    strangers = {provider.plant(tags) for tags in ({}, {SESSION_TAG: "s"}, dict.fromkeys(OURS, "0"))}
    ours = [plant(provider, age=age) for age in range(7)]
    status, out, _ = reap("--all")
    assert (status, alive(provider)) == (0, strangers)
    assert all(id in out for id in ours) and "Deleted 7 of 7" in out


@pytest.mark.parametrize(
    ("selector", "chosen"),
    [
        ("--session a", {"new a", "old a"}),
        ("--older-than 2h", {"old a", "old ab"}),
        ("--older-than 2h59m", {"old a", "old ab"}),
        ("--older-than 3.5h", set()),
        ("--older-than 0s", {"new a", "old a", "old ab"}),
        ("--session a --older-than 2h", {"old a"}),
    ],
)
def test_selectors(reap, provider, selector, chosen):
    ids = {"new a": plant(provider, "a", 5), "old a": plant(provider, "a", 3 * HOUR)}
    ids["old ab"] = plant(provider, "ab", 3 * HOUR)
    provider.plant({SESSION_TAG: "a"}, 9 * HOUR)
    before, doomed = alive(provider), {ids[name] for name in chosen}
    status, out, _ = reap(*selector.split(), "--dry-run")
    assert (status, {id for id in before if id in out}, alive(provider)) == (0, doomed, before)
    assert (reap(*selector.split())[0], alive(provider)) == (0, before - doomed)


@pytest.mark.parametrize("text", ["a&sandbox_rlm=1", "%61", "*", "a é=/?#"])
def test_a_session_tag_is_only_text(reap, provider, text):
    other, _ = plant(provider, "a"), plant(provider, text)
    assert (reap("--session", text)[0], alive(provider)) == (0, {other})


def test_a_provider_that_ignores_the_filter_costs_no_stranger_a_sandbox(cli, monkeypatch):
    class Careless:
        name = "careless"

        def list(self, tags):
            return [backends.Listing(id, tags, datetime.now(UTC)) for id, tags in existing.items()]

        def delete(self, sandbox_id):
            del existing[sandbox_id]

    existing = {"ours": OURS, "theirs": {SESSION_TAG: "s"}}
    monkeypatch.setitem(backends.BY_NAME, "careless", Careless)
    assert "theirs" not in cli("list", "--backend", "careless")[1]
    assert (cli("reap", "--backend", "careless", "--all")[0], list(existing)) == (0, ["theirs"])


@pytest.mark.parametrize(
    "selector",
    [
        [],
        ["--dry-run"],
        ["--session", ""],
        ["--session", " ", "--older-than", "1s"],
        ["--all", "--session", "s"],
        ["--all", "--older-than", "0s"],
        ["--a"],
        *(["--older-than=" + age] for age in ("", "2", "-1h", "2 weeks", "1M", "nanh")),
    ],
    ids=" ".join,
)
def test_an_unclear_selector_is_refused_before_any_request(reap, provider, selector):
    status, _, err = reap(*selector)
    assert (status, provider.requests()) == (2, []) and "error:" in err


def test_passing_faults_are_retried(reap, provider):
    plant(provider)
    provider.fail("list", 500)
    provider.fail("delete", 429)
    provider.fail("delete", 502, after_effect=True)
    assert (reap("--all")[0], alive(provider)) == (0, set())


@pytest.mark.parametrize("status", [401, 500])
def test_reap_goes_on_after_a_failed_delete(reap, provider, status, monkeypatch):
    monkeypatch.setattr("sandbox_rlm.cli._RETRY_SECONDS", 0)
    stuck, _ = plant(provider, age=10), plant(provider)
    provider.fail("delete", status)
    status, out, err = reap("--all")
    assert (status, alive(provider)) == (1, {stuck})
    assert "Deleted 1 of 2" in out and f"could not delete {stuck}" in err


def test_nothing_is_deleted_when_the_list_fails(reap, provider):
    kept = plant(provider)
    provider.fail("list", 500, times=None)
    status, _, err = reap("--all")
    assert (status, alive(provider)) == (1, {kept}) and err.startswith("sandbox-rlm: ")


@pytest.mark.parametrize("key", ["", "e2b_" + "0" * 40])
def test_a_missing_or_wrong_key_is_a_message(cli, provider, monkeypatch, key):
    monkeypatch.setenv(KEYS[provider.name], key)
    status, _, err = cli("list", "--backend", provider.name)
    assert status == 1 and KEYS[provider.name] in err and "0" * 40 not in err


@pytest.mark.parametrize("command", ["list", "reap --all"])
def test_a_key_alone_does_not_choose_a_cloud(cli, standins, command):
    status, out, _ = cli(*command.split())
    assert status == 0 and "leaves nothing to list" in out and "--backend e2b" in out
    assert not any(provider.requests() for provider in standins.values())


def test_the_environment_names_the_backend_unless_the_option_does(cli, provider, monkeypatch):
    ours = plant(provider)
    monkeypatch.setenv("SANDBOX_RLM_BACKEND", provider.name)
    assert ours in cli("list")[1] and ours not in cli("list", "--backend", "local")[1]
    monkeypatch.setenv("SANDBOX_RLM_BACKEND", "e3b")
    for command in ("list", "doctor"):
        status, _, err = cli(command)
        assert status == 1 and "SANDBOX_RLM_BACKEND is 'e3b'" in err


def test_the_installed_command_gives_its_exit_status(standins):
    plant(standins["e2b"])
    standins["e2b"].fail("delete", 401)
    result = subprocess.run([COMMAND, "reap", "--backend", "e2b", "--all"], capture_output=True, text=True)
    assert result.returncode == 1 and "could not delete" in result.stderr and "Traceback" not in result.stderr


def test_a_closed_pipe_is_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        result = subprocess.run([COMMAND, "list"], stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (1, "")
