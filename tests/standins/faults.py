"""The ways a request goes wrong: refused on its merits, or spoiled on a test's orders."""

import random
from dataclasses import dataclass

CONTROL_OPS = {"create", "info", "renew", "network", "delete", "list", "activate"}
CONTROL_OPS |= {"update", "pause", "snapshot", "list_snapshots", "delete_snapshot"}
DATA_OPS = {"run", "send", "output", "upload", "health", "processes", "signal"}
"""Requests, except that "send" is also a piece of a process's input, and "output" is a piece of its output."""
OPS = CONTROL_OPS | DATA_OPS


class Refusal(Exception):
    """An error answer, which each provider puts in its own shape."""

    def __init__(self, status, message, code=None, headers=None):
        self.status, self.message, self.code, self.headers = status, message, code, headers


def require(condition, message, status=400, code=None):
    if not condition:
        raise Refusal(status, message, code)


def require_fields(body, **types):
    """Be as strict as a typed decoder: no unknown fields, and neither 60.0 nor True is an int32."""
    for name, value in body.items():
        require(name in types, f"unknown field {name!r}")
        require(value is None or type(value) is types[name], f"field {name!r} must be of type {types[name].__name__}")
        require(type(value) is not int or abs(value) < 2**31, f"field {name!r} does not fit in an int32")


def require_strings(name, mapping):
    require(all(isinstance(value, str) for value in mapping.values()), f"values of {name} must be strings")


@dataclass
class Fault:
    status: int | str | None = "ok"
    """An HTTP status, "ok" for the usual answer, or None to drop the connection."""
    times: int | None = 1
    after_effect: bool = False
    """Do the work all the same, so that only the answer is lost."""
    delay: float = 0
    """Seconds before anything happens. Hanging up meanwhile does not stop the work."""


NO_FAULT = Fault()
FLAKES = [Fault(status) for status in (429, 500, 502, 503, None)] + [
    Fault(status, after_effect=True) for status in (500, 502, None)
]


class Faults:
    def __init__(self):
        self._planned = {op: [] for op in OPS}
        self._random = random.Random(0)

    def plan(self, op, fault):
        self._planned[op].append(fault)

    def draw(self, op, flakiness):
        """What happens to this request."""
        for fault in self._planned.get(op, ()):
            if fault.times is None:
                return fault
            if fault.times > 0:
                fault.times -= 1
                return fault
        return self._random.choice(FLAKES) if self._random.random() < flakiness else NO_FAULT
