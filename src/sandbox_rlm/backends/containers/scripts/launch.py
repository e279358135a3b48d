"""launch SIZE ARGUMENT...: read SIZE bytes of variables from stdin, and become Python with the arguments."""

import posix  # `os` takes longer to import
import resource
import sys

data = b""
while len(data) < int(sys.argv[1]):
    data += posix.read(0, int(sys.argv[1]) - len(data)) or sys.exit("The connection was lost.")
posix.umask(0o002)  # uploads may come from another user in the same group
for folder in ("/tmp/home", "/tmp/work"):
    if not posix.access(folder, posix.F_OK):
        posix.mkdir(folder)
posix.chdir("/tmp/work")
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump may be written on the host
env = {
    name: value for name, value in posix.environ.items() if value
}  # an empty one is how the engine is told to leave it out
for pair in data.split(b"\0"):
    name, value = pair.split(b"=", 1)
    env[name] = value
posix.execve(sys.executable, [sys.executable, *sys.argv[2:]], env)
