"""Ending processes, and learning that one has ended without polling, threads or SIGCHLD."""

import os
import select
import sys

from sandbox_rlm.guest import seccomp

_SIGKILL = 9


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
