"""How far the worker is with its step. The relay reads it from shared memory, even after the worker has died."""

import mmap

WAITING, RUNNING, FINISHING = range(3)


class Phase:
    def __init__(self) -> None:
        self._shared = mmap.mmap(-1, 1)

    def get(self) -> int:
        return self._shared[0]

    def set(self, phase: int) -> None:
        self._shared[0] = phase
