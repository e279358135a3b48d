"""What a guest finds on its PATH."""

import functools
import subprocess
import tempfile
from pathlib import Path


def search_path(scratch, python):
    """The system's ordinary tools and, unless `python` is None, that interpreter with no packages."""
    return f"{bare_python(scratch, python)}:{tools(scratch)}" if python else str(tools(scratch))


@functools.cache
def bare_python(scratch, python):
    directory = Path(tempfile.mkdtemp(prefix="python-", dir=scratch))
    subprocess.run([python, "-I", "-m", "venv", "--without-pip", directory], check=True, stdout=subprocess.DEVNULL)
    return directory / "bin"


@functools.cache
def tools(scratch):
    """Links, because the system's own directories would bring its Python along."""
    directory = scratch / "tools"
    directory.mkdir()
    programs = {path.name: path for folder in ("/bin", "/usr/bin") for path in Path(folder).iterdir()}
    for name, path in programs.items():
        if not name.startswith(("python", "pip")):
            (directory / name).symlink_to(path)
    return directory
