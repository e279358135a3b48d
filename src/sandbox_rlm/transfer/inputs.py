"""Puts each input on the guest's disk once, and again only when it has changed.

Theory of operation. Each time that an input is encoded it gets a new version. A step names the versions that it needs,
and says where to read those that the worker may not have met: in the message itself if they are small, or else in
pieces on the guest's disk. The pieces stay there, so a worker can reset an input, and a new worker needs no upload.

An input's *mark* tells whether it has changed since it was sent. Text and bytes are their own mark, and any other value
has a fingerprint. A `File` is written as the path of its copy in the guest, so marking or encoding one sends the file
(see session/field_files.py).
"""

import contextlib
import itertools
import random
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ..connection import Connection
from ..errors import Ended, StepFailed
from ..protocol.limits import MAX_INPUTS, MiB
from ..protocol.messages import NO_BODY, Done
from ..telemetry import logger
from ..values import batches, fingerprint, host, plain
from ..values.codec import Packer, dumps
from ..values.refusal import TooLarge, Unsendable
from .uploads import LARGEST_INLINE, inline_or_upload

_MOST_INLINE = 8 * MiB  # for all inputs together
_QUICK_PICKLE = 32 * MiB  # a value with a longer pickle is checked against the limits before it is fingerprinted
_LONGEST_PICKLE = 8 * MAX_INPUTS  # it can be several times as long as the JSON
_ATTEMPTS = 3  # at encoding a value that another thread is changing


@dataclass(frozen=True)
class _Sent:
    version: int
    mark: object  # equal only for values that would arrive the same
    size: int
    inline: bytes
    pieces: list[str]


@dataclass
class Offer:
    """The inputs of one step."""

    versions: dict[str, int] = field(default_factory=dict)
    body: bytes = NO_BODY
    size: int = 0  # of all of them, encoded, whether or not they were sent before
    unsent: dict[str, str] = field(default_factory=dict)  # each with the reason; the guest unbinds these


class Inputs:
    def __init__(self, connection: Connection, tell_model: Callable[[str], None]) -> None:
        self._connection, self._tell_model = connection, tell_model
        self._versions = itertools.count(1)
        self._sent: dict[str, _Sent] = {}
        self._known_to_worker: set[int] = set()
        self._told_of_reset: set[str] = set()

    def offer(self, variables: Mapping[str, Any]) -> Offer:
        """Upload what is new. Raises `Unsendable` before anything is sent."""
        offer, new = Offer(), {}
        for name, value in variables.items():
            if (sent := self._sent.get(name)) and _is_unchanged(value, sent.mark):
                offer.size += sent.size
            else:
                try:
                    _, encoded = new[name] = _encode(name, value)
                    offer.size += encoded.size
                except StepFailed as failure:  # it holds a file that the guest could not take
                    self._drop(name)
                    offer.unsent[name] = str(failure)
            if offer.size > MAX_INPUTS:
                raise TooLarge(MAX_INPUTS, name)
        for name, (mark, encoded) in new.items():
            self._drop(name)
            try:
                room = _MOST_INLINE - sum(len(sent.inline) for sent in self._sent.values())
                inline, pieces = inline_or_upload(encoded, self._connection, room)
                self._sent[name] = _Sent(next(self._versions), mark, encoded.size, inline, pieces)
            except OSError as error:
                offer.unsent[name] = str(error.strerror)
        sources = {}
        for name in variables:
            sent = self._sent.get(name)
            offer.versions[name] = sent.version if sent else 0
            if sent and sent.version not in self._known_to_worker:
                sources[name] = sent.pieces or sent.inline
        if sources:
            offer.body = host.dumps(sources, "the inputs")
        self.forget_worker()  # what it knows is uncertain until the step's result comes
        return offer

    def settle(self, offer: Offer, done: Done) -> None:
        """After a step: note which inputs the worker now knows, and which must be uploaded again."""
        if done.outcome != "not run":
            self._known_to_worker = set(offer.versions.values())
        for name, reason in (done.lacking_inputs or {}).items():
            if reason == "gone":
                self._drop(name)

    def keep_only(self, wanted: Iterable[Mapping[str, Any]]) -> None:
        """Free the guest's disk of all but the variables of these steps."""
        for name in set(self._sent).difference(*wanted):
            self._drop(name)

    def forget_worker(self) -> None:
        self._known_to_worker = set()

    def end_turn(self) -> None:
        self._told_of_reset = set()

    def close(self) -> None:
        self._sent = {}

    def mention_resets(self, offer: Offer, done: Done) -> None:
        """Tell the model, once in a turn for each input, that its change to the input will not last."""
        for name in done.altered_inputs or ():
            if name in offer.versions and name not in self._told_of_reset:
                self._told_of_reset.add(name)
                self._tell_model(
                    f"`{name}` is an input, so it is reset to its original value at every step. "
                    "To keep a changed version, give it another name."
                )

    def with_absences(self, offer: Offer, done: Done) -> Done:
        """The result, with a line for each input that the step had to run without."""
        if not (offer.unsent or done.lacking_inputs):
            return done
        reasons = {
            name: f"it could not be sent. {why} Close or delete some files" for name, why in offer.unsent.items()
        }
        for name, why in (done.lacking_inputs or {}).items():
            if name in offer.versions and why == "memory":
                reasons[name] = "there was no memory for it. Free some with `del`"
            elif name in offer.versions:
                reasons[name] = f"it could not be read ({why:.500}). Mend that"
        lines = [
            f"The input `{name}` was not defined in this step: {reason}, and it will be back in the next."
            for name, reason in reasons.items()
        ]
        for line in lines:
            logger.warning("%s", line)
        return done._replace(text="\n".join([*done.text.splitlines(), *lines])) if lines else done

    def raise_if_not_taken(self, variables: Mapping[str, Any], offer: Offer, done: Done) -> None:
        reasons = offer.unsent | {name: why for name, why in (done.lacking_inputs or {}).items() if name in variables}
        if "memory" in reasons.values():
            raise Ended(f"The inputs do not fit in the sandbox's memory: {self._memory_needed(variables)}")
        for name, why in reasons.items():
            raise Ended(f"The sandbox could not take the input {name}: {why:.2000}")

    def explain_deaths(self, variables: Mapping[str, Any], count: int, how: str) -> str:
        deaths = f"The Python process died {count} times while it took the inputs ({how})."
        return f"{deaths} If they do not fit in the sandbox's memory: {self._memory_needed(variables)}"

    def _memory_needed(self, variables: Mapping[str, Any]) -> str:
        memory, sandbox = self._connection.memory, self._connection.sandbox
        needs = {name: in_memory(value) for name, value in variables.items()}
        has = f"it has {memory / MiB:,.0f} MiB in all, Python included" if memory else "it has less to spare"
        return (
            f"they need about {sum(needs.values()) / MiB:,.0f} MiB "
            f"(the largest is {max(needs, key=needs.__getitem__)}), and {has}. "
            f"{getattr(sandbox, 'memory_advice', 'Use a sandbox with more memory.')} "
            "Or pass the data as a file, which code can read in parts."
        )

    def _drop(self, name: str) -> None:
        if (sent := self._sent.pop(name, None)) and sent.pieces:
            self._connection.discard(sent.pieces)


