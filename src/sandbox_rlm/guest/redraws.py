"""Progress bars draw a line again and again, after a carriage return. Only what a terminal would show is kept."""

import re

from ..protocol.limits import KiB

_REDRAW = re.compile(rb"\r[^\r\n]")
_LONGEST_DRAWING = 4 * KiB  # a line with a longer one is data, and is left as it is


class Redraws:
    def __init__(self) -> None:
        self._open_line = b""
        self._is_in_data = False

    def __bool__(self) -> bool:
        return bool(self._open_line)

    def write(self, data: bytes) -> bytes:
        """Gives the text that nothing can draw over any more."""
        passed = b""
        if self._is_in_data:
            passed, newline, data = data.partition(b"\n")
            passed, self._is_in_data = passed + newline, not newline
        ended, newline, line = (self._open_line + data).rpartition(b"\n")
        if _REDRAW.search(ended):
            ended = b"\n".join(map(_as_shown, ended.split(b"\n")))
        # The last drawing may be only half there, so it stays apart.
        last_return = max(line.rstrip(b"\r").rfind(b"\r"), 0)
        earlier, last = _as_shown(line[:last_return]).rstrip(b"\r"), line[last_return:]
        if max(len(earlier), len(last)) > _LONGEST_DRAWING:
            self._open_line, self._is_in_data = b"", True
            return passed + ended + newline + line
        self._open_line = earlier + last
        return passed + ended + newline

    def take_open_line(self) -> bytes:
        line, self._open_line, self._is_in_data = self._open_line, b"", False
        return _as_shown(line)


def _as_shown(line: bytes) -> bytes:
    """Carriage returns at the end draw nothing, so they stay: they may be half of a CRLF."""
    drawings = line.rstrip(b"\r")
    if max(map(len, drawings.split(b"\r"))) > _LONGEST_DRAWING:
        return line
    shown = ""
    for drawing in drawings.decode(errors="surrogateescape").split("\r"):
        # With an escape code, columns cannot be counted, and the code most likely clears the line.
        is_whole = "\x1b" in drawing or (drawing and "\x1b" in shown)
        shown = drawing if is_whole else drawing + shown[len(drawing) :]
    return shown.encode(errors="surrogateescape") + line[len(drawings) :]
