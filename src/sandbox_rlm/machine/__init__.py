"""One sandbox's life: its private loop, the retries that get it, its lease, the channel to it and its deletion."""

from .channel import Channel, Ended, Event, Pending, broken_protocol
from .lease import Expired
from .machine import OURS, SESSION_TAG, Machine

__all__ = ["OURS", "SESSION_TAG", "Channel", "Ended", "Event", "Expired", "Machine", "Pending", "broken_protocol"]
