"""polars' frames and pyarrow's tables."""

import datetime as dt
import decimal
import io
import json

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

from sandbox_rlm.fields.tables import preview
from sandbox_rlm.values import batches, fingerprint, host
from sandbox_rlm.values.codec import TAG, dumps, loads
from sandbox_rlm.values.plain import simplify
from sandbox_rlm.values.refusal import Unsendable
from tests.frames import CSV, JSON, arrow_arrays, assert_same

SIZES = pl.Enum(["small", "unused", "large"])
MOMENTS = pl.Series([1_792_888_200_000_000_001, None, -1]).cast(pl.Datetime("ns"))
FRAME = pl.DataFrame(
    {
        "": [1, None, -(2**63)],
        "float": [0.1 + 0.2, float("nan"), -0.0],
        "wide": pl.Series([2**100, None, -1], dtype=pl.Int128),
        "text": ["é😀" * 20, None, ""],
        "bytes": [b"\0", None, b""],
        "flag": [True, None, False],
        "nothing": [None] * 3,
        "money": [decimal.Decimal("1.50"), None, decimal.Decimal(0)],
        "day": [dt.date(2026, 1, 2), None, dt.date.min],
        "far": pl.Series([10**7, None, 0], dtype=pl.Int32).cast(pl.Date),
        "clock": [dt.time(1, 2, 3, 4), None, dt.time()],
        "naive": MOMENTS,
        "zoned": MOMENTS.dt.replace_time_zone("UTC").dt.convert_time_zone("Europe/Berlin"),
        "span": MOMENTS.cast(pl.Int64).cast(pl.Duration("ns")),
        "shop": pl.Series(["b", None, "a"], dtype=pl.Categorical),
        "own": pl.Series(["b", None, "a"], dtype=pl.Categorical(pl.Categories("shops", "test", pl.UInt8))),
        "size": pl.Series(["large", None, "small"], dtype=SIZES),
        "sizes": pl.Series([["large", None], None, []], dtype=pl.List(SIZES)),
        "grid": pl.Series([[[1], [2]], None, [[3], [None]]], dtype=pl.Array(pl.Float32, (2, 1))),
        "record": pl.Series(
            [{"size": "small", "ids": [2**70]}, None, {"size": None, "ids": None}],
            dtype=pl.Struct({"size": SIZES, "ids": pl.List(pl.Int128)}),
        ),
        "counts": pl.Series([{"a": 1}, None, {}], dtype=pl.Map(pl.String, pl.Int8)),
    }
)


def there_and_back(value):
    """As an input, and then as an answer."""
    in_guest = batches.Reader(io.BytesIO(b"".join(host.in_batches(value, "x").chunks()))).read()
    mark = fingerprint.take(in_guest, simplify, 2**26)
    back = loads(dumps(in_guest))
    assert mark and fingerprint.take(in_guest, simplify, 2**26) == mark  # or it would seem to be changed
    assert type(back) is type(value)
    return back


def parquet(write):
    write(file := io.BytesIO())
    return io.BytesIO(file.getvalue())


POLARS = {
    "whole": FRAME,
    "slice": FRAME[1:],
    "no rows": FRAME.clear(),
    "no columns": FRAME.drop(FRAME.columns),
    "empty": pl.DataFrame(),
    "chunks": pl.concat([FRAME, FRAME[2:]] * 500, rechunk=False),
    "grouped": FRAME.group_by("size", maintain_order=True).agg("shop", "zoned", "record"),
    "parquet": pl.read_parquet(parquet(FRAME.write_parquet)),
    "csv": pl.read_csv(CSV.encode(), try_parse_dates=True),
    "described": pl.read_csv(CSV.encode()).describe(),
    "json": pl.read_json(JSON.replace('"n/a"', "2").encode()),
}


