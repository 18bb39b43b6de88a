"""For `her`: an env that is never played. Each round computes the rewards for a batch of goals."""

from collections.abc import Mapping
from typing import Any

from paceline.core.rows import Array, Status
from paceline.core.spaces import Space
from paceline.core.specs import Spec
from paceline.envs.gymnasium import BEHAVIOUR
from paceline.envs.interface import NullWriter, SimulatorWrapper, StepWriter
from paceline.envs.source import EnvSource
from paceline.replay.hindsight import goal_function

_UNUSED = Space("Box", (1,), "float32", (0.0,), (0.0,))


class GoalWrapper(SimulatorWrapper):
    def __init__(self, source: EnvSource, env_params: Mapping[str, Any]) -> None:
        super().__init__(source.open())
        self.inner.receive_from_trainer(env_params)
        self.specs, self.teams = {BEHAVIOUR: Spec(_UNUSED, _UNUSED)}, {}
        self._compute = goal_function(self.inner.wrapped)

    def receive_from_trainer(self, message: tuple[Array, Array]) -> None:
        self._goals = message

    def reset(self, seed: int | None, out: StepWriter) -> None:
        self.inner.reset(seed, NullWriter())  # Its methods may need what `reset` sets.
        out.add(BEHAVIOUR, 0, Status.FIRST, 0.0, [0.0])

    def step(self, actions: Mapping[str, Any], out: StepWriter) -> bool:
        out.send_to_trainer(self._compute(*self._goals))
        out.add(BEHAVIOUR, 0, Status.MIDDLE, 0.0, [0.0])
        return False
