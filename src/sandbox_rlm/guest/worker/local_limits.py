"""Helps code past a local guest's limits: a /proc that it can see but not read, no unix sockets, a cap on its files."""

import errno
import os
import resource
import signal
from collections.abc import Callable
from typing import Any

from ...protocol.limits import MiB

# The supervisor's signals to a guest that has no room and still grows: its warning, and the one that it kills with.
_NO_ROOM, STILL_WRITING = signal.SIGUSR1, signal.SIGVTALRM


def adjustments() -> dict[str, Callable[[Any], None]]:
    """For the modules that may need one, once they have loaded."""
    return {"threadpoolctl": _do_without_proc, "torch.utils.data.dataloader": _refuse_loader_processes}


def keep_joblib_to_threads() -> None:
    """Its processes are new Pythons, which have no adjustments. With psutil they would die after their first task."""
    if _is_proc_hidden():
        os.environ.setdefault("JOBLIB_MULTIPROCESSING", "0")


def expect_full_disk(is_in_model_code: Callable[[], bool]) -> None:
    """Before each step: have the supervisor's warnings raise `OSError` in it, unless code has taken their signal."""
    handler = signal.getsignal(_NO_ROOM)
    if _room() is not None and (handler == signal.SIG_DFL or isinstance(handler, _WarningHandler)):
        signal.signal(_NO_ROOM, _WarningHandler(is_in_model_code))


class _WarningHandler:
    """Raises at every second warning. One may be about writing that has ended, and must not stop code that deletes."""

    def __init__(self, is_in_model_code: Callable[[], bool]) -> None:
        self._is_in_model_code = is_in_model_code
        self._warnings = 0

    def __call__(self, *_: object) -> None:
        if self._is_in_model_code():
            self._warnings += 1
            if self._warnings % 2 == 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def advice_on_full_disk() -> str:
    """For an error that says so. Nothing in a guest that has no cap."""
    if (room := _room()) is None:
        return ""
    return (
        f"This sandbox has room for at most {room // MiB} MiB of files. Delete some, and write less. "
        "(The user sets the limit with LocalBackend(scratch_mb=...); it is less if the host's disk is nearly full.)\n"
    )


def _room() -> int | None:
    """What the sandbox had at its start, which is also the limit on one file."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    return None if limit == resource.RLIM_INFINITY else limit


def _do_without_proc(threadpoolctl: Any) -> None:
    """It then asks the linker which libraries are loaded."""
    if _is_proc_hidden():
        threadpoolctl._HAS_PROCFS = False


def _refuse_loader_processes(module: Any) -> None:
    """They hand tensors back through a unix socket. Without one, the loader would wait until the deadline."""
    iterate = module.DataLoader.__iter__

    def check_and_iterate(loader: Any) -> Any:
        if loader.num_workers and not _can_listen():
            raise RuntimeError("A DataLoader cannot use processes in this sandbox. Pass num_workers=0.")
        return iterate(loader)

    module.DataLoader.__iter__ = check_and_iterate


def _is_proc_hidden() -> bool:
    try:
        os.close(os.open("/proc/self/maps", os.O_RDONLY))
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def _can_listen() -> bool:
    from multiprocessing.connection import Listener

    try:
        Listener().close()
    except PermissionError:
        return False
    return True
