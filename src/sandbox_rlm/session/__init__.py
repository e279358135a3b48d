"""What lasts across steps: the sandbox, its workers, the tools that they call and the sandboxes that they nest."""

from .async_tools import called_from
from .session import Session
from .step import Result, Step, StepFailed, StopRequest
from .tools import ToolAborted, run_tool

__all__ = ["Result", "Session", "Step", "StepFailed", "StopRequest", "ToolAborted", "called_from", "run_tool"]
