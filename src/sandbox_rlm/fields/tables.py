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


def preview(table: Any) -> str:
    """pandas' own text hides the middle columns and every type, which are what a model needs first."""
    frame = table.to_frame() if table.ndim == 1 else table
    shown = frame.iloc[:, :_MOST_COLUMNS]
    lines = [f"{len(frame):,} rows" + ("" if table.ndim == 1 else f", {frame.shape[1]:,} columns")]
    lines.append(f"Index: {type(frame.index).__name__}, names {list(frame.index.names)!r:.200}")
    for label, column in shown.items():
        missing = int(column.isna().sum())
        lines.append(f"{label!r:.80}: {column.dtype}" + (f", {missing:,} missing" if missing else ""))
    if frame.shape[1] > _MOST_COLUMNS:
        lines.append(f"and {frame.shape[1] - _MOST_COLUMNS:,} more columns")
    text = io.StringIO()
    rows = [("(index)", *shown.columns), *shown.head(_ROWS).itertuples(name=None)]
    csv.writer(text, lineterminator="\n").writerows([_shortened(str(cell)) for cell in row] for row in rows)
    return "\n".join([*lines, "First rows:", text.getvalue().removesuffix("\n")])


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
            return f"`{name}` must be a string, not a table. Convert it, as with .to_csv() or .to_string()."
        if any(table.ndim == 2 for table in tables) and _is_only_lists(annotation):
            return f'`{name}` must be a list, not a DataFrame. Convert it, as with .to_dict("records").'
    return None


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
