import collections
import dataclasses
import datetime as dt
import enum
import io
import json
import pickle
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pandas as pd
import pydantic
import pytest
from dspy.adapters.utils import serialize_for_json
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox_rlm.fields.annotations import with_lists_where_asked
from sandbox_rlm.protocol.stream import ProtocolError
from sandbox_rlm.values import batches, libraries
from sandbox_rlm.values import host as host_values
from sandbox_rlm.values.codec import TAG, dumps, loads
from sandbox_rlm.values.refusal import TooDeep, TooLarge, Unsendable
from tests.samples import AMBIGUOUS_HOUR, UNCHANGED, exactly

text = st.text(st.characters()) | st.sampled_from([TAG, "of", "\ud83d\ude00"])
zones = (
    st.none() | st.timezones() | st.builds(dt.timezone, st.timedeltas(dt.timedelta(hours=-23), dt.timedelta(hours=23)))
)
leaves = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.integers().map(lambda n: n**40), st.floats(), text, st.binary()),
    *(st.dates(), st.times(), st.timedeltas(), st.uuids(), st.decimals(allow_nan=False)),
)
keys = st.recursive(leaves, lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=3), max_leaves=4)
values = st.recursive(
    leaves,
    lambda inner: st.lists(inner) | st.tuples(inner) | st.sets(keys, max_size=3) | st.dictionaries(keys | text, inner),
    max_leaves=12,
)
kinds = st.sampled_from(
    ["int", "str", "bytes", "datetime", "time", "date", "timedelta", "Decimal", "UUID", "dict", "set"]
)
forged = st.recursive(
    st.none() | st.integers() | st.floats() | st.text() | st.just("2026-01-01T00:00:00"),
    lambda inner: st.lists(inner, max_size=4) | st.fixed_dictionaries({TAG: kinds | inner, "of": inner}),
)


def crossed(value):
    return loads(dumps(value))


@pytest.mark.parametrize("write", [dumps, host_values.dumps], ids=["guest", "host"])
@given(values)
def test_values_round_trip_exactly(write, value):
    encoded = write(value, "x")
    assert b"\n" not in encoded and b"\t" not in encoded
    assert exactly(loads(encoded.decode())) == exactly(value)


@settings(max_examples=80)
@given(values)
def test_a_value_among_many_records_round_trips(value):
    rows = [{"id": n, "tags": ["a"]} for n in range(600)]
    rows[300]["tags"].append(value)
    assert exactly(crossed(rows)[300]) == exactly(rows[300])


def test_a_large_value_is_whole_after_its_batches():
    rows = [{"id": n, "tags": ["a"]} for n in range(5000)]
    parts = ("€😀" * 70_000, "\ud800" * 5000, bytes(5000), bytearray(5000), 7**9000, set(range(5000)), UNCHANGED)
    whole = {"rows": [1, rows, 2, rows], "keyed": {1: parts}, "named": {str(n): n for n in range(5000)}}
    chunks = batches.Writer(whole, 2**22, host_values.simplify, host_values.write_json).chunks()
    assert exactly(batches.Reader(io.BytesIO(b"".join(chunks)), expect=int).read()) == exactly(whole)


@given(st.datetimes(timezones=zones) | st.times(timezones=zones))
def test_clocks_keep_their_zone_and_fold(value):
    back = crossed(value)
    assert (back.isoformat(), back.fold, str(back.tzinfo)) == (value.isoformat(), value.fold, str(value.tzinfo))


def test_the_samples_round_trip():
    assert exactly(crossed([*UNCHANGED, AMBIGUOUS_HOUR])) == exactly([*UNCHANGED, AMBIGUOUS_HOUR])


def test_tags_do_not_count_towards_the_nesting_limit():
    value = ()
    for _ in range(199):
        value = (value,)
    assert loads(host_values.dumps(value, "x")) == crossed(value) == value


def test_a_zone_that_this_side_lacks_keeps_its_instant():
    back = loads(dumps(AMBIGUOUS_HOUR).replace(b"Europe/Berlin", b"Europe/Nowhere"))
    assert back.timestamp() == AMBIGUOUS_HOUR.timestamp()


@given(forged)
def test_a_forged_value_is_read_as_plain_data_or_refused(node):
    try:
        value = loads(json.dumps(node))
    except ProtocolError as error:
        assert "malformed" in str(error)
    else:
        assert isinstance(dumps(value), bytes)


