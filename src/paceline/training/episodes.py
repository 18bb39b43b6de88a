"""Episode returns and lengths, added up from rows."""

import collections
import math
import statistics
from typing import Any, NamedTuple

from paceline.data.rows import Records, Status

RECENT = 100


class Episode(NamedTuple):
    total: float
    """Of the env's own reward, neither scaled nor discounted."""
    length: int


class Episodes:
    def __init__(self) -> None:
        self.count = 0
        self.recent: collections.deque[Episode] = collections.deque(maxlen=RECENT)
        self.running: dict[tuple[int, int], Episode] = {}
        """By env and agent."""
        self.return_mean = self.length_mean = math.nan
        """Over the recent episodes."""

    def add(self, rows: Records) -> list[Episode]:
        """Returns the episodes that ended. One lost to a fault does not count."""
        ended = []
        fields = rows["env"], rows["agent"], rows["status"], rows["reward"][:, 0]
        for env, agent, status, reward in zip(*(f.tolist() for f in fields), strict=True):
            total, length = self.running.pop((env, agent), (0.0, 0))
            if status == Status.FIRST:
                self.running[env, agent] = Episode(0.0, 0)
            elif status == Status.MIDDLE:
                self.running[env, agent] = Episode(total + reward, length + 1)
            elif status != Status.LOST:
                ended.append(Episode(total + reward, length + 1))
        self.count += len(ended)
        self._remember(ended)
        return ended

    def to_json(self) -> dict[str, Any]:
        return {"count": self.count, "recent": list(self.recent)}

    def restore(self, saved: dict[str, Any]) -> None:
        self.count = saved["count"]
        self._remember([Episode(*episode) for episode in saved["recent"]])

    def _remember(self, episodes: list[Episode]) -> None:
        if episodes:
            self.recent.extend(episodes)
            self.return_mean, self.length_mean = map(
                statistics.fmean, zip(*self.recent, strict=True)
            )
