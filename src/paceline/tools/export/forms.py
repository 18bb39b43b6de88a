"""The form of an exported model, which is its inputs and outputs, and the plain form."""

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
from paceline.errors import InputError
from paceline.nets import policy
from paceline.tools.export.graph import Graph
from paceline.tools.export.rules import RULES


class Form(ABC):
    def __init__(self, agent: Agent) -> None:
        if not isinstance(agent, NetworkAgent):
            raise InputError("Only built-in algorithms are exported. Use your framework's tools.")
        self.spec, self._policy = agent.acting_spec, agent.compiled_policy()
        self._parts = self._policy.parts
        self.memory, self._wrappers = policy.state_width(self._parts.trunk), agent.wrappers

    @abstractmethod
    def inputs(self, obs: Observations, mask: Array, memory: Array) -> dict[str, Array]:
        """The model's inputs, for a batch as a `Policy` takes it."""

    @abstractmethod
    def expected(self, obs: Observations, mask: Array, memory: Array) -> dict[str, Any]:
        """The model's deterministic outputs for that batch, by name, from the agent itself."""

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

    def _agents_decision(self, obs: Observations, mask: Array, memory: Array) -> Decision:
        return self._policy(obs, mask, memory, np.zeros((len(mask), 2), np.uint32), True)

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

    def expected(self, obs: Observations, mask: Array, memory: Array) -> dict[str, Any]:
        return self._outputs(self._agents_decision(obs, mask, memory))

    def _outputs(self, decision: Decision) -> dict[str, Any]:
        names = [action_name(path) for path, _ in self.spec.actions.leaves()]
        state = {"next_state": decision.memory[:, : self.memory]} if self.memory else {}
        return dict(zip(names, self._leaves(decision), strict=True)) | state

    def _act(self, inputs: Mapping[str, Any], noise: Any) -> dict[str, Any]:
        obs = {name: inputs[name] for name in self.spec.inputs}
        noise = noise if self._is_sampled else None
        decision = self._decide(obs, inputs.get("action_mask"), inputs.get("state"), noise)
        return self._outputs(decision)
