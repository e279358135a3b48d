"""Which of this computer's processes belong to which sandbox. Each is examined once, as a soak asks very often."""

import os

import psutil

MARK = "STANDIN_SANDBOX"


def environment_of(process):
    try:
        return process.environ()
    except psutil.Error:  # another user's, a zombie, or one of the kernel's threads
        return None


class Census:
    def __init__(self):
        self.sessions = {}
        """The sandbox of each running command, by its pid."""
        self._known = {}
        """A process and its sandbox, which is None for a stranger, by pid."""

    def pids(self, sandbox_id):
        """Every live process, even one that has left its session, its parent or its environment behind."""
        current = psutil.pids()
        self._known = {pid: self._known[pid] for pid in current if pid in self._known}
        return [pid for pid in current if self._owner(pid) == sandbox_id and self._is_alive(pid)]

    def _owner(self, pid):
        if pid <= 1:
            return None
        if pid in self._known:
            return self._known[pid][1]
        try:
            process, session = psutil.Process(pid), os.getsid(pid)
            env = environment_of(process)
            owner = self.sessions.get(session) or (env or {}).get(MARK) or self._owner(process.ppid())
        except (psutil.Error, OSError):
            return None
        if owner or env != {} or not session:  # In the middle of an exec, a process seems to have no environment.
            self._known[pid] = process, owner
        return owner

    def _is_alive(self, pid):
        process, _ = self._known[pid]
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE  # The first detects a reused pid.
        except psutil.NoSuchProcess:
            return False


census = Census()
