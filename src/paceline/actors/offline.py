"""Offline learning's stand-in for a collector."""

import math
from collections.abc import Mapping

import numpy as np

from paceline.actors.collector import Pacing, RolloutBatch
from paceline.actors.policy_snapshot import PolicySnapshot
from paceline.agents.agent import Agent
from paceline.core.rows import Segment


class OfflineCollector:
    """It brings no rows, but its steps earn updates as usual."""

    def __init__(self, agents: Mapping[str, Agent]) -> None:
        self.steps, self.seconds = 0, {"env": 0.0, "acting": 0.0}
        self._each = 0
        self._nothing = {
            name: Segment(
                np.zeros(0, x.spec.row_dtype), np.zeros(0, x.spec.decision_dtype(x.memory))
            )
            for name, x in agents.items()
        }

    def advance(self, snapshot: PolicySnapshot, steps: float, pacer: Pacing) -> None:
        pacer.before_rounds(1, 1)
        each = math.ceil(steps / len(self._nothing))
        self._each, self.steps = self._each + each, self.steps + each * len(self._nothing)

    def cut(self) -> RolloutBatch:
        each, self._each = self._each, 0
        return RolloutBatch(
            self._nothing, dict.fromkeys(self._nothing, each), {}, [], offline_steps=each
        )
