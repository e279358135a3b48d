"""Why a value cannot cross, and where in it the trouble is."""

from typing import Any

from ..protocol.limits import MAX_DEPTH, MiB


class Unsendable(TypeError):
    """Raised at the part that cannot cross. Each container around it then adds its key to the path, with `inside`."""

    def __init__(self, culprit: object, reason: str) -> None:
        super().__init__(reason)
        self.name = "the value"
        self.reason = reason
        self._path: list[str] = []
        self._trail = [culprit]

    def inside(self, container: object, plain: Any) -> None:
        """Note that the trouble is in `container`, whose contents are `plain`."""
        inner = self._trail[-1]
        if not isinstance(plain, (dict, list, tuple, set, frozenset)):
            self._path.clear()  # the parts of a tagged form mean nothing to a user
        if isinstance(plain, dict):
            step = next((f"[{key!r:.60}]" for key, item in plain.items() if item is inner), "[<a key>]")
        elif isinstance(plain, (list, tuple)):
            step = next((f"[{index}]" for index, item in enumerate(plain) if item is inner), "")
        else:
            step = "[<an item>]" if isinstance(plain, (set, frozenset)) else ""
        if container is not inner:
            self._path.append(step)
        self._trail.append(container)

    @property
    def is_past_a_limit(self) -> bool:
        """Whether the value is of a kind that crosses, and only too large or too deep."""
        return False

    def __str__(self) -> str:
        path = self._path[::-1]
        where = "".join(path if len(path) <= 12 else [*path[:6], "..."])
        return f"{self.name}{where} cannot cross the sandbox boundary: {self.reason}"


class TooDeep(Unsendable):
    def __init__(self, culprit: object) -> None:
        super().__init__(culprit, f"it is nested more than {MAX_DEPTH} levels deep, or contains itself. Flatten it.")

    @property
    def is_past_a_limit(self) -> bool:
        contains_itself = len(set(map(id, self._trail[1:]))) < len(self._trail) - 1
        return not contains_itself


class TooLarge(Unsendable):
    def __init__(self, limit: int, name: str = "the value") -> None:
        super().__init__(None, f"it is too large (the limit is {limit // MiB} MiB in all). Use less of it, or a file.")
        self.name = name

    def inside(self, container: object, plain: Any) -> None:
        """The whole value is too large, so the message has no path."""

    @property
    def is_past_a_limit(self) -> bool:
        return True
