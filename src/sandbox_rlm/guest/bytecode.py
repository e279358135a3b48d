"""Lets a guest use bytecode that the host keeps for it, and notes the modules that had none.

uv installs packages without bytecode, and the official images have none for the standard library. A guest cannot write
it beside the sources. Nor may it write any for later guests, which would then run whatever it liked.

The bytecode of `/a/b.py` is `<directory>/a/b.py.<cache tag>.pyc`, and ends with a checksum. This module is loaded
before any other, so it imports only what is loaded already.
"""

import os
import sys
import zlib
from importlib.machinery import SourceFileLoader

uncompiled: list[str] = []  # the paths of the modules that had to be compiled


def use_shared() -> None:
    if not (directory := os.environ.get("SANDBOX_RLM_BYTECODE")):
        return
    read, write, load = SourceFileLoader.get_data, SourceFileLoader.set_data, SourceFileLoader.get_code
    ending = f".{sys.implementation.cache_tag}.pyc"

    def get_data(loader: SourceFileLoader, path: str) -> bytes:
        try:
            data = read(loader, f"{directory}{loader.path}{ending}") if str(path).endswith(ending) else b""
        except OSError:
            data = b""
        if zlib.crc32(memoryview(data)[:-4]).to_bytes(4, "big") == data[-4:]:
            return data  # Python goes on to check that it was made from the source as it is now
        return read(loader, path)

    def set_data(loader: SourceFileLoader, path: str, data: bytes, *, _mode: int = 0o666) -> None:
        uncompiled.append(str(loader.path))
        write(loader, path, data, _mode=_mode)

    def get_code(loader: SourceFileLoader, name: str) -> object:
        try:
            return load(loader, name)
        except (EOFError, ValueError, TypeError):  # Python trusts any bytecode whose header is right
            return loader.source_to_code(read(loader, loader.path), loader.path)

    for method in (get_data, set_data, get_code):
        setattr(SourceFileLoader, method.__name__, method)
