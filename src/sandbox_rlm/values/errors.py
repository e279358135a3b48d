"""Exceptions as they cross: a tool's, which the guest can catch by its nearest built-in class, and a request's."""

import builtins
import contextlib
import traceback
from collections.abc import Callable
from typing import Any

from ..protocol.limits import MAX_PRINTED
from ..protocol.stream import ProtocolError
from . import codec
from .refusal import Unsendable


def describe(error: Exception, redact: Callable[[str], str]) -> dict[str, Any]:
    """The arguments for `rebuild`. A built-in exception keeps its `args`, unless they hold a secret."""
    kinds = [kind for kind in type(error).__mro__ if issubclass(kind, Exception) and kind.__name__ != "ExceptionGroup"]
    base = next(kind for kind in kinds if getattr(builtins, kind.__name__, None) is kind)
    name = "TypeError" if isinstance(error, Unsendable) else type(error).__name__
    message = str(traceback.TracebackException(base, error, None, compact=True))  # which survives a broken __str__
    described = {"name": name, "base": base.__name__, "message": redact(message)[:MAX_PRINTED], "args": None}
    if type(error) is base:
        with contextlib.suppress(Unsendable):
            exact = described | {"args": error.__reduce__()[1]}
            if redact(text := codec.dumps(exact).decode()) == text:
                return dict(codec.loads(text))  # just what was searched for secrets
    return described


def rebuild(name: str, base: str, message: str, args: list[Any] | None) -> Exception:
    kind: type[Exception] = getattr(builtins, base, Exception)
    if args is not None:
        with contextlib.suppress(TypeError):
            return kind(*args)
    kind = type(name, (kind,), {"__module__": "builtins", "__init__": Exception.__init__, "__str__": lambda _: message})
    return kind(message)


def dumps_os_error(error: Exception) -> bytes:
    """Most requests are about files, so whatever goes wrong with one reaches the host as an `OSError`."""
    number = getattr(error, "errno", None)
    return codec.dumps([number, str(error).removeprefix(f"[Errno {number}] ") if number else repr(error)])


def loads_os_error(body: bytes) -> OSError:
    match codec.loads(body):
        case [int(number), str(reason)]:
            return OSError(number, reason)
        case [None, str(reason)]:
            return OSError(reason)
    raise ProtocolError("a malformed error")
