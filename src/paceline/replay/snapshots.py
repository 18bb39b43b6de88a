"""A snapshot of the replay storage, which another thread saves while steps are still added."""

import threading
from typing import NamedTuple

import numpy as np

from paceline.core.rows import Array, Segment


class Block:
    """The rows with ids in [start, stop), readable from another thread while the buffer fills.

    It is a view of the buffer, and becomes a copy only if its rows are about to be overwritten.
    """

    def __init__(self, start: int, view: Segment) -> None:
        self.start, self.stop = start, start + len(view.rows)
        self._segment = view
        self._lock = threading.RLock()

    def read(self) -> Segment:
        with self._lock:
            return Segment(*(np.array(part) for part in self._segment))

    def detach(self) -> None:
        with self._lock:
            self._segment = self.read()


class BufferSnapshot(NamedTuple):
    """A buffer at one moment, taken without copying its rows."""

    counters: dict[str, int]
    blocks: list[Block]
    priorities: Array | None
