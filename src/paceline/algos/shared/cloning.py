"""Learning to choose as the demonstrations did: all of BC's loss, and an extra one for others."""

import math
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from paceline.algos.shared.network_agent import Context
from paceline.algos.shared.settings import NetworkAlgorithm
from paceline.core.rows import Array, Observations
from paceline.nets.gradient_steps import Outputs
from paceline.nets.normalizers import Features
from paceline.nets.trunk import Trunk
from paceline.replay.buffer import Buffer


class Shown(NamedTuple):
    """Demonstrated steps."""

    obs: Observations
    mask: Array
    memory: Array
    restarts: Array  # [B], true where a row does not follow from the one before it
    continuous: Array
    discrete: Array


class Imitator(Protocol):
    def mistakes(self, x: jax.Array, shown: Shown) -> tuple[jax.Array, jax.Array]:
        """The gaps to the continuous actions, [B, continuous], and the choices' `log_prob`, [B]."""


def draw(
    demos: Buffer, rng: np.random.Generator, count: int, rows: int, algorithm: NetworkAlgorithm
) -> Shown:
    """Every array starts with [count, rows]. With memory, rows are rounded up to sequences."""
    length = algorithm.sequence_length if algorithm.memory else 1
    ids, restarts = demos.sample_sequences(rng, count * math.ceil(rows / length), length)
    steps = demos.transitions(ids.reshape(count, -1))
    inputs = steps.obs, steps.mask, steps.memory, restarts.reshape(count, -1)
    return Shown(*inputs, steps.continuous, steps.discrete)


def mistakes(
    trunk: Trunk, actor: Imitator, features: Features, shown: Shown
) -> tuple[jax.Array, jax.Array]:
    x, _ = trunk.unroll(features(shown.obs), shown.memory, shown.restarts)
    return actor.mistakes(x, shown)


def loss(gaps: jax.Array, log_prob: Any) -> jax.Array:
    """Not the likelihood of continuous actions, which would leave a policy no noise to explore."""
    return jnp.mean(jnp.sum(jnp.square(gaps), axis=-1) - log_prob)


def extra_loss(trunk: Trunk, actor: Imitator, context: Context, shown: Shown | None) -> Outputs:
    """Empty for an agent that clones nothing."""
    if shown is None:
        return {}
    return {"cloning_loss": loss(*mistakes(trunk, actor, context.features, shown))}
