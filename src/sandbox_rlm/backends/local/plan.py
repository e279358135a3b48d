"""What the host and the supervisor tell each other."""

import marshal

# From the host. Closing the channel is not enough to say STOP, because a forked copy of the host may hold it open.
START, STOP = b"+", b"-"
# To the host, once: one of these, or the guest's return code in decimal.
OVER_MEMORY, DISK_FULL = b"memory", b"disk"

# A mount's name, the path at which the guest finds it, its real path on the host, and what to hide below that.
PlannedMount = tuple[str, str, str, tuple[str, ...]]


class Plan:
    """What to run and what it may reach. It travels in a file, since other users can read a command line."""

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
