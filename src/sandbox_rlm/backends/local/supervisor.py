"""The process that outlives both guest and host, to kill what the guest started and remove its files.

    host -> supervisor -> keeper -> guest

The keeper waits for the guest and reports how it ended. It is a separate process so that a half-finished attempt at
namespaces can be thrown away, and so that the supervisor stays outside them.
"""

import _signal  # type: ignore[import-not-found]
import os
import resource
import select
import sys

from sandbox_rlm.backends.local import scratch
from sandbox_rlm.backends.local.exits import kill, watch_exit
from sandbox_rlm.backends.local.plan import OVER_MEMORY, START, Plan
from sandbox_rlm.backends.local.proof import REFUSED, Decoys, refusal

if sys.platform == "darwin":
    from sandbox_rlm.backends.local import macos as system
else:
    from sandbox_rlm.backends.local import linux as system

_NO_NAMESPACES = b"no namespaces"
_SECONDS_BETWEEN_MEMORY_CHECKS = 0.25


def supervise(root: str, host: int, control: int) -> None:
    # A SIGTERM sent to every Python must not stop the cleaning up.
    _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    for number in (_signal.SIGCHLD, _signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP, _signal.SIGQUIT):
        _signal.signal(number, _signal.SIG_DFL)  # The host may have been ignoring it, which is inherited.
    # The copy is closed on exec, and has a number low enough for select.
    control, inherited = os.dup(control), control
    os.close(inherited)
    try:
        endings = [control, watch_exit(host)]
        if os.getppid() == host and select.select(endings, [], [])[0] == [control] and os.read(control, 1) == START:
            os.write(control, _run(Plan.load(root), endings))
            select.select(endings, [], [])
    except (ConnectionError, ProcessLookupError):
        pass  # The host has died.
    except OSError as error:
        _refuse(error)
    finally:
        scratch.remove(root)
    os._exit(0)


def _run(plan: Plan, endings: list[int]) -> bytes:
    """Run the guest until it ends or the host is done with it. Nothing it started is alive afterwards."""
    decoys = Decoys()
    system.adopt_orphans()
    report = _attempt(plan, decoys.port, endings, isolated=True)
    if report == _NO_NAMESPACES:
        report = _attempt(plan, decoys.port, endings, isolated=False)
    return report


def _attempt(plan: Plan, port: int, endings: list[int], isolated: bool) -> bytes:
    control, _ = endings
    reports, reporter = os.pipe()
    announcements, announcer = os.pipe()
    outsiders = [os.getpid(), os.getppid()]
    keeper = os.fork()
    if keeper == 0:
        try:
            # Not the watch on the host: on macOS that is a kqueue, which a child does not inherit.
            for descriptor in (control, reports, announcements):
                os.close(descriptor)
            os.write(reporter, _keep(plan, port, outsiders, isolated, announcer))
        except Exception as error:
            _refuse(error)
            os.write(reporter, b"%d" % REFUSED)
        finally:
            os._exit(0)
    os.close(reporter)
    os.close(announcer)
    try:
        first = int(os.read(announcements, 64) or 0)  # Nothing if the keeper gave up.
        while not (ready := select.select([reports, *endings], [], [], _SECONDS_BETWEEN_MEMORY_CHECKS)[0]):
            if not system.is_over_memory(plan, system.guest_processes(plan, keeper, first)):
                continue
            if system.is_over_memory(plan, [first]):
                return OVER_MEMORY
            # The first process runs no model code, and replaces the worker that did.
            kill([pid for pid in system.guest_processes(plan, keeper, first) if pid != first])
        return (reports in ready and os.read(reports, 64)) or b"%d" % -_signal.SIGKILL
    finally:
        os.close(reports)
        os.close(announcements)
        system.kill_all(plan, keeper)


def _keep(plan: Plan, port: int, outsiders: list[int], isolated: bool, announcer: int) -> bytes:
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
