"""The inputs and outputs that ML-Agents' Behavior Parameters expect of a model."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from paceline.agents.agent import Agent
from paceline.core.policy import Decision
from paceline.core.rows import Array, Observations
from paceline.core.spaces import Space
from paceline.envs.unity.settings import PADDING
from paceline.errors import InputError
from paceline.tools.export.forms import Form

_UNITY_VERSION = 3


class Unity(Form):
    """Every input is float32. Both the sampled and the deterministic actions are outputs."""

    def __init__(self, agent: Agent) -> None:
        if agent.acting_spec.is_partial:
            problem = "Unity gives a model every sensor, and this agent reads only some."
            raise InputError(f"{problem} Export it with --form plain.")
        super().__init__(agent)

    def inputs(self, obs: Observations, mask: Array, memory: Array) -> dict[str, Array]:
        inputs = {}
        for number, (name, leaf) in enumerate(self.spec.inputs.items()):
            x = obs[name][..., :-1] if leaf.kind == "Sequence" else obs[name] / _pixel_scale(leaf)
            inputs[f"obs_{number}"] = x.astype(np.float32).reshape(len(x), *(x.shape[1:] or [1]))
        others = {"action_masks": mask.astype(np.float32), "recurrent_in": memory[:, None]}
        return inputs | {name: x for name, x in others.items() if x.size}

    def expected(self, obs: Observations, mask: Array, memory: Array) -> dict[str, Any]:
        return self._outputs(self._agents_decision(obs, mask, memory))

    def _outputs(self, decision: Decision) -> dict[str, Any]:
        state = {"recurrent_out": decision.memory[:, None, : self.memory]} if self.memory else {}
        return {f"deterministic_{name}": x for name, x in self._actions(decision).items()} | state

    def _act(self, inputs: Mapping[str, Any], noise: Any) -> dict[str, Any]:
        obs = {}
        for number, (name, leaf) in enumerate(self.spec.inputs.items()):
            x = inputs[f"obs_{number}"]
            if leaf.kind == "Sequence":
                present = (jnp.sum(x * x, axis=-1, keepdims=True) >= PADDING).astype(x.dtype)
                x = jnp.concatenate([x * present, present], axis=-1)
            obs[name] = x * _pixel_scale(leaf) if _pixel_scale(leaf) > 1 else x
        given = obs, inputs.get("action_masks"), inputs.get("recurrent_in")
        sampled, deterministic = self._decide(*given, noise), self._decide(*given, None)
        return self._actions(sampled) | self._outputs(deterministic)

    def _actions(self, decision: Decision) -> dict[str, Any]:
        leaves = zip(self.spec.actions.leaves(), self._leaves(decision), strict=True)
        boxes = [x.reshape(len(x), -1) for (_, leaf), x in leaves if leaf.kind == "Box"]
        actions = {}
        if boxes:
            actions["continuous_actions"] = jnp.concatenate(boxes, axis=1, dtype=jnp.float32)
        return actions | ({"discrete_actions": decision.discrete} if self.spec.branches else {})

    def _constants(self) -> dict[str, Array]:
        constants: dict[str, Any] = {"version_number": [_UNITY_VERSION]}
        constants["memory_size"] = [self.memory]
        if self.spec.continuous:
            constants["continuous_action_output_shape"] = [self.spec.continuous]
        if self.spec.branches:
            constants["discrete_action_output_shape"] = [self.spec.branches]
        return {name: np.array(values, np.float32) for name, values in constants.items()}


def _pixel_scale(leaf: Space) -> int:
    """The factor from Unity's values to the agent's: Unity's images run from 0 to 1."""
    return 255 if leaf.kind == "Box" and leaf.dtype == "uint8" else 1
