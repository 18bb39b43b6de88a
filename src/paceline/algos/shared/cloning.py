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


class Imitator(Protocol):
    def demo_errors(self, x: jax.Array, demos: StepBatch) -> tuple[jax.Array, jax.Array]:
        """The continuous actions' errors, [B, continuous], and the choices' `log_prob`, [B]."""


def sample_demos(
    buffer: Buffer, rng: np.random.Generator, count: int, rows: int, algorithm: NetworkAlgorithm
) -> StepBatch:
    """Every array starts with [count, rows]. With memory, rows are rounded up to sequences."""
    length = algorithm.sequence_length if algorithm.memory else 1
    ids, restarts = buffer.sample_sequences(rng, count * math.ceil(rows / length), length)
    return StepBatch.of(buffer.transitions(ids.reshape(count, -1)), restarts.reshape(count, -1))


def loss(errors: jax.Array, log_prob: Any) -> jax.Array:
    """Squared error plus cross-entropy. A Gaussian likelihood would shrink exploration noise."""
    return jnp.mean(jnp.sum(jnp.square(errors), axis=-1) - log_prob)


def extra_loss(trunk: Trunk, actor: Imitator, context: Context, demos: StepBatch | None) -> Outputs:
    """{"cloning_loss": ...}, or nothing if `cloning` is off."""
    if demos is None:
        return {}
    x, _ = demos.encode(trunk, context.features)
    return {"cloning_loss": loss(*actor.demo_errors(x, demos))}
