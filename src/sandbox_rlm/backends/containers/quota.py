"""Lets the calls that wait for one namespace's quota take turns."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator

from ..base import Throttled

_PAUSE_SECONDS = 1
_MEMORY_SECONDS = 60


class Quota:
    """Any thread may use it. Without it, every waiting call would run kubectl and make a Job for each free place."""

    def __init__(self) -> None:
        self._refused_at, self._refusal = -math.inf, ""
        self._turn = threading.Lock()

    @contextlib.contextmanager
    def asking(self) -> Iterator[None]:
        """For a while after a refusal, only one call at a time may ask for a pod. The others get that refusal."""
        since_refusal = time.monotonic() - self._refused_at
        needs_turn = since_refusal < _MEMORY_SECONDS
        if needs_turn and (since_refusal < _PAUSE_SECONDS or not self._turn.acquire(blocking=False)):
            raise Throttled(self._refusal)
        try:
            yield
        except Throttled as error:
            self._refused_at, self._refusal = time.monotonic(), str(error)
            raise
        finally:
            if needs_turn:
                self._turn.release()
