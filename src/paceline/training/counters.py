"""A run's totals, which carry over from one start to the next."""

import collections
import time
import uuid
from collections.abc import Callable, Collection, Mapping
from typing import Any

from paceline.actors.collector import RolloutBatch
from paceline.actors.episodes import Episode, EpisodeTracker
from paceline.core.archive import Archive


class Counters:
    def __init__(self, pool_totals: Callable[[], tuple[int, float]]) -> None:
        self.run_id = uuid.uuid4().hex
        self.policy_steps: dict[str, int] = {}
        """Each learning policy's steps that have reached the learner."""
        self.episodes = EpisodeTracker()
        """Of all the policies that learn."""
        self.policy_episodes = collections.defaultdict[str, EpisodeTracker](EpisodeTracker)
        self.applied_requests: list[str] = []
        """The names of the edit files from `paceline set` that have been applied."""
        self.demo_steps: dict[str, int] = {}
        self.stopped_by = ""
        """The stop condition that was met, if any."""
        self.time_spent = dict.fromkeys(("env", "acting", "waiting", "learning"), 0.0)
        """Seconds since this start. Learning overlaps the other three."""
        self._pool_totals, self._began = pool_totals, time.monotonic()
        self._earlier = {"seconds": 0.0, "restarts": 0, "longest_env_wait_s": 0.0}

    @property
    def steps(self) -> int:
        return sum(self.policy_steps.values())

    @property
    def seconds(self) -> float:
        return self._earlier["seconds"] + time.monotonic() - self._began

    def add(self, batch: RolloutBatch, steps: Mapping[str, int]) -> list[Episode]:
        """`steps` has each learning policy's new count. Returns their episodes that ended."""
        ended = []
        for name, (rows, _) in batch.segments.items():
            own = self.policy_episodes[name].add(rows, self.steps, name, batch.infos_by_row(name))
            if name in steps:
                ended += own
                self.policy_steps = self.policy_steps | {name: steps[name]}
        self.episodes.note(ended)
        return ended

    def policy_metrics(self, names: Collection[str]) -> dict[str, dict[str, float]]:
        episodes = {name: self.policy_episodes.get(name) or EpisodeTracker() for name in names}
        return {
            name: {"steps": self.policy_steps.get(name, 0), "episodes": own.count} | own.means
            for name, own in episodes.items()
        }

    def totals(self) -> dict[str, Any]:
        restarts, wait = self._pool_totals()
        return {
            "seconds": self.seconds,
            "restarts": self._earlier["restarts"] + restarts,
            "longest_env_wait_s": max(self._earlier["longest_env_wait_s"], wait),
        }

    def to_archive(self) -> Archive:
        saved = {
            "steps": self.steps,
            "policy_steps": self.policy_steps,
            "episodes": self.episodes.to_json(),
            "policy_episodes": {name: own.to_json() for name, own in self.policy_episodes.items()},
            "edits": list(self.applied_requests),
            "demos": dict(self.demo_steps),
            "stopped_by": self.stopped_by,
        }
        return Archive({"run": saved | self.totals()}, {})

    def restore(self, checkpoint: Archive) -> None:
        saved = checkpoint.header["run"]
        self.policy_steps, self.applied_requests = saved["policy_steps"], saved["edits"]
        self.stopped_by, self.demo_steps = saved["stopped_by"], saved["demos"]
        self.episodes.restore(saved["episodes"])
        for name, own in saved["policy_episodes"].items():
            self.policy_episodes[name].restore(own)
        self._earlier = {key: saved[key] for key in self._earlier}
