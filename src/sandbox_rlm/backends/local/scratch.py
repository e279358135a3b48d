"""A sandbox's directory, handled from outside it, where nothing the guest left there can be trusted.

The guest writes under `<root>/guest`, and with namespaces in the directories that it sees as /tmp and /var/tmp. The
plan and the decoys lie beside those, out of its reach. The layers that the cache has lent it are in another directory,
which it can only read.

Each mount is a link under `<root>/mounts`, so measuring or deleting the directory never enters one. In a guest's own
root, the mount itself is bound at that path.
"""

import os
import stat
import sys

TEMPORARY = ("/tmp", "/var/tmp")
# What a guest with its own root calls `<root>`. Its paths are then the same in every sandbox, as DSPy's cache needs.
FIXED_ROOT = "/sandbox-rlm"
SHARED_MEMORY = "/dev/shm"
# Without a name, `git commit` fails.
_GIT_SETTINGS = b"[user]\nname = sandbox\nemail = sandbox@localhost\n"


def guest_directory(root: str) -> str:
    return f"{root}/guest"


def mount_point(root: str) -> str:
    """Where the guest's own root directory is put together."""
    return f"{root}/new-root"


def link_mount(root: str, number: int, source: str) -> str:
    """Gives the path at which the guest finds `source`. It keeps its name, since programs go by a file's suffix."""
    os.makedirs(directory := f"{root}/mounts/{number}")
    os.symlink(source, path := f"{directory}/{os.path.basename(source)}")
    return path


def private_directory(root: str, seen_as: str) -> str:
    return f"{root}/private{seen_as.replace('/', '-')}"


def lay_out(root: str) -> None:
    for name in ("", "work", "home", "tmp"):
        os.mkdir(f"{guest_directory(root)}/{name}", 0o700)
    for directory in (mount_point(root), *(private_directory(root, path) for path in (*TEMPORARY, SHARED_MEMORY))):
        os.mkdir(directory, 0o700)
    with open(f"{guest_directory(root)}/home/.gitconfig", "xb") as file:
        file.write(_GIT_SETTINGS)


def write_file(root: str, path: str, data: bytes) -> None:
    """Write a new file inside the guest's directory, following no link and opening nothing the guest made."""
    folder, _, name = _below_guest_directory(root, path).rpartition("/")
    directory = _open_folder(root, folder, make=True)
    try:
        try:  # noqa: SIM105
            os.unlink(name, dir_fd=directory)
        except FileNotFoundError:
            pass
        with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=directory), "wb") as file:
            file.write(data)
    finally:
        os.close(directory)


def read_spans(root: str, spans: list[tuple[str, int, int]]) -> list[bytes]:
    """Read from regular files in the guest's directory, following no link. A span is a path, an offset and a length."""
    parts, open_folder, directory = [], "", _open_folder(root, "")
    try:
        for path, offset, length in spans:
            absolute = os.path.join(guest_directory(root), "work", path)
            folder, _, name = _below_guest_directory(root, absolute).rpartition("/")
            if folder != open_folder:
                open_folder, directory, last = folder, _open_folder(root, folder), directory
                os.close(last)
            file = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory)
            try:
                if not stat.S_ISREG((status := os.fstat(file)).st_mode):
                    raise PermissionError("it is not a regular file")
                parts.append(os.pread(file, max(min(length, status.st_size - offset), 0), offset))
            finally:
                os.close(file)
    finally:
        os.close(directory)
    return parts


def _below_guest_directory(root: str, path: str) -> str:
    """`path` is absolute, as the host or the guest knows it."""
    top = f"{guest_directory(root)}/"
    if path.startswith(f"{FIXED_ROOT}/"):
        path = root + path.removeprefix(FIXED_ROOT)
    if not path.startswith(top) or ".." in path.removeprefix(top).split("/"):
        raise PermissionError("it is outside the sandbox")
    return path.removeprefix(top)


def _open_folder(root: str, folder: str, make: bool = False) -> int:
    """One level at a time from the guest's directory, so that no link is followed."""
    directory = _open_directory(guest_directory(root))
    for name in filter(None, folder.split("/")):
        above = directory
        try:
            if make:
                try:  # noqa: SIM105
                    os.mkdir(name, 0o700, dir_fd=above)
                except FileExistsError:
                    pass
            directory = _open_directory(name, above)
        finally:
            os.close(above)
    return directory


def return_layers(directory: str) -> None:
    """Move each layer to the cache's entry of the same name, as a spare copy for another sandbox. Delete the rest."""
    shared, sandbox = os.path.split(directory)
    for name in os.listdir(directory):
        try:  # noqa: SIM105
            os.rename(f"{directory}/{name}", f"{os.path.dirname(shared)}/{name}/spare-{sandbox}")
        except OSError:
            pass  # The entry has been evicted, or the cache is read-only and this directory is not in it.
    remove(directory)


def remove(root: str) -> None:
    """Delete the tree whatever its modes and depth: subdirectories are moved up to the root instead of entered."""
    top = _open_directory(root)
    try:
        pending = _empty(root, top, top)
        while pending:
            name = pending.pop()
            directory = _open_directory(name, top)
            try:
                pending += _empty(f"{root}/{name}", directory, top)
            finally:
                os.close(directory)
            os.rmdir(name, dir_fd=top)
    finally:
        os.close(top)
    os.rmdir(root)


def _empty(path: str, directory: int, top: int) -> list[str]:
    """Delete a directory's files, move its subdirectories to `top`, and return their new names."""
    moved = []
    for entry in list(os.scandir(directory)):
        if sys.platform == "darwin" and entry.stat(follow_symlinks=False).st_flags:
            os.lchflags(f"{path}/{entry.name}", 0)  # A file's owner can mark it as one that cannot be deleted.
        if not entry.is_dir(follow_symlinks=False):
            os.unlink(entry.name, dir_fd=directory)
            continue
        try:
            os.rmdir(entry.name, dir_fd=directory)
        except OSError:  # It is not empty.
            moved.append(os.urandom(8).hex())
            os.chmod(entry.name, 0o700, dir_fd=directory)
            os.rename(entry.name, moved[-1], src_dir_fd=directory, dst_dir_fd=top)
    return moved


def _open_directory(name: str, parent: int | None = None) -> int:
    return os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
