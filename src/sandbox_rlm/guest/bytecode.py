"""Lets a local guest use bytecode that the host compiled, and notes the modules that had none.

uv installs packages without bytecode, and a confined guest cannot write it beside them. Nor may it write any for
later guests, which would then run whatever it liked.
"""

import contextlib
import sys
import zlib
from importlib.machinery import SourceFileLoader
from typing import Any


def use_shared_bytecode(directory: str, uncompiled: list[str]) -> None:
    """From now on, the path of each module that has to be compiled is added to `uncompiled`."""
    loaders: Any = SourceFileLoader
    read, write, load = loaders.get_data, loaders.set_data, loaders.get_code
    ending = f".{sys.implementation.cache_tag}.pyc"

    def get_data(loader: SourceFileLoader, path: str) -> Any:
        if str(path).endswith(ending):
            with contextlib.suppress(OSError):
                data = read(loader, f"{directory}{loader.path}{ending}")
                if zlib.crc32(memoryview(data)[:-4]).to_bytes(4, "big") == data[-4:]:
                    return data  # Python goes on to check that it was made from the source as it is now
        return read(loader, path)

    def set_data(loader: SourceFileLoader, *args: Any, **kwargs: Any) -> None:
        uncompiled.append(str(loader.path))
        write(loader, *args, **kwargs)

    def get_code(loader: SourceFileLoader, name: str) -> Any:
        try:
            return load(loader, name)
        except (EOFError, ValueError, TypeError):  # Python trusts any bytecode whose header is right
            return loader.source_to_code(read(loader, loader.path), loader.path)

    loaders.get_data, loaders.set_data, loaders.get_code = get_data, set_data, get_code
