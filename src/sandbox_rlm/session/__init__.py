"""Steps on a machine: their deadlines, the tools that they call, the sandboxes that they nest and their live output."""

from .session import Job, Report, Session
from .step import Step
from .tools import ToolAborted, run_tool

__all__ = ["Job", "Report", "Session", "Step", "ToolAborted", "run_tool"]
