"""The backend in docs/your-own-backend.md, run from the page itself."""

import re
import sys
import tempfile

from tests.support import PROJECT

PAGE = PROJECT / "docs" / "your-own-backend.md"
BACKEND, BUBBLEWRAP_USE = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.M | re.S)

exec(compile(BACKEND, PAGE.name, "exec"), globals())  # into this module, where pickle can find the classes


def make_backend(*wrapper):
    plain = [sys.executable, "-P", str(PROJECT / "tests" / "plain_wrapper.py"), tempfile.gettempdir()]
    return globals()["WrapperBackend"](*wrapper or plain)


def bubblewrap():
    """The wrapper that the page shows."""
    namespace = dict(globals())
    exec(BUBBLEWRAP_USE, namespace)
    return namespace["BUBBLEWRAP"]
