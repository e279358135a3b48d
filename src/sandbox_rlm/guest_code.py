"""The modules that run in a sandbox, packed for `guest/boot.py` to import from memory."""

import functools
import marshal
from importlib import resources

_PORTABLE_MARSHAL = 4  # every Python from 3.4 reads it


@functools.cache
def marshalled(as_bytecode: bool) -> bytes:
    """A dict by path. Each module is marshalled by itself, so that the guest loads only what it imports.

    Bytecode suits only the host's own Python, and saves a third of its start.
    """
    texts = {"__init__.py": ""}
    for package in ("guest", "guest/relay", "guest/worker", "protocol", "values"):
        for file in resources.files("sandbox_rlm").joinpath(package).iterdir():
            if file.name.endswith(".py") and (package, file.name) != ("values", "host.py"):
                texts[f"{package}/{file.name}"] = file.read_text(encoding="utf-8")
    modules = {path: _bytecode(text, path) if as_bytecode else _portable(text) for path, text in texts.items()}
    return _portable(modules)


def _portable(value: str | dict[str, bytes]) -> bytes:
    return marshal.dumps(value, _PORTABLE_MARSHAL)


def _bytecode(text: str, path: str) -> bytes:
    """Code is marshalled in this Python's own format, since an older one cannot hold all of its constants."""
    return marshal.dumps(compile(text, f"sandbox_rlm/{path}", "exec", dont_inherit=True, optimize=0))
