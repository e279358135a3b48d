"""Loopback stand-ins for E2B and Superserve, for the vendors' unmodified SDKs to talk to.

They follow the vendors' published source and documentation, awkward parts included. Guests are plain subprocesses:
nothing confines them, and network rules are checked and can be asked about, but are not enforced.
"""

from .handle import StandIn

__all__ = ["StandIn"]
