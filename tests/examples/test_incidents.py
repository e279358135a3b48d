import pytest


@pytest.mark.once
def test_the_script_labels_and_counts(example, backend):
    output = example("incidents", "--backend", backend)
    assert "Model: scripted" in output
    assert "Counts: {'capacity': 4, 'change': 5, 'vendor': 3}" in output


def test_a_cause_that_the_signature_lacks_is_refused(example, server):
    server.steps = ["SUBMIT(counts={'gremlins': 12})", "SUBMIT(counts={'change': 12})"]
    output = example("incidents", "--model", server.model)
    assert "[Type Error]" in output and "Counts: {'change': 12}" in output
