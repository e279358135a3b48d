"""The host's own Python as a confined child process. `CONTRIBUTING.md` describes the layers that confine it.

    In the host:            `backend`, `sandbox`, `policy`, `warm`
    On both sides:          `plan`, `scratch`, `disk`
    In the warm parent:     `parent`
    Around each guest:      `supervisor` and `proof`, with `macos` or `linux`
    The layers on Linux:    `landlock`, `syscalls`, `namespaces`, `file_calls`

A cold start runs `launch` in a bare Python, where each import costs time. So what the supervisor imports does without
`typing`, `contextlib`, `pathlib` and `signal`.
"""

from sandbox_rlm.backends.local.backend import LocalBackend

__all__ = ["LocalBackend"]
