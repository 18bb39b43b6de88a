"""The behavioural cloning loss: all of BC's loss, and an optional extra one for others."""

import math
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from paceline.algos.shared.network_agent import StepBatch
from paceline.algos.shared.settings import NetworkAlgorithm
from paceline.nets.gradient_steps import Context, Outputs
from paceline.nets.trunk import Trunk
from paceline.replay.buffer import Buffer

_LEAST_STD = 0.01


class Imitator(Protocol):
    def demo_errors(self, x: jax.Array, demos: StepBatch) -> tuple[jax.Array, jax.Array]:
        """The continuous actions' errors, [B, continuous], and the choices' `log_prob`, [B]."""


def sample_demos(
    buffer: Buffer, rng: np.random.Generator, count: int, rows: int, algorithm: NetworkAlgorithm
) -> StepBatch:
    """Every array starts with [count, rows]. With memory, rows are rounded up to sequences."""
    length = algorithm.sequence_length if algorithm.memory else 1
    ids, restarts = buffer.sample_sequences(rng, count * math.ceil(rows / length), length)
    steps = buffer.transitions(ids.reshape(count, -1), frames=algorithm.frame_stack)
    return StepBatch.of(steps, restarts.reshape(count, -1))


def loss(errors: jax.Array, log_prob: Any, weights: Any = 1) -> jax.Array:
    """Squared error plus cross-entropy. A Gaussian likelihood would shrink exploration noise."""
    return jnp.mean(weights * (jnp.sum(jnp.square(errors), axis=-1) - log_prob))


def std_loss(log_std: jax.Array, errors: jax.Array, weights: jax.Array | None = None) -> jax.Array:
    """Fits a policy's std to its RMS error, so that samples vary as the cloned actions do."""
    rms = jnp.sqrt(jnp.average(jnp.square(jax.lax.stop_gradient(errors)), 0, weights))
    return jnp.sum(jnp.square(log_std - jnp.log(rms + _LEAST_STD)))


def extra_loss(trunk: Trunk, actor: Imitator, context: Context, demos: StepBatch | None) -> Outputs:
    """{"cloning_loss": ...}, or nothing if `cloning` is off."""
    if demos is None:
        return {}
    x, _ = demos.encode(trunk, context.features)
    return {"cloning_loss": loss(*actor.demo_errors(x, demos))}
