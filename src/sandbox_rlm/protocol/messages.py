"""The messages. Each is one line of JSON: `[{"type": ..., <fields>},<tab><body>]`.

The body is a value as `values.dumps` writes it. A raw tab occurs nowhere else in the line, so the reader can route
a message by its fields and leave a large body for the thread that wants it.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

from .lines import ProtocolError

NO_BODY = b"null"


class Execute(NamedTuple):
    """Run a step. Body: the values of `changed`, unless they were uploaded as `pieces`."""

    step: int
    code: str
    prelude: str  # runs first, and is left out of line numbers
    fields: list[str] | None
    tools: list[dict[str, Any]] | None  # None: as in the last step
    inputs: list[str]
    changed: list[str]
    pieces: list[str]
    stream: bool
    watch_outputs: bool


class Interrupt(NamedTuple):
    step: int


class Request(NamedTuple):
    """A job for the worker that is not a step. Body: its arguments."""

    id: int
    job: str


class Answer(NamedTuple):
    """To a `Request`, `Call` or `Need`. Body: the result or the error, unless it was uploaded as `pieces`."""

    id: int
    failed: bool
    pieces: list[str]


class Ready(NamedTuple):
    inbox: str  # the directory for uploads


class Call(NamedTuple):
    """Run a host tool. Body: the positional arguments, then the values of `keywords`."""

    id: int
    tool: str
    keywords: list[str]


class Need(NamedTuple):
    """An import is waiting for DSPy or its pydantic. Body: what the guest is and has."""

    id: int
    module: str


class Resume(NamedTuple):
    """The import that sent `Need` has what it needs, or has given up. The step's clock runs again."""


class Output(NamedTuple):
    """Text that the running step has just printed."""

    text: str


class Alive(NamedTuple):
    """The running step has nothing to say yet."""


class Done(NamedTuple):
    """A step's end. Body: the last expression for "value", the fields in order for "submitted"."""

    step: int
    outcome: str  # printed, value, submitted, raised, syntax or fatal
    text: str
    outputs: dict[str, list[int]] | None  # size and version of each file in outputs/; None: as before


class Died(NamedTuple):
    how: str
    text: str


Message = Execute | Interrupt | Request | Answer | Ready | Call | Need | Resume | Output | Alive | Done | Died


def encode(message: Message, body: bytes = NO_BODY) -> bytes:
    fields = _write_json({"type": type(message).__name__, **message._asdict()})
    return b"[%b,\t%b]\n" % (fields.encode(), body)


def opening(kind: type) -> bytes:
    """How every line of this kind begins."""
    return b'[{"type":"%b"' % kind.__name__.encode()


def decode(line: bytes, longest_fields: int | None = None) -> tuple[Message, bytes]:
    """A line's message, with the type of every field checked, and its unread body."""
    tab = line.find(b",\t", 0, longest_fields)
    try:
        if tab < 0 or not line.startswith(b"[") or not line.endswith(b"]"):
            raise ValueError
        fields = json.loads(line[1:tab].decode())
        kind, checks = _SHAPES[fields.pop("type")]
        message = kind(**fields)
        for fits, value in zip(checks, message, strict=True):
            if not fits(value):
                raise ValueError
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise ProtocolError(f"a line that is not a message: {line[:80]!r}") from None
    return message, line[tab + 2 : -1]


def _check_for(annotation: Any) -> Callable[[Any], bool]:
    if annotation is Any:
        return lambda value: True
    inner = [_check_for(argument) for argument in get_args(annotation)]
    if not inner:
        return lambda value: type(value) is annotation
    container = getattr(annotation, "__origin__", None)
    if container is list:
        return lambda value: type(value) is list and all(map(inner[0], value))
    if container is dict:
        return lambda value: type(value) is dict and all(map(inner[1], value.values()))
    return lambda value: value is None or inner[0](value)


_write_json = json.JSONEncoder(separators=(",", ":")).encode
_SHAPES = {
    kind.__name__: (kind, [_check_for(annotation) for annotation in kind.__annotations__.values()])
    for kind in get_args(Message)
}
