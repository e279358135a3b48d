"""Making the local launcher meet the kernel as it is elsewhere, and choosing how local sandboxes start."""

import contextlib
import shlex
import sys
import time
from pathlib import Path

import psutil

import sandbox_rlm
from sandbox_rlm.backends.local import sandbox, warm

# As Docker's profile does. The flag is CLONE_NEWUSER.
NO_NAMESPACES = "seccomp.install(seccomp.always(seccomp.DENY, 'unshare') + seccomp.only('clone', [(0, 0x10000000, 0)]))"
_IMPORTS = "from sandbox_rlm.guest import seccomp; from sandbox_rlm.backends.local import landlock, syscalls"


def patch_launcher(monkeypatch, directory, code):
    """Have the launcher run one line of `code` before it imports the supervisor."""
    source = Path(sandbox._LAUNCHER).read_text().replace("__file__", repr(sandbox._LAUNCHER))
    launcher = directory / "launch.py"
    launcher.write_text(source.replace("    from sandbox_rlm", f"    {_IMPORTS}; {code}\n    from sandbox_rlm", 1))
    monkeypatch.setattr(sandbox, "_LAUNCHER", str(launcher))


def imitating_macos(directory):
    """The code for `patch_launcher` that has it run under the imitation in darwin.py."""
    script, sandbox_exec = str(Path(__file__).with_name("darwin.py")), directory / "sandbox-exec"
    command = shlex.join([sys.executable, "-I", "-S", script, sandbox_rlm.__path__[0]])
    sandbox_exec.write_text(f'#!/bin/sh\nexec {command} "$@"')
    sandbox_exec.chmod(0o755)
    return f"__import__('runpy').run_path({script!r})['imitate']({str(sandbox_exec)!r})"


@contextlib.contextmanager
def starting(monkeypatch, how, libraries=()):
    """Local sandboxes start "cold", or "warm" from a parent of their own, for which they wait unless it fails.

    Gives a list that gets, for each sandbox, whether it was warm.
    """
    parents, parent_for, starts = warm._Parents(), warm.parent_for, []
    parents.imported.update(libraries)

    def choose(*arguments):
        parent = None
        if how == "warm":
            parent_for(*arguments)  # the first sight of these circumstances starts nothing
            parent = parent_for(*arguments)
            while parents.next:
                time.sleep(0.01)
                parent = parent_for(*arguments)
        starts.append(parent is not None)
        return parent

    monkeypatch.setattr(warm, "_parents", parents)
    monkeypatch.setattr(warm, "parent_for", choose)
    try:
        yield starts
    finally:
        parents.end()


def supervisor_of(sandbox_id):
    """The first of this process's descendants that is in the sandbox's directory."""
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.cwd().endswith(sandbox_id.removeprefix("local")):
                return process
    raise LookupError(sandbox_id)


def without_warm_parents(processes):
    """A parent outlasts the sandboxes that it served. Its forks, which have its command line, do not."""
    kept = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.cmdline()[-1:] != ["warm"] or process.parent().cmdline()[-1:] == ["warm"]:
                kept.append(process)
    return kept
