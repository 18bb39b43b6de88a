"""The inputs and outputs that the Godot RL Agents plugin expects of a model."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from paceline.agents.agent import Agent
from paceline.core.policy import Decision
from paceline.core.rows import Array, Observations
from paceline.errors import InputError
from paceline.nets import policy
from paceline.tools.export.forms import Form


class Godot(Form):
    """Each input is [N, size] float32, and named by its key. The plugin picks discrete actions."""

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        limits = {
            "has memory or a frame_stack": self.memory,
            "reads only some of the observation's keys": self.spec.is_partial,
            "reads an image": any(x.dtype == "uint8" for x in self.spec.inputs.values()),
            "reads a Sequence": any(x.kind == "Sequence" for x in self.spec.inputs.values()),
        }
        for problem in (text for text, applies in limits.items() if applies):
            raise InputError(
                f"The Godot plugin cannot run an agent that {problem}. Export it with --form plain."
            )
        self._keys = {name: name.removeprefix("obs.") for name in self.spec.inputs}

    def inputs(self, obs: Observations, mask: Array, memory: Array) -> dict[str, Array]:
        flat = {key: obs[name].reshape(len(mask), -1) for name, key in self._keys.items()}
        inputs = flat | {"state_ins": np.ones(len(mask))}
        return {key: x.astype(np.float32) for key, x in inputs.items()}

    def expected(self, obs: Observations, mask: Array, memory: Array) -> dict[str, Any]:
        mask = np.ones_like(mask)  # The plugin has no masks.
        columns = self._policy.distribution(obs, mask, memory)
        scores = columns[:, columns.shape[1] - mask.shape[1] :]
        return {"output": self._joined(self._agents_decision(obs, mask, memory), scores)}

    def _act(self, inputs: Mapping[str, Any], noise: Any) -> dict[str, Any]:
        count, obs = len(inputs["state_ins"]), {}
        for name, key in self._keys.items():
            kind = self.spec.row_dtype[name]
            obs[name] = inputs[key].reshape(count, *kind.shape).astype(kind.base)
        mask, memory = jnp.ones((count, sum(self.spec.branches)), bool), jnp.zeros((count, 0))
        *_, scores = policy.distribution(self._parts, obs, mask, memory)
        output = self._joined(self._decide(obs, mask, memory, None), scores)
        return {"output": output, "state_outs": inputs["state_ins"]}

    def _joined(self, decision: Decision, scores: Any) -> Any:
        """In the order of the action's keys: a discrete one's scores, or a continuous one's values.

        Beside discrete keys, the plugin skips as many columns again after a continuous one.
        """
        parts, start = [], 0
        chosen = self._leaves(decision)
        for (_, leaf), values in zip(self.spec.actions.leaves(), chosen, strict=True):
            if leaf.kind == "Box":
                values = values.reshape(len(values), -1)
                parts += [values, 0 * values] if self.spec.branches else [values]
            else:
                parts.append(scores[:, start : (start := start + sum(leaf.choices))])
        return jnp.concatenate(parts, axis=1, dtype=jnp.float32)
