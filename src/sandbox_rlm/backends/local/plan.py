"""What the host and the supervisor tell each other, and how each learns that the other has ended."""

import marshal
import os
import select
import sys

from sandbox_rlm.guest import seccomp

# From the host. Closing the channel is not enough to say STOP, because a forked copy of the host may hold it open.
START, STOP = b"+", b"-"
# To the host, once: one of these, or the guest's return code in decimal.
OVER_MEMORY, DISK_FULL = b"memory", b"disk"
_SIGKILL = 9

# A mount's name, the path at which the guest finds it, its real path on the host, and what to hide below that.
PlannedMount = tuple[str, str, str, tuple[str, ...]]


class Start:
    """How a confined process becomes the guest. This is the cold way, and `parent.WarmStart` is the other."""

    inherited = 0  # the bytes that libraries have mapped already, which do not count against the guest's cap

    def execute(self, command: list[str], env: dict[str, str]) -> None:
        os.execve(command[0], command, env)


class Plan:
    """What to run and what it may reach. It travels in a file, since other users can read a command line."""

    start = Start()  # A fork of the warm parent puts its own here. It does not travel.

    def __init__(
        self,
        root: str,
        command: list[str],
        env: dict[str, str],
        readable: list[str],
        links: dict[str, str],
        network: bool,
        memory: int,
        scratch: int,
        layers: str,
        mounts: tuple[PlannedMount, ...] = (),
    ) -> None:
        self.root = root
        self.command = command
        self.env = env
        self.readable = readable
        self.links = links
        self.network = network
        self.memory = memory
        self.scratch = scratch
        self.layers = layers
        self.mounts = mounts

    def save(self) -> None:
        with open(f"{self.root}/plan", "xb") as file:
            file.write(marshal.dumps(vars(self)))

    @staticmethod
    def load(root: str) -> "Plan":
        with open(f"{root}/plan", "rb") as file:
            return Plan(**marshal.loads(file.read()))


def kill(targets: list[int], signal: int = _SIGKILL) -> None:
    for target in targets:
        try:  # noqa: SIM105
            os.kill(target, signal)
        except (ProcessLookupError, PermissionError):  # macOS gives the second for a group of zombies.
            pass


def watch_exit(pid: int) -> int:
    """A descriptor that becomes readable when the process ends."""
    if sys.platform == "darwin":
        queue = select.kqueue()
        try:
            queue.control([select.kevent(pid, select.KQ_FILTER_PROC, select.KQ_EV_ADD, select.KQ_NOTE_EXIT)], 0)
            return os.dup(queue.fileno())
        finally:
            queue.close()
    # A Python built against old headers, as conda's is, has no os.pidfd_open.
    return seccomp.call("pidfd_open", pid)
