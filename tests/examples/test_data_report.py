import csv
import re
from decimal import Decimal

import pytest

from examples.samples import write_sales


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my exports").mkdir()
    return tmp_path / "my exports"


@pytest.mark.once
def test_the_script_totals_and_draws_the_sample(example, backend, folder, tmp_path):
    write_sales(folder)
    rows = [row for path in folder.iterdir() for row in csv.DictReader(path.read_text().splitlines())]
    december = [row for row in rows if row["date"].startswith("2025-12")]
    regions = "Americas", "Asia", "Europe"
    totals = [sum(Decimal(row["revenue"]) for row in december if row["region"] == region) for region in regions]
    output = example("data_report", "--backend", backend)
    assert "Model: scripted" in output
    assert list(map(Decimal, re.search("^2025-12 (.*)", output, re.MULTILINE)[1].split())) == totals
    [chart] = tmp_path.glob("reports/**/chart.png")
    assert chart.read_bytes().startswith(b"\x89PNG") and str(chart.relative_to(tmp_path)) in output


def test_your_own_folder_goes_to_a_model(example, server, folder):
    (folder / "später [1].csv").write_text("region;units\nZürich;7\n", encoding="utf-8")
    read = "import pandas as pd\ntable = pd.read_csv('exports/später [1].csv', sep=';')"
    server.steps = [f"{read}\ntable.plot().figure.savefig('c.png')\nSUBMIT(table=table, chart='c.png')"]
    assert re.search("Zürich +7\n\nSaved ", example("data_report", folder, "--model", server.model))


def test_a_model_that_saves_no_chart_fails(example, server):
    server.steps = ["SUBMIT(table=[], chart='chart.png')"]
    assert "Saved" not in example("data_report", "--model", server.model, status=1)
