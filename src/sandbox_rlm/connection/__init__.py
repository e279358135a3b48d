"""One sandbox's life: its private loop, the retries that get it, its lease, the channel to it and its deletion."""

from .channel import Channel, Ended, Event, Pending, broken_protocol
from .connection import OURS, SESSION_TAG, Connection
from .lease import Expired

__all__ = ["OURS", "SESSION_TAG", "Channel", "Connection", "Ended", "Event", "Expired", "Pending", "broken_protocol"]
