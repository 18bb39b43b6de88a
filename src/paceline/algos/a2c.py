"""Advantage actor-critic (arXiv:1602.01783): one plain policy-gradient step for each short rollout.

The rollout comes from slightly older weights, which a truncated importance weight allows for.
"""

from typing import Any

import jax
import jax.numpy as jnp

from paceline.algos.actor_critic import Objective, Targets
from paceline.algos.rollout import Rollout, RolloutAgent, RolloutAlgorithm
from paceline.core.specs import Spec
from paceline.nets.gradient_steps import Outputs
from paceline.settings.schedule import LiveNonNegative, LiveShare, Schedule
from paceline.settings.values import Count


class A2C(RolloutAlgorithm):
    lr: LiveNonNegative = Schedule(start=1e-3, end=1e-4)
    batch_size: Count = 128
    rollout_steps: Count = 128
    gae_lambda: LiveShare = 1.0

    def create(self, spec: Spec, seed: int) -> "A2CAgent":
        return A2CAgent(self, spec, seed)


def policy_loss(log_prob: jax.Array, targets: Targets, settings: dict[str, Any]) -> Outputs:
    """Its gradient is the policy gradient."""
    return {"policy_loss": -jnp.mean(targets.importance * targets.advantage * log_prob)}


class A2CAgent(RolloutAgent):
    _objective = Objective(policy_loss)

    def _targets(self, rollout: Rollout, settings: dict[str, float]) -> Targets:
        return rollout.gae_targets(settings["gae_lambda"])
