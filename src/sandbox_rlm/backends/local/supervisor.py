"""The process that outlives both guest and host, to kill what the guest started and remove its files.

    with namespaces:  host -> supervisor -> guest
    without:          host -> supervisor -> keeper -> guest

The supervisor stays outside the namespaces, so it can throw a half-finished attempt at them away. Inside, the guest's
first process is process 1, and adopts orphans. Without namespaces the keeper does that, and makes a few calls for the
guest. It reports how the guest ended.
"""

import _signal  # type: ignore[import-not-found]
import fcntl
import os
import resource
import select
import sys
import time

from sandbox_rlm.backends.local import disk, namespaces, scratch
from sandbox_rlm.backends.local.plan import DISK_FULL, OVER_MEMORY, START, Plan, Start, kill, watch_exit
from sandbox_rlm.backends.local.proof import REFUSED, Decoys, refusal

if sys.platform == "darwin":
    from sandbox_rlm.backends.local import macos as system
else:
    from sandbox_rlm.backends.local import linux as system

_SECONDS_BETWEEN_MEMORY_CHECKS = 0.25
# The signals for a guest that has no room: a warning, and one to kill with, from which the relay can tell the cause.
# `guest.worker.local_limits` names the same two.
_NO_ROOM, _STILL_WRITING = _signal.SIGUSR1, _signal.SIGVTALRM
_SECONDS_TO_DIE = 0.05
_KILLED = b"%d" % -_signal.SIGKILL


def supervise(root: str, host: int, control: int, host_exit: int | None = None, start: Start | None = None) -> None:
    """The last two are for a fork of the warm parent. Without them, this process is the host's child."""
    # A SIGTERM sent to every Python must not stop the cleaning up.
    _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    for number in (_signal.SIGCHLD, _signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP, _signal.SIGQUIT):
        _signal.signal(number, _signal.SIG_DFL)  # The host may have been ignoring it, which is inherited.
    # The copy is closed on exec, and has a number low enough for select.
    control, inherited = os.dup(control), control
    os.close(inherited)
    plan = None
    try:
        endings = [control, host_exit or watch_exit(host)]
        is_host = host_exit or os.getppid() == host  # If the host has died, its id may be another's by now.
        if is_host and select.select(endings, [], [])[0] == [control] and os.read(control, 1) == START:
            plan = Plan.load(root)
            plan.start = start or plan.start
            _mark_as_in_use(plan.layers)
            os.write(control, _run(plan, endings, outsiders=[os.getpid(), os.getppid(), host]))
            select.select(endings, [], [])
    except (ConnectionError, ProcessLookupError):
        pass  # The host has died.
    except OSError as error:
        _refuse(error)
    finally:
        try:
            if plan:
                scratch.return_layers(plan.layers)
        except OSError:
            pass  # Someone has deleted the cache.
        scratch.remove(root)
    os._exit(0)


def _mark_as_in_use(directory: str) -> None:
    """Lock the directory for this process's life. The cache removes one that is old and has no lock."""
    try:  # noqa: SIM105
        fcntl.flock(os.open(directory, os.O_RDONLY), fcntl.LOCK_SH)
    except OSError:
        pass  # Where there are no locks, the cache removes nothing.


class _Guest:
    """Its first process, and the supervisor's child, which is either that process or its keeper."""

    def __init__(self, first: int, child: int, ended: int) -> None:
        """The descriptor `ended` becomes readable when the first process has ended."""
        self.first, self.child, self.ended = first, child, ended
        self._keeper = None if child == first else child

    def processes(self, plan: Plan) -> list[int]:
        return system.guest_processes(plan, self._keeper)

    def replaceable(self, plan: Plan) -> list[int]:
        """All but the first process, which runs no model code, and replaces the worker that did."""
        return [pid for pid in self.processes(plan) if pid != self.first]

    def exit_code(self) -> bytes:
        """Once `ended` is readable."""
        if self._keeper:
            return os.read(self.ended, 64) or _KILLED
        return b"%d" % os.waitstatus_to_exitcode(os.waitpid(self.first, 0)[1])


def _run(plan: Plan, endings: list[int], outsiders: list[int]) -> bytes:
    """Run the guest until it ends or the host is done with it. Nothing it started is alive afterwards."""
    control, _ = endings
    decoys, watch = Decoys(), disk.Watch(plan.root, plan.scratch)
    system.adopt_orphans()
    port, room = decoys.port, watch.meter.room
    guest = _start_in_namespaces(plan, control, port, room) if sys.platform == "linux" else None
    for name, _, _, hidden in plan.mounts:
        if hidden and not guest and sys.platform == "linux":  # A grant of Landlock's can have no exceptions.
            print(_cannot_hide(name, hidden), file=sys.stderr, flush=True)
            return b"%d" % REFUSED
    guest = guest or _start_under_a_keeper(plan, control, port, room, outsiders)
    try:
        return _watch(plan, guest, endings, watch)
    finally:
        system.kill_all(plan, guest.child)


