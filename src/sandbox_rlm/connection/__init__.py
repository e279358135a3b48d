"""The host's way to the guest: attaching, acknowledging, replaying, and uploading."""

from .connection import Connection, Listener

__all__ = ["Connection", "Listener"]
