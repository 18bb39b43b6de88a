"""Checks an exported model against the agent, on random observations of a realistic scale."""

from typing import Any

import numpy as np

from paceline.agents.agent import Agent
from paceline.core.rows import Array, Observations
from paceline.errors import RunError
from paceline.tools.export import runtime
from paceline.tools.export.forms import Form

_ROWS = 16
_TOLERANCE = 1e-3


def check(model: bytes, form: Form, agent: Agent, is_sampled: bool) -> None:
    """A model that only samples cannot be compared: it is just run, and `form`'s is compared."""
    rng, spec = np.random.default_rng(0), agent.spec
    obs, mask = _observations(agent, rng), rng.random((_ROWS, sum(spec.branches))) < 0.7
    mask[:, np.cumsum(spec.branches, dtype=int) - 1] = True
    memory = rng.uniform(-1, 1, (_ROWS, form.memory)).astype(np.float32)
    inputs = form.inputs(obs, mask, memory)
    outputs = runtime.run(model, inputs)
    if is_sampled:
        outputs = runtime.run(form.model().SerializeToString(), inputs)
    for name, wanted in form.expected(obs, mask, memory).items():
        scale = max(1.0, float(np.abs(wanted).max()))
        is_wrong = ~(np.abs(outputs[name] - np.asarray(wanted)) <= _TOLERANCE * scale)
        # One row of discrete actions may differ, since rounding can flip a near tie.
        allowed = 1 if outputs[name].dtype.kind == "i" else 0
        if is_wrong.reshape(_ROWS, -1).any(axis=1).sum() > allowed:
            raise RunError(f"The exported {name} differs from the agent's, so nothing was written.")


def _observations(agent: Any, rng: np.random.Generator) -> Observations:
    features, obs = agent.normalizer.features, {}
    for name, leaf in agent.acting_spec.inputs.items():
        dtype, shape = agent.spec.row_dtype[name].base, (_ROWS, *leaf.shape)
        x: Array
        if leaf.low:
            x = rng.integers(leaf.low, np.add(leaf.high, 1), (_ROWS, leaf.size))
        elif dtype == np.uint8:
            x = rng.integers(2 if leaf.dtype == "bool" else 256, size=shape)
        else:
            # With `frame_stack`, the statistics end with those of the newest frame.
            mean = np.ravel(features.mean.get(name, 0))[-leaf.size :]
            deviation = np.ravel(features.deviation.get(name, 1))[-leaf.size :]
            noise = rng.normal(size=(_ROWS * leaf.size // np.size(mean), np.size(mean)))
            x = mean + deviation * noise
        obs[name] = x.reshape(shape).astype(dtype)
        if leaf.kind == "Sequence":  # Make about half the items padding. The last column flags it.
            threshold = rng.choice([0.1, np.inf], shape[:2])
            is_present = np.square(obs[name][..., :-1]).sum(axis=-1) > threshold
            obs[name][..., -1] = 1
            obs[name][~is_present] = 0
    return obs
