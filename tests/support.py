"""Small helpers that many tests share."""

import contextlib
import re
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import dspy
import pytest
from dspy.utils import DummyLM

PROJECT = Path(__file__).parents[1]
needs_dspy_35 = pytest.mark.skipif(
    not hasattr(dspy, "InterpreterPool"), reason="DSPy 3.4 has no real dspy in the guest"
)


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def error_of(box, code, variables=None):
    """The message of a step that must fail recoverably."""
    with pytest.raises(dspy.CodeExecutionError) as raised:
        box.execute(code, variables)
    return str(raised.value)


@contextlib.contextmanager
def terminal(match):
    """The block must raise an error that RLM would not hand to the model."""
    with pytest.raises(dspy.CodeInterpreterError, match=match) as raised:
        yield raised
    assert not isinstance(raised.value, dspy.CodeExecutionError)


def soon(function, seconds=0.3):
    timer = threading.Timer(seconds, function)
    timer.start()
    return timer


def run_python(script, *arguments, **options):
    """The stdout of a script that must succeed in a process of its own."""
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=PROJECT, timeout=240, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


class Scripted(DummyLM):
    """A model with no state, so any number of calls can share it.

    Each keyword names an RLM's input and gives the steps to write for that RLM. Any other prompt goes to `otherwise`,
    which returns text, or a dict with at least the fields that were asked for.
    """

    def __init__(self, otherwise=lambda prompt: {"answer": "from the model"}, **scripts):
        super().__init__([], follow_examples=True)
        self.scripts, self.otherwise = scripts, otherwise

    def _use_example(self, messages):
        prompt = messages[-1]["content"]
        asked_for = set(re.findall(r"[`<](\w+)[`>]", messages[0]["content"] + prompt))
        iteration = re.search(r"iteration\W+(\d+)/\d+", prompt)
        for name, steps in self.scripts.items():
            if iteration and f"Variable: `{name}`" in prompt:
                thought = "plan" if "plan" in asked_for else "reasoning"
                code = textwrap.dedent(steps[min(int(iteration[1]), len(steps)) - 1])
                return self._format_answer_fields({thought: "Go on.", "code": code})
        reply = self.otherwise("\n".join(m["content"] for m in messages if m["role"] != "system"))
        if isinstance(reply, str):
            return reply
        return self._format_answer_fields({name: value for name, value in reply.items() if name in asked_for})


def run_rlm(signature, factory, *steps, tools=None, lm=None, rlm_options=None, **inputs):
    """One call of an unmodified RLM whose model writes `steps`. It must end in SUBMIT."""
    lm = lm or Scripted()
    lm.scripts[next(iter(inputs))] = steps
    rlm = dspy.RLM(signature, interpreter_factory=factory, tools=tools, max_iters=len(steps), **(rlm_options or {}))
    with dspy.context(lm=lm):
        result = rlm(**inputs)
    assert result.trajectory[-1]["output"].startswith("FINAL"), [step["output"] for step in result.trajectory]
    return result
