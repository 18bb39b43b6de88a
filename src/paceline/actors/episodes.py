"""Episode returns and lengths, added up from rows."""

import math
from typing import Any, NamedTuple

from paceline.core.rows import Records, Status

RECENT = 100


class Episode(NamedTuple):
    total_reward: float
    """The env's own reward, neither scaled nor discounted."""
    length: int
    group_reward: float = 0.0
    """The part of `total_reward` that a game paid to the agent's whole group."""
    first_step: int = 0
    steps: int = 0
    """The run's step count when it ended."""
    terminated: bool = False
    """False if it was truncated."""
    env: int = 0
    agent: int = 0
    policy: str = ""


class EpisodeTracker:
    def __init__(self) -> None:
        self.count = 0
        self.running: dict[tuple[int, int], tuple[float, int, float, int]] = {}
        """By env and agent: the first four fields of an `Episode`, so far."""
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
        slots = zip(rows["env"].tolist(), rows["agent"].tolist(), strict=True)
        columns = (x.tolist() for x in (rows["status"], rows["reward"][:, 0], rows["group_reward"]))
        for slot, status, reward, share in zip(slots, *columns, strict=True):
            total, length, shared, began = running.pop(slot, (0.0, 0, 0.0, steps))
            steps += Status.FIRST < status < Status.LOST
            sums = total + reward, length + 1, shared + share, began
            if status == Status.MIDDLE:
                running[slot] = sums
            elif status == Status.FIRST:
                running[slot] = 0.0, 0, 0.0, steps
            elif status != Status.LOST:
                env, agent = slot
                ended.append(Episode(*sums, steps, status == Status.TERMINATED, env, agent, policy))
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
