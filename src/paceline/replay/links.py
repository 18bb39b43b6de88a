"""Pointers between rows of the replay storage, kept as distances: half the size of ids."""

import numpy as np

from paceline.core.rows import Array

NO_ROW = -1


class Links:
    """Maps each stored row's id to the id of another row, or to NO_ROW.

    Distances are clipped to the storage's size, so a link to an evicted row may come back as a
    different evicted row.
    """

    def __init__(self, slots: int) -> None:
        self._distances: Array = np.zeros(slots, np.int32 if slots < 2**31 else np.int64)

    def __getitem__(self, ids: Array) -> Array:
        distances = self._distances[ids % len(self._distances)]
        return np.where(distances, ids + distances, NO_ROW)

    def __setitem__(self, ids: Array, others: Array | int) -> None:
        slots = len(self._distances)
        distances = np.maximum(np.minimum(others - ids, slots), -slots)
        self._distances[ids % slots] = np.where(others == NO_ROW, 0, distances)