@pytest.mark.parametrize("frame", POLARS.values(), ids=POLARS)
def test_a_polars_frame_keeps_its_types_and_digits(frame):
    back = there_and_back(frame)
    assert (back.schema, back.shape) == (frame.schema, frame.shape) and back.equals(frame)
    assert preview(back) == preview(frame)
    for series in frame:
        assert there_and_back(series).equals(series, check_dtypes=True, check_names=True)


def arrow_tables():
    arrays = arrow_arrays()
    every_type = pa.Table.from_arrays(arrays, ["same name"] * len(arrays), metadata={b"\xff": b"unit"})
    yield from (every_type, every_type[1:], every_type[:0], pa.concat_tables([every_type[2:], every_type]))
    yield from (every_type.to_batches()[0], every_type.select([]), every_type.to_batches()[0].select([]))
    yield pyarrow.csv.read_csv(io.BytesIO(CSV.encode()))
    yield pyarrow.parquet.read_table(parquet(FRAME.drop("wide", "record", "grid", "counts", "far").write_parquet))
    noted = pa.field("n", pa.int8(), nullable=False, metadata={"PARQUET:field_id": "7"})
    yield pa.table([[1], [{"n": 2}]], pa.schema([noted, ("inner", pa.struct([noted]))]))


@pytest.mark.parametrize("table", list(arrow_tables()))
def test_a_pyarrow_table_keeps_its_schema_and_values(table):
    back = there_and_back(table)
    assert back.shape == table.shape and back.schema.equals(table.schema, check_metadata=True)
    assert preview(back) == preview(table)
    for sent, arrived in zip(table.columns, back.columns, strict=True):
        assert list(map(ascii, arrived)) == list(map(ascii, there_and_back(sent))) == list(map(ascii, sent))


def test_a_pyarrow_table_from_pandas_still_knows_its_index():
    frame = pd.read_csv(io.StringIO(CSV), parse_dates=["day"], dtype={"shop": "category"}).set_index("day")
    table = pyarrow.parquet.read_table(parquet(lambda file: frame.to_parquet(file, row_group_size=2)))
    assert_same(there_and_back(table).to_pandas(), table.to_pandas())


def test_a_slice_carries_nothing_of_the_rest():
    frame = pl.DataFrame({"text": [f"{n:100}" for n in range(10_000)]})
    frame = frame.with_columns(label=pl.col("text").cast(pl.Categorical), words=pl.col("text").str.split("1"))
    assert len(dumps(frame[:2])) < 4000 and len(dumps(frame.drop("label").to_arrow()[:2])) < 4000


@pytest.mark.parametrize(
    ("value", "why"),
    [
        (pl.DataFrame({"fine": [1], "odd": [object()]}), "the column 'odd'.*its type is Object"),
        (pl.Series([1]).ext.to(pl.Extension("example.tagged", pl.Int64)), "this Series.*example.tagged"),
        (FRAME.lazy(), r"LazyFrame.*\.collect\(\)"),
    ],
)
def test_what_would_change_is_refused_by_name(value, why):
    with pytest.raises(Unsendable, match=why):
        dumps(value)


def test_a_malformed_table_is_refused():
    series, column = (json.loads(dumps(each)) for each in (pl.Series(["a"]), pa.array([1])))
    text = series["of"][-1]
    for kind, *form in (
        ("polars", "Series", "", ["Object"], text),
        ("polars", "Series", "", ["read_csv"], text),
        ("polars", "Series", "", ["Enum", ["b"]], text),
        ("polars", "Series", "", ["Int128"], text),
        ("polars", "Series", "", ["Decimal", 99, 200], text),
        ("polars", "DataFrame", 2, [series]),
        ("polars", "DataFrame", 1, [column]),
        ("polars", "DataFrame", 1, [series, series]),
        ("polars", "DataFrame", 10**12, []),
        ("pyarrow", "Table", 10**12, [], [], None),
        ("pyarrow", "Table", 1, [["a", True]], [series], None),
        ("pyarrow", "RecordBatch", 1, [], [column], None),
    ):
        with pytest.raises(Unsendable, match="could not be read"):
            loads(json.dumps({TAG: kind, "of": form}))
