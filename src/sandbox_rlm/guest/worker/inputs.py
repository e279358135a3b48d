"""Gives every step its inputs as the host sent them, while holding only one copy of each.

Theory of operation. The original of a large input stays on disk. After each step a fingerprint shows whether the live
value was changed, and only then is it dropped and read again. Replacing a part with an equal object counts as a change,
since the new object may be shared with something else. If there is no memory to read an input again, the step runs
without it, so that it can free some. A step never runs with a changed input.
"""

import contextlib
import os
import threading
from typing import Any

from ...protocol.limits import KiB, MiB
from ...protocol.messages import NO_BODY, Execute
from ...values import batches, codec, fingerprint, plain
from ...values.refusal import Unsendable
from ..inbox import Inbox, collector_paused
from ..memory import Gauge

_ABSENT = object()
_UNCHANGEABLE = frozenset({str, bytes, int, float, bool, type(None)})
_ROOM_TO_LEAVE = 32 * MiB
_ROOM_FOR_A_BATCH = 6 * MiB
_LOOK_EVERY = 128 * KiB


class _Input:
    def __init__(self, version: int, source: bytes | list[str]) -> None:
        self.version, self.source = version, source
        self.value: Any = _ABSENT
        self._mark: fingerprint.Fingerprint | None = None
        self._identities = 0
        self._is_ascii = True

    def read(self, inbox: Inbox, gauge: Gauge) -> None:
        with inbox.open(self.source) as file, collector_paused():
            reader = batches.Reader(file, _MemoryGuard(gauge).expect)
            value = reader.read()
        self._is_ascii = reader.is_ascii
        if type(value) not in _UNCHANGEABLE:
            self._mark = fingerprint.take(value, _simplify, float("inf"), not self._is_ascii)
            self._identities = fingerprint.of_identities(value)
        self.value = value

    def drop_if_changed(self) -> bool:
        """Returns whether the value is known to have changed. A value that cannot be checked is dropped as well."""
        if self.value is _ABSENT or type(self.value) in _UNCHANGEABLE:
            return False
        value, self.value = self.value, _ABSENT
        with contextlib.suppress(MemoryError):
            mark = self._mark and fingerprint.take(value, _simplify, self._mark.length, not self._is_ascii)
            if mark and mark == self._mark and fingerprint.of_identities(value) == self._identities:
                self.value = value
            return self._mark is not None and self.value is _ABSENT
        return False


class Inputs:
    def __init__(self, inbox: Inbox, gauge: Gauge, namespace: dict[str, Any]) -> None:
        self.lacking: dict[str, str] = {}  # as in `Done`
        self._inbox, self._gauge, self._namespace = inbox, gauge, namespace
        self._inputs: dict[str, _Input] = {}
        self._our_threads = threading.active_count()
        self._may_change_between_steps = False  # a thread of the model's is still running

    def assign(self, step: Execute, body: bytes) -> None:
        """Raises `FileNotFoundError` if an original has been deleted, so that the host can send it again."""
        self.lacking = {}
        self._inputs = {name: held for name, held in self._inputs.items() if step.inputs.get(name) == held.version}
        if body != NO_BODY:
            for name, source in codec.loads(body).items():
                self._inputs.setdefault(name, _Input(step.inputs[name], source))
        for name in step.inputs:
            held = self._inputs.get(name)
            if held and self._may_change_between_steps:
                held.drop_if_changed()
            if not held or held.value is _ABSENT:
                self._namespace.pop(name, None)  # makes room, and leaves nothing stale
        for name, held in self._inputs.items():
            if held.value is _ABSENT:
                self._read(name, held)
            if held.value is not _ABSENT:
                self._namespace[name] = held.value
        if "gone" in self.lacking.values():
            raise FileNotFoundError("an input's copy on disk has been deleted")

    def review(self) -> list[str]:
        """After a step: the names of the inputs that it assigned or changed."""
        self._may_change_between_steps = threading.active_count() > self._our_threads
        altered = []
        for name, held in self._inputs.items():
            if held.value is _ABSENT:
                continue
            was_assigned = self._namespace.get(name, _ABSENT) is not held.value
            if held.drop_if_changed() or was_assigned:
                altered.append(name)
        return altered

    def _read(self, name: str, held: _Input) -> None:
        try:
            held.read(self._inbox, self._gauge)
        except MemoryError:
            self.lacking[name] = "memory"
        except FileNotFoundError:
            self.lacking[name] = "gone"
        except Exception as error:
            self.lacking[name] = error.reason if isinstance(error, Unsendable) else repr(error)


class _MemoryGuard:
    """Stops a read before the kernel would kill the worker for it."""

    def __init__(self, gauge: Gauge) -> None:
        self._gauge = gauge
        self._unchecked = 0
        self._least_room: float | None = None

    def expect(self, size: int) -> None:
        self._unchecked += size
        if self._unchecked >= _LOOK_EVERY:
            self._unchecked, room = 0, self._gauge.room(os.getpid())
            # Memory that Python has freed is not counted as room, so a read may begin with little and use none.
            self._least_room = self._least_room or min(_ROOM_TO_LEAVE, max(room / 2, _ROOM_FOR_A_BATCH))
            if room - size < self._least_room:
                raise MemoryError


def _simplify(value: Any) -> Any:
    """It knows only the types that an input can arrive with. Any other type means that a step put it there."""
    if plain.is_a(value, "numpy", "ndarray"):
        return plain.write_table(value)
    if plain.is_a(value, "pathlib", "PurePath"):
        return str(value)
    if tagged := plain.as_itself(value):
        return tagged
    raise TypeError(type(value))
