"""The `DataFrame` annotation, how a table looks in the prompt, and which output fields may hold one."""

import csv
import importlib.util
import io
import typing
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from pydantic_core import core_schema

from ..values import codec, foreign, plain
from . import annotations

_MOST_COLUMNS = 60
_ROWS = 5
_HOW_TO_GIVE = "A pandas DataFrame. Where no code can be run, write its rows as a JSON list of objects."
_TO_TEXT = {
    "pandas": ".to_csv() or .to_string()",
    "polars": ".write_csv(), or str(series.to_list())",
    "pyarrow": "str(table.to_pylist())",
}
_TO_ROWS = {"pandas": '.to_dict("records")', "polars": ".to_dicts()", "pyarrow": ".to_pylist()"}


class _DataFrame:
    """An annotation for a field that holds a pandas DataFrame. It needs no pandas until there is a value."""

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> core_schema.CoreSchema:
        as_rows = core_schema.plain_serializer_function_ser_schema(_rows, when_used="json")
        return core_schema.no_info_plain_validator_function(_as_frame, serialization=as_rows)

    @classmethod
    def __get_pydantic_json_schema__(cls, *_: object) -> dict[str, Any]:
        return {"description": _HOW_TO_GIVE}  # with a "type", dspy.Tool would refuse a real frame


_DataFrame.__name__ = _DataFrame.__qualname__ = "DataFrame"  # as the prompt and a pickle name it

if TYPE_CHECKING:
    from pandas import DataFrame as DataFrame
else:
    DataFrame = _DataFrame


def require_pandas() -> None:
    if not importlib.util.find_spec("pandas"):
        raise ImportError('A DataFrame field needs pandas and pyarrow. Install "sandbox-rlm[tables]".')


def _as_frame(value: Any) -> Any:
    """A model's text is only ever read as rows: never as a path, a URL or code."""
    if plain.is_a(value, "pandas", "DataFrame"):
        return value
    if plain.is_a(value, "pandas", "Series"):
        raise ValueError("It must be a DataFrame. Convert the Series with .to_frame() or .reset_index().")
    if plain.is_frame(value):
        raise ValueError("It must be a pandas DataFrame. Convert it with .to_pandas().")
    if not isinstance(value, list) or not all(isinstance(row, dict) for row in value):
        raise ValueError("It must be a pandas DataFrame, or a list of rows, each a dict.")
    require_pandas()
    import pandas

    return pandas.DataFrame(value)


def _rows(frame: Any) -> Any:
    import pandas

    table = frame if isinstance(frame.index, pandas.RangeIndex) else frame.reset_index(allow_duplicates=True)
    return [dict(zip(map(str, table.columns), map(_cell, row), strict=True)) for row in table.itertuples(index=False)]


def _cell(value: Any) -> Any:
    return value if value is None or type(value) in (str, int, float, bool) else str(value)


def type_name(table: Any) -> str:
    """As code in the guest would write it. A subclass arrives as its library's own class."""
    return next(
        f"{library}.{name}"
        for library in ("pandas", "polars", "pyarrow")
        for name in ("DataFrame", "Series", "Table", "RecordBatch")
        if plain.is_a(table, library, name)
    )


def preview(table: Any) -> str:
    """A library's own text leaves out columns or their types, which are what a model needs first."""
    frame = table if plain.is_frame(table) else table.to_frame()
    lines = [f"{len(frame):,} rows" + (f", {frame.shape[1]:,} columns" if frame is table else "")]
    if plain.is_a(frame, "pandas", "DataFrame"):
        lines.append(f"Index: {type(frame.index).__name__}, names {list(frame.index.names)!r:.200}")
    columns, rows = _first_columns_and_rows(frame)
    for label, dtype, missing in columns:
        lines.append(f"{label!r:.80}: {dtype!s:.300}" + (f", {missing:,} missing" if missing else ""))
    if frame.shape[1] > _MOST_COLUMNS:
        lines.append(f"and {frame.shape[1] - _MOST_COLUMNS:,} more columns")
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([_shortened(str(cell)) for cell in row] for row in rows)
    return "\n".join([*lines, "First rows:", text.getvalue().removesuffix("\n")])


def _first_columns_and_rows(frame: Any) -> tuple[list[tuple[Any, Any, int]], list[Any]]:
    """Each column's label, type and number of missing values. Then a row of labels, and the rows of cells."""
    if plain.is_a(frame, "pandas", "DataFrame"):
        shown = frame.iloc[:, :_MOST_COLUMNS]
        columns = [(label, column.dtype, int(column.isna().sum())) for label, column in shown.items()]
        return columns, [("(index)", *shown.columns), *shown.head(_ROWS).itertuples(name=None)]
    if plain.is_a(frame, "polars", "DataFrame"):
        arrays = frame.get_columns()[:_MOST_COLUMNS]
        columns = [(series.name, series.dtype, series.null_count()) for series in arrays]
    else:
        arrays = frame.columns[:_MOST_COLUMNS]
        columns = [(name, each.type, each.null_count) for name, each in zip(frame.schema.names, arrays, strict=False)]
    return columns, [[label for label, _, _ in columns], *zip(*map(_first_cells, arrays), strict=True)]


def _first_cells(array: Any) -> list[Any]:
    first = array[:_ROWS]
    try:
        return list(first.to_pylist() if plain.is_arrow_array(first) else first.to_list())
    except (ValueError, OverflowError):  # Python has no value for some, such as a date after the year 9999
        return ["..."] * len(first)


def _shortened(text: str) -> str:
    return text if len(text) <= 40 else f"{text[:37]}..."


def is_named_in(annotation: Any) -> bool:
    """Whether a field of this type is meant to hold a table."""
    return any(
        part is _DataFrame or getattr(part, "__module__", "").partition(".")[0] == "pandas"
        for part in annotations.parts(annotation)
    )


def is_in(value: Any) -> bool:
    return any(True for _ in _tables_in(value))


def check_submitted(answer: Mapping[str, Any], annotations: Mapping[str, Any]) -> str | None:
    """DSPy would turn a table into its shortened text for a `str` field, and into its column names for a list."""
    for name, value in answer.items():
        annotation = annotations.get(name)
        tables = list(_tables_in(value))
        if tables and annotation is str:
            return f"`{name}` must be a string, not a table. Convert it, as with {_advice(tables[0], _TO_TEXT)}."
        if any(map(plain.is_frame, tables)) and _is_only_lists(annotation):
            frame = next(filter(plain.is_frame, tables))
            return f"`{name}` must be a list, not a table. Convert it, as with {_advice(frame, _TO_ROWS)}."
    return None


def _advice(table: Any, by_library: dict[str, str]) -> str:
    return by_library[type_name(table).partition(".")[0]]


def _is_only_lists(annotation: Any) -> bool:
    """Whether it has a collection, which pydantic would fill from any iterable, and no place for a table as it is."""

    def is_list(node: Any) -> bool:
        kind = typing.get_origin(node) or node
        return isinstance(kind, type) and issubclass(kind, Collection) and not issubclass(kind, (str, bytes, Mapping))

    return not is_named_in(annotation) and any(map(is_list, annotations.parts(annotation)))


def _tables_in(value: Any) -> Iterator[Any]:
    pending = [value]
    while pending:
        node = pending.pop()
        if isinstance(node, (list, tuple)):
            pending += node
        elif type(node) is dict:  # after `import dspy`, a table is still in DSPy's wrapping
            pending += [codec.loads(node["json"])] if foreign.is_ours(node) else node.values()
        elif type(node) not in codec.CARRIED and plain.is_table(node):
            yield node
