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
    """How many sandboxes may exist at once, not counting paused ones."""
    snapshot_quota: int = 100
    """How many snapshots Superserve keeps."""
    allowance_is_spent: bool = False
    """Superserve starts nothing, and ends the lease of each sandbox that is running when this is set."""
    buffers_requests: bool = False
    """A proxy holds each request back until its body has ended."""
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
    starting_seconds: float = 0
    """How long after its create has answered a Superserve sandbox is still not active."""
    disk_mb: float | None = None
    """Uploads fail, and leave a part behind, once a sandbox's files would take more. A guest's own writes do not."""

    # These apply to sandboxes made afterwards. See `kernel`, and `StandIn.set_or_skip`.
    memory_mb: int | None = None
    """The kernel kills a guest's process when all of them together use more."""
    own_mounts: bool = False
    """As on Superserve: the guest is root, and has no /dev/shm, no TMPDIR, and a /var/tmp of mode 755.

    As on either provider, its paths are then the same in every sandbox.
    """
    seccomp: bool = True
    """Whether the guest's kernel has system-call filters."""
