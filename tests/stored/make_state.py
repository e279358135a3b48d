"""Saves a conversation with one of each thing that the format knows, in the new directory that is its argument."""

import collections
import sys
import tempfile
from pathlib import Path

from sandbox_rlm import File, SandboxInterpreter

STEP = """
import datetime, os, sys
import numpy as np
from decimal import Decimal

rows = [{"day": datetime.date(2024, 2, 29), "price": Decimal("1.10")}]
same = rows
array = np.arange(10_000)
os.makedirs("lib/empty")
with open(os.open("lib/tool.py", os.O_CREAT | os.O_WRONLY, 0o755), "w") as file:
    file.write("ANSWER = 42")
os.symlink("lib/tool.py", "link")
sys.path.insert(0, os.path.abspath("lib"))
sys.dont_write_bytecode = True  # which would hold this sandbox's path
from tool import ANSWER
import tool
os.chdir("lib")
"""

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "doc.txt").write_text("text")
    inputs = {"doc": File(Path(folder, "doc.txt")), "point": collections.namedtuple("Point", "x y")(1, 2)}
    with SandboxInterpreter.factory(files={"given.txt": b"given"}).session(state=sys.argv[1]) as chat, chat() as box:
        box.execute(STEP, inputs)
