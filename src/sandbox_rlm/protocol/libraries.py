"""numpy, pandas and pyarrow, which neither side imports until a value needs them."""

import importlib
from collections.abc import Callable
from typing import Any

# The guest adds a function that gets modules from the host.
providers: list[Callable[..., None]] = []


def load(name: str) -> Any:
    for provide in providers:
        # pandas looks for pyarrow only once, as it is imported.
        provide(*{"numpy": ["numpy"]}.get(name, ["pyarrow", "pandas"]))
    return importlib.import_module(name)
