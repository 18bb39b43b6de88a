"""A run's running totals, which carry over from one start to the next."""

import collections
import time
import uuid
from collections.abc import Collection, Mapping
from typing import Any

from paceline.data.rows import Segment
from paceline.training.cluster.fleet import Fleet
from paceline.training.episodes import Episode, Episodes
from paceline.workers.pool import Pool


class Ledger:
    def __init__(self) -> None:
        self.run_id = uuid.uuid4().hex
        self.policy_steps: dict[str, int] = {}
        """Those that have reached the learner."""
        self.episodes = Episodes()
        """Of all the policies that learn."""
        self.policy_episodes = collections.defaultdict[str, Episodes](Episodes)
        self.edits: list[str] = []
        """The requests from other processes that have been applied."""
        self.demos: dict[str, int] = {}
        """Each policy's demonstrated steps."""
        self.stopped_by = ""
        """The stop condition that was met, if any."""
        self.pool: Pool | Fleet | None = None
        self._began = time.monotonic()
        self._earlier = {"seconds": 0.0, "restarts": 0, "longest_env_wait_s": 0.0}

    @property
    def steps(self) -> int:
        return sum(self.policy_steps.values())

    @property
    def seconds(self) -> float:
        return self._earlier["seconds"] + time.monotonic() - self._began

    def add(self, segments: Mapping[str, Segment], steps: Mapping[str, int]) -> list[Episode]:
        """`steps` has each learning policy's new count. Returns their episodes that ended."""
        ended = []
        for name, segment in segments.items():
            own = self.policy_episodes[name].add(segment.rows, self.steps, name)
            if name in steps:
                ended += own
                self.policy_steps = self.policy_steps | {name: steps[name]}
        self.episodes.note(ended)
        return ended

    def policy_figures(self, names: Collection[str]) -> dict[str, dict[str, float]]:
        episodes = {name: self.policy_episodes.get(name) or Episodes() for name in names}
        return {
            name: {"steps": self.policy_steps.get(name, 0), "episodes": own.count}
            | {"return_mean": own.return_mean, "length_mean": own.length_mean}
            for name, own in episodes.items()
        }

    def totals(self) -> dict[str, Any]:
        restarts, wait = (self.pool.restarts, self.pool.longest_wait) if self.pool else (0, 0.0)
        return {
            "seconds": self.seconds,
            "restarts": self._earlier["restarts"] + restarts,
            "longest_env_wait_s": max(self._earlier["longest_env_wait_s"], wait),
        }

    def to_json(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "policy_steps": self.policy_steps,
            "episodes": self.episodes.to_json(),
            "policy_episodes": {name: own.to_json() for name, own in self.policy_episodes.items()},
            "edits": list(self.edits),
            "demos": dict(self.demos),
            "stopped_by": self.stopped_by,
            **self.totals(),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.policy_steps, self.edits = saved["policy_steps"], saved["edits"]
        self.stopped_by, self.demos = saved["stopped_by"], saved["demos"]
        self.episodes.restore(saved["episodes"])
        for name, own in saved["policy_episodes"].items():
            self.policy_episodes[name].restore(own)
        self._earlier = {key: saved[key] for key in self._earlier}
