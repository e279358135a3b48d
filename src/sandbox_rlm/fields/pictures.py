"""Which files a notebook may show as pictures.

A guest may have written the file, so its contents decide, not its name. SVG and HTML are left out: they hold script.
"""

import base64
from pathlib import Path

from ..protocol.limits import MiB

_LARGEST = 32 * MiB
_OPENINGS = {b"\x89PNG\r\n\x1a\n": "image/png", b"\xff\xd8\xff": "image/jpeg", b"GIF8": "image/gif"}


def media_type(data: bytes) -> str | None:
    return next((kind for opening, kind in _OPENINGS.items() if data.startswith(opening)), None)


def as_bundle(data: bytes) -> dict[str, str]:
    """For IPython's `_repr_mimebundle_`. It is empty unless `data` is a picture."""
    kind = media_type(data)
    return {kind: base64.b64encode(data).decode()} if kind else {}


def for_notebook(path: Path) -> dict[str, str]:
    """As `as_bundle`. Any other file is not read beyond its first bytes."""
    try:
        with path.open("rb") as file:
            is_shown = media_type(file.peek()) and path.stat().st_size <= _LARGEST
            return as_bundle(file.read()) if is_shown else {}
    except OSError:
        return {}
