"""Waits for one step on the caller's thread: hands on what the guest sends, and keeps the deadline."""

import math
import time
from collections.abc import Callable

from ..connection import Channel, Ended, Event
from ..protocol.limits import HEARTBEAT_SECONDS, MiB
from ..protocol.lines import ProtocolError
from ..protocol.messages import Done, Interrupt, encode

_GRACE_SECONDS = 4
_SLOWEST_READING = 10 * MiB  # a second
_REPEAT_SECONDS = 1
_MISSED_HEARTBEATS = 6


class Step:
    """It exists from the moment `execute` is called, so that an early `interrupt` is not lost."""

    def __init__(self, number: int, timeout: float | None, on_timeout: str) -> None:
        self.number = number
        self.stop_reason: str | None = None
        self._timeout = timeout
        self._on_timeout = on_timeout
        self._channel: Channel | None = None
        self._deadline = self._kill_at = self._stopped_until = math.inf
        self._grace: float = _GRACE_SECONDS
        self._interrupt_at = 0.0
        self._stopped_at: float | None = None
        self._heard = self._quiet_spells = 0
        self._listen_at = 0.0

    def interrupt(self) -> None:
        self.stop_reason = self.stop_reason or "The step was interrupted."
        if self._channel:
            self._channel.wake()

    def allow_for_inputs(self, size: int) -> None:
        """The guest cannot stop while it reads or copies inputs, and should not be killed for that."""
        self._grace += size / _SLOWEST_READING

    def stop_clock(self, until: float) -> None:
        """However often the guest asks, the clock runs again from the first request's `until`."""
        self._stopped_at = self._stopped_at or time.monotonic()
        self._stopped_until = min(self._stopped_until, until)

    def restart_clock(self) -> None:
        if self._stopped_at:
            self._deadline += max(min(time.monotonic(), self._stopped_until) - self._stopped_at, 0)
        self._stopped_at = None

    def run(
        self, channel: Channel, line: bytes, on_event: Callable[[Event], None], on_stop: Callable[[], None]
    ) -> tuple[Done, bytes]:
        """Ctrl-C, or whatever else a signal handler raises, comes out once the step has stopped or been killed."""
        self._channel = channel
        self._deadline = time.monotonic() + (self._timeout or math.inf)
        try:
            return self._send_and_wait(channel, line, on_event, on_stop)
        except (Ended, ProtocolError):
            raise
        except BaseException:
            try:
                self.interrupt()
                self._send_and_wait(channel, line, on_event, on_stop)
            except Ended as reason:
                channel.end(reason)
            finally:
                if not channel.result_of(self.number):
                    channel.end(Ended("The step was interrupted again before it had stopped."))
            raise

    def _send_and_wait(
        self, channel: Channel, line: bytes, on_event: Callable[[Event], None], on_stop: Callable[[], None]
    ) -> tuple[Done, bytes]:
        channel.begin_step(self.number, line)
        while not (result := channel.result_of(self.number)):
            channel.raise_if_ended()
            if event := channel.next_event(self._keep_time(channel, on_stop)):
                on_event(event)
        for event in channel.events_before_done():
            on_event(event)
        return result

    def _keep_time(self, channel: Channel, on_stop: Callable[[], None]) -> float:
        """Do what is due, and say how long until the next thing is."""
        now = time.monotonic()
        self._listen(channel, now)
        deadline = max(self._deadline, self._stopped_until) if self._stopped_at else self._deadline
        if not self.stop_reason:
            if now < deadline:
                return min(deadline, self._listen_at) - now
            overdue = f"The step timed out: it ran past execution_timeout ({self._timeout:g} s)."
            if self._on_timeout == "kill":
                raise Ended(f'{overdue} Raise it, or set on_timeout="interrupt" to stop the step and keep the state.')
            self.stop_reason = overdue
        if now >= self._kill_at:
            raise Ended(f"{self.stop_reason} It did not stop within {self._grace:.0f} s, so the sandbox was deleted.")
        if now >= self._interrupt_at:
            channel.send(encode(Interrupt(self.number)))
            if self._kill_at == math.inf:
                on_stop()
                self._kill_at = time.monotonic() + self._grace
            self._interrupt_at = now + _REPEAT_SECONDS
        return max(min(self._interrupt_at, self._kill_at) - time.monotonic(), 0)

    def _listen(self, channel: Channel, now: float) -> None:
        # Spells are counted, not timed, so a host that was itself frozen does not blame the guest.
        if now >= self._listen_at:
            self._quiet_spells = self._quiet_spells + 1 if channel.chunks_heard == self._heard else 0
            self._heard, self._listen_at = channel.chunks_heard, now + HEARTBEAT_SECONDS
            if self._quiet_spells > _MISSED_HEARTBEATS:
                raise Ended(f"The sandbox went silent for {_MISSED_HEARTBEATS * HEARTBEAT_SECONDS} s during a step.")
