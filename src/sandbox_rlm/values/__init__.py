"""How values cross between the host and the guest. A value arrives exactly, or is refused with the reason.

Each module imports only those below it. All but host.py run on both sides, with only the standard library.

    host.py          the host's additions to the rules, which need pydantic
    errors.py        exceptions
    foreign.py       our rules inside DSPy's encoding, which takes over after `import dspy`
    fingerprint.py   whether an input has changed
    batches.py       inputs and tool results, which may be large, as a stream
    tables.py        tables and arrays, taken apart into columns
    arrow.py         one Arrow column
    codec.py         a value as JSON: start here
    plain.py         models, enums and subclasses, reduced to what codec.py writes
    named_tuples.py, libraries.py, refusal.py

A value can hold a table, and a table's cell can hold a value. So tables.py imports the codec, and this file gives the
codec its way back. tables.py is loaded with the first table, since most guests never meet one.
"""

import functools
from typing import Any

from . import codec, plain

_TABLE_KINDS = ("DataFrame", "Series", "Index", "ExtensionArray", "column", "ndarray", "scalar", "pyarrow", "polars")


def _write_table(table: Any) -> plain.Tagged:
    from . import tables

    return tables.write(table)


def _read_table(kind: str, form: Any) -> Any:
    from . import tables

    return tables.read(kind, form)


plain.write_table = _write_table
codec.READERS.update({kind: functools.partial(_read_table, kind) for kind in _TABLE_KINDS})
