"""For `check`: times an env's steps, and reports observations that do not fit their space."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline.core.specs import leaf_name
from paceline.envs.interface import SimulatorWrapper, StepWriter
from paceline.envs.source import EnvSource

PROBLEM, NOTE, STEP_SECONDS = "problem: ", "note: ", "seconds"
"""Findings travel as metric keys with these prefixes."""


class CheckWrapper(SimulatorWrapper):
    """Also acts as the inner env's `StepWriter`, to see values before they are converted."""

    def __init__(self, source: EnvSource) -> None:
        super().__init__(source.open())
        self._seen: set[tuple[str, str]] = set()

    def reset(self, seed: int | None, out: StepWriter) -> None:
        self._out, self._overhead = out, 0.0
        self.inner.reset(seed, self)

    def step(self, actions: Mapping[str, Any], out: StepWriter) -> bool:
        self._overhead, began = 0.0, time.perf_counter()
        has_ended = self.inner.step(actions, self)
        out.record({STEP_SECONDS: time.perf_counter() - began - self._overhead})
        for error in self.inner.errors:
            self._report(PROBLEM, error, "Mend it.")
        return has_ended

    def add(
        self, behaviour: str, agent: int, status: int, reward: Any, obs: Any, *more: Any, **kw: Any
    ) -> None:
        began = time.perf_counter()
        self._out.add(behaviour, agent, status, reward, obs, *more, **kw)
        self._inspect_each(behaviour, obs)
        self._overhead += time.perf_counter() - began

    def add_batch(
        self, behaviour: str, envs: Any, status: Any, reward: Any, obs: Any, mask: Any = None
    ) -> None:
        """The instance has one env."""
        began = time.perf_counter()
        self._out.add_batch(behaviour, envs, status, reward, obs, mask)
        self._inspect_each(behaviour, obs)
        self._overhead += time.perf_counter() - began

    def add_final_info(self, behaviour: str, env: int, info: Mapping[Any, Any]) -> None:
        self._out.add_final_info(behaviour, env, info)

    def record(self, info: Mapping[Any, Any], weight: int = 1) -> None:
        """The env's own metrics are left out."""

    def send_to_trainer(self, message: Any) -> None:
        self._out.send_to_trainer(message)

    def _inspect_each(self, behaviour: str, obs: Any) -> None:
        """Only Gymnasium's kinds of env declare bounds."""
        if (declared := getattr(self.inner, "observation_space", None)) is None:
            return
        own = self.specs[behaviour].observations
        arrays = zip(own.leaves(), own.arrays(declared), own.arrays(obs), strict=True)
        for (path, _), space, value in arrays:
            if hasattr(space, "low"):
                self._inspect(leaf_name(path), space, np.asarray(value))

    def _inspect(self, name: str, space: Any, value: Any) -> None:
        if value.dtype != space.dtype:
            fix = f"Training converts it; return {space.dtype} to silence this."
            self._report(NOTE, name, f"is {value.dtype}, but {space.dtype} is declared. {fix}")
        with np.errstate(over="ignore", invalid="ignore"):
            value = value.astype(space.dtype).reshape(space.shape)
        for index in np.argwhere((value < space.low) | (value > space.high))[:1].tolist():
            at, fix = tuple(index), "Widen observation_space, or clip the value."
            bounds = f"its declared bounds [{space.low[at]:g}, {space.high[at]:g}]"
            self._report(PROBLEM, name, f"holds {value[at]:g} at {index}, outside {bounds}. {fix}")

    def _report(self, level: str, name: str, text: str) -> None:
        if (level, name) not in self._seen:
            self._seen.add((level, name))
            self._out.record({f"{level}{name} {text}": 1})
