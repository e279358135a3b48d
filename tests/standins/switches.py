"""The settings that a test can change with `StandIn.set`."""

import dataclasses
import os
import sys


@dataclasses.dataclass(frozen=True)
class Switches:
    rtt: float = 0
    """Seconds for a round trip on any connection."""
    chunk: int = 32 * 1024
    """The largest piece of process output, in bytes."""
    quota: int | None = None
    """How many sandboxes may exist at once."""
    creates_per_second: float | None = None
    lifetime_cap: float | None = None
    """Seconds that an E2B sandbox (an hour if None) or a Superserve session (twelve) may last."""
    flaky: float = 0
    """The chance that a request on any route fails. A piece of an open stream has a tenth of it."""
    python: str = os.environ.get("SANDBOX_RLM_TEST_GUEST_PYTHON") or sys.executable
    """The guests' interpreter. They get none of its packages."""
    command_timeout_scale: float = 1
    """Multiplies the time limit that a command was started with."""
    page_size: int | None = None
    """The longest page of a listing, whatever limit was asked for."""
    record: bool = False
    """Keep everything that guests could see, for `saw`."""
    idempotent: bool = True
    """Whether E2B honours an idempotency key, which its published server does not show."""
    ping_interval: float = 30
    """Seconds between Superserve's pings. It waits a third as long for each pong."""