def are_trivial(variables: Mapping[str, Any]) -> bool:
    """Whether these are so small and plain that every guest can take them, so a trial before the call is needless."""

    def refuse(value: object) -> NoReturn:
        raise Unsendable(value, "it may need a package or a file")

    try:
        dumps(list(variables.values()), limit=LARGEST_INLINE, simplify=refuse)
    except (Unsendable, RuntimeError):  # the second if another thread is changing one
        return False
    return True


def _is_unchanged(value: Any, mark: object) -> bool:
    if isinstance(mark, fingerprint.Fingerprint):  # a longer pickle is a change, so the walk stops at the old length
        return fingerprint.take(value, host.simplify, mark.length) == mark
    return type(value) is type(mark) and type(value) in (str, bytes) and value == mark


def _encode(name: str, value: Any) -> tuple[object, batches.Writer]:
    """The mark is taken first, so if another thread changes the value meanwhile, the next step sends it again."""

    def attempt() -> tuple[object, batches.Writer]:
        return _mark(value), host.in_batches(value, name)

    try:
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(RuntimeError):  # a dict or set changed its size
                return attempt()
        return attempt()
    except Unsendable as refusal:
        refusal.name = name
        raise


def _mark(value: Any) -> object:
    if type(value) in (str, bytes):
        return value  # it cannot change, and comparing an object with itself takes no time
    if is_surely_past(MAX_INPUTS, value):
        raise TooLarge(MAX_INPUTS)
    if mark := fingerprint.take(value, host.simplify, _QUICK_PICKLE):
        return mark
    Packer(MAX_INPUTS, host.simplify, keeps_large_bytes=True).pack(value, 0)  # raises for a value past the limits
    return fingerprint.take(value, host.simplify, _LONGEST_PICKLE)


# Estimates of how large a value is, from a sample of it.


_SAMPLE = 1000
_LONG_ENOUGH_TO_SAMPLE = 1_000_000


def is_surely_past(limit: int, value: Any) -> bool:
    """Whether a very long list is too large to send, which would take seconds to find out by writing it."""
    if plain.is_a(value, "array", "array") or type(value) in (list, tuple):
        if len(value) < _LONG_ENOUGH_TO_SAMPLE:
            return False
        try:
            sizes = sorted(len(host.dumps(item, "", 2**16)) for item in random.Random(0).choices(value, k=_SAMPLE))
        except Unsendable:
            return False
        # Without its largest tenth the sample errs on the low side, by six standard deviations or more.
        return sum(sizes[: -_SAMPLE // 10]) / _SAMPLE * len(value) > limit
    return (
        type(value) is dict
        and len(value) < _SAMPLE
        and any(type(item) is not dict and is_surely_past(limit, item) for item in value.values())
    )


def in_memory(value: Any, sample: int = _SAMPLE) -> float:
    """About how many bytes the guest needs for a value that can be sent."""
    if plain.is_a(value, "pandas", "DataFrame", "Series"):
        usage = value.memory_usage(deep=True)
        return float(usage.sum() if value.ndim == 2 else usage)
    if plain.is_a(value, "polars", "DataFrame", "Series"):
        return float(value.estimated_size())
    if plain.is_table(value) or plain.is_array(value):
        return float(value.nbytes)
    if plain.has_fields(value) and not plain.has_own_form(value):
        value = host.simplify(value)
    if value is None or type(value) is bool or (type(value) is int and -5 <= value <= 256):
        return 0  # Python shares these
    if type(value) is str and not value.isascii():
        value += " "  # a new string, without the UTF-8 copy that Python may keep inside this one
    size: float = sys.getsizeof(value)
    if isinstance(value, (list, tuple, set, frozenset, dict)) and value:
        items = value.values() if isinstance(value, dict) else value
        chosen = list(itertools.islice(items, 0, None, max(len(value) // sample, 1)))
        size += len(value) / len(chosen) * sum(in_memory(item, max(sample // len(chosen), 10)) for item in chosen)
    return size
