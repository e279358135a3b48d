"""compile: write a zip of the standard library's bytecode to stdout, laid out as guest/bytecode.py reads it."""

import contextlib
import os
import py_compile
import sys
import time
import zipfile
import zlib

NOT_IMPORTED = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "turtledemo"}
DRAFT = "/tmp/draft.pyc"
UNTIL = time.monotonic() + 20  # the host's program waits for this at exit, so a slow container does only a part

with zipfile.ZipFile(sys.stdout.buffer, "w") as archive:
    for folder, folders, names in os.walk(os.path.dirname(os.__file__)):
        folders[:] = set(folders) - NOT_IMPORTED
        for source in [f"{folder}/{name}" for name in names if name.endswith(".py")]:
            if time.monotonic() > UNTIL:
                break
            with contextlib.suppress(OSError, py_compile.PyCompileError):
                py_compile.compile(source, DRAFT, doraise=True)
                with open(DRAFT, "rb") as file:
                    data = file.read()
                name = f"{source[1:]}.{sys.implementation.cache_tag}.pyc"
                archive.writestr(name, data + zlib.crc32(data).to_bytes(4, "big"))
