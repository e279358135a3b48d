"""Tables as people make them, an array of each Arrow type, and a comparison that lets nothing differ."""

import datetime as dt
import decimal
import io
import random
import uuid
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa

from tests.samples import exactly

CSV = """shop,day,units,price,paid,note
north,2026-03-28 10:00,3,1.25,True,é😀
south,2026-03-29 11:30,,0.1,False,
north,2026-04-30 09:00,4,1e-9,True,"a,b"
east,,9007199254740993,,False,a b
south,2026-10-25 00:30,-1,7.5,True,12
"""
JSON = '[{"id": 1, "tags": ["a"], "by": {"name": "x"}, "v": 1}, {"id": 2, "tags": [], "by": null, "v": "n/a"}]'

# In each, `t` is the table, `a` and `b` are any two of its columns' labels, and `n` is a numeric column's.
OPERATIONS = [
    *("t.T", "t.describe()", "t.describe(include='all')", "t.dtypes", "t.iloc[0]", "t.iloc[::-2]", "t.iloc[:0]"),
    *("t.reset_index()", "t.set_index(a)", "t.set_index([a, b])", "t.sort_values(a)", "t.dropna()", "t.fillna('-')"),
    *("t.convert_dtypes()", "t.convert_dtypes(dtype_backend='pyarrow')", "t.astype(object)", "t.astype('category')"),
    *("t.stack()", "t.unstack()", "t.melt(id_vars=[a])", "t.explode(a)", "t.shift()", "t.mode()", "t.isna()"),
    *("t.min()", "t.sum(numeric_only=True)", "t.corr(numeric_only=True)", "t.agg(['min', 'max'])"),
    *("t.groupby(a)[b].unique()", "t.groupby(a)[b].agg(list)", "t.groupby(a)[b].agg(set)", "t.groupby(a).describe()"),
    *("t.groupby([a, b], dropna=False).size()", "t.groupby(a).agg({n: ['mean', 'count']})", "t.groupby(a).first()"),
    *("t.pivot_table(index=a, columns=b, values=n, margins=True)", "pd.crosstab(t[a], t[b], margins=True)"),
    *("t[a].value_counts(dropna=False)", "t.value_counts()", "t[a].unique()", "t.columns", "t.index", "t.to_numpy()"),
    *("t.assign(bin=pd.cut(t[n], 3))", "t.assign(bin=pd.qcut(t[n], 2, duplicates='drop'))"),
    *("t.merge(t, on=a, how='outer', indicator=True)", "pd.concat([t, t], keys=['x', 2])", "pd.concat([t, t.T])"),
    *("pd.concat([t, t.sum(numeric_only=True).to_frame('Total').T])", "t.compare(t.shift())", "t[n].rolling(2).mean()"),
    *("pd.get_dummies(t, columns=[a])", "pd.get_dummies(t[a], sparse=True)", "t.assign(row=list(t.itertuples()))"),
    *("t.assign(words=t[a].str.split())", "t.assign(pair=list(zip(t[a], t[b])))", "t.assign(gap=t[a].diff())"),
    *("t.assign(on=t.day.dt.date, at=t.day.dt.time)", "t.assign(month=t.day.dt.to_period('M'))"),
    *("t.assign(day=t.day.dt.tz_localize('UTC').dt.tz_convert('Europe/London'))", "t.day.dt.to_period('Q').diff()"),
    *("t.resample('W', on='day')[n].sum()", "t.groupby(pd.Grouper(key='day', freq='ME')).size()"),
    *("t.assign(ratio=t[n] / (t[n] - t[n]))", "t.rename_axis(index='row', columns=0)", "t.astype({n: 'Float32'})"),
    *("t.where(t.notna(), 0)", "t[n].value_counts(bins=2)", "t.day.dt.isocalendar()"),
    "pd.read_parquet(io.BytesIO(t.to_parquet()))",
    "pd.read_parquet(io.BytesIO(t.to_parquet()), dtype_backend='pyarrow')",
]  # fmt: skip


def first_tables():
    for options in ({}, {"dtype_backend": "numpy_nullable"}, {"dtype_backend": "pyarrow"}):
        yield pd.read_csv(io.StringIO(CSV), parse_dates=["day"], **options)
    yield pd.read_csv(io.StringIO(CSV), engine="pyarrow", dtype_backend="pyarrow")
    yield pd.read_json(io.StringIO(JSON))


def made_by_chains(seed, count):
    """`count` results of chains of operations, each with the steps that made it."""
    chance, firsts = random.Random(seed), list(first_tables())
    table, steps = None, []
    while count:
        if len(steps) >= 6 or not isinstance(table, (pd.DataFrame, pd.Series)) or not 0 < table.size < 300:
            table, steps = firsts[first := chance.randrange(len(firsts))], [f"table {first}"]
        frame, operation = pd.DataFrame(table), chance.choice(OPERATIONS)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                labels = {"a": chance.choice(list(frame)), "b": chance.choice(list(frame))}
                labels["n"] = chance.choice(list(frame.select_dtypes("number")) or [None])
                table = eval(operation, {"pd": pd, "io": io, "t": frame, **labels})
        except Exception:  # pandas cannot do that to this table
            continue
        steps, count = [*steps, f"{operation} with {labels}"], count - 1
        yield steps, table


