"""The state machines and the lease, on a clock that the test moves."""

import asyncio

import pytest

from sandbox_rlm.backends import SandboxGone, TryAgain
from sandbox_rlm.lifecycle.lease import Lease
from sandbox_rlm.session import states
from sandbox_rlm.session.states import TICK_SECONDS, StepState
from tests.support import PROJECT


def running(timeout=10):
    state = StepState(timeout, grace=4, longest_pause=5)
    assert state.handle("send")
    return state


def seconds_until_verdict(state):
    for ticks in range(1, 10_000):
        if verdict := state.tick(TICK_SECONDS, is_attached=True):
            return verdict, round(ticks * TICK_SECONDS)
    return None


@pytest.mark.parametrize("transitions", [states.SESSION_TRANSITIONS, states.STEP_TRANSITIONS])
def test_the_manual_draws_every_transition(transitions):
    page = (PROJECT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    for state, changes in transitions.items():
        for event, following in changes.items():
            assert following in transitions
            assert state == following or f"{state} --> {following}: {event}" in page


@pytest.mark.parametrize("events", [["send"], ["stop"], ["died"], ["send", "stop"], ["send", "died"], ["send", "done"]])
def test_a_step_is_sent_only_if_nothing_has_happened_to_it(events):
    state = StepState(None, 4, 5)
    assert all(map(state.handle, events)) and not state.handle("send")


def test_a_step_is_overdue_at_its_deadline_and_unresponsive_after_its_grace():
    state = running()
    assert seconds_until_verdict(state) == ("overdue", 10)
    assert state.handle("stop") and not state.handle("stop")
    assert seconds_until_verdict(state) == ("unresponsive", 34)
    assert seconds_until_verdict(running(timeout=None)) is None


def test_a_sleeping_host_and_a_lost_connection_use_none_of_a_steps_time():
    state = running()
    assert state.tick(3600, is_attached=True) is None
    assert not any(state.tick(TICK_SECONDS, is_attached=False) for _ in range(1000))
    assert seconds_until_verdict(state) == ("overdue", 10)


def test_a_host_that_is_only_busy_does_not_stop_the_clock():
    state = running()
    assert [state.tick(3, is_attached=True) for _ in range(5)] == [None] * 4 + ["overdue"]


def test_waiting_for_packages_lengthens_a_step_only_so_far():
    state = running()
    state.is_paused = True
    assert seconds_until_verdict(state) == ("overdue", 15)


def test_a_used_or_ended_session_never_starts_over():
    state = states.SessionState()
    assert all(map(state.handle, ["start", "started", "start over", "start", "started", "use"]))
    assert not state.handle("start over") and state.handle("close")
    assert not any(map(state.handle, ["start", "started", "use", "start over", "close"]))


class Provider:
    """Holds a lease of 600 s, and moves the clock as the lease's own timer would."""

    def __init__(self):
        self.now, self.ends_at, self.renewals, self.is_down = 0, 600, 0, False
        self.lease = Lease(600, lambda: self.now)
        self.lease.begin()

    async def renew(self, seconds):
        if self.is_down:
            raise TryAgain("503")
        self.ends_at, self.renewals = self.now + seconds, self.renewals + 1

    def wait(self, seconds):
        for _ in range(seconds // 100):
            self.now += 100
            if self.lease.is_due:
                asyncio.run(self.lease.renew(self, timeout=1))

    def explanation(self):
        return str(self.lease.explain(SandboxGone("Not found.")))


def test_a_lease_lasts_while_it_is_held_and_for_its_length_afterwards():
    provider = Provider()
    provider.lease.hold("call")
    for _ in range(60):
        provider.wait(100)
        assert provider.ends_at >= provider.now + 300
    assert provider.renewals == 20 and "with time left on its lease" in provider.explanation()
    provider.wait(200)
    provider.lease.release("call")
    provider.wait(2000)
    assert provider.ends_at == 6200 + 600 and "after 600 s without a step" in provider.explanation()


def test_a_lease_outlasts_a_short_outage_and_names_a_long_one():
    provider = Provider()
    provider.lease.hold("call")
    provider.is_down = True
    provider.wait(400)
    provider.is_down = False
    provider.wait(100)
    assert provider.ends_at == 1100
    provider.is_down = True
    provider.wait(700)
    assert "could not be renewed (TryAgain('503'))" in provider.explanation()
