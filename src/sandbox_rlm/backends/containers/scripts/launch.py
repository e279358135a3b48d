"""launch SIZE ARGUMENT...: read SIZE bytes of variables from stdin, and become Python with the arguments."""

import posix  # `os` takes longer to import
import resource
import sys

SAVED, RESTORED = "/sandbox-rlm/scratch", "/tmp/.sandbox-rlm-restored"


def restore(folder: str) -> None:
    """Copy a folder that `pack` saved. `shutil` takes longer to import than most copies do."""
    for entry in list(posix.scandir(SAVED + folder)):
        path, status = f"{folder}/{entry.name}", entry.stat(follow_symlinks=False)
        is_there = posix.access(path, posix.F_OK, follow_symlinks=False)
        if entry.is_symlink():
            if not is_there:
                posix.symlink(posix.readlink(entry.path), path)
        elif entry.is_dir():
            if not is_there:
                posix.mkdir(path)
            restore(path)
        else:
            with open(entry.path, "rb") as saved, open(path, "wb") as copy:
                copy.writelines(iter(lambda: saved.read(2**20), b""))
            posix.chmod(path, status.st_mode)
            posix.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


data = b""
while len(data) < int(sys.argv[1]):
    data += posix.read(0, int(sys.argv[1]) - len(data)) or sys.exit("The connection was lost.")
posix.umask(0o002)  # uploads may come from another user in the same group
if posix.access(SAVED, posix.F_OK) and not posix.access(RESTORED, posix.F_OK):
    restore("")
    posix.mkdir(RESTORED)
for folder in ("/tmp/home", "/tmp/work"):
    if not posix.access(folder, posix.F_OK):
        posix.mkdir(folder)
posix.chdir("/tmp/work")
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump may be written on the host
# Docker cannot be told to leave a proxy variable out, only to make it empty.
env = {name: value for name, value in posix.environ.items() if value}
for pair in data.split(b"\0"):
    name, value = pair.split(b"=", 1)
    env[name] = value
posix.execve(sys.executable, [sys.executable, *sys.argv[2:]], env)