def _cannot_hide(mount: str, hidden: tuple[str, ...]) -> str:
    more = f" and {len(hidden) - 3} more" if hidden[3:] else ""
    return (
        f"mounts[{mount!r}] holds {', '.join(map(repr, hidden[:3]))}{more}, which the guest must not get, and without "
        "user namespaces this machine cannot hide a part of a mount. Move that out, mount a directory without it, "
        'show it with Directory(path, include=[...]), send a copy with files=, or use backend="docker".'
    )


def _start_in_namespaces(plan: Plan, control: int, port: int, room: int) -> _Guest | None:
    """None if the kernel refuses any part of them."""
    user, group = os.geteuid(), os.getegid()
    news, announcer = os.pipe()
    try:
        child = namespaces.fork()
    except OSError:
        child = None
    if child == 0:
        try:
            os.close(control)
            system.die_with_parent()
            namespaces.enter(plan, user, group)
            os.write(announcer, b".")
            _become_guest(system.Confinement(plan, [], isolated=True), port, room)
        except Exception as error:
            if not isinstance(error, OSError):  # A fault of ours must not pass for the kernel's refusal.
                _refuse(error)
                os.write(announcer, b".")
        finally:
            os._exit(REFUSED)
    os.close(announcer)
    has_entered = os.read(news, 1)
    os.close(news)
    if child and not has_entered:
        os.waitpid(child, 0)
    return _Guest(child, child, watch_exit(child)) if child and has_entered else None


def _start_under_a_keeper(plan: Plan, control: int, port: int, room: int, outsiders: list[int]) -> _Guest:
    reports, reporter = os.pipe()
    news, announcer = os.pipe()
    keeper = os.fork()
    if keeper == 0:
        try:
            # Not the watch on the host: on macOS that is a kqueue, which a child does not inherit.
            for descriptor in (control, reports, news):
                os.close(descriptor)
            os.write(reporter, _keep(plan, port, room, outsiders, announcer))
        except Exception as error:
            _refuse(error)
            os.write(reporter, b"%d" % REFUSED)
        finally:
            os._exit(0)
    os.close(reporter)
    os.close(announcer)
    first = int(os.read(news, 64) or 0)  # Nothing if the keeper gave up.
    os.close(news)
    return _Guest(first, keeper, reports)


def _keep(plan: Plan, port: int, room: int, outsiders: list[int], announcer: int) -> bytes:
    os.setsid()
    system.die_with_parent()
    confinement = system.Confinement(plan, outsiders, isolated=False)
    guest = os.fork()
    if guest == 0:
        _become_guest(confinement, port, room)
    os.write(announcer, b"%d" % guest)
    confinement.attend()
    while True:
        pid, status = os.wait()
        if pid == guest:
            return b"%d" % os.waitstatus_to_exitcode(status)


def _become_guest(confinement: system.Confinement, port: int, room: int) -> None:
    """It never returns."""
    try:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ceiling = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
        largest_file = room if ceiling == resource.RLIM_INFINITY else min(room, ceiling)
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
        _signal.pthread_sigmask(_signal.SIG_SETMASK, [])
        confinement.enter(port)
    except Exception as error:
        _refuse(error)
    finally:
        os._exit(REFUSED)


def _watch(plan: Plan, guest: _Guest, endings: list[int], watch: disk.Watch) -> bytes:
    check_memory_at = time.monotonic() + _SECONDS_BETWEEN_MEMORY_CHECKS
    while True:
        pause = min(watch.pause(), max(check_memory_at - time.monotonic(), 0))
        if ready := select.select([guest.ended, *endings], [], [], pause)[0]:
            return guest.exit_code() if guest.ended in ready else _KILLED
        if report := _check_disk(plan, guest, watch):
            return report
        if time.monotonic() >= check_memory_at:
            check_memory_at = time.monotonic() + _SECONDS_BETWEEN_MEMORY_CHECKS
            if report := _check_memory(plan, guest):
                return report


def _check_memory(plan: Plan, guest: _Guest) -> bytes | None:
    """Kill the worker if the guest holds too much. Gives a report if the whole sandbox has to end."""
    if not system.is_over_memory(plan, guest.processes(plan)):
        return None
    if system.is_over_memory(plan, [guest.first]):
        return OVER_MEMORY
    kill(guest.replaceable(plan))
    return None


def _check_disk(plan: Plan, guest: _Guest, watch: disk.Watch) -> bytes | None:
    """Warn or kill a guest that writes with no room left. Gives a report if the whole sandbox has to end."""
    if not watch.meter.look():
        return None
    earlier, watch.present = watch.present, guest.replaceable(plan)
    verdict = watch.judge(system.unnamed_bytes(plan, watch.present))
    if verdict == disk.WARN:
        kill(list(set(earlier) & set(watch.present)), _NO_ROOM)  # A newer process may be the one that deletes.
    elif verdict == disk.KILL:
        writers = guest.replaceable(plan)
        kill(writers, _STILL_WRITING)
        time.sleep(_SECONDS_TO_DIE)
        kill(list(set(writers) & set(guest.replaceable(plan))))
    return DISK_FULL if verdict == disk.END else None


def _refuse(error: Exception) -> None:
    print(refusal(error), file=sys.stderr, flush=True)