class Mode(enum.StrEnum):
    FAST = "fast"


class Plain(enum.Enum):
    ONE = 1


@dataclasses.dataclass(frozen=True)
class Key:
    n: int


class Account(pydantic.BaseModel, extra="allow"):
    user_name: str = pydantic.Field(alias="userName")
    password: str = pydantic.Field(exclude=True)


class Price(pydantic.BaseModel):
    cents: Annotated[
        int, pydantic.BeforeValidator(lambda whole: whole * 100), pydantic.PlainSerializer(lambda c: c // 100)
    ]
    on: dt.date = dt.date.min


class Login(pydantic.BaseModel):
    token: str

    @pydantic.field_serializer("token")
    def masked(self, token):
        return "***"


NOON = dt.datetime(2026, 1, 2, 12)


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        ({Mode.FAST: Mode.FAST, Plain.ONE: {Plain.ONE}}, {"fast": "fast", 1: {1}}),
        ({Mode.FAST: 1}, {"fast": 1}),
        (Account(userName="a", password="b", more=NOON), {"user_name": "a", "more": NOON}),
        ([Price(cents=2), Login(token="secret")], [{"cents": 2, "on": dt.date.min}, {"token": "***"}]),
        (np.str_("a\0"), "a\0"),
        (pydantic.RootModel[list[int]]([1]), [1]),
        (collections.defaultdict(list, a=[Key(1)]), {"a": [{"n": 1}]}),
        (
            [np.float64(1), np.bool_(True), np.str_("a"), np.uint64(2**63), np.longdouble(0.5)],
            [1.0, True, "a", 2**63, 0.5],
        ),
        ([pd.Timestamp(NOON), pd.Timedelta("1s"), pd.NaT, pd.NA], [NOON, dt.timedelta(seconds=1), None, None]),
        ({np.int64(1): 2}, {1: 2}),
    ],
)
def test_richer_values_become_plain_ones(value, plain):
    assert exactly(crossed(value)) == exactly(plain)
    assert exactly(loads(host_values.dumps(value, "x"))) == exactly(plain)


@pytest.mark.parametrize(
    ("array", "plain"),
    [
        (np.array([[1, 2], [3, 4]]), [[1, 2], [3, 4]]),
        (np.array([NOON, "NaT"], "datetime64[ns]"), [NOON, None]),
        (np.array([1000], "timedelta64[ns]"), [dt.timedelta(microseconds=1)]),
        (np.array([(1, NOON)], [("n", "i4"), ("at", "datetime64[ns]")]), [(1, NOON)]),
        (np.ma.array([1, 2], mask=[0, 1]), [1, None]),
        (pd.Index(["a"]), ["a"]),
        (pd.array([1, None]), [1, None]),
    ],
)
def test_an_array_becomes_a_list_of_plain_values_for_a_list_or_a_host_without_its_library(array, plain, capsys):
    assert exactly(with_lists_where_asked(crossed(array), list)) == exactly(plain)
    libraries.receiver.begin_step(["numpy", "pandas"])
    try:
        assert exactly(crossed([array, array])) == exactly([plain, plain])
    finally:
        libraries.receiver.begin_step([])
    assert capsys.readouterr().err.count("reaches it as a list") == 1


class Fit(pydantic.BaseModel):
    weights: list[int] = pydantic.Field(alias="w")
    raw: Any


@dataclasses.dataclass
class Split:
    weights: "list[int]"
    raw: npt.NDArray[np.int64]


class Pair(NamedTuple):
    weights: list
    raw: Any


ARRAY, LIST = np.arange(2), [0, 1]


