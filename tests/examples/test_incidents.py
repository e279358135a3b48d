import json

import pytest

from examples.samples import INCIDENT_LABELS

CONSISTENT, AGREE = "ids_and_counts_are_consistent", "labels_agree_with_model_labelled_fixture"
ANSWER = {
    "causes": INCIDENT_LABELS,
    "change_ids": ["INC-101", "INC-104", "INC-106", "INC-108", "INC-111"],
    "changes_by_region": {"americas": 1, "asia": 1, "europe": 3},
}


def result_in(folder):
    result = json.loads((folder / "result.json").read_text())
    return result, {name for name, check in result["checks"].items() if not check["passed"]}


@pytest.mark.once
def test_the_script_labels_and_counts(example, backend, tmp_path):
    assert "Model: scripted" in example("incidents", "--backend", backend)
    result, failed = result_in(tmp_path)
    assert result["answer"] == ANSWER
    assert result["checks"].keys() == {CONSISTENT, AGREE}
    assert not failed
    assert len(result["trajectory"]) <= 6
    assert sum("llm_query" in step["code"] for step in result["trajectory"]) == 1


@pytest.mark.large
def test_background_records_do_not_change_the_answer(example, tmp_path):
    assert "12 candidates among 50036 incidents" in example("incidents", "--background-records", "50000")
    assert result_in(tmp_path)[0]["answer"] == ANSWER


@pytest.mark.parametrize(
    ("mistake", "check"),
    [
        ({"causes": INCIDENT_LABELS | {"INC-102": "vendor"}}, AGREE),
        ({"changes_by_region": {"europe": 5}}, CONSISTENT),
        ({"causes": INCIDENT_LABELS | {"INC-1000": "vendor"}}, CONSISTENT),
        ({"change_ids": [], "changes_by_region": {}}, CONSISTENT),
    ],
    ids=["label", "count", "not a candidate", "ids left out"],
)
def test_a_wrong_model_fails_one_check_and_the_result_is_written(example, server, tmp_path, mistake, check):
    server.steps = [f"SUBMIT(**{ANSWER | mistake})"]
    assert f"FAILED: {check}" in example("incidents", "--model", server.model, status=1)
    result, failed = result_in(tmp_path)
    assert failed == {check}
    assert result["answer"] == ANSWER | mistake
    assert len(result["trajectory"]) == 1


def test_a_failed_call_leaves_no_earlier_result(example, server, tmp_path):
    (tmp_path / "result.json").write_text("{}")
    example("incidents", "--model", server.model, status=1)
    assert not (tmp_path / "result.json").exists()
