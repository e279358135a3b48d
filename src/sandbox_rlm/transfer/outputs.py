"""Copies the guest's `outputs/` to the host. Only regular files are ever made, and only in this session's directory."""

import os
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from ..connection import Connection
from ..log import logger
from ..protocol.limits import MAX_OUTPUT_BYTES, MAX_OUTPUT_FILES, MiB
from ..protocol.lines import ProtocolError
from .files import Span, read_spans
from .uploads import PIECE

_MAX_FOLDER_DEPTH = 16
_FILES_PER_REQUEST = 500


class Outputs:
    def __init__(self, output_dir: str | os.PathLike[str], session_id: str) -> None:
        parent = Path(output_dir).expanduser().absolute()
        existing = next(folder for folder in (parent, *parent.parents) if folder.exists())
        if not (existing.is_dir() and os.access(existing, os.W_OK)):
            raise ValueError(f"output_dir: {existing} is not a directory that can be written to. Choose another.")
        self._directory = parent / f"{time.strftime('%Y%m%d-%H%M%S')}-{session_id}"
        self._unsaved: dict[str, list[int]] = {}
        self._saved: dict[str, list[int]] = {}  # size and version; what the guest later deletes stays

    def fetch(self, listing: dict[str, list[int]] | None, connection: Connection) -> str | None:
        """Save what is new. Whatever could not be saved is reported after every step until the model deals with it."""
        if listing is not None:
            if len(listing) > MAX_OUTPUT_FILES + 1 or any(len(each) != 2 or each[0] < 0 for each in listing.values()):
                raise ProtocolError("a malformed listing of outputs/")
            self._unsaved = {name: about for name, about in listing.items() if self._saved.get(name) != about}
        if not self._unsaved:
            return None
        problems: dict[str, str] = {}
        until = connection.deadline()
        for batch in _batches({name: self._unsaved[name][0] for name in self._admit(problems)}):
            try:
                self._save(batch, connection, until)
            except OSError:
                for name in batch:  # find the one at fault
                    try:
                        self._save({name: batch[name]}, connection, until)
                    except OSError as error:
                        problems[name] = error.strerror or str(error)
        if not problems:
            return None
        name, why = next(iter(problems.items()))
        others = f" and {len(problems) - 1} more" if len(problems) > 1 else ""
        report = f"Could not save {f'outputs/{name}'!r:.200}{others} for the user: {why}. Remove, rename or shrink it."
        logger.warning("%s", report)
        return report

    def _admit(self, problems: dict[str, str]) -> Iterator[str]:
        sizes = {name: size for name, (size, _) in self._saved.items()}
        total = sum(sizes.values())
        for name, (size, _) in sorted(self._unsaved.items(), key=lambda item: item[1]):
            growth = size - sizes.get(name, 0)
            if not _is_safe(name):
                problems[name] = f"its name is not allowed, or it is more than {_MAX_FOLDER_DEPTH} folders deep"
            elif total + growth > MAX_OUTPUT_BYTES or (name not in sizes and len(sizes) >= MAX_OUTPUT_FILES):
                problems[name] = f"the limit is {MAX_OUTPUT_BYTES // MiB} MiB and {MAX_OUTPUT_FILES:,} files in all"
            else:
                sizes[name], total = size, total + growth
                yield name

    def _save(self, batch: dict[str, int], connection: Connection, until: float) -> None:
        """A batch is many small files or one large one. A file takes its name only when it is whole."""
        if not self._directory.exists():
            self._directory.mkdir(parents=True)
            logger.info("Saving the sandbox's outputs in %s", self._directory)
        spans: list[Span] = [(f"outputs/{name}", 0, min(size, PIECE)) for name, size in batch.items()]
        for (name, size), first in zip(batch.items(), read_spans(spans, connection, until), strict=True):
            partial = self._directory / f".partial-{uuid.uuid4().hex}"
            try:
                with partial.open("wb") as file:
                    file.write(first)
                    for offset in range(PIECE, size, PIECE):
                        span = f"outputs/{name}", offset, min(size - offset, PIECE)
                        file.write(read_spans([span], connection, until)[0])
                partial.replace(self._make_way_for(name))
            finally:
                partial.unlink(missing_ok=True)
            if name in self._unsaved:
                self._saved[name] = self._unsaved.pop(name)

    def _make_way_for(self, name: str) -> Path:
        """The guest may have put a folder where it had a file, or the reverse."""
        target = self._directory / name
        for folder in Path(name).parents:
            if (self._directory / folder).is_file():
                (self._directory / folder).unlink()
        if target.is_dir():
            shutil.rmtree(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        return target


def _is_safe(name: str) -> bool:
    parts = name.split("/")
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        return False
    if os.name == "nt" and ("\\" in name or ":" in name or PureWindowsPath(name).is_reserved()):
        return False
    return len(parts) <= _MAX_FOLDER_DEPTH + 1 and "\0" not in name and not {"", ".", ".."} & set(parts)


def _batches(sizes: dict[str, int]) -> Iterator[dict[str, int]]:
    batch: dict[str, int] = {}
    for name, size in sizes.items():
        if batch and (sum(batch.values()) + size > PIECE or len(batch) == _FILES_PER_REQUEST):
            yield batch
            batch = {}
        batch[name] = size
    if batch:
        yield batch
