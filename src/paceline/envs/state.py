"""Adds the env's `state()` to each of its rows, for `critic_state`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from paceline.core.spaces import Space, describe
from paceline.envs.interface import NullWriter, Simulator, SimulatorWrapper, StepWriter
from paceline.errors import InputError
from paceline.settings.wrappers import env_attribute

_FIX = "Add one, or put the state in a Dict observation, and give its key as critic_state."


class StateWrapper(SimulatorWrapper):
    """Also acts as the inner simulator's `StepWriter`."""

    def __init__(self, inner: Simulator) -> None:
        super().__init__(inner)
        self.wrapped, self.is_dense = inner.wrapped, inner.is_dense
        if (declared := env_attribute(self.wrapped, "state_space")) is not None:
            space = describe(declared, "observation")
        else:  # Only an episode can show its shape.
            inner.reset(0, NullWriter())
            space = Space("Box", np.shape(self._read()), "float32")
        self.specs = {name: replace(spec, state=space) for name, spec in inner.specs.items()}

    def reset(self, seed: int | None, out: StepWriter) -> None:
        self._out, self._state = out, None
        self.inner.reset(seed, self)

    def step(self, actions: Mapping[str, Any], out: StepWriter) -> bool:
        self._state = None
        return self.inner.step(actions, self)

    def add(self, *row: Any, **more: Any) -> None:
        self._state = self._read() if self._state is None else self._state
        self._out.add(*row, **more | {"state": self._state})

    def add_batch(self, *rows: Any, **more: Any) -> None:
        raise InputError("add_batch carries no state. Use add, or give critic_state keys.")

    def add_final_info(self, behaviour: str, env: int, info: Mapping[Any, Any]) -> None:
        self._out.add_final_info(behaviour, env, info)

    def record(self, info: Mapping[Any, Any], weight: int = 1) -> None:
        self._out.record(info, weight)

    def send_to_trainer(self, message: Any) -> None:
        self._out.send_to_trainer(message)

    def _read(self) -> Any:
        """Gymnasium's classic envs keep `state` as an array, and not as a method."""
        try:
            state = state() if callable(state := env_attribute(self.wrapped, "state")) else state
        except NotImplementedError:
            state = None
        if state is None:
            raise InputError(f"critic_state=true needs the env to have a state() method. {_FIX}")
        return state
