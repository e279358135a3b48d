"""Looks at `outputs/` after each step. While it is empty, that takes a few system calls."""

import contextlib
import os
import time
import zlib

from ..protocol.listing import FILE, FOLDER
from ..protocol.messages import NO_BODY
from .tree import Provided, scan


class Outputs:
    def __init__(self, root: str, private_directory: str = "") -> None:
        self._root, self._top = root, os.path.join(root, "outputs")
        self._provided = Provided(private_directory)
        self._reported_strays: set[str] = set()

    def fingerprint(self, are_kept: bool) -> int | None:
        """None if there is nothing to list. It differs from the last one whenever the host should look again."""
        try:
            return self._fingerprint(are_kept)
        except Exception:  # out of memory or of descriptors: the host will ask, and report the error
            return time.time_ns()

    def _fingerprint(self, are_kept: bool) -> int | None:
        tree = scan(self._top)
        if "" in tree and tree[""].kind == FOLDER:
            del tree[""]
        if tree and not are_kept:
            provided = self._provided.states()
            tree = {
                name: found
                for name, found in tree.items()
                if found.kind == FILE and provided.get(f"outputs/{name}") != (found.size, found.modified)
            }
        if not tree:
            return None
        from . import writers

        if are_kept and writers.open_for_writing({found.inode for found in tree.values()}):
            return time.time_ns()  # there may be something to flush
        text = ascii(tree).encode()
        return zlib.crc32(text) << 31 ^ zlib.adler32(text)

    def with_note_on_strays(self, outcome: str, text: str, body: bytes) -> tuple[str, str, bytes]:
        """The text of a step that gives a value is not shown, so such a step fails."""
        has_value = outcome in ("submitted", "value")
        if not (note := self._note_on_strays(is_last_chance=outcome == "submitted")):
            return outcome, text, body
        if has_value:
            return "raised", note + "Then call SUBMIT again.\n" * (outcome == "submitted"), NO_BODY
        return outcome, text + note, body

    def _note_on_strays(self, is_last_chance: bool) -> str:
        """Says, once for each, that code has written to some other folder named outputs."""
        parents = []
        with contextlib.suppress(OSError):
            if (current := os.getcwd()) != self._root:
                parents.append(current)
            if is_last_chance:  # the code may have changed back, or given a subprocess another directory
                parents += [os.path.join(self._root, name) for name in os.listdir(self._root)]
        for parent in parents:
            folder = os.path.join(parent, "outputs")
            if folder not in self._reported_strays and (name := self._stray_in(folder)):
                self._reported_strays.add(folder)
                return (
                    f"[Sandbox] {folder}/{name} will not reach the user: only {self._top}/ does, wherever the "
                    "current directory is. If it is for the user, move it there.\n"
                )
        return ""

    def _stray_in(self, folder: str) -> str | None:
        if not (tree := scan(folder)):
            return None
        kept = {found.inode for found in scan(self._top).values()}
        provided = set(self._provided.states().values())  # under any name, since code may have copied a whole input
        for name, found in tree.items():
            if found.kind == FILE and (found.size, found.modified) not in provided and found.inode not in kept:
                return name
        return None
