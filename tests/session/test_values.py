"""Values cross the same way as inputs, tool arguments, tool results and answers."""

import collections
import dataclasses
import datetime as dt
import enum
import ipaddress
import pathlib

import numpy as np
import pandas as pd
import pydantic
import pytest

from tests.samples import AMBIGUOUS_HOUR, UNCHANGED, exactly, nested
from tests.support import error_of, terminal

MiB = 2**20


class Colour(enum.Enum):
    RED = "red"


class Person(pydantic.BaseModel):
    name: str
    born: dt.date
    scores: dict[int, float]
    site: pydantic.HttpUrl


@dataclasses.dataclass
class Team:
    lead: Person
    colour: Colour


def test_values_arrive_as_themselves_by_every_route(make):
    received = []
    box = make({"keep": received.append, "give": lambda: UNCHANGED})
    expected = exactly(UNCHANGED)
    assert exactly(box("keep(values); values", {"values": UNCHANGED})) == expected
    assert exactly(received[0]) == expected
    assert exactly(box("SUBMIT(give())").output["output"]) == expected
    assert box("[type(v).__name__ for v in values]") == [type(value).__name__ for value in UNCHANGED]
    assert box("when.timestamp()", {"when": AMBIGUOUS_HOUR}) == AMBIGUOUS_HOUR.timestamp()


@pytest.mark.once
def test_host_objects_arrive_plain(make):
    person = Person(name="A", born=dt.date(2000, 1, 2), scores={1: 0.5}, site="https://example.com/")
    value = [Team(person, Colour.RED), np.int64(3), pd.Timestamp("2026-01-02"), pd.NA]
    value += [pathlib.PurePosixPath("/a/b"), ipaddress.ip_address("::1")]
    lead = {"name": "A", "born": dt.date(2000, 1, 2), "scores": {1: 0.5}, "site": "https://example.com/"}
    plain = [{"lead": lead, "colour": "red"}, 3, dt.datetime(2026, 1, 2), None, "/a/b", "::1"]
    box = make({"give": lambda: value})
    assert exactly(box("[value, give()]", {"value": value})) == exactly([plain, plain])


@pytest.mark.once
def test_guest_objects_arrive_plain(make):
    box = make(packages=["numpy"])
    code = """
import collections, dataclasses, enum, numpy
Level = enum.IntEnum('Level', 'LOW')
Row = dataclasses.make_dataclass('Row', ['n'])
SUBMIT([numpy.float32(0.5), Row(numpy.int64(3)), (1, Level.LOW), collections.Counter('aa')])
"""
    assert exactly(box(code).output["output"]) == exactly([0.5, {"n": 3}, (1, 1), {"a": 2}])


def test_arrays_and_indexes_behave_as_they_did(make):
    def kinds(first: list[int], /, *more: "list[int]", raw=None, **named: list):
        return [type(each).__name__ for each in (first, *more, raw, *named.values())]

    box = make({"total": lambda a, b: a + b, "kinds": kinds})
    inputs = {
        "a": np.array([1, 2]),
        "labels": pd.Index([1, 2], name="n"),
        "grid": np.array([[1, 2], [3, 4]]).view(np.matrix),
    }
    assert exactly(box("total(a, a * 10)", inputs)) == exactly(np.array([11, 22]))
    assert box("kinds(a, labels, raw=a, other=a)", inputs) == ["list", "list", "ndarray", "list"]
    assert exactly(box("[labels * 2, grid * grid]", inputs)) == exactly([inputs["labels"] * 2, inputs["grid"] ** 2])


def test_a_named_tuple_keeps_its_fields_by_every_route(make):
    point = collections.namedtuple("Point", "x y")(1, 2)
    box = make({"give": lambda: point, "y_of": lambda p: p.y})
    assert box("p = give(); p.x, p[0], y_of(p), given.y", {"given": point}) == (1, 1, 2, 2)
    assert box("SUBMIT(p._replace(x=5))").output["output"].x == 5


