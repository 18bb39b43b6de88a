"""Episode returns and lengths, added up from rows."""

import math
from typing import Any, NamedTuple

from paceline.data.rows import Records, Status

RECENT = 100


class Episode(NamedTuple):
    total_reward: float
    """The env's own reward, neither scaled nor discounted."""
    length: int
    terminated: bool = False
    """False if it was truncated."""
    env: int = 0
    steps: int = 0
    """The run's step count when it ended."""
    policy: str = ""


class Episodes:
    def __init__(self) -> None:
        self.count = 0
        self.running: dict[tuple[int, int], tuple[float, int]] = {}
        """The return and length so far, by env and agent."""
        self._recent: list[Episode] = []  # Replaced whole, so that any thread may read it.

    @property
    def return_mean(self) -> float:
        """Over the recent episodes."""
        return _mean([episode.total_reward for episode in self._recent])

    @property
    def length_mean(self) -> float:
        return _mean([episode.length for episode in self._recent])

    def add(self, rows: Records, steps: int = 0, policy: str = "") -> list[Episode]:
        """Returns the episodes that ended, but none lost to a fault. `steps` came before `rows`."""
        ended, running = [], self.running
        seats = zip(rows["env"].tolist(), rows["agent"].tolist(), strict=True)
        statuses, rewards = rows["status"].tolist(), rows["reward"][:, 0].tolist()
        for seat, status, reward in zip(seats, statuses, rewards, strict=True):
            total, length = running.pop(seat, (0.0, 0))
            steps += Status.FIRST < status < Status.LOST
            if status == Status.MIDDLE:
                running[seat] = total + reward, length + 1
            elif status == Status.FIRST:
                running[seat] = 0.0, 0
            elif status != Status.LOST:
                is_final = status == Status.TERMINATED
                ended.append(Episode(total + reward, length + 1, is_final, seat[0], steps, policy))
        self.note(ended)
        return ended

    def note(self, ended: list[Episode]) -> None:
        if ended:
            self.count += len(ended)
            self._recent = (self._recent + ended)[-RECENT:]

    def to_json(self) -> dict[str, Any]:
        return {"count": self.count, "recent": [episode[:2] for episode in self._recent]}

    def restore(self, saved: dict[str, Any]) -> None:
        self.count, self._recent = saved["count"], [Episode(*pair) for pair in saved["recent"]]


def _mean(values: list[float]) -> float:
    return math.fsum(values) / len(values) if values else math.nan
