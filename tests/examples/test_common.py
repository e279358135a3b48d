"""What every example shares: how it shows steps, and how it fails."""

import functools
import signal
import subprocess
import sys

import pytest

from tests.support import PROJECT

ASK = ["service_logs", "--question", "Anything?", "--model"]


@pytest.mark.parametrize("name", ["service_logs", "incidents", "data_report"])
@pytest.mark.once
def test_a_model_that_fails_mid_run_ends_in_its_message(example, server, backend, name):
    server.steps = ["print(6 * 7, 'so far')"]
    output = example(name, "--backend", backend, "--model", server.model, status=1)
    assert "42 so far" in output
    assert "This key has been revoked." in output.rpartition("\nError: ")[2]


@pytest.mark.parametrize(("cloud_name", "key"), [("e2b", "E2B_API_KEY"), ("superserve", "SUPERSERVE_API_KEY")])
def test_a_missing_key_is_named(example, monkeypatch, cloud_name, key):
    monkeypatch.delenv(key)
    monkeypatch.setenv("SANDBOX_RLM_BACKEND", cloud_name)
    assert key in example("service_logs", status=1).rpartition("\nError: ")[2]


@pytest.mark.parametrize("name", ["service_logs", "data_report"])
@pytest.mark.parametrize("arguments", [["--question", "What is slowest?"], ["."]])
def test_the_script_refuses_your_own_question_or_data(example, name, arguments):
    output = example(name, *arguments, status=2)
    assert "Pass --model" in output
    assert "Step 1" not in output


@pytest.mark.parametrize("name", ["service_logs", "data_report"])
def test_a_missing_path_is_named(example, server, name):
    assert "absent" in example(name, "absent", "--model", server.model, status=1).rpartition("\nError: ")[2]


def test_guest_text_stays_text(example, server):
    server.steps = [
        "text = '[/oops] :smile: ' + chr(27) + '[2J' + chr(0x9b)\nprint(text)  # \x1b[2J\nraise KeyError(text)",
        "SUBMIT(answer=text)",
    ]
    output = example(*ASK, server.model)
    assert "\n[/oops] :smile: \\x1b[2J\\x9b\n" in output
    assert "Answer: [/oops] :smile: \\x1b[2J\\x9b\n" in output
    assert not {"\x1b", "\x9b"} & set(output)


@pytest.mark.once
def test_a_step_appears_while_the_call_runs_and_ctrl_c_ends_quietly(server, backend, tmp_path):
    server.steps = ["print(6 * 7, 'so far')", "import time\ntime.sleep(3600)"]
    command = [sys.executable, PROJECT / "examples/service_logs.py", "--backend", backend, "--model", server.model]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    heed_ctrl_c = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with subprocess.Popen(command, **pipes, cwd=tmp_path, preexec_fn=heed_ctrl_c) as process:
        try:
            assert any("42 so far" in line for line in process.stdout)
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 130
    assert "Traceback" not in errors
