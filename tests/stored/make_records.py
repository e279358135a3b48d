"""Made `records-0.2`. Run it from the checkout: python -m tests.stored.make_records DIRECTORY"""

import contextlib
import os
import sys

import dspy

from sandbox_rlm import SandboxInterpreter
from tests.support import Scripted


def price_of(item: str) -> float:
    return 2.5


def crash() -> None:
    os._exit(0)


def call(*steps, **options):
    factory = SandboxInterpreter.factory(record_dir=f"{sys.argv[1]}/runs", output_dir=f"{sys.argv[1]}/out", **options)
    rlm = dspy.RLM("item -> price: float", tools=[price_of, crash], max_iters=len(steps), interpreter_factory=factory)
    with dspy.context(lm=Scripted(lambda prompt: {"price": 3}, item=steps)):
        rlm(item="tea")


DRAW = "import PIL.Image\nPIL.Image.new('RGB', (4, 4), 'teal').show()"
call("price = price_of(item)\nprint(price)", DRAW, "price / 0", "SUBMIT('cheap')", "SUBMIT(price)", packages=["pillow"])
call("item")
with contextlib.suppress(dspy.CodeInterpreterError):
    call("while True: pass", execution_timeout=1, on_timeout="kill")
call("item", "crash()")
