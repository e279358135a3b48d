"""The process that outlives both guest and host, to kill what the guest started and remove its files.

    host -> supervisor -> keeper -> guest

The keeper waits for the guest and reports how it ended. It is a separate process so that a half-finished attempt at
namespaces can be thrown away, and so that the supervisor stays outside them.
"""

import _signal  # type: ignore[import-not-found]
import fcntl
import os
import resource
import select
import sys
import time

from sandbox_rlm.backends.local import disk, scratch
from sandbox_rlm.backends.local.plan import DISK_FULL, OVER_MEMORY, START, Plan, Start, kill, watch_exit
from sandbox_rlm.backends.local.proof import REFUSED, Decoys, refusal

if sys.platform == "darwin":
    from sandbox_rlm.backends.local import macos as system
else:
    from sandbox_rlm.backends.local import linux as system

_NO_NAMESPACES = b"no namespaces"
_SECONDS_BETWEEN_MEMORY_CHECKS = 0.25
# The signals for a guest that has no room: a warning, and one to kill with, from which the relay can tell the cause.
# `guest.worker.local_limits` names the same two.
_NO_ROOM, _STILL_WRITING = _signal.SIGUSR1, _signal.SIGVTALRM
_SECONDS_TO_DIE = 0.05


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


def _run(plan: Plan, endings: list[int], outsiders: list[int]) -> bytes:
    """Run the guest until it ends or the host is done with it. Nothing it started is alive afterwards."""
    decoys = Decoys()
    system.adopt_orphans()
    report = _attempt(plan, decoys.port, endings, outsiders, isolated=True)
    if report != _NO_NAMESPACES:
        return report
    for name, _, _, hidden in plan.mounts:
        if hidden:  # A grant of Landlock's can have no exceptions.
            print(_cannot_hide(name, hidden), file=sys.stderr, flush=True)
            return b"%d" % REFUSED
    return _attempt(plan, decoys.port, endings, outsiders, isolated=False)


def _cannot_hide(mount: str, hidden: tuple[str, ...]) -> str:
    more = f" and {len(hidden) - 3} more" if hidden[3:] else ""
    return (
        f"mounts[{mount!r}] holds {', '.join(map(repr, hidden[:3]))}{more}, which the guest must not get, and without "
        "user namespaces this machine cannot hide a part of a mount. Move that out, mount a directory without it, "
        'show it with Directory(path, include=[...]), send a copy with files=, or use backend="docker".'
    )


def _attempt(plan: Plan, port: int, endings: list[int], outsiders: list[int], isolated: bool) -> bytes:
    control, _ = endings
    reports, reporter = os.pipe()
    announcements, announcer = os.pipe()
    watch = disk.Watch(plan.root, plan.scratch)
    keeper = os.fork()
    if keeper == 0:
        try:
            # Not the watch on the host: on macOS that is a kqueue, which a child does not inherit.
            for descriptor in (control, reports, announcements):
                os.close(descriptor)
            os.write(reporter, _keep(plan, port, outsiders, isolated, announcer, watch.meter.room))
        except Exception as error:
            _refuse(error)
            os.write(reporter, b"%d" % REFUSED)
        finally:
            os._exit(0)
    os.close(reporter)
    os.close(announcer)
    try:
        first = int(os.read(announcements, 64) or 0)  # Nothing if the keeper gave up.
        check_memory_at = time.monotonic() + _SECONDS_BETWEEN_MEMORY_CHECKS
        while True:
            pause = min(watch.pause(), max(check_memory_at - time.monotonic(), 0))
            if ready := select.select([reports, *endings], [], [], pause)[0]:
                return (reports in ready and os.read(reports, 64)) or b"%d" % -_signal.SIGKILL
            if report := _check_disk(plan, keeper, first, watch):
                return report
            if time.monotonic() >= check_memory_at:
                check_memory_at = time.monotonic() + _SECONDS_BETWEEN_MEMORY_CHECKS
                if report := _check_memory(plan, keeper, first):
                    return report
    finally:
        os.close(reports)
        os.close(announcements)
        system.kill_all(plan, keeper)


def _check_memory(plan: Plan, keeper: int, first: int) -> bytes | None:
    """Kill the worker if the guest holds too much. Gives a report if the whole sandbox has to end."""
    if not system.is_over_memory(plan, system.guest_processes(plan, keeper, first)):
        return None
    if system.is_over_memory(plan, [first]):
        return OVER_MEMORY
    kill(_replaceable(plan, keeper, first))
    return None


def _check_disk(plan: Plan, keeper: int, first: int, watch: disk.Watch) -> bytes | None:
    """Warn or kill a guest that writes with no room left. Gives a report if the whole sandbox has to end."""
    if not watch.meter.look():
        return None
    earlier, watch.present = watch.present, _replaceable(plan, keeper, first)
    verdict = watch.judge(system.unnamed_bytes(plan, watch.present))
    if verdict == disk.WARN:
        kill(list(set(earlier) & set(watch.present)), _NO_ROOM)  # A newer process may be the one that deletes.
    elif verdict == disk.KILL:
        writers = _replaceable(plan, keeper, first)
        kill(writers, _STILL_WRITING)
        time.sleep(_SECONDS_TO_DIE)
        kill(list(set(writers) & set(_replaceable(plan, keeper, first))))
    return DISK_FULL if verdict == disk.END else None


def _replaceable(plan: Plan, keeper: int, first: int) -> list[int]:
    """All but the guest's first process, which runs no model code, and replaces the worker that did."""
    return [pid for pid in system.guest_processes(plan, keeper, first) if pid != first]


def _keep(plan: Plan, port: int, outsiders: list[int], isolated: bool, announcer: int, room: int) -> bytes:
    os.setsid()
    if isolated and not system.isolate(plan):
        return _NO_NAMESPACES
    system.die_with_parent()
    confinement = system.Confinement(plan, outsiders, isolated)
    guest = os.fork()
    if guest == 0:
        try:
            os.write(announcer, b"%d" % system.own_pid())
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
    confinement.attend()
    while True:
        pid, status = os.wait()
        if pid == guest:
            return b"%d" % os.waitstatus_to_exitcode(status)


def _refuse(error: Exception) -> None:
    print(refusal(error), file=sys.stderr, flush=True)
