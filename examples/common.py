"""What the examples share: their options, the choice of model, and ending cleanly."""

import argparse
import io
import re
import sys
import textwrap
from collections.abc import Callable
from typing import cast

import dspy
from dspy.lm15 import Message, Response, Usage
from dspy.utils import DummyLM
from dspy.utils.callback import BaseCallback


class Script(BaseCallback):
    """Stands in for a model, so that the examples run without a key. With a real model you need none of this.

    `steps` maps each step's plan to its code, and `reply` answers `llm_query`. DSPy uses it as an LM's engine.
    """

    def __init__(self, steps: dict[str, str], reply: Callable[[str], str] = str):
        self._steps, self._reply = list(steps.items()), reply
        self._failure = None

    def on_interpreter_execute_end(self, call_id, outputs, exception=None):
        self._failure = exception

    def complete(self, request):
        prompt = request.messages[-1].text
        text = self._next_step(request.system, prompt) if request.system else self._reply(prompt)
        return Response(id=None, model="scripted", message=Message.assistant(text), finish_reason="stop", usage=Usage())

    def _next_step(self, instructions, prompt):
        number = int(re.findall(r"iteration\W+(\d+)/\d+", prompt)[-1])
        if number > 1 and (self._failure or number > len(self._steps)):
            # A model would read the error and try something else. Going on would only produce a wrong answer.
            cause = str(self._failure or "It has no more steps.").strip().splitlines()[-1].removeprefix("ValueError: ")
            raise dspy.LMError(f"The script has no answer. {cause} A real model can adapt: pass --model provider/name.")
        plan, code = self._steps[number - 1]
        plan_field = "plan" if "`plan`" in instructions else "reasoning"  # DSPy 3.5 renamed it
        # DummyLM writes the fields in whichever format DSPy's adapter expects.
        [text] = cast("list[str]", DummyLM([{plan_field: plan, "code": textwrap.dedent(code).strip()}])(plan))
        return text


def using_model(model: str | None, script: Script):
    """A context in which DSPy calls `model`, or follows `script` if there is none."""
    if model:
        print(f"Model: {model}")
        return dspy.context(lm=dspy.LM(model))
    print("Model: scripted. Its code was written in advance, and runs for real in the sandbox.")
    print("For a real model, pass --model provider/name.")
    return dspy.context(lm=dspy.LM("scripted", engine=script, cache=False, num_retries=0), callbacks=[script])


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", metavar="PROVIDER/NAME", help="a model that dspy.LM knows (default: a script)")
    parser.add_argument(
        "--backend",
        choices=["local", "docker", "podman", "kubernetes", "e2b", "superserve"],
        help="where the code runs (default: SANDBOX_RLM_BACKEND, else local)",
    )
    return parser


def inert(text: object) -> str:
    """Spell out control characters, which would let a model or its data drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in str(text))


def run(main: Callable[[], int | None]) -> None:
    """Exit with the status that `main` returns. A failure that the user can mend is a message, not a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(main())
    except (dspy.DSPyError, OSError, ValueError) as error:
        sys.exit(f"\nError: {inert(error)}")
    except KeyboardInterrupt:
        sys.exit(130)
