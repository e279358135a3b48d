"""seal DIRECTORY SIZE CODE: the last command in a sandbox that is about to be saved. It runs in the guest, with -c.

It leaves no process running. In our directory it leaves only the packages, which it compiles, and the record of the
host's files. It also compiles the guest's own modules, which are SIZE bytes on stdin, into the file CODE. Running it
again does no harm.
"""

import binascii
import compileall
import glob
import marshal
import os
import re
import shutil
import socket
import sys
import time
import zlib


def dismiss_relay() -> None:
    while True:
        with socket.socket(socket.AF_UNIX) as relay:
            try:
                relay.connect("relay.socket")
                relay.sendall(b"quit")
                relay.recv(1)
            except OSError:
                return
        time.sleep(0.01)


def compiled(path: str, source: bytes) -> bytes:
    return marshal.dumps(compile(marshal.loads(source), f"sandbox_rlm/{path}", "exec"))


def seal(directory: str, size: str, code: str) -> None:
    sources = marshal.loads(zlib.decompress(binascii.a2b_base64(sys.stdin.buffer.read(int(size)))))
    os.chdir(directory)
    dismiss_relay()
    for name in set(os.listdir()) - {"packages", "provided"}:
        (shutil.rmtree if os.path.isdir(name) else os.unlink)(name)
    with open(code, "wb") as file:
        marshal.dump({path: compiled(path, source) for path, source in sources.items()}, file)
    for layer in glob.glob("packages/*"):
        compileall.compile_dir(layer, quiet=2, rx=re.compile(r"^packages/[^/]+/.+/tests/"))  # most of pandas is tests


if __name__ == "__main__":
    seal(*sys.argv[1:])
