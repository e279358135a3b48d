"""The cap on what a guest writes, and the part of the host's disk that it must leave free.

Theory of operation. An ordinary user can set no quota on a directory. The kernel does limit the size of one file, which
stops the commonest runaway exactly. For the total, the supervisor measures: the less room is left, the more often.
Adding up a tree is slow, but a guest cannot have written more than the file system has lost, and that is quick to ask.
So the tree is added up only when those losses could have used the room, and now and then in case they mislead.

Nothing is switched off when the room runs out, so a guest that deletes files can write again at once. Instead, a guest
that has no room and still grows is warned with a signal, which the worker raises as an `OSError` and which ends most
other programs. If it goes on growing, the worker is killed. If the disk is all but full by then, the sandbox ends.
"""

import os
import time

MiB = 2**20
CARRY_ON, WARN, KILL, END = range(4)

_RESERVE, _RESERVED_INODES = 1024 * MiB, 100_000  # or half of what is free at the start, if that is less
_BYTES_PER_INODE = 4096  # what an empty file counts as
_NOTICEABLE = MiB
_GRACE, _WARNINGS = 128 * MiB, 5
_FASTEST_WRITING = 4096 * MiB  # a second
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 0.25
_LONGEST_COUNT = 1
_REST_PER_SECOND_OF_COUNTING = 50


class Meter:
    """How much room a sandbox has left. The host keeps one for its uploads, and the supervisor one for the guest."""

    def __init__(self, root: str, cap: int) -> None:
        self._root, self._cap = root, cap
        self._disk = os.statvfs(root)
        self.reserve = min(_RESERVE, self.free // 2)
        self._reserved_inodes = min(_RESERVED_INODES, self._disk.f_favail // 2)
        self._level_at_start = self._level()
        self.used = 0  # at the last count
        self._lost = 0  # by the file system, since the last count
        self._count_at = time.monotonic() + _LONGEST_PAUSE
        self.seconds_to_count = 0.0

    @property
    def free(self) -> int:
        return self._disk.f_bavail * self._disk.f_frsize

    @property
    def room(self) -> int:
        """The least that was left at the last look."""
        if self._disk.f_favail < self._reserved_inodes:
            return 0
        return min(self._cap - self.used - self._lost, self.free - self.reserve)

    def look(self) -> bool:
        """Ask the file system, and say whether it is time to `count`."""
        before = self._level()
        self._disk = os.statvfs(self._root)
        self._lost += max(before - self._level(), 0)
        return (self.room <= 0 and self._lost >= _NOTICEABLE) or time.monotonic() >= self._count_at

    def count(self, unnamed: int = 0) -> None:
        """`unnamed` is the size of the files that are deleted but still open."""
        began = time.monotonic()
        named, is_complete = _add_up(self._root, until=began + _LONGEST_COUNT)
        self.used, self._lost = named + unnamed, 0
        if not is_complete:  # The guest then answers for all that the file system has lost.
            self.used = max(self.used, self._level_at_start - self._level())
        self.seconds_to_count = time.monotonic() - began
        self._count_at = began + max(_LONGEST_PAUSE, _REST_PER_SECOND_OF_COUNTING * self.seconds_to_count)

    def take(self, size: int) -> bool:
        """Whether so many bytes may be written now."""
        if self.look() or self.room < size:
            self.count()
        if self.room < size:
            return False
        self._lost += size  # The next look may miss it, if another program is deleting files.
        return True

    def _level(self) -> int:
        """A figure that falls by at least as much as a count would rise."""
        return self.free + self._disk.f_favail * _BYTES_PER_INODE


class Watch:
    """The supervisor's part: when to look, and what to do about a guest that has no room."""

    def __init__(self, root: str, cap: int) -> None:
        self.meter = Meter(root, cap)
        self._tolerated = 0  # The guest may stay at this size, though it has no room.
        self._first_warned_at = self._warnings = 0
        self._was_killed = False
        self.present: list[int] = []  # The guest's processes at the last count.

    def pause(self) -> float:
        """Seconds until the next look."""
        shortest = max(_SHORTEST_PAUSE, self.meter.seconds_to_count)
        return min(max(self.meter.room / _FASTEST_WRITING, shortest), _LONGEST_PAUSE)

    def judge(self, unnamed: int) -> int:
        meter = self.meter
        meter.count(unnamed)
        if meter.room > 0:
            self._tolerated, self._warnings, self._was_killed = meter.used, 0, False
        if meter.used < self._tolerated + _NOTICEABLE:
            return CARRY_ON
        self._tolerated = meter.used
        if not self._warnings:
            self._first_warned_at = meter.used
        self._warnings += 1
        # Until the disk is in danger it takes both time and growth to be killed, so one long write does not cause it.
        has_grown = meter.used - self._first_warned_at >= min(_GRACE, meter.reserve // 8)
        if not has_grown or (self._warnings <= _WARNINGS and meter.free > meter.reserve // 2):
            return WARN
        if self._was_killed and meter.free <= meter.reserve // 4:
            return END
        self._warnings, self._was_killed = 0, True
        return KILL


def _add_up(root: str, until: float) -> tuple[int, bool]:
    """The bytes in a tree, and whether that is all: a guest can make it too large, too deep or unreadable."""
    total, is_complete, pending = 0, True, [root]
    while pending:
        try:
            with os.scandir(pending.pop()) as entries:
                for entry in entries:
                    if time.monotonic() > until:
                        return total, False
                    total += _size(entry)
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError:
            is_complete = False
    return total, is_complete


def _size(entry: os.DirEntry[str]) -> int:
    try:
        status = entry.stat(follow_symlinks=False)
    except FileNotFoundError:
        return 0
    names = 1 if entry.is_dir(follow_symlinks=False) else status.st_nlink or 1
    return max(status.st_blocks * 512 // names, _BYTES_PER_INODE)
