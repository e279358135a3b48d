"""Spans, as OpenTelemetry's own SDK records them."""

import os

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.support import error_of, eventually, terminal


@pytest.fixture
def spans(monkeypatch):
    exporter, sdk = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    sdk.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", sdk)  # the public way cannot be undone
    # E2B's HTTP client adds spans of its own, if this is where it is first used.
    return lambda: [span for span in exporter.get_finished_spans() if span.instrumentation_scope.name != "pyqwest"]


def about(span):
    return {name.removeprefix("sandbox_rlm."): value for name, value in span.attributes.items()}


def test_each_operation_has_a_span_with_no_code_or_data(cloud, provider, spans):
    tracer = trace.get_tracer("tests")

    def cut():
        tracer.start_span("tool").end()
        provider.drop_streams()

    box = cloud({"cut": cut, "stop": lambda: box.interrupt()}, files={"secret.txt": b"secret"})
    with tracer.start_as_current_span("call") as call:
        box("print('secret'); text", {"text": "secret" * 20_000})
        error_of(box, "raise ValueError('secret')")
        error_of(box, "stop()\nwhile True: pass")
        box("cut()")
        error_of(box, "import os; print('secret'); os._exit(1)")
        assert box.read_file("secret.txt") == b"secret"
        provider.set(disk_mb=0.1)
        with pytest.raises(OSError):
            box.write_file("secret.bin", os.urandom(200_000))

    ours = [span for span in spans() if span.name.startswith("sandbox.")]
    names = {span.context.span_id: span.name for span in spans()}
    assert [(span.name, names[span.parent.span_id], about(span)["outcome"]) for span in ours] == [
        ("sandbox.upload", "sandbox.start", "ok"),
        ("sandbox.start", "call", "ok"),
        ("sandbox.upload", "sandbox.step", "ok"),
        ("sandbox.step", "call", "ok"),
        ("sandbox.step", "call", "raised"),
        ("sandbox.step", "call", "stopped"),
        ("sandbox.reconnect", "sandbox.step", "ok"),
        ("sandbox.step", "call", "ok"),
        ("sandbox.step", "call", "failed"),
        ("sandbox.restart", "call", "ok"),
        ("sandbox.download", "call", "ok"),
        ("sandbox.upload", "call", "failed"),
    ]
    identity = {"backend": provider.name, "sandbox_id": box.sandbox_id, "session_id": box.session_id}
    for span in ours:
        assert about(span).items() >= identity.items() and "secret" not in span.to_json()
        assert span.context.trace_id == call.context.trace_id and span.status.is_ok == (about(span)["outcome"] == "ok")
    assert about(ours[2])["bytes"] >= about(ours[3])["input_bytes"] == 120_000 and about(ours[10])["bytes"] == 6
    assert about(ours[8])["error.type"] == "WorkerDied"
    assert [span.parent.span_id for span in spans() if span.name == "tool"] == [ours[7].context.span_id]


@pytest.mark.once
def test_a_failed_start_and_a_failed_reconnection_have_spans(cloud, provider, spans):
    box = cloud({"cut": lambda: provider.fail("run", 401, times=None) or provider.drop_streams()}, start_timeout=3)
    with terminal("sandbox_id"):
        box("cut()")
    eventually(lambda: len(spans()) == 3)
    provider.fail("create", 401)
    with terminal("sandbox_id"):
        cloud().start()
    failed = sorted(span.name for span in spans() if about(span)["outcome"] == "failed")
    assert failed == ["sandbox.reconnect", "sandbox.start", "sandbox.step"]
