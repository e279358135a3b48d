"""Drops, deaths, interrupts and shutdowns in any order, on a real sandbox, against a model of what it should hold."""

import os
import signal
import threading

import psutil
from dspy import CodeExecutionError
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from sandbox_rlm import SandboxInterpreter
from tests.support import eventually, terminal

STEP = "print('before'); done.append(n); during(n); print('after')"


def test_every_step_runs_at_most_once_and_finished_work_is_kept(provider):
    class Call(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.in_tool = threading.Lock()
            self.box = SandboxInterpreter({"during": self.during}, backend=provider.name)
            self.worker = self.box("import os, time; done = []; os.getpid()")
            self.asked, self.tool_calls, self.done = 0, [], []
            self.faults, self.is_dead, self.is_shut_down = [], False, False

        def during(self, n):
            with self.in_tool:
                self.tool_calls.append(n)
                for fault in self.faults:
                    getattr(self, fault)()

        @rule()
        def drop(self):
            provider.drop_streams(self.box.sandbox_id)

        @rule()
        def interrupt(self):
            self.box.interrupt()

        @rule()
        def kill(self):
            if not (self.is_dead or self.is_shut_down):
                self.is_dead = True
                os.kill(self.worker, signal.SIGKILL)
                eventually(lambda: not psutil.pid_exists(self.worker))

        @precondition(lambda self: self.asked > 2)
        @rule()
        def shut_down(self):
            self.is_shut_down = True
            self.box.shutdown()

        @rule(faults=st.lists(st.sampled_from(["drop", "interrupt", "kill"] * 3 + ["shut_down"]), max_size=3))
        def step(self, faults):
            self.asked += 1
            could_run = not (self.is_dead or self.is_shut_down)
            # The interrupt goes last, or the step would end before the others.
            self.faults = sorted(faults, key=lambda fault: fault == "interrupt") if could_run else []
            code = STEP + "; time.sleep(60)" * ("interrupt" in self.faults)
            if self.is_shut_down or "shut_down" in self.faults:
                with terminal("shut down"):
                    if "kill" in self.faults:  # the death may be reported before the tool gets to the shutdown
                        self.text_of(code)
                        eventually(lambda: not self.in_tool.locked())
                    self.box(code, {"n": self.asked})
            else:
                text = self.text_of(code)
                with self.in_tool:  # a kill ends the step early, and the tool's other faults must not hit the next
                    self.check(text, could_run)
            assert self.tool_calls.count(self.asked) == could_run

        def text_of(self, code):
            try:
                return self.box(code, {"n": self.asked})
            except CodeExecutionError as error:
                return str(error)

        def check(self, text, could_run):
            assert text.count("before\n") == could_run
            if self.is_dead:
                assert ("died during this step" if could_run else "died before this step") in text
            else:
                self.done.append(self.asked)
                assert "interrupted" in text if "interrupt" in self.faults else text == "before\nafter"
            self.is_dead = False
            done, self.worker = self.box("done, os.getpid()", {"n": 0})
            assert done == self.done

        def teardown(self):
            self.box.shutdown()

    run_state_machine_as_test(Call, settings=settings(max_examples=6, stateful_step_count=12))
