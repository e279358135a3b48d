"""Tables and arrays in whole RLM calls."""

import collections
import dataclasses
from pathlib import Path
from typing import Any, Literal

import dspy
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pydantic
import pytest

from sandbox_rlm import DataFrame, File, SandboxInterpreter
from tests.frames import assert_same
from tests.samples import exactly
from tests.support import Scripted, needs_dspy_35, run_python, run_rlm, terminal

LOCAL = SandboxInterpreter.factory(backend="local")
SALES = pd.DataFrame(
    {"shop": pd.Categorical(["a", "b"] * 5000), "sum": np.arange(10_000) / 7, "note": ["é", None] * 5000},
    pd.date_range("2026-01-01", periods=10_000, freq="h", tz="Europe/Berlin", name="at"),
)


class Parts(pydantic.BaseModel):
    tables: list[DataFrame]


class Names(pydantic.BaseModel):
    names: list[str]


class Report(dspy.Signature):
    sales: DataFrame = dspy.InputField()
    weights: Any = dspy.InputField()
    totals: DataFrame = dspy.OutputField()
    parts: Parts = dspy.OutputField()
    names: list[str] = dspy.OutputField()
    summary: str = dspy.OutputField()


def first_rows(table: DataFrame, count: int) -> DataFrame:
    return table.head(count)


@pytest.mark.parametrize("prelude", ["", pytest.param("import dspy", marks=needs_dspy_35)])
def test_tables_go_in_through_tools_and_out(prelude):
    lm, answer = Scripted(), "totals=first_rows(table=sales, count=3), parts={'tables': [sales]}"
    steps = [
        f"{prelude}\nprint(weights * 2, sales.groupby('shop', observed=True)['sum'].max().size, sales.T.shape)",
        "sales['sum'] = 0",
        f"SUBMIT({answer}, names=[], summary=sales)",
        f"SUBMIT({answer}, names=[], summary=[sales['sum']])",
        f"SUBMIT({answer}, names=sales, summary='')",
        f"SUBMIT({answer}, names=sales.columns, summary='')",
    ]
    result = run_rlm(Report, LOCAL, *steps, tools=[first_rows], lm=lm, sales=SALES, weights=np.arange(2))
    pd.testing.assert_frame_equal(result.totals, SALES.head(3), check_exact=True)
    pd.testing.assert_frame_equal(result.parts.tables[0], SALES, check_exact=True)
    outputs = [step["output"] for step in result.trajectory]
    assert (
        outputs[0].startswith("[0 2] 2 (3, 10000)")
        and "reset" not in outputs[0]
        and "`sales` is an input" in outputs[1]
    )
    assert all("must be a string" in text for text in outputs[2:4]) and "must be a list" in outputs[4]
    prompt = str(lm.history[0]["messages"])
    assert all(text in prompt for text in ("10,000 rows", "category", "5,000 missing", "with shape (2,)"))


class Fitted(dspy.Signature):
    sales: DataFrame = dspy.InputField()
    described: DataFrame = dspy.OutputField()
    listed: list = dspy.OutputField()
    raw: dict[int, Any] = dspy.OutputField()
    text: str = dspy.OutputField()


@pytest.mark.parametrize("prelude", ["", pytest.param("import dspy", marks=needs_dspy_35)])
def test_arrays_indexes_and_named_tuples_keep_their_ways_unless_a_list_is_asked_for(prelude):
    def total(a, b):
        return a + b

    def twice(numbers: list[int], scale=1):
        return numbers * 2

    def where():
        return collections.namedtuple("Point", "x y")(np.arange(2), 2)

    by_schema = dspy.Tool(lambda items: type(items).__name__, name="by_schema", args={"items": {"type": "array"}})
    steps = [
        f"{prelude}\nimport numpy as np, pandas as pd\na = np.array([1, 2])",
        "print(total(a, a * 10), total(pd.Index(a), 1).max(), twice(a), by_schema(a), where().x * 2, where()[1])",
        "SUBMIT(sales.reset_index().describe(), a, {1: a, 2: where()}, np.arange(2000))",
    ]
    result = run_rlm(Fitted, LOCAL, *steps, tools=[total, twice, where, by_schema], sales=SALES)
    assert result.trajectory[1]["output"] == "[11 22] 3 [1, 2, 1, 2] list [0 2] 2"
    assert_same(result.described, SALES.reset_index().describe())
    assert exactly([result.listed, result.raw[1], result.raw[2].y]) == exactly([[1, 2], np.array([1, 2]), 2])
    assert result.text == str(list(range(2000)))


