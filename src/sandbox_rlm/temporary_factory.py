"""What `factory.session()` and `factory.prepare()` have in common."""

from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

T = TypeVar("T")


class TemporaryFactory(Generic[T]):
    """An `interpreter_factory` that wraps another, and holds something until its `with` block ends."""

    _factory: Callable[[], T]

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object = None) -> Self:
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> Any:
        """A saved program gets the wrapped factory, since a sandbox or a snapshot does not outlive this process."""
        return self._factory.__reduce__()
