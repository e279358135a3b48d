"""Keeps each input as the host sent it, and gives every step a copy of its own."""

from typing import Any

from ..protocol.messages import Execute
from .inbox import Inbox, collector_paused

_MAY_CHANGE = frozenset({list, dict, set, bytearray, tuple})  # a tuple through what it holds


class Inputs:
    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._originals: dict[str, Any] = {}
        self._copies: dict[str, Any] = {}
        self._replaced: list[Any] = []

    def assign(self, namespace: dict[str, Any], step: Execute, body: bytes) -> None:
        for name in self._originals.keys() - (set(step.inputs) - set(step.changed)):
            del self._originals[name]
            self._copies.pop(name, None)
        if step.changed:
            for name in step.changed:
                namespace.pop(name, None)  # make room before the new value is read
            self._originals.update(zip(step.changed, self._inbox.value(body, step.pieces), strict=True))
        self._copy_missing()
        self._replaced = [namespace.get(name) for name in self._copies]
        namespace.update(self._copies)
        self._copies = {}

    def prepare_next_step(self) -> None:
        """Free the last copies and make the next ones while the model thinks."""
        self._replaced = []
        self._copy_missing()

    def _copy_missing(self) -> None:
        if missing := [name for name in self._originals if name not in self._copies]:
            with collector_paused():
                for name in missing:
                    self._copies[name] = _copy(self._originals[name])


def _copy(value: Any) -> Any:
    """Like `deepcopy`, but several times faster. Strings are shared, so a copy of text costs no memory."""
    kind = type(value)
    if kind is dict:
        copy = value.copy()
        for key, item in value.items():
            if type(item) in _MAY_CHANGE:
                copy[key] = _copy(item)
        return copy
    if kind is list or kind is tuple:
        if _MAY_CHANGE.isdisjoint(map(type, value)):
            return value[:]
        return kind(map(_copy, value))
    return value.copy() if kind in _MAY_CHANGE else value
