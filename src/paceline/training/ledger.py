"""A run's running totals, which carry over from one start to the next."""

import time
import uuid
from typing import Any

from paceline.training.episodes import Episodes
from paceline.workers.pool import Pool


class Ledger:
    def __init__(self) -> None:
        self.run_id = uuid.uuid4().hex
        self.steps = 0
        """Those that have reached the learner."""
        self.episodes = Episodes()
        self.edits: list[str] = []
        """The requests from other processes that have been applied."""
        self.pool: Pool | None = None
        self._began = time.monotonic()
        self._earlier = {"seconds": 0.0, "restarts": 0, "longest_env_wait_s": 0.0}

    @property
    def seconds(self) -> float:
        return self._earlier["seconds"] + time.monotonic() - self._began

    def totals(self) -> dict[str, Any]:
        restarts, wait = (self.pool.restarts, self.pool.longest_wait) if self.pool else (0, 0.0)
        return {
            "seconds": self.seconds,
            "restarts": self._earlier["restarts"] + restarts,
            "longest_env_wait_s": max(self._earlier["longest_env_wait_s"], wait),
        }

    def to_json(self) -> dict[str, Any]:
        counts = {"steps": self.steps, "episodes": self.episodes.to_json()}
        return {**counts, "edits": list(self.edits), **self.totals()}

    def restore(self, saved: dict[str, Any]) -> None:
        self.steps, self.edits = saved["steps"], saved["edits"]
        self.episodes.restore(saved["episodes"])
        self._earlier = {key: saved[key] for key in self._earlier}
