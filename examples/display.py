"""Shows an RLM's steps as they happen: the code from a DSPy callback, the printed text from `on_output`."""

import re
import threading

import dspy
from dspy.utils.callback import BaseCallback
from rich.console import Console
from rich.syntax import Syntax
from rich.text import Text

console = Console()

MOST_SHOWN = 4000  # characters, from each end of a step's output


def inert(text: str) -> str:
    """Spell out control characters, which would let a model or its data drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def say(text: str, style: str = "", end: str = "\n") -> None:
    # Unlike a string, a Text is not searched for markup.
    console.print(Text(inert(text), style), end=end, soft_wrap=True)


class Display(BaseCallback):
    """Give the object to DSPy as a callback, and its `write` to the interpreter as `on_output`."""

    def __init__(self):
        self._steps = 0
        self._code_is_next = False
        self._running_call = None
        self._shown = ""
        self._lock = threading.Lock()  # on_output is called from another thread

    def on_module_start(self, call_id, instance, inputs):
        if isinstance(instance, dspy.RLM) and not self._running_call:
            self._steps = 0

    def on_module_end(self, call_id, outputs, exception=None):
        # Taken from the model's reply, the code has none of DSPy's own set-up in it.
        code = getattr(outputs, "code", None)
        if self._running_call or not isinstance(code, str):
            return
        self._steps += 1
        self._code_is_next = True
        console.print()
        console.rule(Text(f"Step {self._steps}", "bold"), align="left")
        say(str(outputs.get("reasoning") or ""), "italic")
        code = re.sub(r"\A```\w*\n|\n?```\Z", "", code.strip())
        console.print(Syntax(inert(code), "python", theme="ansi_dark", line_numbers=True, word_wrap=True))
        console.print()

    def on_interpreter_execute_start(self, call_id, instance, inputs):
        if self._code_is_next:
            self._code_is_next, self._running_call, self._shown = False, call_id, ""

    def write(self, text):
        with self._lock:
            if self._running_call and (text := text[: MOST_SHOWN - len(self._shown)]):
                self._shown += text
                say(text, end="")

    def on_interpreter_execute_end(self, call_id, outputs, exception=None):
        if call_id != self._running_call:
            return
        with self._lock:
            self._running_call = None
            # The result repeats what was printed, and adds the traceback or the last expression's value.
            result = str(exception) if exception else outputs if isinstance(outputs, str) else ""
            rest = "" if self._shown.startswith(result) else result.removeprefix(self._shown)
            if self._shown and not self._shown.endswith("\n"):
                console.print()
                rest = rest.removeprefix("\n")
            if len(rest) > MOST_SHOWN:
                say(f"[{len(rest) - MOST_SHOWN:,} characters left out]", "dim")
            if rest:
                say(rest[-MOST_SHOWN:], "red" if exception else "")
            if isinstance(outputs, dspy.FinalOutput):
                say("Submitted.", "dim")
