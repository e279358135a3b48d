import pytest

from examples.samples import generate_logs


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
    logs, output = generate_logs(), example("service_logs", "--backend", backend)
    cause = logs.text.splitlines()[logs.first_line - 1].split(maxsplit=3)[3]
    assert "Model: scripted" in output and output.count("Step ") == 3 and "__dspy" not in output
    assert f"Answer: {logs.service} starts failing at line {logs.first_line}: {cause}." in output


def test_your_own_question_goes_to_a_model(example, server, tmp_path):
    (tmp_path / "app.log").write_text("one\ntwo\nthree\n")
    server.steps = ["SUBMIT(answer=f'{question} {len(logs.split())}')"]
    output = example("service_logs", "app.log", "--question", "How many?", "--model", server.model)
    assert "Answer: How many? 3" in output
