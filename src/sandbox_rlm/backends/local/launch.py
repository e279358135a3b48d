"""The script that becomes a supervisor. It stays this short because a script is compiled afresh at every start."""

import sys

if __name__ == "__main__":
    # Empty stand-ins for the packages, whose real __init__ files import dspy.
    top = __file__.rsplit("/", 3)[0]
    for package in ("", ".guest", ".backends", ".backends.local"):
        module = sys.modules[f"sandbox_rlm{package}"] = type(sys)(f"sandbox_rlm{package}")
        module.__path__ = [top + package.replace(".", "/")]

    from sandbox_rlm.backends.local.supervisor import supervise

    supervise(root=sys.argv[1], host=int(sys.argv[2]), control=int(sys.argv[3]))
