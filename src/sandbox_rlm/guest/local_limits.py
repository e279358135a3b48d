"""Helps libraries past two limits of a local guest: a /proc that it can see but not read, and no unix sockets."""

import os
from collections.abc import Callable
from typing import Any


def adjustments() -> dict[str, Callable[[Any], None]]:
    """For the modules that may need one, once they have loaded."""
    return {"threadpoolctl": _do_without_proc, "torch.utils.data.dataloader": _refuse_loader_processes}


def keep_joblib_to_threads() -> None:
    """Its processes are new Pythons, which have no adjustments. With psutil they would die after their first task."""
    if _is_proc_hidden():
        os.environ.setdefault("JOBLIB_MULTIPROCESSING", "0")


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
