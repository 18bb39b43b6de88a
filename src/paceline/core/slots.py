"""State for each (env, agent) pair, read and written for many rows at once."""

from typing import Any, NamedTuple

import numpy as np

from paceline.core.rows import Array, Records


class SlotGroups(NamedTuple):
    """N rows, grouped by their S agent slots. Within a slot they stay in order."""

    order: Array  # [N], the indices of the rows
    firsts: Array  # [S], each slot's first position in `order`
    lasts: Array  # [S]
    indices: Array  # [S], into `SlotTable.values`


class SlotTable:
    """A record for each agent slot that has been seen."""

    def __init__(self, blank: np.ndarray[Any, Any]) -> None:
        """`blank` is the record of a new slot, with shape ()."""
        self._blank, self._keys = blank, np.zeros(0, np.int64)
        self.values: Records = np.zeros(0, blank.dtype)

    def slots(self) -> list[tuple[int, int]]:
        """The (env, agent) of each of `values`."""
        return [divmod(key, 2**32) for key in self._keys.tolist()]

    def group(self, rows: Records) -> SlotGroups:
        """Adds a record for each new slot. `rows` must not be empty."""
        keys = rows["env"].astype(np.int64) << 32 | rows["agent"]
        order = keys.argsort(kind="stable")
        keys = keys[order]
        edges = np.concatenate([[True], keys[1:] != keys[:-1], [True]]).nonzero()[0]
        keys = keys[edges[:-1]]
        indices = self._keys.searchsorted(keys)
        if (is_new := self._keys.searchsorted(keys, "right") == indices).any():
            self._keys = np.insert(self._keys, indices[is_new], keys[is_new])
            self.values = np.insert(self.values, indices[is_new], self._blank)
            indices = self._keys.searchsorted(keys)
        return SlotGroups(order, edges[:-1], edges[1:] - 1, indices)
