"""A JAX env as a `Simulator`, with one compiled call for each step.

Evaluation runs it so, in a worker. So does training, if the policy cannot be compiled with it.
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from paceline.core.rows import Array, Status
from paceline.envs.gymnasium import BEHAVIOUR
from paceline.envs.interface import Simulator, StepWriter
from paceline.jax_envs.batched import BatchedEnv, Seen
from paceline.nets import runtime


class JaxSimulator(Simulator):
    resets_itself = is_dense = True

    def __init__(self, env: BatchedEnv) -> None:
        self._env, self.specs, self.episode_limit = env, {BEHAVIOUR: env.spec}, env.episode_limit
        self.wrapped = env.single

        def step(key: jax.Array, *inputs: Any) -> tuple[Any, ...]:
            key, own = jax.random.split(key)
            return key, *env.step(own, *inputs)

        self._reset, self._step = runtime.jit(env.reset), runtime.jit(step)
        key = jax.random.key(0)
        self._step(key, self._reset(key), env.blank_actions())  # Compiles, under startup_timeout.

    def reset(self, seed: int | None, out: StepWriter) -> None:
        self._key, own = jax.random.split(jax.random.key(seed or 0))
        self._states = self._reset(own)
        self._add(out, np.arange(self._env.count), Status.FIRST, 0.0, self._states.seen)

    def step(self, actions: Mapping[str, Any], out: StepWriter) -> bool:
        self._key, self._states, outcome = self._step(self._key, self._states, actions[BEHAVIOUR])
        outcome = jax.device_get(outcome)
        self._add(out, np.arange(self._env.count), outcome.status, outcome.reward, outcome.seen)
        for key, (total, count) in outcome.info_sums().items():
            out.record({key: total / count}, int(count))
        if len(ended := np.flatnonzero(outcome.status != Status.MIDDLE)):
            self._add(out, ended, Status.FIRST, 0.0, self._states.seen)
        for env in ended.tolist():
            out.add_final_info(BEHAVIOUR, env, outcome.info_at(env))
        return False

    def _add(self, out: StepWriter, envs: Array, status: Any, reward: Any, seen: Seen) -> None:
        spec = self._env.spec
        obs = spec.observations.assemble(np.asarray(seen.obs[name])[envs] for name in spec.inputs)
        out.add_batch(BEHAVIOUR, envs, status, reward, obs, np.asarray(seen.mask)[envs])
