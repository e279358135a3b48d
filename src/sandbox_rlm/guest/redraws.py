"""Progress bars draw a line again and again, after a carriage return. Only what a terminal would show is kept."""

import re

from ..protocol.limits import KiB

_REDRAW = re.compile(rb"\r[^\r\n]")
_LONGEST_LINE = 16 * KiB  # more is no progress bar, and is not held back


class Redraws:
    def __init__(self) -> None:
        self._open_line = b""

    def __bool__(self) -> bool:
        return bool(self._open_line)

    def write(self, data: bytes) -> bytes:
        """Gives the text that nothing can draw over any more."""
        ended, newline, line = (self._open_line + data).rpartition(b"\n")
        if _REDRAW.search(ended):
            ended = b"\n".join(map(_as_shown, ended.split(b"\n")))
        # The last drawing may be only half there, so it stays apart.
        last_return = max(line.rstrip(b"\r").rfind(b"\r"), 0)
        self._open_line = _as_shown(line[:last_return]).rstrip(b"\r") + line[last_return:]
        return ended + newline + (self.take_open_line() if len(self._open_line) > _LONGEST_LINE else b"")

    def take_open_line(self) -> bytes:
        line, self._open_line = self._open_line, b""
        return _as_shown(line)


def _as_shown(line: bytes) -> bytes:
    """Carriage returns at the end draw nothing, so they stay: they may be half of a CRLF."""
    drawings = line.rstrip(b"\r")
    shown = ""
    for drawing in drawings.decode(errors="surrogateescape").split("\r"):
        # With an escape code, columns cannot be counted, and the code most likely clears the line.
        is_whole = "\x1b" in drawing or (drawing and "\x1b" in shown)
        shown = drawing if is_whole else drawing + shown[len(drawing) :]
    return shown.encode(errors="surrogateescape") + line[len(drawings) :]
