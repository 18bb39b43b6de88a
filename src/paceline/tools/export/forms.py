"""The two sets of inputs and outputs that an exported model can have."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from paceline.agents.agent import Agent
from paceline.algos.shared.network_agent import NetworkAgent
from paceline.core.codecs import ActionCodec, action_name
from paceline.core.policy import Decision
from paceline.core.rows import Array, Observations
from paceline.core.spaces import Space
from paceline.envs.unity.settings import PADDING
from paceline.errors import InputError
from paceline.nets import policy
from paceline.tools.export.graph import Graph
from paceline.tools.export.rules import RULES

_UNITY_VERSION = 3


class Form(ABC):
    def __init__(self, agent: Agent) -> None:
        if not isinstance(agent, NetworkAgent):
            raise InputError("Only built-in algorithms are exported. Use your framework's tools.")
        self.spec, self._parts = agent.acting_spec, agent.compiled_policy().parts
        self.memory, self._wrappers = policy.state_width(self._parts.trunk), agent.wrappers

    @abstractmethod
    def inputs(self, obs: Observations, mask: Array, memory: Array) -> dict[str, Array]:
        """The model's inputs, for a batch as a `Policy` takes it."""

    @abstractmethod
    def expected(self, decision: Decision) -> dict[str, Any]:
        """The model's outputs, by name, for a deterministic decision."""

    @abstractmethod
    def _act(self, inputs: Mapping[str, Any], noise: Any) -> dict[str, Any]:
        """The function that is traced."""

    def model(self) -> Any:
        graph, blank = Graph(RULES), np.zeros(1, self.spec.row_dtype)
        obs = {name: blank[name] for name in self.spec.inputs}
        example = self.inputs(obs, blank["mask"], np.zeros((1, self.memory), np.float32))
        inputs = {name: graph.input(name, x.shape[1:], x.dtype) for name, x in example.items()}
        noise = graph.noise(policy.noise_columns(self._parts.trunk))
        outputs = graph.call(self._act, inputs, noise)
        for name, value in (self._constants() | outputs).items():
            graph.output(name, value)
        wrappers = [wrapper.name for wrapper in self._wrappers]
        return graph.model({"wrappers": json.dumps(wrappers)} if wrappers else {})

    def _constants(self) -> dict[str, Array]:
        return {}

    def _decide(self, obs: Mapping[str, Any], mask: Any, memory: Any, noise: Any) -> Decision:
        count = len(next(iter(obs.values())))
        mask = jnp.zeros((count, 0), bool) if mask is None else mask > 0
        memory = jnp.zeros((count, 0)) if memory is None else memory.reshape(count, -1)
        return policy.decide(self._parts, obs, mask, memory, noise)

    def _leaves(self, decision: Decision) -> list[Any]:
        """Each array of the action, [N, *shape], as the env takes it."""
        return ActionCodec.of(self.spec).leaves(decision.continuous, decision.discrete, jnp)


class Plain(Form):
    """Observations and actions as the env has them."""

    def __init__(self, agent: Agent, is_sampled: bool) -> None:
        super().__init__(agent)
        self._is_sampled = is_sampled

    def inputs(self, obs: Observations, mask: Array, memory: Array) -> dict[str, Array]:
        inputs = {name: x.astype(np.int64) if x.dtype == np.int32 else x for name, x in obs.items()}
        others = {"action_mask": mask.astype(np.float32), "state": memory}
        return inputs | {name: x for name, x in others.items() if x.size}

    def expected(self, decision: Decision) -> dict[str, Any]:
        names = [action_name(path) for path, _ in self.spec.actions.leaves()]
        state = {"next_state": decision.memory[:, : self.memory]} if self.memory else {}
        return dict(zip(names, self._leaves(decision), strict=True)) | state

    def _act(self, inputs: Mapping[str, Any], noise: Any) -> dict[str, Any]:
        obs = {name: inputs[name] for name in self.spec.inputs}
        noise = noise if self._is_sampled else None
        decision = self._decide(obs, inputs.get("action_mask"), inputs.get("state"), noise)
        return self.expected(decision)


class Unity(Form):
    """What ML-Agents' Behavior Parameters expect of a model. Every input is float32."""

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

    def expected(self, decision: Decision) -> dict[str, Any]:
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
        return self._actions(sampled) | self.expected(deterministic)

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
