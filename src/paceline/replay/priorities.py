"""Sampling in proportion to priority, for prioritised replay (arXiv:1511.05952)."""

import numpy as np

from paceline.core.rows import Array


class SumTree:
    """Non-negative weights in a binary tree whose every node is the sum of its two children."""

    def __init__(self, size: int) -> None:
        self._depth = max(1, (size - 1).bit_length())
        self._first_leaf = 1 << self._depth
        self._nodes = np.zeros(2 * self._first_leaf)
        self.weights = self._nodes[self._first_leaf : self._first_leaf + size]
        """A view of the leaves. Change them only through `set`."""
        self.largest = 1.0
        """The largest weight ever set, which new steps get so that each is soon replayed."""

    def set(self, slots: Array, weights: Array) -> None:
        self.largest = float(np.max(weights, initial=self.largest))
        nodes = slots + self._first_leaf
        self._nodes[nodes] = weights
        for _ in range(self._depth):
            nodes = nodes // 2
            self._nodes[nodes] = self._nodes[2 * nodes] + self._nodes[2 * nodes + 1]

    def sample(self, rng: np.random.Generator, count: int) -> Array:
        """`count` slots, each drawn with probability weight / total."""
        remaining = rng.random(count) * self._nodes[1]
        nodes = np.ones(count, np.int64)
        for _ in range(self._depth):
            left = self._nodes[2 * nodes]
            # Rounding must never lead into an empty subtree.
            go_right = (remaining >= left) & (self._nodes[2 * nodes + 1] > 0)
            remaining -= left * go_right
            nodes = 2 * nodes + go_right
        return nodes - self._first_leaf
