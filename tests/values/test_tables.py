import datetime as dt
import decimal
import io
import json
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from sandbox_rlm.values import batches, fingerprint
from sandbox_rlm.values import host as host_values
from sandbox_rlm.values.codec import TAG, dumps, loads
from sandbox_rlm.values.plain import simplify
from sandbox_rlm.values.refusal import Unsendable
from tests.frames import arrow_arrays, assert_same, made_by_chains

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
    "sheet": [dt.datetime(2026, 1, 2), 1.5, "Total"],
    "surrogate": pd.Series(["\ud800", 1, None], dtype=object),
    "complex": [1j, 2, 3],
    "sparse": pd.arrays.SparseArray([0, 1, 0]),
    "types": [np.dtype("U2"), pd.CategoricalDtype(["a"]), pd.ArrowDtype(pa.int8())],
    "offsets": [pd.offsets.MonthEnd(2), pd.DateOffset(years=1), 1j],
    "vectors": [np.arange(2), np.array(["a"], object), np.zeros(0)],
}
FRAME = pd.DataFrame(COLUMNS)
SALES = pd.DataFrame({"shop": list("aab"), "year": [2025, 2026, 2026], "sum": [1.5, 2, 3]})
TABLES = [
    *(FRAME, FRAME[1:], FRAME[::-2], FRAME[:0], FRAME[[]], pd.DataFrame(), pd.concat([FRAME, FRAME], axis=1)),
    *(FRAME[["int"]].set_index(FRAME[name]) for name in ("text", "Europe/Berlin", "periods", "bins", "dates")),
    SALES.pivot(index="shop", columns="year", values="sum").reset_index(),
    SALES.groupby(["shop", "year"]).agg({"sum": ["min", "max"]}),
    pd.DataFrame({"n": range(3)}, pd.date_range("2026-01-31", periods=3, freq="ME", name="month")),
    pd.DataFrame({"n": range(3)}, pd.bdate_range("2026-01-01", periods=3, freq="C", holidays=["2026-01-02"])),
    pd.DataFrame({"n": range(3)}, pd.date_range("2026-01-15", periods=3, freq=pd.DateOffset(months=1))),
    SALES.groupby("year").shop.unique().reset_index(),
    FRAME[["times", "int"]].describe(),
]


def test_a_table_keeps_its_labels_types_and_digits():
    for frame in TABLES:
        assert_same(loads(dumps(frame)), frame)
    for series in (*(FRAME[name] for name in FRAME), TABLES[-1].iloc[0], SALES.shop.value_counts()):
        series.attrs = {"unit": "kg"}
        back = loads(dumps(series))
        assert_same(back, series)
        if series.name != "sparse":  # which pandas never changes in place
            back.iloc[0] = back.iloc[1] if back.dtype != object and len(back) > 1 else 0  # it is not read-only


@pytest.mark.parametrize("seed", range(10))
def test_whatever_everyday_operations_make_crosses_both_ways_exactly(seed):
    for steps, table in made_by_chains(seed, count=25):
        encoded = batches.Writer(table, 2**26, host_values.simplify, host_values.write_json).chunks()
        in_guest = batches.Reader(io.BytesIO(b"".join(encoded)), expect=int).read()
        mark = fingerprint.take(in_guest, simplify, 2**26)
        assert_same(in_guest, table, steps)
        assert_same(loads(dumps(in_guest)), table, steps)
        assert mark and fingerprint.take(in_guest, simplify, 2**26) == mark, steps  # or it would seem to be changed


@pytest.mark.parametrize("array", arrow_arrays(), ids=lambda array: str(array.type))
def test_every_arrow_type_crosses(array):
    for part in (array, array[1:], array[:0], pa.chunked_array([array[2:], array]), pa.chunked_array([], array.type)):
        sent = pd.Series(pd.arrays.ArrowExtensionArray(part))
        back = loads(dumps(sent))
        assert str(back.dtype) == str(sent.dtype) and back.dtype == sent.dtype
        assert back.array.__arrow_array__().to_pylist() == part.to_pylist()


def test_an_index_or_an_array_of_pandas_crosses_as_itself():
    for value in (*(frame.index for frame in TABLES), *(FRAME[name].array for name in FRAME)):
        assert_same(loads(dumps(value)), value)