@dataclasses.dataclass
class Case:
    title: str
    scan: File


@pytest.mark.parametrize(
    ("annotation", "value", "why"),
    [
        (list[File], ["a.csv"], r"data\[0\] is only a path.*File\(path\)"),
        (list[File], "a.csv", "data is only a path"),
        (dict[str, File | None], {"a": None, "b": Path("b.csv")}, r"data\['b'\] is only a path"),
        (Case, Case("a title", "a.pdf"), r"data\['scan'\] is only a path"),
        (File, dspy.File(file_data="data:text/plain;base64,AAAA"), r"data is a dspy\.File.*File\(path\)"),
        (DataFrame, "sales.csv", "data is only a path.*Pass a DataFrame"),
        (list[DataFrame], [SALES, Path("sales.csv")], r"data\[1\] is only a path.*Pass a DataFrame"),
    ],
)
def test_a_name_in_place_of_a_file_or_table_is_refused(annotation, value, why):
    lm = Scripted()
    signature = dspy.Signature({"data": (annotation, dspy.InputField()), "answer": (str, dspy.OutputField())})
    with terminal(why):
        run_rlm(signature, LOCAL, "SUBMIT('ran')", lm=lm, data=value)
    assert not lm.history


def test_text_is_taken_where_the_field_has_a_place_for_it():
    annotation = tuple[str, File | str, File | Literal["none"], DataFrame]
    signature = dspy.Signature({"data": (annotation, dspy.InputField()), "answer": (str, dspy.OutputField())})
    assert run_rlm(signature, LOCAL, "SUBMIT(data[1])", data=("a", "b", "none", [{"c": "d"}])).answer == "b"


def test_a_frame_does_not_become_its_column_names_inside_a_model():
    signature = dspy.Signature({"sales": (DataFrame, dspy.InputField()), "found": (Names, dspy.OutputField())})
    result = run_rlm(signature, LOCAL, "SUBMIT({'names': sales})", "SUBMIT({'names': ['a']})", sales=SALES.head())
    assert result.found.names == ["a"]


def test_a_bare_guest_is_sent_what_tables_need_and_each_table_once(interpreters, standins):
    provider = standins["e2b"]
    box = interpreters({"give": lambda: SALES["sum"]}, backend="e2b")
    assert box("import sys; 'pandas' in sys.modules") is False
    pd.testing.assert_series_equal(box("give()"), SALES["sum"], check_exact=True)
    pd.testing.assert_frame_equal(box("sales", {"sales": SALES}), SALES, check_exact=True)
    before, changed = provider.stats()["bytes_in"], SALES.copy()
    assert box("len(sales), 'dspy' in sys.modules", {"sales": changed}) == (10_000, False)
    assert provider.stats()["bytes_in"] - before < 2000
    changed.iloc[-1, 1] = -1
    assert box("sales['sum'].min()", {"sales": changed}) == -1


def test_a_bare_guest_is_sent_the_table_libraries_that_setup_imports(interpreters):
    assert interpreters(backend="e2b", setup="from numpy.linalg import norm")("norm([3, 4])") == 5


