import csv
from decimal import Decimal

import pytest

from examples.samples import write_sales

HEADER = "date,region,revenue\n"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my exports").mkdir()
    return tmp_path / "my exports"


@pytest.mark.once
def test_the_script_totals_and_draws_the_sample(example, backend, folder, tmp_path):
    write_sales(folder)
    rows = [row for path in folder.iterdir() for row in csv.DictReader(path.read_text().splitlines())]
    output = example("data_report", "--backend", backend)
    assert "Model: scripted" in output
    for region in ("Americas", "Asia", "Europe"):
        assert f"{region}: {sum(Decimal(row['revenue']) for row in rows if row['region'] == region):,}," in output
    [chart] = tmp_path.glob("reports/**/chart.png")
    assert chart.read_bytes().startswith(b"\x89PNG")
    assert str(chart.relative_to(tmp_path)) in output and "2025-12" in output


def test_files_as_people_save_them(example, folder, tmp_path):
    (folder / "plain.csv").write_text(HEADER + "2025-01-31,NA,1.25\n2025-01-31,Zürich,0.700E+01\n", encoding="utf-8")
    spreadsheet = 'Region;Note; DATE ;Revenue\n"NA";a, b;2025-02-01;1000,50\n;;;\n\nZÜRICH ;;2025-02-01;-2\n'
    (folder / "später [1].CSV").write_text(spreadsheet, encoding="utf-8-sig", newline="\r\n")
    (folder / "._plain.csv").write_bytes(b"\0\5\x16\7\xff")
    (folder / "notes.txt").write_text("private")
    output = example("data_report", folder, "--output-dir", "charts")
    assert "NA: 1,001.75, best in 2025-02" in output
    assert "Zürich: 5.00, best in 2025-01" in output
    assert "notes.txt" not in output
    assert len(list(tmp_path.glob("charts/**/chart.png"))) == 1


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (HEADER.encode("utf-16"), "--encoding utf-16"),
        (b"name,age\nx,3\n", "the first line of a.csv is 'name,age'"),
        (f"{HEADER}01/02/2025,Asia,5\n".encode(), "row 2 of a.csv has '01/02/2025'"),
        (f"{HEADER}2025-02-30,Asia,5\n".encode(), "no such day as 2025-02-30"),
        (f"{HEADER}2025-02-01,Asia,5\n\n2025-02-01,Asia,1.234\n".encode(), "row 4 of a.csv has '1.234'"),
        (f"{HEADER}2025-02-01,Asia,1,50\n".encode(), "Expected 3 fields in line 2"),
    ],
    ids=["utf-16", "other columns", "day or month", "no such day", "thousands or decimals", "extra field"],
)
def test_a_file_that_could_be_misread_gets_no_report(example, folder, tmp_path, contents, cause):
    (folder / "a.csv").write_bytes(contents)
    assert cause in example("data_report", folder, status=1).rpartition("\nError: ")[2]
    assert not (tmp_path / "reports").exists()


def test_a_folder_with_no_csv_files(example, folder):
    assert "no .csv files" in example("data_report", folder, status=1)


def test_a_model_that_saves_no_chart_fails(example, server):
    server.steps = ["SUBMIT(table=[], chart='chart.png', summary='See the chart.')"]
    assert "Saved" not in example("data_report", "--model", server.model, status=1)
