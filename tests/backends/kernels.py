"""Making the local launcher meet the kernel as it is elsewhere."""

from pathlib import Path

from sandbox_rlm.backends.local import sandbox

NO_NAMESPACES = "seccomp.install(seccomp.always(seccomp.DENY, 'unshare'))"
_IMPORTS = "from sandbox_rlm.guest import seccomp; from sandbox_rlm.backends.local import landlock, syscalls"


def patch_launcher(monkeypatch, directory, code):
    """Have the launcher run one line of `code` before it imports the supervisor."""
    source = Path(sandbox._LAUNCHER).read_text().replace("__file__", repr(sandbox._LAUNCHER))
    launcher = directory / "launch.py"
    launcher.write_text(source.replace("    from sandbox_rlm", f"    {_IMPORTS}; {code}\n    from sandbox_rlm"))
    monkeypatch.setattr(sandbox, "_LAUNCHER", str(launcher))
