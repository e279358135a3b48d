"""Makes small wheels, so that tests of packages need no index."""

import io
import re
import tarfile
import zipfile


def make_wheel(directory, name, version="1.0", files=None, requires=(), scripts="", tag="py3-none-any"):
    about = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {text}\n" for text in requires)
    needs += "".join(f"Provides-Extra: {extra}\n" for extra in re.findall(r"extra == '(\w+)'", needs))
    members = {
        f"{name}.py": f"version = {version!r}\n",
        **(files or {}),
        f"{about}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{about}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{about}/entry_points.txt": f"[console_scripts]\n{scripts}\n",
    }
    members[f"{about}/RECORD"] = "".join(f"{member},,\n" for member in [*members, f"{about}/RECORD"])
    path = directory / f"{name}-{version}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for member, text in members.items():
            wheel.writestr(zipfile.ZipInfo(member), text)
    return path


def make_source_archive(directory, name, setup):
    """A release that has no wheel. `setup` is its setup.py."""
    with tarfile.open(directory / f"{name}-1.0.tar.gz", "w:gz") as archive:
        (member := tarfile.TarInfo(f"{name}-1.0/setup.py")).size = len(setup)
        archive.addfile(member, io.BytesIO(setup.encode()))
