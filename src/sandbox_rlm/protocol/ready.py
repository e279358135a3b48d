"""The guest's first line on each connection, and the only one that is not in a frame.

sandbox-rlm-ready <relay> <inbox, as UTF-8 in hexadecimal> <memory, or 0>
"""

from .lines import ProtocolError

_OPENING = b"sandbox-rlm-ready "


class Ready:
    def __init__(self, relay: str, inbox: str, memory: int | None) -> None:
        self.relay = relay  # differs if the relay was killed, and this is a new one
        self.inbox = inbox  # the directory for uploads
        self.memory = memory  # the most bytes that the guest can use

    def encode(self) -> bytes:
        """It begins by ending any half line that a login script has left."""
        inbox = self.inbox.encode(errors="surrogateescape").hex()
        return b"\n" + _OPENING + f"{self.relay} {inbox} {self.memory or 0}\n".encode()

    @staticmethod
    def decode(line: bytes) -> "Ready | None":
        """None for any other kind of line."""
        if not line.startswith(_OPENING):
            return None
        try:
            _, relay, inbox, memory = line.decode("ascii").split()
            return Ready(relay, bytes.fromhex(inbox).decode(errors="surrogateescape"), int(memory) or None)
        except ValueError:
            raise ProtocolError(f"a malformed first line: {line[:80]!r}") from None
