"""Returns and advantages, as pure NumPy functions.

S is the number of reward streams. `gamma` and `terminated` may have a last axis of streams.
"""

from typing import Any

import numpy as np

from paceline.core.rows import Array


def discounted_sums(terms: Array, decays: Array) -> Array:
    """x[t] = terms[t] + decays[t] * x[t + 1], with zero after the end. All are [T, S].

    Each pass doubles the span summed, so there are log2(T) passes rather than T.
    """
    sums, decays = terms.astype(np.float64), np.broadcast_to(decays, terms.shape).astype(np.float64)
    span = 1
    while span < len(sums) and decays[:-span].any():
        sums[:-span] += decays[:-span] * sums[span:]
        decays[:-span] *= decays[span:]
        span *= 2
    return sums.astype(np.float32)


def gae(
    rewards: Array,  # [T, S]
    values: Array,  # [T, S]
    next_values: Array,  # [T, S], of the observation that each step really led to
    terminated: Array,  # [T]
    continues: Array,  # [T], whether step t + 1 is the next of the same episode
    gamma: Any,
    gae_lambda: float,
) -> Array:
    """GAE (arXiv:1506.02438), [T, S]. An episode that stops without terminating bootstraps."""
    errors = rewards + gamma * next_values * ~terminated.reshape(len(rewards), -1) - values
    return discounted_sums(errors, gamma * gae_lambda * continues[:, None])


def n_step_returns(
    rewards: Array,  # [B, n, S]
    happened: Array,  # [B, n], false once the episode has no more steps
    terminated: Array,  # [B], at the last step that happened
    gamma: Any,
) -> tuple[Array, Array]:
    """The discounted rewards, and the discount on the value that follows them. Both [B, S]."""
    gamma = np.broadcast_to(np.asarray(gamma, np.float32), rewards.shape[-1:])
    powers = gamma ** np.arange(rewards.shape[1] + 1, dtype=np.float32)[:, None]  # [n + 1, S]
    total = np.einsum("bns,bn,ns->bs", rewards, happened, powers[:-1])
    return total, powers[happened.sum(axis=1)] * ~terminated.reshape(len(rewards), -1)


def importance_weights(log_prob_now: Array, log_prob_when_acting: Array, cap: float = 2.0) -> Array:
    """The ratio of new to acting probability, capped so that no stale row can dominate."""
    log_weights = np.minimum(log_prob_now - log_prob_when_acting, np.float32(np.log(cap)))
    return np.asarray(np.exp(log_weights))
