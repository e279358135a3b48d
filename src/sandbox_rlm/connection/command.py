"""The command line that starts the worker. It carries the worker's code, which saves an upload's round trip."""

import base64
import functools
import importlib.util
import io
import marshal
import zipfile
import zlib
from importlib import resources

from ..backends.base import Sandbox

# Written for any Python, so that one that is too old can say so.
_LOADER = """\
import sys
if sys.version_info < (3, 10):
    sys.exit("This is Python %d.%d." % sys.version_info[:2])
sys.path = [entry for entry in sys.path if entry]
import binascii, os, zlib
inbox = os.path.join(os.environ.get("TMPDIR") or "/var/tmp", ".sandbox-rlm-" + os.urandom(6).hex())
os.makedirs(inbox)
sys.path.insert(0, inbox + "/worker.zip")
with open(sys.path[0], "wb") as archive:
    archive.write(zlib.decompress(binascii.a2b_base64("{archive}")))
from _sandbox_rlm.guest import relay
del sys.path[0]
relay.main(inbox, {shut_sockets})
"""


def arguments(sandbox: Sandbox) -> list[str]:
    loader = _LOADER.format(archive=_archive(sandbox.is_local), shut_sockets=sandbox.must_shut_sockets)
    return ["-u", "-X", "utf8", "-c", loader]


@functools.cache
def _archive(as_bytecode: bool) -> str:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("_sandbox_rlm/__init__.py", "")
        for package in ("guest", "protocol"):
            for file in resources.files("sandbox_rlm").joinpath(package).iterdir():
                if file.name.endswith(".py"):
                    name, source = f"sandbox_rlm/{package}/{file.name}", file.read_bytes()
                    if as_bytecode:  # compiling would be a third of a local start
                        archive.writestr(f"_{name}c", _bytecode(source, name))
                    else:
                        archive.writestr(f"_{name}", source)
    # Compressed as a whole, which is a third smaller: Linux allows an argument 128 KiB, and Superserve maybe 64.
    return base64.b64encode(zlib.compress(buffer.getvalue())).decode()


def _bytecode(source: bytes, name: str) -> bytes:
    code = compile(source, name, "exec", dont_inherit=True, optimize=0)
    return importlib.util.MAGIC_NUMBER + bytes(12) + marshal.dumps(code)
