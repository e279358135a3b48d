"""The script that becomes a supervisor or a warm parent. It is short, since a script is compiled at every start."""

import sys

if __name__ == "__main__":
    if not sys.flags.isolated:
        del sys.path[0]  # this directory
    # Empty stand-ins for the packages, whose real __init__ files import dspy.
    top = __file__.rsplit("/", 3)[0]
    for package in ("", ".guest", ".backends", ".backends.local"):
        module = sys.modules[f"sandbox_rlm{package}"] = type(sys)(f"sandbox_rlm{package}")
        module.__path__ = [top + package.replace(".", "/")]

    from sandbox_rlm.backends.local.supervisor import supervise

    root, host, channel = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    if sys.argv[4:] == ["warm"]:
        from sandbox_rlm.backends.local.parent import serve

        serve(root, host, channel)
    supervise(root, host, channel)
