"""Programs that run in a container with `python3 -c`. Any Python 3 can start them, so that an old one can say so."""

import functools
from importlib import resources

# Without these flags, a file or a variable that the guest left could run before the script.
PYTHON = ("python3", "-I", "-S", "-c")


@functools.cache
def source(name: str, package: str = __name__) -> str:
    return resources.files(package).joinpath(f"{name}.py").read_text(encoding="utf-8")
