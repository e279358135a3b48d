"""The host's own Python as a confined child process. `docs/local-confinement.md` says what is and is not stopped.

`backend`, `sandbox`, `policy` and `environment` run in the host. `disk` and `scratch` run on both sides.
`launch` starts the rest in a bare Python for every sandbox, where each import costs start-up time: hence no `typing`,
`contextlib`, `pathlib` or `signal` in those modules.
"""

from sandbox_rlm.backends.local.backend import LocalBackend

__all__ = ["LocalBackend"]
