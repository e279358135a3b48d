"""The messages. Each is one line of JSON: `[[<kind>, <its fields in order>],<tab><body>]`.

The body is a value as `codec.dumps` writes it. A raw tab occurs nowhere else in the line, so the reader can route
a message by its fields and leave a large body for the thread that wants it.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

from .stream import ProtocolError

NO_BODY = b"null"
LEFT_FROM_EARLIER_TURN = (
    "comes from a thread, task or object left from an earlier turn. Make that again, or use the global function."
)


# From the host to the worker.


class Execute(NamedTuple):
    """Run a step. Body: for each input that the worker may not have met, its batches or the pieces that hold them."""

    step: int
    code: str
    filename: str  # what tracebacks call the code
    prelude: str  # runs first, and is left out of line numbers
    has_setup_code: bool  # the code only prepares the REPL, and a new worker will be sent it again
    fields: list[str] | None
    tools: list[dict[str, Any]] | None  # None: as in the last step
    inputs: dict[str, int]  # the version of each
    stream: bool
    keeps_outputs: bool  # whether the host copies outputs/
    checkpoint: bool  # whether to save the variables afterwards
    restore: int | None  # in place of code: bring back the variables as they were after this step
    restore_imports: bool
    turn: int = 0  # counts from 1 in a conversation
    host_lacks: list[str] | None = None  # of the libraries that arrays need
    state: str | None = None  # in place of code: "save", "load" or "load without imports", for a state directory


class Request(NamedTuple):
    """Something to do that is not a step. It is sent again if the worker dies. Body: its arguments."""

    id: int
    operation: str


# From the host to the relay.


class Interrupt(NamedTuple):
    step: int
    grace: int  # seconds after which a worker that has not stopped is killed


class Restart(NamedTuple):
    """The host has seen `Died`. What it sent before this was for the dead worker, and what follows is for a new one."""


class Upload(NamedTuple):
    """Write a piece, for a backend that has no uploads of its own. Body: its bytes, as a base64 string."""

    id: int
    name: str


class Discard(NamedTuple):
    """Delete pieces that nothing will read."""

    id: int
    pieces: list[str]


# In both directions.


class Answer(NamedTuple):
    """To any message with an `id`. Body: the result or the error.

    The host writes that as batches, which are either the body's bytes or uploaded as `pieces`.
    """

    id: int
    failed: bool
    pieces: list[str]


# From the worker to the host.


class ToolCall(NamedTuple):
    """Run a host tool. Body: the positional arguments, then the values of `keywords`."""

    id: int
    tool: str
    keywords: list[str]
    turn: int = 0  # the one that the caller works for


class Need(NamedTuple):
    """An import is waiting for a module. Body: what the guest is and has, and whether DSPy or a value needs it."""

    id: int
    module: str


class Resume(NamedTuple):
    """The import that sent `Need` has what it needs, or has given up. The step's clock runs again."""


class Done(NamedTuple):
    """A step's end. Body: the last expression for "value", the fields in order for "submitted"."""

    step: int
    outcome: str  # printed, value, submitted, raised, syntax, or "not run" if the step could not be set up
    text: str
    outputs: int | None  # a fingerprint of outputs/; None if it is empty
    uncompiled: list[str] | None = None  # the modules that the guest found no bytecode for
    altered_inputs: list[str] | None = None  # assigned or changed by the step
    lacking_inputs: dict[str, str] | None = None  # why each was left unbound: "memory", "gone" or an error
    checkpoint: bool = False  # the variables were to be saved
    error: str = ""  # the end of `text`, if that is a traceback
    charts: list[str] | None = None  # the paths of those that the step showed or saved
    interrupted: bool = False  # the relay signalled the code while it ran
    libraries: list[str] | None = None  # those that a warm parent could load, and the worker has imported


# From the relay to the host.


class Output(NamedTuple):
    """Text that the running step has just printed."""

    text: str


class Died(NamedTuple):
    how: str
    text: str  # what was printed and not yet reported
    was_running: bool  # whether a step's code had begun


class Broken(NamedTuple):
    """The worker sent something that cannot even be passed on."""

    what: str


Message = (
    Execute | Request | Interrupt | Restart | Upload | Discard | Answer
    | ToolCall | Need | Resume | Done | Output | Died | Broken
)  # fmt: skip


def encode(message: Message, body: bytes = NO_BODY) -> bytes:
    fields = _write_json((type(message).__name__, *message))
    return b"[%b,\t%b]\n" % (fields.encode(), body)


def opening(kind: type) -> bytes:
    """How every line of this kind begins."""
    return b'[["%b"' % kind.__name__.encode()


def decode(line: bytes, longest_fields: int | None = None) -> tuple[Message, bytes]:
    """A line's message, with the type of every field checked, and its unread body."""
    try:
        message, body = decode_trusted(line, longest_fields)
        for fits, value in zip(_CHECKS[type(message)], message, strict=True):
            if not fits(value):
                raise ValueError
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise ProtocolError(f"a line that is not a message: {line[:80]!r}") from None
    return message, body


def decode_trusted(line: bytes, longest_fields: int | None = None) -> tuple[Message, bytes]:
    """For a line from the host, whose fields need no checks."""
    tab = line.find(b",\t", 0, longest_fields)
    if tab < 0 or not line.startswith(b"[") or not line.endswith(b"]"):
        raise ValueError
    match json.loads(line[1:tab].decode()):
        case [kind, *fields]:
            return _KINDS[kind](*fields), line[tab + 2 : -1]
    raise ValueError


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
_KINDS = {kind.__name__: kind for kind in get_args(Message)}
_CHECKS = {kind: [_check_for(annotation) for annotation in kind.__annotations__.values()] for kind in _KINDS.values()}


# The guest's first line on each connection, and the only one that is not in a frame.
#
# sandbox-rlm-ready <relay> <inbox, as UTF-8 in hexadecimal> <memory, or 0>


_OPENING = b"sandbox-rlm-ready "


class Ready:
    def __init__(self, relay: str, inbox: str, memory: int | None) -> None:
        self.relay = relay  # differs if the relay was killed, and this is a new one
        self.inbox = inbox  # the directory for uploads
        self.memory = memory  # the most bytes that the guest can use

    def encode(self) -> bytes:
        """It begins by ending any half line that a login script has left."""
        inbox = self.inbox.encode(errors="surrogateescape").hex()
        return b"\n" + _OPENING + f"{self.relay} {inbox} {self.memory or 0}\n".encode()

    @staticmethod
    def decode(line: bytes) -> "Ready | None":
        """None for any other kind of line."""
        if not line.startswith(_OPENING):
            return None
        try:
            _, relay, inbox, memory = line.decode("ascii").split()
            return Ready(relay, bytes.fromhex(inbox).decode(errors="surrogateescape"), int(memory) or None)
        except ValueError:
            raise ProtocolError(f"a malformed first line: {line[:80]!r}") from None
