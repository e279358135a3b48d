"""One sandbox's life on the host: its private loop, the retries that get it, its lease and its deletion."""

from .loop import LoopThread, Pending, until_one_ends
from .manager import OURS, SESSION_TAG, SandboxManager
from .retry import retrying
from .snapshots import SnapshotManager, our_snapshots

__all__ = [
    "OURS",
    "SESSION_TAG",
    "LoopThread",
    "Pending",
    "SandboxManager",
    "SnapshotManager",
    "our_snapshots",
    "retrying",
    "until_one_ends",
]
