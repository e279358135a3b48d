"""`File` and `Directory`: a path on the host, of which the guest has a copy.

Whatever writes one as text may be writing a prompt, so no text of theirs has the host's path. Whatever reads one from
text may be reading a model's answer, so text always means a path in the sandbox.
"""

import itertools
import os
from collections.abc import Callable, Iterable
from pathlib import Path, PurePath
from typing import Any, ClassVar, Self

from pydantic_core import SchemaSerializer, core_schema

from ..session.field_files import FieldFiles
from ..transfer.sources import HostPath, select
from ..values.plain import Tagged
from ..values.refusal import Unsendable
from . import pictures

_MOST_NAMES = 20

# What a model wrote, if DSPy has since made the given value of it. rlm/fields.py knows how to find out.
text_before_repair: Callable[[object], str | None] = lambda value: None  # noqa: E731


class _Dumped(str):
    """What `model_dump` gives. DSPy hands that to `json.dump`, so it is text, but it still stands for the file."""

    source: "_Field"

    @classmethod
    def of(cls, source: "_Field") -> Self:
        dumped = cls(source)
        dumped.source = source
        return dumped

    def _for_sandbox(self) -> Tagged:
        return self.source._for_sandbox()


_AS_PREVIEW = core_schema.plain_serializer_function_ser_schema(_Dumped.of)


class _Field(HostPath):
    _is_folder: ClassVar[bool]
    # For one that is in a plain dict or list, such as a history.
    __pydantic_serializer__ = SchemaSerializer(core_schema.any_schema(serialization=_AS_PREVIEW))

    def toDict(self) -> str:
        """DSPy calls this to save an example."""
        return str(self)

    def _for_sandbox(self) -> Tagged:
        try:
            return Tagged("path", FieldFiles.current().send(self))
        except ValueError as error:
            raise Unsendable(self, str(error)) from None

    @classmethod
    def _validate(cls, value: object) -> Self:
        value = value.source if isinstance(value, _Dumped) else value
        if isinstance(value, cls):
            return value
        if not isinstance(value, (str, PurePath)):
            value = text_before_repair(value)
        if not value:
            raise ValueError(f"give the path of a {cls.__name__.lower()} in the sandbox")
        fetched = object.__new__(cls)
        HostPath.__init__(fetched, FieldFiles.current().fetch(str(value), is_folder=cls._is_folder))
        return fetched

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(cls._validate, serialization=_AS_PREVIEW)

    @classmethod
    def __get_pydantic_json_schema__(cls, *_: Any) -> dict[str, Any]:
        return {"type": "string", "description": f"The path of an existing {cls.__name__.lower()} in the sandbox"}


class File(_Field):
    """A file on the host. Code in the sandbox gets a `pathlib.Path` to its own copy, or into a mount that holds it."""

    _is_folder = False

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(_existing(path))
        if not self.path.is_file():
            advice = " Use Directory for it." if self.path.is_dir() else ""
            raise ValueError(f"{self.path.name!r} is not a regular file.{advice}")

    def __repr__(self) -> str:
        try:
            size = f"{self.path.stat().st_size:,} bytes"
        except OSError:
            size = "missing"
        return f"<File {self.path.name!r}, {size}>"

    def __str__(self) -> str:
        return f"{self!r}, a pathlib.Path in the sandbox"

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """In a notebook, a picture is shown as itself."""
        return pictures.for_notebook(self.path)


class Directory(_Field):
    """A directory on the host. Code in the sandbox gets a `pathlib.Path` to its own copy, or into a mount that has it.

    Credentials and virtual environments stay behind. Of a git repository, the copy has what a clone would have, and
    the uncommitted work. `exclude` has patterns of more to leave behind, such as "*.log" or "data/raw", and `include`
    of what to send although it would stay. With `follow_links`, what a link points to outside the directory is sent.
    """

    _is_folder = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        exclude: Iterable[str] = (),
        follow_links: bool = False,
        include: Iterable[str] = (),
    ) -> None:
        if not isinstance(follow_links, bool):
            raise TypeError(f"follow_links must be True or False, not {follow_links!r}.")
        super().__init__(_existing(path), _patterns("exclude", exclude), follow_links, _patterns("include", include))
        if not self.path.is_dir():
            raise ValueError(f"{self.path.name!r} is not a directory. Use File for it.")

    def __repr__(self) -> str:
        return f"<Directory {self.path.name!r}>"

    def __str__(self) -> str:
        try:
            sent = (item for item in select(self, self.path.name, only_top=True) if item.name and item.is_sent)
            first = list(itertools.islice(sent, _MOST_NAMES))
            unseen = sum(name > first[-1].name for name in os.listdir(self.path)) if next(sent, None) else 0
        except (OSError, ValueError):  # sending it will say why
            return f"{self!r}, which cannot be sent"
        shown = [f"{item.name}/" if item.clone or item.path.is_dir() else item.name for item in first]
        rest = f" and up to {unseen:,} more" if unseen else ""
        return f"{self!r}, a pathlib.Path in the sandbox, with {shown}{rest}"


def _patterns(name: str, given: Iterable[str]) -> tuple[str, ...]:
    patterns = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f'{name} must be a list of patterns, such as ["*.log", "data/raw"].')
    return patterns


def _existing(path: str | os.PathLike[str]) -> Path:
    """Absolute, so that a later change of directory does not matter."""
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"A path must be a string or a Path, not {type(path).__name__}.")
    absolute = Path(path).expanduser().absolute()
    if not os.fspath(path) or not absolute.exists():
        raise FileNotFoundError(f"There is no file or directory at {os.fspath(path)!r:.200}.")
    return absolute.resolve() if absolute.name == ".." else absolute
