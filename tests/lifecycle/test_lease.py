"""How long a cloud sandbox lives."""

import time

import pytest

from sandbox_rlm import SandboxInterpreter
from tests.standins.support import warnings_in
from tests.support import Scripted, eventually, run_python, run_rlm, soon, terminal


def renewals(provider):
    return [request["status"] for request in provider.requests() if request["op"] == "renew"]


def test_a_sandbox_lives_through_a_long_step_and_one_failed_renewal(cloud, provider):
    provider.fail("renew", 500)
    assert cloud(sandbox_timeout=2)("import time; time.sleep(3); 1") == 1
    assert renewals(provider)[:2] == [500, 204]


@pytest.mark.once
def test_a_sandbox_lives_as_long_as_its_call_however_long_the_model_thinks(provider):
    class Slow(Scripted):
        def _use_example(self, messages):
            if "2/2" in messages[-1]["content"]:
                time.sleep(3.5)
            return super()._use_example(messages)

    factory = SandboxInterpreter.factory(backend=provider.name, sandbox_timeout=2)
    assert run_rlm("n -> answer: int", factory, "x = n", "SUBMIT(x)", lm=Slow(), n=7).answer == 7


@pytest.mark.once
def test_steps_send_no_renewals(cloud, provider):
    box = cloud()
    assert [box(str(n)) for n in range(20)] == list(range(20))
    assert renewals(provider) == []


@pytest.mark.once
def test_a_sandbox_lives_for_sandbox_timeout_after_its_last_step(cloud, provider, caplog):
    box = cloud(sandbox_timeout=2)
    box("x = 1")
    time.sleep(1)
    assert box("x") == 1
    eventually(lambda: not provider.sandboxes())
    with terminal("expired after 2 s without a step.*sandbox_timeout"):
        box("x")
    assert provider.stats()["created"] == 1 and not warnings_in(caplog)


def test_the_sdks_default_command_timeout_does_not_apply(cloud, provider):
    provider.set(command_timeout_scale=0.005)
    box = cloud()
    box("x = 1")
    time.sleep(1)
    assert box("x") == 1


def test_e2bs_cap_on_a_sandbox_is_named_and_superserves_on_a_connection_is_outlived(standins, interpreters):
    standins["e2b"].set(lifetime_cap=3)
    with terminal("lifetime cap"):
        interpreters(backend="e2b", sandbox_timeout=2)("import time; time.sleep(60)")
    box = interpreters(backend="superserve")
    standins["superserve"].set(lifetime_cap=2)
    assert box("import time; time.sleep(2.5); 1") == 1


@pytest.mark.once
def test_renewals_that_all_fail_are_named(cloud, provider):
    provider.fail("renew", 500, times=None)
    with terminal("expired because its lease could not be renewed"):
        cloud(sandbox_timeout=2)("import time; time.sleep(60)")


def test_a_sandbox_that_the_provider_ends_is_reported_as_expired(cloud, provider):
    box = cloud({"expire": lambda: soon(lambda: provider.expire(box.sandbox_id)) and None})
    with terminal("expired or was deleted"):
        box("import time; expire(); time.sleep(60)")


def test_only_a_sandbox_that_expired_unused_is_replaced(cloud, provider):
    idle, cut_short, written = cloud(sandbox_timeout=2), cloud(), cloud()
    for box in (idle, cut_short, written):
        box.start()
    written.write_file("a", b"")
    first_ids = idle.sandbox_id, cut_short.sandbox_id
    for box in (written, cut_short):
        provider.expire(box.sandbox_id)
    assert cut_short("1") == 1  # before the host can have noticed
    eventually(lambda: "ended" in repr(idle))
    assert idle("1") == 1
    assert idle.sandbox_id not in first_ids and cut_short.sandbox_id not in first_ids
    with terminal("expired"):
        written("1")


@pytest.mark.once
def test_a_crashed_hosts_sandbox_ends_with_its_lease(provider):
    script = """
        import os, sys, sandbox_rlm
        box = sandbox_rlm.SandboxInterpreter(backend=sys.argv[1], sandbox_timeout=2)
        print(box('import time; time.sleep(2); 1'), flush=True)
        os._exit(0)
    """
    assert run_python(script, provider.name) == "1\n"
    eventually(lambda: not provider.sandboxes())
    assert "delete" not in [request["op"] for request in provider.requests()]
