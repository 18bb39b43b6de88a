"""Dreamer's transforms, returns and optimiser, as pure functions.

A stochastic state is [..., classes, variables]: with the classes not last, a softmax over them
runs along whole vectors.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

Weights = TypeVar("Weights")

UNIFORM_SHARE = 0.01
FREE_NATS = 1.0
_HALF = np.expm1(np.linspace(0, 20, 128)[1:])
BINS = np.concatenate([-_HALF[::-1], [0], _HALF]).astype(np.float32)
"""255 values, evenly spaced in symlog from -20 to 20."""


def symlog(x: Any) -> jax.Array:
    return jnp.sign(x) * jnp.log1p(jnp.abs(x))


def two_hot(x: Any, bins: Any = BINS) -> jax.Array:
    """[...] -> [..., bins]: weights on the two nearest bins, whose weighted mean is `x`."""
    gaps = np.diff(bins)
    offsets = jnp.clip(x, bins[0], bins[-1])[..., None] - bins
    falls = jnp.where(offsets < 0, -1 / np.append(gaps[:1], gaps), 1 / np.append(gaps, gaps[-1:]))
    return jnp.maximum(1 - offsets * falls, 0)


def bin_mean(logits: jax.Array, bins: Any = BINS) -> jax.Array:
    """[..., bins] -> [...], for symmetric bins.

    Those sum to zero, so the outermost odds can be taken from all. Else the huge bins, which no
    target has reached, would fail to cancel by their rounding.
    """
    odds = jnp.exp(logits - jnp.max(logits, axis=-1, keepdims=True))
    return jnp.sum((odds - odds[..., :1]) * bins, axis=-1) / jnp.sum(odds, axis=-1)


def cross_entropy(logits: jax.Array, weights: jax.Array) -> jax.Array:
    return -jnp.sum(weights * jax.nn.log_softmax(logits), axis=-1)


def binary_cross_entropy(logits: jax.Array, chance: Any) -> jax.Array:
    return jnp.asarray(jax.nn.softplus(logits) - chance * logits)


def mixed_odds(logits: jax.Array) -> jax.Array:
    """A softmax over the classes, with a little of the uniform so that no divergence explodes."""
    uniform = 1 / logits.shape[-2]
    return (1 - UNIFORM_SHARE) * jax.nn.softmax(logits, axis=-2) + UNIFORM_SHARE * uniform


def draw(odds: jax.Array, uniform: jax.Array) -> jax.Array:
    """One-hot samples, by a race of exponentials. Gradients pass straight through to `odds`."""
    fixed = jax.lax.stop_gradient(odds)
    speeds = fixed / -jnp.log(uniform.reshape(odds.shape))
    has_won = speeds >= (1 - 1e-6) * jnp.max(speeds, axis=-2, keepdims=True)
    return has_won.astype(jnp.float32) + (odds - fixed)


def divergence(first: jax.Array, second: jax.Array) -> jax.Array:
    """KL(first || second), summed over the variables."""
    return jnp.sum(first * (jnp.log(first) - jnp.log(second)), axis=(-2, -1))


def kl_terms(posterior: jax.Array, prior: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The dynamics loss, which moves the prior, and the representation loss: the posterior."""
    stop = jax.lax.stop_gradient
    dynamics, representation = (
        divergence(stop(posterior), prior),
        divergence(posterior, stop(prior)),
    )
    return jnp.maximum(dynamics, FREE_NATS), jnp.maximum(representation, FREE_NATS)


def lambda_returns(reward: Any, discount: Any, value: Any, trace: Any) -> jax.Array:
    """R[t] = reward[t] + discount[t] * ((1 - trace[t]) * value[t] + trace[t] * R[t + 1]).

    All are [T, N], and each is of the state that step t leads to. The last value closes the sum.
    """

    def earlier(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        total = step[0] + step[1] * later
        return total, total

    steps = reward + discount * (1 - trace) * value, discount * trace
    return jax.lax.scan(earlier, value[-1], steps, reverse=True)[1]


def return_range(known: jax.Array, returns: jax.Array) -> jax.Array:
    """[2]: moving averages of the 5th and the 95th percentile."""
    return 0.99 * known + 0.01 * jnp.percentile(returns, jnp.array([5, 95]))


def clipped(gradient: jax.Array, weight: jax.Array) -> jax.Array:
    """No longer than 0.3 of the weight's own length."""
    limit = 0.3 * jnp.maximum(jnp.linalg.norm(weight.ravel()), 1e-3)
    return gradient / jnp.maximum(1, jnp.linalg.norm(gradient.ravel()) / limit)


def laprop_step(
    weights: Weights, optimizer: Any, gradients: Weights, lr: Any
) -> tuple[Weights, Any]:
    """Adam's state, used in the other order: scale first, then momentum (arXiv:2002.04839)."""
    flat, unflatten = ravel_pytree(jax.tree.map(clipped, gradients, weights))
    count = optimizer.count + 1
    nu = 0.999 * optimizer.nu + 0.001 * jnp.square(flat)
    mu = 0.9 * optimizer.mu + 0.1 * flat / (jnp.sqrt(nu / (1 - 0.999**count)) + 1e-20)
    moves = unflatten(mu * (lr / (1 - 0.9**count)))
    return jax.tree.map(jnp.subtract, weights, moves), type(optimizer)(count, mu, nu)