@pytest.mark.once
def test_anything_else_is_refused_with_its_type_and_place(make):
    numbers = iter([1, 2])
    box = make({"keep": lambda *args, **kwargs: None, "give": lambda: {"rows": [numbers]}})
    box("x = 1")
    assert "give(): the result['rows'][0] cannot cross" in error_of(box, "give()")
    assert "argument 2[0]" in error_of(box, "keep(1, [object()])")
    assert "its type is TextIOWrapper" in error_of(box, "import sys; keep(file=sys.stdout)")
    assert "output['a'][1] cannot cross" in error_of(box, "SUBMIT({'a': [0, range(3)]})")
    with terminal(r"xs\[0\].*list_iterator"):
        box("x = 2", {"xs": [numbers]})
    with terminal("table.*the column 'a'"):
        box("x = 2", {"table": pd.DataFrame({"a": [1, object()]})})
    assert box("x") == 1 and list(numbers) == [1, 2]


@pytest.mark.once
def test_inputs_are_assigned_afresh_at_every_step(box):
    rows = [{"n": 1, "tags": ({"a"},)} for _ in range(5000)]
    for _ in range(3):
        assert box(
            "seen = rows[0]['n'], set(rows[0]['tags'][0])\nrows[0]['tags'][0].add('b')\nrows.clear()\nseen",
            {"rows": rows},
        ) == (1, {"a"})
    assert box("del rows", {"rows": rows}) is None
    for number in (1.0, True, 1):
        rows[-1]["n"] = number
        assert exactly(box("rows[-1]['n']", {"rows": rows})) == exactly(number)


@pytest.mark.once
def test_an_input_that_is_no_longer_passed_stays_bound(box):
    box("xs.append(2)", {"xs": [1]})
    assert box("xs") == [1, 2]
    assert box("xs", {"xs": [1]}) == [1]


def test_large_values_cross_both_ways(make):
    text = "".join(f"line {n} é\n" for n in range(700_000))
    box = make({"echo": lambda value: value})
    assert box("echo(text) == text and text", {"text": text}) == text


@pytest.mark.once
def test_nesting_is_limited_to_200_levels(make):
    box = make({"echo": lambda value: value, "give": lambda: nested(201)})
    assert box("echo(deep)", {"deep": nested(200)}) == nested(200)
    with terminal("200 levels"):
        box("1", {"deep": nested(201)})
    for code in ("[deep]", "echo([deep])", "SUBMIT([deep])", "give()"):
        assert "200 levels" in error_of(box, code)


@pytest.mark.once
def test_sizes_past_the_limits_are_refused(make):
    box = make({"keep": lambda value: None, "give": lambda: ["x" * MiB] * 257})
    with terminal("too large.*256 MiB"):
        box("1", {"a": ["x" * MiB] * 100_000})
    box("big = ['x' * 2**20] * 65")
    for code, limit in (("big", 64), ("keep(big)", 64), ("keep(*big)", 64), ("give()", 256), ("SUBMIT(big)", 64)):
        assert f"limit is {limit} MiB" in error_of(box, code)


@pytest.mark.once
def test_a_named_tuple_from_a_tool_outlives_a_crash(make):
    box = make({"give": lambda: collections.namedtuple("Point", "x y")(1, 2)})
    box("p = give()")
    assert "died" in error_of(box, "import os; os._exit(1)")
    assert box("p.y") == 2


@pytest.mark.once
def test_a_host_without_numpy_gets_lists_and_the_model_is_told(make, monkeypatch):
    monkeypatch.setattr("sandbox_rlm.values.libraries.not_installed", lambda: ["numpy", "pandas", "pyarrow"])
    repl = make({"total": lambda a, b: a + b}, output_fields=[{"name": "answer"}], packages=["numpy"])
    printed = repl("import numpy; a = numpy.array([1, 2]); total(a, a)")
    assert printed == "The host has no numpy, so this array or index reaches it as a list.\n[1, 2, 1, 2]"
    assert exactly(repl("SUBMIT(a)").output) == exactly({"answer": [1, 2]})
