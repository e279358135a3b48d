"""Lets tracebacks and `inspect.getsource` find the code of earlier steps."""

import functools
import io
import linecache
import types
import weakref
from collections.abc import Iterable
from typing import Any

_CO_OPTIMIZED = 0x1  # set on functions, but not on class bodies

_last_step_to_define: dict[str, "Source"] = {}


class Source:
    """A step's lines. They are forgotten with the last code that came from them, so a long session does not grow."""

    def __init__(self, filename: str, code: str) -> None:
        self.filename = filename
        lines = io.StringIO(code if code.endswith("\n") else code + "\n", newline=None).readlines()
        linecache.cache[filename] = (len(code), None, lines, filename)

    def __del__(self) -> None:
        linecache.cache.pop(self.filename, None)

    def keep_for(self, constants: Iterable[object]) -> None:
        for code in constants:
            if isinstance(code, types.CodeType):
                weakref.finalize(code, id, self)  # holds this object for as long as the code lives
                if not code.co_flags & _CO_OPTIMIZED and code.co_name.isidentifier():
                    _last_step_to_define[code.co_name] = self
                    _teach_inspect_about_classes()
                self.keep_for(code.co_consts)


@functools.cache
def _teach_inspect_about_classes() -> None:
    """`inspect` looks for a class in its module's file, and `__main__` has none."""
    import inspect

    original = inspect.getfile

    def getfile(object: Any) -> str:
        if isinstance(object, type) and object.__module__ == "__main__" and object.__name__ in _last_step_to_define:
            return _last_step_to_define[object.__name__].filename
        return original(object)

    inspect.getfile = getfile
