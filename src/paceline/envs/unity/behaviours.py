"""One of a game's behaviours on one team: its spaces, and its messages in Paceline's terms."""

from typing import Any

import numpy as np

from paceline.core.rows import Array
from paceline.core.spaces import Space
from paceline.envs.unity.sensors import Sensor
from paceline.errors import InputError

_MAX_ACTIONS = 2**20


class Behaviour:
    def __init__(self, brain: Any, sample: Any, package_version: str) -> None:
        """`sample` is the first message from one of its agents."""
        name, _, team = brain.name.partition("?team=")
        self.name, self.team = name.replace("/", "_").replace("\\", "_"), int(team or 0)
        self._sensors = [Sensor(one, package_version) for one in sample.observations]
        self.goals = [one.name for one in sample.observations if one.is_goal]
        self.depends_on_package = any(sensor.depends_on_package for sensor in self._sensors)
        """Whether the order of its values differs between versions of Unity's package."""
        self._continuous, self._branches = brain.actions.continuous, list(brain.actions.branches)
        self._is_old = not (self._continuous or self._branches)  # From before hybrid actions.
        if self._is_old and brain.old_is_continuous:
            self._continuous = sum(brain.old_sizes)
        elif self._is_old:
            self._branches = list(brain.old_sizes)
        if not self._sensors or not (self._continuous or self._branches):
            raise InputError(f"The behaviour {name} needs observations and actions. Add some.")
        counts = [*self._branches, self._continuous + 1]
        if min(counts) < 1 or sum(counts) > _MAX_ACTIONS:
            raise InputError(f"The behaviour {name} has an impossible number of actions. Check it.")
        size, last = self._continuous, tuple(float(n - 1) for n in self._branches)
        box = Space("Box", (size,), "float32", (-1.0,) * size, (1.0,) * size)
        choices = Space("MultiDiscrete", (len(last),), "int64", (0.0,) * len(last), last)
        self.observations = _together([sensor.space for sensor in self._sensors])
        self.actions = _together([space for space in (box, choices) if space.size])

    def observation(self, info: Any) -> Any:
        if len(info.observations) != len(self._sensors):
            raise InputError(f"The agents of {self.name} have different sensors. Make them alike.")
        arrays = tuple(map(Sensor.read, self._sensors, info.observations))
        return arrays if len(arrays) > 1 else arrays[0]

    def mask(self, info: Any) -> Array | None:
        return np.logical_not(info.forbidden[:]) if self._branches and any(info.forbidden) else None

    def write(self, action: Any, into: Any) -> None:
        parts = action if isinstance(action, tuple) else (action, action)
        continuous = parts[0].tolist() if self._continuous else []
        discrete = parts[1].tolist() if self._branches else []
        if self._is_old:
            into.add(old_vector=continuous + discrete)
        else:
            into.add(continuous=continuous, discrete=discrete)

    def read_action(self, action: Any) -> tuple[Any, Any]:
        """The continuous part and the discrete one, as a recording holds them."""
        parts = action.continuous[:], action.discrete[:]
        if not any(parts):
            parts = action.old_vector[: self._continuous], action.old_vector[self._continuous :]
        if [*map(len, parts)] != [self._continuous, len(self._branches)]:
            raise InputError(f"Its action does not fit {self.actions}.")
        return parts

    def write_idle(self, info: Any, into: Any) -> None:
        """For an agent that no policy plays: zeros, and the first choices that it allows."""
        forbidden = np.array(info.forbidden[:] or [False] * sum(self._branches), np.bool_)
        per_branch = np.split(forbidden, np.cumsum(self._branches, dtype=int))[:-1]
        choices = [part.argmin() for part in per_branch]
        self.write((np.zeros(self._continuous), np.array(choices, np.int64)), into)


def _together(spaces: list[Space]) -> Space:
    return Space("Tuple", children=tuple(enumerate(spaces))) if len(spaces) > 1 else spaces[0]
