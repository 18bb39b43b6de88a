"""Proximal policy optimisation (arXiv:1707.06347), for discrete, continuous and mixed actions.

A rollout comes from slightly older weights than those it trains. The decoupled objective
(arXiv:2110.00641) allows for that: the ratio is clipped against the weights at the start of the
update, and the rest of the gap is an importance weight.
"""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from paceline.algos.actor_critic import Objective, Targets
from paceline.algos.rollout import Rollout, RolloutAgent, RolloutAlgorithm
from paceline.core.rows import Array
from paceline.core.specs import Spec
from paceline.nets.gradient_steps import STOP, Outputs
from paceline.settings.schedule import Changeable, LiveNonNegative, LiveShare, Schedule
from paceline.settings.values import Count, Positive

_LEAST_DEVIATION = 0.1
_KL_MARGIN = 1.5  # As in Spinning Up and Stable-Baselines3, so that their values carry over.


class PPO(RolloutAlgorithm):
    losses = *RolloutAlgorithm.losses, "approx_kl", "clip_fraction"

    lr: LiveNonNegative = Schedule(start=1e-3, end=1e-4)
    batch_size: Count = 128
    rollout_steps: Count = 1024
    epochs: Count = 10
    gae_lambda: LiveShare = 0.95
    """GAE's lambda, from 0 to 1: how far real rewards are trusted over the critic."""
    clip: LiveNonNegative = 0.2
    """The probability ratio is clipped to within this distance of 1."""
    target_kl: Annotated[float | Schedule | None, Changeable(Positive, may_be_off=True)] = None
    """End an update early, at the first minibatch whose `approx_kl` is over 1.5 times this.
    That minibatch is not counted in `updates`, or in any metric."""

    def create(self, spec: Spec, seed: int) -> "PPOAgent":
        return PPOAgent(self, spec, seed)


def standardized(advantages: Array, returns: Array) -> Array:
    """Zero mean and unit deviation, unless the advantages are tiny beside the returns.

    Then they are mostly the critic's error, and amplifying that would undo a solved task.
    """
    least = _LEAST_DEVIATION * np.sqrt(np.mean(np.square(returns)))
    return np.asarray((advantages - advantages.mean()) / (max(advantages.std(), least) + 1e-8))


def clipped_surrogate(ratio: jax.Array, advantage: Any, clip: Any) -> jax.Array:
    """PPO's objective for each row, to be maximised."""
    return jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)


def policy_loss(log_prob: jax.Array, targets: Targets, settings: dict[str, Any]) -> Outputs:
    log_ratio = jnp.clip(log_prob - targets.log_prob, -20, 20)
    ratio = jnp.exp(log_ratio)
    objective = targets.importance * clipped_surrogate(ratio, targets.advantage, settings["clip"])
    outputs = {
        "policy_loss": -jnp.mean(objective),
        "approx_kl": jnp.mean(ratio - 1 - log_ratio),
        "clip_fraction": jnp.mean(jnp.abs(ratio - 1) > settings["clip"]),
    }
    if "target_kl" in settings:
        outputs[STOP] = outputs["approx_kl"] > _KL_MARGIN * settings["target_kl"]
    return outputs


class PPOAgent(RolloutAgent):
    _objective = Objective(policy_loss)

    def _targets(self, rollout: Rollout, settings: dict[str, float]) -> Targets:
        targets = rollout.gae_targets(settings["gae_lambda"])
        advantage = standardized(targets.advantage, targets.value.sum(axis=1))
        return targets._replace(advantage=advantage)
