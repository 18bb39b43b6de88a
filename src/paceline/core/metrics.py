"""Running means of named numbers, in bounded memory."""

import math
from collections.abc import Mapping

MAX_KEYS = 256
SUM_SUFFIX = "/sum"
"""A key with this suffix is summed rather than averaged."""


class MetricAccumulator:
    """Means by key. Non-finite values are left out, and so are keys beyond `MAX_KEYS`."""

    def __init__(self) -> None:
        self.sums: dict[str, tuple[float, float]] = {}
        """For each key: the weighted total, and the weight."""

    def add(self, key: str, value: float, weight: float = 1) -> None:
        if weight and math.isfinite(value) and (key in self.sums or len(self.sums) < MAX_KEYS):
            total, count = self.sums.get(key, (0.0, 0))
            self.sums[key] = total + value * weight, count + weight

    def merge(self, sums: Mapping[str, tuple[float, float]]) -> None:
        for key, (total, weight) in sums.items():
            self.add(key, total / weight, weight)

    def take(self) -> dict[str, tuple[float, float]]:
        """Return the sums so far, and reset them."""
        sums, self.sums = self.sums, {}
        return sums

    def take_means(self) -> dict[str, float]:
        return {
            key: total / (1 if key.endswith(SUM_SUFFIX) else weight)
            for key, (total, weight) in self.take().items()
        }
