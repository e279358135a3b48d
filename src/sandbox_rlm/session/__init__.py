"""What lasts across steps: the sandbox, its workers, the tools that they call and the sandboxes that they nest."""

from .async_tools import called_from
from .nesting import is_nested
from .session import Session
from .step import Result, Step, StopRequest, Tool
from .tools import ToolAborted

__all__ = ["Result", "Session", "Step", "StopRequest", "Tool", "ToolAborted", "called_from", "is_nested"]
