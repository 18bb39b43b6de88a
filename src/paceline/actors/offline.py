"""The collector for offline learning."""

import math
from collections.abc import Mapping

from paceline.actors.collector import Pacing, RolloutBatch
from paceline.actors.policy_snapshot import PolicySnapshot
from paceline.agents.agent import Agent
from paceline.core.rows import Segment, blank_segment


class OfflineCollector:
    """It gives no rows, but counts steps, so that updates are scheduled as usual."""

    def __init__(self, agents: Mapping[str, Agent]) -> None:
        self.steps, self.seconds = 0, {"env": 0.0, "acting": 0.0}
        self._each = 0  # Each policy's steps since the last cut.
        blank = {name: blank_segment(x.spec, x.memory) for name, x in agents.items()}
        self._empty = {name: Segment(x.rows[:0], x.decisions[:0]) for name, x in blank.items()}

    def advance(self, snapshot: PolicySnapshot, steps: float, pacer: Pacing) -> None:
        pacer.before_rounds(1, 1)
        each = math.ceil(steps / len(self._empty))
        self._each, self.steps = self._each + each, self.steps + each * len(self._empty)

    def cut(self) -> RolloutBatch:
        each, self._each = self._each, 0
        return RolloutBatch(self._empty, dict.fromkeys(self._empty, each), {}, [], each)
