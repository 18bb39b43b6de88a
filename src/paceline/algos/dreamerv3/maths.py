"""Dreamer's transforms, returns and optimiser, as pure functions.

A stochastic state is [..., classes, variables]. The classes are not the last axis, so that a
softmax over them vectorises across the variables.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from paceline.nets.optimizers import flat_moments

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
    """The expected value of a distribution over symmetric bins: [..., bins] -> [...].

    The bins sum to zero, so subtracting the outermost probability from all changes nothing. It
    stops the huge bins, which no target has reached, from leaving a large rounding error.
    """
    probs = jnp.exp(logits - jnp.max(logits, axis=-1, keepdims=True))
    return jnp.sum((probs - probs[..., :1]) * bins, axis=-1) / jnp.sum(probs, axis=-1)


def cross_entropy(logits: jax.Array, weights: jax.Array) -> jax.Array:
    return -jnp.sum(weights * jax.nn.log_softmax(logits), axis=-1)


def binary_cross_entropy(logits: jax.Array, chance: Any) -> jax.Array:
    return jnp.asarray(jax.nn.softplus(logits) - chance * logits)


def unimix_probs(logits: jax.Array) -> jax.Array:
    """A softmax over the classes, mixed with 1% of uniform so that no KL becomes infinite."""
    uniform = 1 / logits.shape[-2]
    return (1 - UNIFORM_SHARE) * jax.nn.softmax(logits, axis=-2) + UNIFORM_SHARE * uniform


def sample_one_hot(probs: jax.Array, uniform: jax.Array) -> jax.Array:
    """Samples as argmax(p / Exp(1)), which is Gumbel-max, with straight-through gradients."""
    fixed = jax.lax.stop_gradient(probs)
    scores = fixed / -jnp.log(uniform.reshape(probs.shape))
    is_max = scores >= (1 - 1e-6) * jnp.max(scores, axis=-2, keepdims=True)
    return is_max.astype(jnp.float32) + (probs - fixed)


def kl_divergence(first: jax.Array, second: jax.Array) -> jax.Array:
    """KL(first || second), summed over the variables."""
    return jnp.sum(first * (jnp.log(first) - jnp.log(second)), axis=(-2, -1))


def kl_terms(posterior: jax.Array, prior: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The dynamics loss, which trains the prior, and the representation loss, the posterior."""
    dynamics = kl_divergence(jax.lax.stop_gradient(posterior), prior)
    representation = kl_divergence(posterior, jax.lax.stop_gradient(prior))
    return jnp.maximum(dynamics, FREE_NATS), jnp.maximum(representation, FREE_NATS)


def lambda_returns(reward: Any, discount: Any, value: Any, trace: Any) -> jax.Array:
    """R[t] = reward[t] + discount[t] * ((1 - trace[t]) * value[t] + trace[t] * R[t + 1]).

    All are [T, N], and describe the state that step t leads to. The last value bootstraps.
    """

    def earlier(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        total = step[0] + step[1] * later
        return total, total

    steps = reward + discount * (1 - trace) * value, discount * trace
    return jax.lax.scan(earlier, value[-1], steps, reverse=True)[1]


def return_range(known: jax.Array, returns: jax.Array) -> jax.Array:
    """[2]: moving averages of the 5th and the 95th percentile."""
    return 0.99 * known + 0.01 * jnp.percentile(returns, jnp.array([5, 95]))


def clip_adaptively(gradient: jax.Array, weight: jax.Array) -> jax.Array:
    """Adaptive gradient clipping: to 0.3 of the weight's norm."""
    limit = 0.3 * jnp.maximum(jnp.linalg.norm(weight.ravel()), 1e-3)
    return gradient / jnp.maximum(1, jnp.linalg.norm(gradient.ravel()) / limit)


def laprop(settings: Mapping[str, Any]) -> optax.GradientTransformation:
    """LaProp (arXiv:2002.04839), which is Adam with the scaling before the momentum.

    Gradients are clipped first, and the rate rises to `lr` over `lr_warmup` steps.
    """

    def update(gradients: Any, state: Any, weights: Any) -> tuple[Any, Any]:
        flat, unflatten = ravel_pytree(jax.tree.map(clip_adaptively, gradients, weights))
        count = state.count + 1
        lr = jnp.minimum(1, count / settings["lr_warmup"]) * settings["lr"]
        nu = 0.999 * state.nu + 0.001 * jnp.square(flat)
        mu = 0.9 * state.mu + 0.1 * flat / (jnp.sqrt(nu / (1 - 0.999**count)) + 1e-20)
        steps = unflatten(mu * (lr / (1 - 0.9**count)))
        return jax.tree.map(jnp.negative, steps), optax.ScaleByAdamState(count, mu, nu)

    return optax.GradientTransformation(flat_moments, update)
