"""Looks through a mount that the host cannot see. The host asks before model code runs, and judges the answer."""

import os
import re
import stat


def look_through(top: str, names: str, key: bytes, suffixes: list[str], largest: int) -> list[tuple[str, str]]:
    """What is unreadable or special, has a path that matches `names`, or is a small file that holds a `key`."""
    is_suspect, has_key = re.compile(names).match, re.compile(key).search
    found, pending = [], [""]
    while pending:
        name = pending.pop()
        path = f"{top}/{name}".removesuffix("/")
        if is_suspect(name.lower()):
            found.append((name, "name"))
        try:
            status = os.lstat(path)
            if stat.S_ISDIR(status.st_mode):
                pending += [f"{name}/{child}".removeprefix("/") for child in sorted(os.listdir(path), reverse=True)]
            elif stat.S_ISREG(status.st_mode):
                with open(path, "rb") as file:
                    is_candidate = status.st_size <= largest and os.path.splitext(name)[1].lower() in suffixes
                    if name and is_candidate and has_key(file.read()):
                        found.append((name, "key"))
            elif not stat.S_ISLNK(status.st_mode):
                found.append((name, "special"))
        except FileNotFoundError:
            pass  # it went while we looked
        except OSError:
            if name != "lost+found":  # most new volumes have this, for root alone
                found.append((name, "unreadable"))
    return found
