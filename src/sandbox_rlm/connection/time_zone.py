"""The host's time zone, in a form that any guest can take on."""

import base64
import contextlib
import functools
import os
import sys
import zlib
import zoneinfo
from importlib import resources
from pathlib import Path

_SYSTEM_ZONE = "/etc/localtime"


def host_zone() -> tuple[str, str]:
    """What to set `TZ` to, and the zone's file for a guest that lacks it, compressed and in base64.

    A setting that is a rule, such as "EST5EDT,M3.2.0,M11.1.0", has no file.
    """
    if sys.platform == "win32":
        import tzlocal

        return _zone(tzlocal.get_localzone_name())
    return _zone(os.environ.get("TZ", _SYSTEM_ZONE).removeprefix(":") or "UTC")


@functools.cache
def _zone(setting: str) -> tuple[str, str]:
    is_path = setting.startswith("/")
    name = (os.path.realpath(setting).partition("/zoneinfo/")[2] or "localtime") if is_path else setting
    if rules := _rules(setting):
        return name, base64.b64encode(zlib.compress(rules)).decode()
    return "UTC" if is_path else setting, ""


def _rules(setting: str) -> bytes:
    for folder in zoneinfo.TZPATH:
        with contextlib.suppress(OSError):
            return Path(folder, setting).read_bytes()
    with contextlib.suppress(OSError, ImportError):
        return resources.files("tzdata").joinpath(f"zoneinfo/{setting}").read_bytes()
    return b""
