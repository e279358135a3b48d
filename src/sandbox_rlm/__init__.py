"""Run the code that `dspy.RLM` writes in a real sandbox: E2B, Superserve or a confined local process."""

from importlib import metadata

from .fields.paths import Directory, File
from .fields.tables import DataFrame
from .interpreter import E2BInterpreter, SandboxInterpreter, SuperserveInterpreter
from .packages.installable import COMMON_PACKAGES
from .rlm.async_call import asyncify
from .watching import StepRecord, show

try:
    __version__ = metadata.version("sandbox-rlm")
except metadata.PackageNotFoundError:  # it was put on the path without being installed
    __version__ = "unknown"

__all__ = [
    "COMMON_PACKAGES",
    "DataFrame",
    "Directory",
    "E2BInterpreter",
    "File",
    "SandboxInterpreter",
    "StepRecord",
    "SuperserveInterpreter",
    "asyncify",
    "show",
]
