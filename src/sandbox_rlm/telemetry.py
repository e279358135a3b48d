"""The logger, and OpenTelemetry spans. A span holds ids, sizes and fixed words: never code, data, paths or messages."""

import contextlib
import logging
import time
from collections.abc import Callable
from typing import Self

from opentelemetry import trace

from .protocol.messages import Done

# A long wait is a warning, because those are shown even where logging is not set up.
logger = logging.getLogger("sandbox_rlm")

Value = str | int | bool | None

_STEP_OUTCOMES = {"printed": "ok", "value": "ok", "submitted": "submitted", "raised": "raised", "syntax": "raised"}


def outcome_of(done: Done) -> str:
    """Always a word of ours, since the guest could put anything in its own."""
    return "stopped" if done.interrupted and done.outcome != "submitted" else _STEP_OUTCOMES.get(done.outcome, "failed")


class Tracer:
    """Makes one sandbox's spans. Any thread may use it."""

    def __init__(self, identity: Callable[[], dict[str, Value]]) -> None:
        self.identity = identity  # asked for when a span ends, since the sandbox gets its id during the first
        self.latest: trace.Span | None = None

    def span(self, name: str, **attributes: Value) -> "Span":
        """Time the block of a `with`, or else the time from now until `end`."""
        return Span(self, name, attributes)

    def background_span(self, name: str) -> "Span":
        """For the loop's thread, which has no trace of its own. It goes under the latest of the other spans."""
        return Span(self, name, {}, parent=self.latest)


class Span:
    def __init__(
        self, tracer: Tracer, name: str, attributes: dict[str, Value], parent: trace.Span | None = None
    ) -> None:
        self._tracer, self._name, self._attributes, self._parent = tracer, name, attributes, parent
        self._start_time = time.time_ns()
        self._span: trace.Span | None = None
        self._as_current: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        self._has_ended = False

    def set(self, **attributes: Value) -> None:
        self._attributes.update(attributes)

    def end(self, error: BaseException | None = None, **attributes: Value) -> None:
        """Only the first call counts."""
        had_ended, self._has_ended = self._has_ended, True
        if had_ended or not (span := self._span or self._start()):
            return
        about = {"outcome": "failed" if error else "ok", **self._tracer.identity(), **self._attributes, **attributes}
        span.set_attributes({f"sandbox_rlm.{name}": value for name, value in about.items() if value is not None})
        if error:
            span.set_attribute("error.type", type(error).__name__)
        span.set_status(trace.StatusCode.OK if about["outcome"] in ("ok", "submitted") else trace.StatusCode.ERROR)
        span.end()

    def __enter__(self) -> Self:
        if span := self._start():
            self._span = self._tracer.latest = span
            self._as_current = trace.use_span(span)
            self._as_current.__enter__()
        else:
            self._has_ended = True  # nobody is tracing
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._as_current.__exit__(None, None, None)  # given the error, it would record the message
        self.end(error)

    def _start(self) -> trace.Span | None:
        provider = trace.get_tracer_provider()
        if isinstance(provider, trace.ProxyTracerProvider):
            return None
        context = trace.set_span_in_context(self._parent) if self._parent else None
        tracer = provider.get_tracer("sandbox_rlm")
        return tracer.start_span(f"sandbox.{self._name}", context, start_time=self._start_time)
