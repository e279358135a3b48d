"""Lets a user see each step: `on_step`, `show` and `record_dir`."""

from .display import show
from .records import Chart, StepRecord, ToolCall
from .watcher import Watcher

__all__ = ["Chart", "StepRecord", "ToolCall", "Watcher", "show"]
