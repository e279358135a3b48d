import pytest

from examples.samples import generate_logs

SMALL = generate_logs(2000, seed=5)
SMALL_LINES = SMALL.text.splitlines(keepends=True)


def answer_for(logs):
    return f"Answer: {logs.service} starts failing at line {logs.first_line}."


def test_the_generated_log_is_the_size_promised_and_its_answer_is_true():
    logs = generate_logs()
    lines = logs.text.splitlines()
    assert logs == generate_logs() != generate_logs(seed=1)
    assert len(lines) == 20_000
    assert 750_000 < len(logs.text) < 850_000
    errors = [number for number, line in enumerate(lines, 1) if f"ERROR service={logs.service} " in line]
    assert errors[0] == logs.first_line
    assert any("ERROR" in line for line in lines[: logs.first_line - 1])


@pytest.mark.once
def test_the_script_finds_the_outage(example, backend):
    output = example("service_logs", "--backend", backend)
    assert "Model: scripted" in output
    assert "of its first 20 errors say" in output  # from llm_query
    assert answer_for(generate_logs()) in output
    assert "This matches what was generated." in output


def test_a_wrong_answer_fails(example, server):
    logs = generate_logs()
    server.steps = [f"SUBMIT(service={logs.service!r}, first_line={logs.first_line + 1}, explanation='A guess.')"]
    output = example("service_logs", "--model", server.model, status=1)
    assert f"does not match what was generated: {logs.service}, from line {logs.first_line}." in output
    assert "scripted" not in output


@pytest.mark.parametrize(
    ("encoding", "newline", "options"),
    [("utf-8", "\n", []), ("utf-8-sig", "\r\n", []), ("utf-16", "\r\n", ["--encoding", "utf-16"])],
)
def test_your_own_file(example, tmp_path, encoding, newline, options):
    (tmp_path / "my [old] café.log").write_text(SMALL.text, encoding=encoding, newline=newline)
    output = example("service_logs", "my [old] café.log", *options)
    assert answer_for(SMALL) in output
    assert "generated" not in output


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (SMALL.text.encode("utf-16"), "--encoding utf-16"),
        (SMALL.text.encode() + b"GET /health 200\n", "line 2001 is 'GET /health 200'"),
        ("".join(reversed(SMALL_LINES)).encode(), "oldest line first"),
        ("".join(SMALL_LINES[: SMALL.first_line - 1]).encode(), "found 0"),
        (b"\n", "app.log is empty"),
    ],
    ids=["utf-16", "another format", "newest first", "no outage", "empty"],
)
def test_a_file_that_does_not_fit_gets_no_answer(example, tmp_path, contents, cause):
    (tmp_path / "app.log").write_bytes(contents)
    output = example("service_logs", "app.log", status=1)
    assert cause in output.rpartition("\nError: ")[2]
    assert "Answer:" not in output


def test_your_own_question_goes_to_a_model(example, server, tmp_path):
    (tmp_path / "app.log").write_text("one\ntwo\nthree\n")
    server.steps = ["SUBMIT(answer=f'{question} {len(logs.split())}')"]
    output = example("service_logs", "app.log", "--question", "How many?", "--model", server.model)
    assert "Answer: How many? 3" in output
