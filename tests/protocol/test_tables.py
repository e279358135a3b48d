import datetime as dt
import decimal
import json
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from sandbox_rlm import values as host_values
from sandbox_rlm.protocol.refusal import Unsendable
from sandbox_rlm.protocol.values import TAG, dumps, loads
from tests.samples import exactly

TIMES = pd.to_datetime(["2026-10-25 00:30:00.000000001", None, "1999-01-01 00:00:00.0"])
COLUMNS = {
    "float": [0.1 + 0.2, np.nan, -0.0],
    "int": [2**63 - 1, 0, -1],
    "bool": [True, False, True],
    **{kind: np.array([1, 2, 3], kind) for kind in ("uint64", "int8", "float16", "float32", "M8[s]", "m8[ns]")},
    **{kind: pd.array([1, None, 0], kind) for kind in ("Int64", "UInt8", "Float32", "boolean")},
    "text": ["é😀", None, ""],
    **{kind: pd.array(["a", None, "c"], kind) for kind in ("string[python]", "string[pyarrow]")},
    "times": TIMES,
    **{zone: TIMES.tz_localize("UTC").tz_convert(zone) for zone in ("UTC", "Europe/Berlin", "+05:30")},
    "periods": pd.PeriodIndex(["2026Q1", None, "2026Q3"], freq="Q"),
    "category": pd.Categorical(["b", None, "a"], ["c", "b", "a"], ordered=True),
    "bins": pd.cut([1, 5, 9], 2),
    "object text": pd.Series(["a", None, np.nan], dtype=object),
    "object ints": pd.Series([2**70, pd.NA, 1], dtype=object),
    "decimals": [decimal.Decimal("1.5"), decimal.Decimal("2.250"), None],
    "dates": [dt.date(2026, 1, 2), pd.NaT, dt.date.min],
    "ids": [uuid.UUID(int=n) for n in range(3)],
    "records": [{"a": np.arange(2.0)[:1]}, {"b": (2.0, np.int8(1), TIMES[0], pd.Timedelta(1))}, {TIMES[2]: pd.NA}],
    "zones": pd.Series([TIMES[0].tz_localize(zone) for zone in ("UTC", "Asia/Tokyo", "+01:00")], dtype=object),
    "scalars": [[pd.Period("2026-01", "M")], [pd.Interval(0.5, 1.0)], []],
    "vectors": [np.arange(2), np.array(["a"], object), np.zeros(0)],
    **{
        str(array.type): pd.arrays.ArrowExtensionArray(array)
        for array in map(pa.array, ([[1], None, []], [{"a": "x"}, None, {}], [None] * 3, [decimal.Decimal("1.5")] * 3))
    },
}
FRAME = pd.DataFrame(COLUMNS)
SALES = pd.DataFrame({"shop": list("aab"), "year": [2025, 2026, 2026], "sum": [1.5, 2, 3]})
TABLES = [
    *(FRAME, FRAME[1:], FRAME[::-2], FRAME[:0], FRAME[[]], pd.DataFrame(), pd.concat([FRAME, FRAME], axis=1)),
    *(FRAME[["int"]].set_index(FRAME[name]) for name in ("text", "Europe/Berlin", "periods", "bins", "dates")),
    SALES.pivot(index="shop", columns="year", values="sum").reset_index(),
    SALES.groupby(["shop", "year"]).agg({"sum": ["min", "max"]}),
    pd.DataFrame({"n": range(3)}, pd.date_range("2026-01-31", periods=3, freq="ME", name="month")),
]


def test_a_table_keeps_its_labels_types_and_digits():
    for frame in TABLES:
        back = loads(dumps(frame))
        pd.testing.assert_frame_equal(back, frame, check_exact=True, check_index_type=True, check_column_type=True)
        assert exactly(back.to_dict("tight")) == exactly(frame.to_dict("tight"))
    for series in (*(FRAME[name] for name in FRAME), TABLES[-1].iloc[0], SALES.shop.value_counts()):
        series.attrs = {"unit": "kg"}
        back = loads(dumps(series))
        pd.testing.assert_series_equal(back, series, check_exact=True)
        assert exactly([back.name, back.attrs]) == exactly([series.name, series.attrs])
        back.iloc[0] = back.iloc[1] if back.dtype != object and len(back) > 1 else 0  # it is not read-only


def test_a_slice_carries_nothing_of_the_rest():
    frame = pd.DataFrame({"text": ["x" * 100] * 10_000, "n": range(10_000)})
    assert len(dumps(frame[:2])) < 1500


@pytest.mark.parametrize(
    "cells", [[1, "a"], [1j, 2j], [object(), None], [[object()], []], pd.arrays.SparseArray([0, 1]), ["\ud800", 1]]
)
def test_a_column_that_would_change_is_refused_by_name(cells):
    frame = pd.DataFrame({"fine": [1, 2], "odd": pd.Series(cells, dtype=getattr(cells, "dtype", object))})
    with pytest.raises(Unsendable, match=r"^x\['t'\] cannot cross.*the column 'odd'"):
        dumps({"t": frame}, "x")


def test_an_array_from_the_host_keeps_its_type_and_shape():
    grid = np.arange(12.0).reshape(3, 4)
    records = np.array([(1, "ab")], [("n", ">i4"), ("s", "U2")])
    odd = [np.array(1j), np.zeros((0, 3)), np.array([[1], "a"], object), np.array([1], "M8[ns]"), records]
    for array in (grid, grid.T, grid[:, 1], np.ma.masked_less(grid, 2), *odd):
        back = loads(host_values.dumps(array, "x"))
        assert (type(back), back.dtype, back.tolist()) == (type(array), array.dtype, array.tolist())
        assert back.shape == array.shape and back.flags.writeable


def test_a_malformed_table_is_refused():
    def column(kind, length, buffers):
        return {TAG: "column", "of": ["arrow", {"type": kind, "length": length, "buffers": buffers, "children": []}]}

    eight = json.loads(dumps(bytes(8)))
    assert len(loads(json.dumps(column(["int64"], 1, [None, eight])))) == 1
    assert len(loads(json.dumps(column(["null"], 10**12, [eight])))) == 8
    for form in (
        column(["int64"], 10**9, [None, eight]),
        column(["struct"], 10**12, [None]),
        column(["extension<arrow.py_extension_type>"], 1, [None, eight]),
        column(["timestamp", "s", "dateutil/Europe/Berlin"], 1, [None, eight]),
        {TAG: "ndarray", "of": {"shape": [1], "mask": None, "dtype": "O", "memory": eight}},
        {TAG: "DataFrame", "of": {"index": ["range", None, 0, 10**8, 1], "data": [1], "columns": [], "attrs": {}}},
    ):
        with pytest.raises(Unsendable, match="could not be read"):
            loads(json.dumps(form))
