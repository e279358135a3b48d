"""numpy, pandas, pyarrow and polars, which neither side imports until a value needs them.

Theory of operation. The host has a library or lacks it, and each step tells the guest which it lacks. The guest can be
sent any. It asks at the moment that a codec loads one, as it does for a step's own `import`, so reading or writing the
first table may wait for the host. The host could not send them ahead: it does not see what DSPy's encoder carries, and
cannot know that a step will return a table.
"""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Collection
from typing import Any

# The guest adds a function that gets modules from the host.
providers: list[Callable[..., None]] = []


def load(name: str) -> Any:
    """Import a library. The `ImportError` names the first cause, such as a missing system library."""
    for provide in providers:
        # These look for each other only once, as they are imported, so all must be there before the first is.
        provide(*(["numpy"] if name == "numpy" else ["pyarrow", "pandas", name]))
    if name == "pandas":
        load("numpy")  # pandas 2 would drop the cause of numpy's failure
    try:
        return importlib.import_module(name)
    except ImportError as error:
        cause: BaseException = error
        while isinstance(earlier := cause.__cause__ or cause.__context__, ImportError):
            cause = earlier
        raise ImportError(f"{name} could not be imported: {cause}") from None


@functools.cache
def not_installed() -> list[str]:
    return [
        name for name in ("numpy", "pandas", "pyarrow") if not (sys.modules.get(name) or importlib.util.find_spec(name))
    ]


class Receiver:
    """What the side that reads our values lacks. The guest can be sent any library, so only the host lacks any."""

    def __init__(self) -> None:
        self.begin_step(())

    def begin_step(self, lacks: Collection[str]) -> None:
        self._lacks, self._has_told = lacks, False

    def takes_arrays_of(self, *libraries: str) -> bool:
        """Whether the receiver has these libraries. If not, the step's output says so, once."""
        lacking = [name for name in libraries if name in self._lacks]
        if lacking and not self._has_told:
            self._has_told = True
            print(f"The host has no {lacking[0]}, so this array or index reaches it as a list.", file=sys.stderr)
        return not lacking


receiver = Receiver()