@pytest.mark.parametrize("text", ['[{"n": 1}, {"n": 2}]', "sales.csv"])
def test_the_extract_fallback_can_give_only_rows(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SALES.to_csv("sales.csv")
    signature = dspy.Signature({"question": (str, dspy.InputField()), "totals": (DataFrame, dspy.OutputField())})
    rlm = dspy.RLM(signature, interpreter_factory=LOCAL, max_iters=1)
    with dspy.context(lm=Scripted(lambda prompt: {"totals": text}, question=["1"])):
        if text.startswith("["):
            assert rlm(question="?").totals["n"].tolist() == [1, 2]
        else:
            with pytest.raises(dspy.DSPyError, match="failed to parse"):
                rlm(question="?")


def test_the_host_needs_pandas_only_for_a_table():
    script = """
        import sys, dspy, sandbox_rlm
        assert not {'pandas', 'pyarrow'} & set(sys.modules)
        sys.modules['pandas'] = None
        with sandbox_rlm.SandboxInterpreter(backend='local') as box:
            try:
                box("import pandas; pandas.DataFrame({'a': [1]})")
            except dspy.CodeExecutionError as error:
                print(error, box("1 + 1"))
        signature = dspy.Signature({'totals': (sandbox_rlm.DataFrame, dspy.OutputField())})
        try:
            dspy.RLM(signature, interpreter_factory=sandbox_rlm.SandboxInterpreter)()  # there is no model to ask
        except ImportError as error:
            print(error)
    """
    printed = run_python(script)
    assert printed.split("but ")[1].startswith("the value cannot cross") and "field needs pandas" in printed


@needs_dspy_35
def test_a_table_and_an_image_share_a_model():
    class Case(pydantic.BaseModel):
        photo: dspy.Image
        sales: DataFrame

    case = Case(photo=dspy.Image("data:image/png;base64,AAAA"), sales=SALES)
    result = run_rlm("case -> answer", LOCAL, "SUBMIT([type(part).__name__ for part in case.values()])", case=case)
    assert result.answer == "['Image', 'DataFrame']"


IN_POLARS = pl.from_pandas(SALES.reset_index()).cast({"shop": pl.Enum(["b", "a"])})


class AnyTable(dspy.Signature):
    sales: Any = dspy.InputField()
    first: Any = dspy.OutputField()
    sums: list[float] = dspy.OutputField()
    summary: str = dspy.OutputField()


@pytest.mark.parametrize("prelude", ["", pytest.param("import dspy", marks=needs_dspy_35)])
@pytest.mark.parametrize(
    ("sales", "name", "to_rows"),
    [(IN_POLARS, "polars.DataFrame", ".to_dicts()"), (pa.table(SALES), "pyarrow.Table", ".to_pylist()")],
    ids=["polars", "pyarrow"],
)
def test_polars_and_pyarrow_tables_go_in_through_tools_and_out(prelude, sales, name, to_rows):
    def three(table):
        assert type(table) in (type(sales), type(sales["sum"]))
        return table[:3]

    lm = Scripted()
    steps = [
        f"{prelude}\nfirst, sums = three(sales), three(sales['sum'])\nprint(first.shape, len(str(sales)) > 0)",
        "SUBMIT(first, sums, first)",
        "SUBMIT(first, first, '')",
        "SUBMIT({'rows': [first]}, sums, '')",
    ]
    result = run_rlm(AnyTable, LOCAL, *steps, tools=[three], lm=lm, sales=sales)
    outputs = [step["output"] for step in result.trajectory]
    assert outputs[0] == "(3, 4) True" and "must be a string" in outputs[1]
    assert "must be a list" in outputs[2] and to_rows in outputs[2]
    (first,) = result.first["rows"]
    assert first.schema == sales.schema and first.equals(sales[:3])
    assert exactly(result.sums) == exactly([0.0, 1 / 7, 2 / 7])
    prompt = str(lm.history[0]["messages"])
    assert all(text in prompt for text in (name, "10,000 rows, 4 columns", "Europe/Berlin", "5,000 missing"))


def test_a_bare_guest_is_sent_polars_and_a_changed_frame_is_reset(interpreters):
    box, inputs = interpreters(backend="e2b", installable=[]), {"sales": IN_POLARS}
    assert box("sales[0, 'sum'] = -1.0; sales['sum'].min()", inputs) == -1
    assert box("sales", inputs).equals(IN_POLARS)
