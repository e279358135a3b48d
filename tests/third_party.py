"""The backend in docs/your-own-backend.md, run from the page itself."""

import os
import re
import sys

from tests.support import PROJECT

PAGE = PROJECT / "docs" / "your-own-backend.md"
BACKEND, BUBBLEWRAP_USE = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.M | re.S)

# This confines nothing, like the stand-ins: only the tests' own fixed code runs under it.
PLAIN_CHILD = ["env", f"PATH={os.path.dirname(sys.executable)}{os.pathsep}{os.defpath}"]

exec(compile(BACKEND, PAGE.name, "exec"), globals())  # into this module, where pickle can find the classes


def make_backend(wrapper=PLAIN_CHILD):
    return globals()["WrapperBackend"](wrapper)


def bubblewrap():
    """The wrapper that the page shows."""
    namespace = dict(globals())
    exec(BUBBLEWRAP_USE, namespace)
    return namespace["BUBBLEWRAP"]
