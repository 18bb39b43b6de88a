"""Offline learning's stand-in for a collector."""

import math
from collections.abc import Mapping

import numpy as np

from paceline.data.agent import Agent
from paceline.data.rows import Segment
from paceline.training.collector import Haul
from paceline.training.lineup import Lineup
from paceline.training.pacer import Pacer


class Playback:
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

    def advance(self, lineup: Lineup, steps: float, pacer: Pacer) -> None:
        pacer.before_rounds(1, 1)
        each = math.ceil(steps / len(self._nothing))
        self._each, self.steps = self._each + each, self.steps + each * len(self._nothing)

    def cut(self) -> Haul:
        each, self._each = self._each, 0
        return Haul(self._nothing, dict.fromkeys(self._nothing, each), {}, [], revisited=each)
