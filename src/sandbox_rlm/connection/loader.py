"""Starts the guest's code: a short command line, which reads the rest from its stdin."""

import base64
import functools
import zlib
from importlib import resources
from typing import NamedTuple

from .. import guest_code
from ..backends.base import Sandbox
from .time_zone import host_zone

# Written for any Python, so that one that is too old can say so.
_LOADER = """\
import sys
if sys.version_info < (3, 10):
    sys.exit("This is Python %d.%d. It needs a template with Python 3.10 or later." % sys.version_info[:2])
sys.path = [entry for entry in sys.path if entry]
import binascii, marshal, os, select, zlib
{read_modules}
boot = dict()
exec(marshal.loads(modules["guest/boot.py"]), boot)
boot["main"](modules, **{settings})
"""
_FROM_STDIN = """\
data = b""
while len(data) < {size}:
    more = select.select([0], [], [], 300)[0] and os.read(0, {size} - len(data))
    data += more or sys.exit("The host sent no code.")
modules = marshal.loads(zlib.decompress(binascii.a2b_base64(data)))"""
_FROM_DISK = "with open({path!a}, 'rb') as file: modules = marshal.loads(file.read())"
_FROM_MEMORY = "modules = sys.modules['_sandbox_rlm'].__loader__.modules"
_SEALED_MODULES = "modules"


class Command(NamedTuple):
    arguments: list[str]
    stdin: bytes


def to_attach(sandbox: Sandbox, name: str, attempt: int, is_sealed: bool) -> Command:
    """`name` is for the guest's private directory. Of two attempts that both get through, the later one wins."""
    if getattr(sandbox, "has_guest_code", False):  # it is forked from the local backend's warm parent
        stdin, read_modules = b"", _FROM_MEMORY
    elif is_sealed and attempt == 1:  # later, model code may have deleted the file
        stdin, read_modules = b"", _FROM_DISK.format(path=f"{name}/{_SEALED_MODULES}")
    else:
        stdin = source(sandbox.is_local or getattr(sandbox, "runs_host_bytecode", False))
        read_modules = _FROM_STDIN.format(size=len(stdin))
    settings = {
        "name": name,
        "shut_sockets": sandbox.must_shut_sockets,
        "is_local": sandbox.is_local,
        "zone": host_zone(),
        "attempt": attempt if getattr(sandbox, "can_reattach", False) else None,
    }
    return Command(["-u", "-X", "utf8", "-c", _LOADER.format(read_modules=read_modules, settings=settings)], stdin)


def to_seal(directory: str) -> Command:
    script = resources.files("sandbox_rlm").joinpath("connection/seal.py").read_text(encoding="utf-8")
    stdin = source(as_bytecode=False)
    return Command(["-I", "-X", "utf8", "-c", script, directory, str(len(stdin)), _SEALED_MODULES], stdin)


@functools.cache
def source(as_bytecode: bool) -> bytes:
    """The guest's modules, as one line."""
    return base64.b64encode(zlib.compress(guest_code.marshalled(as_bytecode))) + b"\n"
