"""The environment variables that the guest starts with."""

import os
import site
import sys
from collections.abc import Mapping

from sandbox_rlm.backends.local.policy import Grants, python
from sandbox_rlm.cache import BYTECODE_VARIABLE

_MB_PER_BLAS_THREAD = 512
_MACOS = {
    # Workers are forked, and Objective-C aborts a forked process that is the first to use one of its classes.
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
    # With any proxy variable set, urllib does not ask the system for proxies, which is unsafe after a fork.
    "NO_PROXY": "localhost",
    # matplotlib would choose its Cocoa backend, which aborts the process when it cannot reach the window server.
    "MPLBACKEND": "agg",
    "LANG": "en_US.UTF-8",
}


def guest_environment(
    directory: str, memory_mb: int, grants: Grants, chosen: Mapping[str, str], bytecode: str | None = None
) -> dict[str, str]:
    # BLAS reserves buffers for every core, which on a large machine would use up the cap at import.
    threads = max(1, min(os.cpu_count() or 1, memory_mb // _MB_PER_BLAS_THREAD))
    env = {
        "PATH": _search_path(grants),
        "HOME": f"{directory}/home",
        "TMPDIR": f"{directory}/tmp",
        "USER": "sandbox",
        "LANG": "C.UTF-8",
        "OMP_NUM_THREADS": str(threads),
        # DuckDB takes its limits from these, and so spills to disk at the cap. Without them it reads
        # /proc/self/cgroup, which no grant can cover.
        "SLURM_CPUS_ON_NODE": str(threads),
        "SLURM_MEM_PER_NODE": str(memory_mb),
        # The machine's settings for git can hold credentials, and git stops if it sees them but cannot read them.
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_ATTR_NOSYSTEM": "1",
    }
    if bytecode:
        env[BYTECODE_VARIABLE] = bytecode
    if sys.platform == "darwin":
        env |= _MACOS
    if site.ENABLE_USER_SITE and os.path.isdir(site.getusersitepackages()):
        env["PYTHONUSERBASE"] = site.getuserbase()
    return {**env, **loader_environment(), **chosen}


def loader_environment() -> dict[str, str]:
    """What a Python built without a run path needs in order to find its own shared library."""
    directory = f"{sys.base_prefix}/lib"
    searched = map(os.path.realpath, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")))
    return {"LD_LIBRARY_PATH": directory} if os.path.realpath(directory) in searched else {}


def _search_path(grants: Grants) -> str:
    """This Python first, then whatever the guest can read of the host's PATH, such as /usr/local/go/bin."""
    inherited = [path for path in os.get_exec_path() if os.path.isabs(path) and grants.covers(path)]
    directories = [os.path.dirname(python()), *inherited, "/usr/local/bin", "/usr/bin", "/bin"]
    return ":".join(dict.fromkeys(directories))