def arrow_arrays():
    """Each has three items. Types that this pyarrow lacks are left out."""
    required, numbers, texts = pa.field("element", pa.int32(), False), pa.array([1, None, 3]), ["a" * 20, None, ""]
    lists, moments = [[1, 2], None, [3, 4]], [dt.datetime(2026, 1, 2), None, dt.datetime(1900, 1, 1)]
    codes, words = pa.array([5, 7, 5], "int8"), pa.array(texts)

    def makers(*names):
        return [getattr(pa, name) for name in names if hasattr(pa, name)]

    plain = ["bool", "int8", "uint64", "float32", "duration[ns]", "time32[ms]", "time64[us]", "date32", "date64"]
    arrays = [
        *(pa.array([True, None, False] if name == "bool" else [0, None, 0], name) for name in plain),
        pa.nulls(3),
        pa.array(np.arange(3, dtype="float16")),
        pa.array([(1, 2, 3), None, (0, 0, 0)], pa.month_day_nano_interval()),
        *(pa.array(moments, pa.timestamp("ms", zone)) for zone in (None, "UTC", "+05:30", "America/New_York")),
        *(pa.array(texts, kind()) for kind in makers("string", "large_string", "string_view")),
        *(pa.array([b"a" * 20, None, b""], kind()) for kind in makers("binary", "large_binary", "binary_view")),
        pa.array([b"ab", None, b"cd"], pa.binary(2)),
        *(
            pa.array([decimal.Decimal("1.50"), None, 0], kind(5, 2))
            for kind in makers("decimal32", "decimal64", "decimal128", "decimal256")
        ),
        *(pa.array(lists, kind(required)) for kind in makers("list_", "large_list", "list_view", "large_list_view")),
        pa.array(lists, pa.list_(required, 2)),
        pa.array(
            [{"element": 1, "more": [{"a": "x"}]}, None, {"element": 2}],
            pa.struct([required, ("more", pa.list_(pa.struct([("a", "string")])))]),
        ),
        pa.array([{}, None, {}], pa.struct([])),
        pa.array([[("a", 1)], None, []], pa.map_(pa.string(), required, keys_sorted=True)),
        pa.DictionaryArray.from_arrays(pa.array([1, None, 0], "uint8"), ["b", "a", "unused"], ordered=True),
        pa.ListArray.from_arrays([0, 1, 1, 3], words.dictionary_encode()),
        pa.UnionArray.from_sparse(codes, [numbers, words], ["n", "s"], [5, 7]),
        pa.UnionArray.from_dense(codes, pa.array([0, 0, 1], "int32"), [numbers, words], ["n", "s"], [5, 7]),
        pa.RunEndEncodedArray.from_arrays([2, 3], ["a", None]),
        pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12).reshape(3, 2, 2)),
        *(pa.array([uuid.UUID(int=1).bytes, None, bytes(16)], kind()) for kind in makers("uuid")),
        *(pa.array(["{}", None, "1"], kind()) for kind in makers("json_")),
        *(pa.array([1, None, 0], kind()) for kind in makers("bool8")),
        *(kind(pa.int64(), "point", "example").wrap_array(numbers) for kind in makers("opaque")),
        pa.array(pd.period_range("2026-01", periods=3, freq="M").array),
        pa.array(pd.interval_range(0, 3).array),
    ]
    return arrays


def assert_same(arrived, sent, note=""):
    assert described(arrived) == described(sent), note


def described(value):
    """pandas' own comparisons let None pass for NaN and 1 for 1.0, and cannot look into every cell."""
    if isinstance(value, pd.DataFrame):
        columns = [_values(column) for _, column in value.items()]
        return "frame", described(value.index), described(value.columns), described(value.attrs), columns
    if isinstance(value, pd.Series):
        return "series", described(value.index), described(value.name), described(value.attrs), _values(value)
    if isinstance(value, pd.MultiIndex):
        return [_values(level) for level in value.levels], [list(c) for c in value.codes], described(list(value.names))
    if isinstance(value, pd.Index):
        return type(value), described(value.name), getattr(value, "freq", None), _values(value)
    if isinstance(value, pd.api.extensions.ExtensionArray):
        return type(value), _values(value)
    if isinstance(value, np.ndarray):
        return type(value), value.shape, _values(value.ravel())
    if isinstance(value, dict):
        return [(described(key), described(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value).__name__, getattr(value, "_fields", None), [described(item) for item in value]
    return exactly(value), getattr(value, "unit", None)


def _values(values):
    dtype, array = values.dtype, getattr(values, "array", values)
    if isinstance(dtype, pd.CategoricalDtype):
        return dtype.ordered, _values(dtype.categories), array.codes.tolist()
    if isinstance(dtype, pd.ArrowDtype):
        return dtype, [ascii(item) for item in array.__arrow_array__()]
    return dtype, repr(dtype), [described(item) for item in array]
