"""Starts the guest's code: a short command line, which reads the rest from its stdin."""

import base64
import functools
import marshal
import zlib
from importlib import resources

from ..backends.base import Sandbox

# Written for any Python, so that one that is too old can say so.
_LOADER = """\
import sys
if sys.version_info < (3, 10):
    sys.exit("This is Python %d.%d. It needs a template with Python 3.10 or later." % sys.version_info[:2])
sys.path = [entry for entry in sys.path if entry]
import binascii, marshal, os, select, zlib
data = b""
while len(data) < {size}:
    more = select.select([0], [], [], 300)[0] and os.read(0, {size} - len(data))
    data += more or sys.exit("The host sent no code.")
modules = marshal.loads(zlib.decompress(binascii.a2b_base64(data)))
boot = dict()
exec(modules["guest/boot.py"], boot)
boot["main"](modules, **{settings})
"""
_PORTABLE_MARSHAL = 4  # every Python from 3.4 reads it


def arguments(sandbox: Sandbox, name: str, attempt: int) -> list[str]:
    """`name` is for the guest's private directory. Of two attempts that both get through, the later one wins."""
    settings = {
        "name": name,
        "shut_sockets": sandbox.must_shut_sockets,
        "attempt": attempt if getattr(sandbox, "can_reattach", False) else None,
    }
    return ["-u", "-X", "utf8", "-c", _LOADER.format(size=len(source(sandbox.is_local)), settings=settings)]


@functools.cache
def source(as_bytecode: bool) -> bytes:
    """The guest's modules, as one line. Bytecode suits only the host's own Python, and saves a third of its start."""
    modules: dict[str, object] = {}
    for package in ("guest", "protocol"):
        for file in resources.files("sandbox_rlm").joinpath(package).iterdir():
            if file.name.endswith(".py"):
                path, text = f"{package}/{file.name}", file.read_text(encoding="utf-8")
                modules[path] = _compile(text, path) if as_bytecode else text
    return base64.b64encode(zlib.compress(marshal.dumps(modules, _PORTABLE_MARSHAL))) + b"\n"


def _compile(text: str, path: str) -> object:
    return compile(text, f"sandbox_rlm/{path}", "exec", dont_inherit=True, optimize=0)
