"""An env under examination: the same env, noting in its `info` what training would let pass."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from paceline.core.specs import leaf_name
from paceline.envs.gymnasium import GymEnv
from paceline.envs.interface import StepWriter
from paceline.envs.source import EnvSource

PROBLEM, NOTE, STEP_SECONDS = "problem: ", "note: ", "seconds"


class CheckWrapper:
    """Both an `Env` and the `StepWriter` of the env inside it, so that it sees raw values."""

    def __init__(self, source: EnvSource) -> None:
        self._env = source.open()
        self.specs, self.episode_limit = self._env.specs, self._env.episode_limit
        self.teams = self._env.teams
        self._seen: set[tuple[str, str]] = set()
        self._out: StepWriter

    def reset(self, seed: int | None, out: StepWriter) -> None:
        self._out = out
        self._env.reset(seed, self)

    def step(self, actions: Mapping[str, Sequence[Any]], out: StepWriter) -> bool:
        self._own_seconds, began = 0.0, time.perf_counter()
        has_ended = self._env.step(actions, self)
        out.record({STEP_SECONDS: time.perf_counter() - began - self._own_seconds})
        return has_ended

    def receive(self, letter: Any) -> None:
        self._env.receive(letter)

    def close(self) -> None:
        self._env.close()

    def add(
        self, behaviour: str, agent: int, status: int, reward: Any, obs: Any, *more: Any
    ) -> None:
        began = time.perf_counter()
        self._out.add(behaviour, agent, status, reward, obs, *more)
        if isinstance(self._env, GymEnv):
            for path, _ in self.specs[behaviour].observations.leaves():
                space, value = self._env.wrapped.observation_space, obs
                for key in path:
                    space, value = space[key], value[key]
                if hasattr(space, "low"):
                    self._inspect(leaf_name(path), space, np.asarray(value))
        self._own_seconds = time.perf_counter() - began

    def record(self, info: Mapping[Any, Any]) -> None:
        """The env's own values are left out."""

    def post(self, letter: Any) -> None:
        self._out.post(letter)

    def _inspect(self, name: str, space: Any, value: Any) -> None:
        if value.dtype != space.dtype:
            self._say(
                NOTE,
                name,
                f"is {value.dtype}, but {space.dtype} is declared. Training converts it; return "
                f"{space.dtype} to silence this.",
            )
        with np.errstate(over="ignore", invalid="ignore"):
            value = value.astype(space.dtype).reshape(space.shape)
        for index in np.argwhere((value < space.low) | (value > space.high))[:1].tolist():
            at = tuple(index)
            bounds = f"[{space.low[at]:g}, {space.high[at]:g}]"
            self._say(
                PROBLEM,
                name,
                f"holds {value[at]:g} at {index}, outside its declared bounds {bounds}. Widen "
                "observation_space, or clip the value.",
            )

    def _say(self, level: str, name: str, text: str) -> None:
        if (level, name) not in self._seen:
            self._seen.add((level, name))
            self._out.record({f"{level}{name} {text}": 1})
