"""Episode returns, lengths and successes, added up from rows."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from paceline.core.infos import SUCCESS, Info, is_success
from paceline.core.rows import Records, Status, completes_step
from paceline.core.slots import SlotTable

RECENT = 100

_SUMS = np.dtype(
    [
        *[("total_reward", np.float64), ("length", np.int64)],
        *[("group_reward", np.float64), ("first_step", np.int64), ("is_running", np.bool_)],
    ]
)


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
    info: Info = {}  # noqa: RUF012
    """What the env returned with the last step."""


class EpisodeTracker:
    def __init__(self) -> None:
        self.count = 0
        self._so_far = SlotTable(np.zeros((), _SUMS))
        self._recent: list[Episode] = []  # Replaced whole, so that any thread may read it.
        self._env_tells_success = False

    @property
    def running(self) -> dict[tuple[int, int], tuple[float, int, float, int]]:
        """By env and agent: the first four fields of an `Episode`, so far."""
        pairs = zip(self._so_far.slots(), self._so_far.values.tolist(), strict=True)
        return {slot: sums[:4] for slot, sums in pairs if sums[4]}

    @property
    def return_mean(self) -> float:
        """Over the recent episodes."""
        return _mean([episode.total_reward for episode in self._recent])

    @property
    def length_mean(self) -> float:
        return _mean([episode.length for episode in self._recent])

    @property
    def success_rate(self) -> float | None:
        """None until an episode has ended with `info["is_success"]`, true or false."""
        return (
            _mean([is_success(x.info) for x in self._recent]) if self._env_tells_success else None
        )

    @property
    def means(self) -> dict[str, float]:
        """By the name of the metric."""
        means = {"return_mean": self.return_mean, "length_mean": self.length_mean}
        return means if (rate := self.success_rate) is None else means | {"success_rate": rate}

    def add(
        self, rows: Records, steps: int = 0, policy: str = "", infos: Mapping[int, Info] = {}
    ) -> list[Episode]:
        """Returns the episodes that ended, but none lost to a fault.

        `steps` came before `rows`, and `infos` is by the index of a row.
        """
        if not len(rows):
            return []
        order, firsts, lasts, slots = self._so_far.group(rows)
        status, is_step = rows["status"][order], completes_step(rows)
        steps_after, is_step = (steps + is_step.cumsum())[order], is_step[order]

        # Sum each of the P parts of episodes that the rows hold.
        begins = status == Status.FIRST
        begins[1:] |= status[:-1] > Status.MIDDLE
        begins[firsts] = True
        parts, starts = begins.cumsum() - 1, begins.nonzero()[0]  # [N] and [P]
        sums = np.zeros(len(starts), _SUMS)
        sums["first_step"] = steps_after[starts] - is_step[starts]
        earlier = self._so_far.values[slots]
        goes_on = earlier["is_running"] & (status[firsts] != Status.FIRST)
        sums[parts[firsts[goes_on]]] = earlier[goes_on]
        sums["total_reward"] += np.bincount(parts, rows["reward"][order, 0] * is_step)
        sums["group_reward"] += np.bincount(parts, rows["group_reward"][order] * is_step)
        sums["length"] += np.bincount(parts[is_step], minlength=len(starts))
        sums["is_running"][parts[lasts]] = status[lasts] <= Status.MIDDLE
        self._so_far.values[slots] = sums[parts[lasts]]

        ends = (is_step & (status != Status.MIDDLE)).nonzero()[0]
        ends = ends[order[ends].argsort()]
        who = rows["env"][order[ends]], rows["agent"][order[ends]]
        columns = steps_after[ends], status[ends] == Status.TERMINATED, *who, order[ends]
        facts = zip(sums[parts[ends]].tolist(), *(x.tolist() for x in columns), strict=True)
        ended = [
            Episode._make((*own[:4], *rest, policy, infos.get(row, {})))
            for own, *rest, row in facts
        ]
        self.note(ended)
        return ended

    def note(self, ended: list[Episode]) -> None:
        if ended:
            self.count += len(ended)
            self._recent = (self._recent + ended)[-RECENT:]
            self._env_tells_success |= any(SUCCESS in episode.info for episode in ended)

    def to_json(self) -> dict[str, Any]:
        saved = {"count": self.count, "recent": [episode[:2] for episode in self._recent]}
        if self._env_tells_success:
            saved["successes"] = [is_success(episode.info) for episode in self._recent]
        return saved

    def restore(self, saved: dict[str, Any]) -> None:
        self.count, self._env_tells_success = saved["count"], "successes" in saved
        self._recent = [Episode(*pair) for pair in saved["recent"]]
        for at, has_succeeded in enumerate(saved.get("successes", ())):
            self._recent[at] = self._recent[at]._replace(info={SUCCESS: has_succeeded})


def _mean(values: list[float]) -> float:
    return math.fsum(values) / len(values) if values else math.nan
