"""Adds the env's `state()` to each of its rows, for `critic_state`."""

import reprlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from paceline.core.spaces import Space, UnsupportedSpace, describe
from paceline.envs.interface import NullWriter, Simulator, SimulatorWrapper, StepWriter
from paceline.errors import InputError
from paceline.settings.wrappers import env_attribute

_FIX = "Add one, or put the state in a Dict observation, and give its key as critic_state."


class StateWrapper(SimulatorWrapper):
    """Also acts as the inner simulator's `StepWriter`."""

    def __init__(self, inner: Simulator) -> None:
        super().__init__(inner)
        self.wrapped, self.is_dense = inner.wrapped, inner.is_dense
        self._first_shape: tuple[int, ...] | None = None  # Only if the env has no state_space.
        if (declared := env_attribute(self.wrapped, "state_space")) is not None:
            space = _described(declared)
        else:  # Only an episode can show its shape.
            inner.reset(0, NullWriter())
            self._first_shape = _shape_of(self._read())
            space = Space("Box", self._first_shape, "float32")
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
        if self._first_shape is not None and (shape := _shape_of(state)) != self._first_shape:
            raise InputError(
                f"state() had the shape {self._first_shape}, and now has {shape}. Keep to one "
                "shape, for example with zeros for the agents that have left."
            )
        return state


def _described(state_space: Any) -> Space:
    try:
        return describe(state_space, "observation")
    except UnsupportedSpace:
        raise InputError(
            f"critic_state=true cannot use the env's state_space, which is {state_space!r}. Make "
            "it a Gymnasium space of numbers, such as a Box."
        ) from None


def _shape_of(state: Any) -> tuple[int, ...]:
    try:
        return np.asarray(state, np.float32).shape
    except (TypeError, ValueError):
        raise InputError(
            f"state() returned {reprlib.repr(state)}. Return one array of numbers, or give the env "
            "a state_space, such as a Dict or a Tuple."
        ) from None
