"""The part of the start-up check that only macOS needs, where a sysctl gives out any process's environment.

This file's text is run inside `sandbox-exec`, ahead of that of `proof`, so it imports nothing of ours.
"""

import ctypes
import errno
import os
import sys

_CTL_KERN, _KERN_PROCARGS2 = 1, 49


def _is_environment_hidden(pid: int) -> bool:
    """Only being forbidden counts; any other failure proves nothing."""
    name = (ctypes.c_int * 3)(_CTL_KERN, _KERN_PROCARGS2, pid)
    answer = ctypes.create_string_buffer(2**16)
    size = ctypes.c_size_t(len(answer))
    sysctl = ctypes.CDLL(None, use_errno=True).sysctl
    failed = sysctl(name, len(name), answer, ctypes.byref(size), None, ctypes.c_size_t(0))
    return bool(failed) and ctypes.get_errno() == errno.EPERM


# The parent is the keeper, which is outside the sandbox as the host is.
if __name__ == "__main__" and not _is_environment_hidden(os.getppid()):
    print(sys.argv[3], file=sys.stderr)
    sys.exit(int(sys.argv[4]))