@pytest.mark.parametrize(
    ("annotation", "given", "fitted"),
    [
        *((kind, ARRAY, ARRAY) for kind in (Any, object, float, np.ndarray, npt.ArrayLike, list[int] | np.ndarray)),
        *((kind, ARRAY, LIST) for kind in (str, list, Sequence[int], list[int] | None, Annotated[set[int], 1])),
        (pydantic.RootModel[list[int]], ARRAY, LIST),
        (str, {"a": (ARRAY,)}, {"a": (LIST,)}),
        (list, [ARRAY], [ARRAY]),
        (list[np.ndarray], np.array([LIST]), [ARRAY]),
        (dict[str, Any], {"a": ARRAY}, {"a": ARRAY}),
        (dict[str, list[list[int]]], {"a": [ARRAY]}, {"a": [LIST]}),
        (tuple[list, Any], (ARRAY, ARRAY), (LIST, ARRAY)),
        (Pair, Pair(ARRAY, ARRAY), Pair(LIST, ARRAY)),
        (list[Fit], [{"w": ARRAY, "raw": ARRAY}], [{"w": LIST, "raw": ARRAY}]),
        (Split, {"weights": ARRAY, "raw": ARRAY}, {"weights": LIST, "raw": ARRAY}),
    ],
)
def test_an_array_becomes_a_list_only_where_one_is_asked_for(annotation, given, fitted):
    assert exactly(with_lists_where_asked(given, annotation)) == exactly(fitted)


def test_a_named_tuple_keeps_its_fields():
    row = next(pd.DataFrame({"unit price": [2], "count": [3]}).itertuples())
    back = crossed(row)
    assert (repr(back), back, back._1, back.count, back._asdict()) == (repr(row), row, 2, 3, row._asdict())
    assert back._replace(count=4) == type(back)(0, 2, count=4) == (0, 2, 4)
    assert repr(pickle.loads(pickle.dumps(back))) == repr(crossed(back)) == repr(row)
    assert crossed({Pair(1, 2): 3}) == {(1, 2): 3}
    for fields, items in [(["__class__"], [1]), (["a b"], [1]), (["a"], [1, 2])]:
        with pytest.raises(ProtocolError):
            loads(json.dumps({TAG: "namedtuple", "of": ["P", fields, items]}))


class Order(pydantic.BaseModel, serialize_by_alias=True):
    unit_price: int = pydantic.Field(serialization_alias="unitPrice")
    account: Account

    @pydantic.computed_field(alias="grandTotal")
    def total(self) -> int:
        return 2 * self.unit_price


class MaskedOrder(Order):
    login: Login


def test_a_model_from_the_host_has_what_the_prompt_previews():
    fields = {"unit_price": 2, "account": Account(userName="a", password="b")}
    for order in (Order(**fields), MaskedOrder(**fields, login=Login(token="secret"))):
        arrived = loads(host_values.dumps(order, "x"))
        assert arrived == serialize_for_json(order) and arrived["grandTotal"] == 4


@pytest.mark.parametrize(
    ("value", "why"),
    [
        ({"a": [1, (2, io.StringIO())]}, r"x\['a'\]\[1\]\[1\].*StringIO"),
        (Key([object()]), r"x\['n'\]\[0\].*object"),
        ({object(): 1}, r"x.*object"),
        (Key, "type"),
        (1j, "complex"),
        (np.complex64(1), "complex"),
        (pydantic.SecretStr("s"), "SecretStr"),
        (pd.Timestamp(1), "nanoseconds"),
        (np.datetime64(1, "ns"), "datetime64"),
        (np.timedelta64(1, "M"), "timedelta64"),
        (np.char.array(["a"]), "chararray"),
        ({Key(1): 1}, "hashable"),
        ({Plain.ONE, 1}, "distinct"),
    ],
)
def test_what_would_change_is_refused(value, why):
    with pytest.raises(Unsendable, match=why):
        dumps(value, "x")


def test_a_value_that_would_take_for_ever_to_write_is_refused():
    doubling = []
    for _ in range(150):
        doubling = [doubling, doubling]
    for value in (doubling, ["x" * 10**6] * 10**6, np.broadcast_to(0, (10**6, 10**6))):
        with pytest.raises(TooLarge):
            dumps(value)
    doubling.append(doubling)
    with pytest.raises((TooDeep, TooLarge)):
        dumps(doubling)


def test_the_limit_is_on_the_encoded_size():
    assert len(dumps("é" * 49, limit=100)) == 100
    with pytest.raises(TooLarge):
        dumps("é" * 50, limit=100)


def test_a_model_that_is_rebuilt_is_read_by_its_new_rules():
    class Account(pydantic.BaseModel):
        secret: str = "s"

    assert loads(dumps(Account())) == {"secret": "s"}
    Account.model_fields["secret"].exclude = True
    Account.model_rebuild(force=True)
    assert loads(dumps(Account())) == {}