def test_a_slice_carries_nothing_of_the_rest():
    frame = pd.DataFrame({"text": ["x" * 100] * 10_000, "n": range(10_000)})
    assert len(dumps(frame[:2])) < 1500
    views = pd.Series(pd.arrays.ArrowExtensionArray(pa.array(["x" * 100] * 10_000, pa.string_view())))
    assert len(dumps(views[:2])) < 1500


class Tagged(pa.ExtensionType):
    def __init__(self):
        super().__init__(pa.int64(), "example.tagged")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, *_):
        return cls()


@pytest.mark.parametrize(
    "cells", [[object(), None], [[object()], []], pd.arrays.ArrowExtensionArray(Tagged().wrap_array(pa.array([1, 2])))]
)
def test_a_column_that_would_change_is_refused_by_name(cells):
    frame = pd.DataFrame({"fine": [1, 2], "odd": pd.Series(cells, dtype=getattr(cells, "dtype", object))})
    with pytest.raises(Unsendable, match=r"^x\['t'\] cannot cross.*the column 'odd'"):
        dumps({"t": frame}, "x")


def test_a_table_that_holds_itself_is_refused():
    frame = pd.DataFrame({"a": [[]]})
    frame.a[0].append(frame)
    with pytest.raises(Unsendable, match="contains itself"):
        dumps(frame)


@pytest.mark.parametrize("write", [dumps, host_values.dumps], ids=["guest", "host"])
def test_an_array_keeps_its_class_type_and_shape(write):
    grid = np.arange(12.0).reshape(3, 4)
    records = np.array([(1, "ab")], [("n", ">i4"), ("s", "U2")])
    odd = [np.zeros((0, 3)), np.array([[1], "a", TIMES[0]], object), np.array([1], "M8[ns]"), records]
    classes = [np.ma.masked_less(grid, 2), np.ma.masked_equal(grid, 2), grid.view(np.matrix), SALES.to_records()]
    for array in (grid, grid.T, grid[:, 1], *odd, *classes, *([] if write is dumps else [np.array(1j)])):
        back = loads(write(array, "x"))
        assert (type(back), back.dtype, back.tolist()) == (type(array), array.dtype, array.tolist())
        assert back.shape == array.shape and back.flags.writeable and repr(back) == repr(array)


def test_a_malformed_table_is_refused():
    def arrow(kind, length, buffers=(), children=(), has_fields=True):
        fields = [[str(position), position > 0] for position in range(len(children)) if has_fields]
        return {"type": kind, "length": length, "buffers": buffers, "children": children, "fields": fields}

    def column(*parts):
        return {TAG: "column", "of": ["arrow", arrow(*parts)]}

    eight = json.loads(dumps(bytearray(8)))
    one, missing = arrow(["int64"], 1, [None, eight]), arrow(["int64"], 1, [eight, eight])
    assert len(loads(json.dumps(column(["struct"], 1, [None], [one])))) == 1
    assert len(loads(json.dumps({TAG: "ndarray", "of": ["memory", [1], "<i8", eight]}))) == 1
    for form in (
        column(["int64"], 2, [None, eight]),
        *(column(kind, 10**12, [eight]) for kind in (["null"], ["struct"])),
        column(["extension<arrow.py_extension_type>"], 1, [None, eight]),
        column(["timestamp", "s", "dateutil/Europe/Berlin"], 1, [None, eight]),
        column(["map_", False], 1, [None, eight], [arrow(["struct"], 1, [None], [missing, one])]),
        column(["map_", False], 1, [None, eight], [arrow(["struct"], 0, [None], [missing, one])]),
        column(["sparse_union", [0]], 1, [None, None], [one]),
        column(["opaque", "a", "b"], 1, [], [arrow(["opaque", "a", "b"], 1, [], [one], has_fields=False)], False),
        column(["sparse_union", [-5]], 1, [None, eight], [one]),
        column(["list_"], 1, [None, eight], [one, one]),
        column(["dictionary", False], 1, [], [one, arrow(["int64"], 0, [None, eight])]),
        {TAG: "ndarray", "of": ["memory", [1], "O", eight]},
        {TAG: "ndarray", "of": ["objects", [10**12, 0], []]},
        {TAG: "scalar", "of": ["offset", "__class__", 1, False, {}]},
        {TAG: "DataFrame", "of": {"index": ["range", [None], 0, 10**8, 1], "data": [1], "columns": [], "attrs": [{}]}},
    ):
        with pytest.raises(Unsendable, match="could not be read"):
            loads(json.dumps(form))
