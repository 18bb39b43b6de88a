"""IMPALA (arXiv:1802.01561): the actor-critic for rollouts that come from stale weights.

V-trace corrects the values as well as the policy gradient, so it suits `pace="realtime"` or a
large `policy_lag`, where acting and learning are far apart. It takes the place of A3C.
"""

import numpy as np

from paceline.algos import a2c
from paceline.algos.actor_critic import Objective, Targets
from paceline.algos.rollout import Rollout, RolloutAgent, RolloutAlgorithm
from paceline.algos.shared.returns import discounted_sums, importance_weights
from paceline.core.rows import Array
from paceline.core.specs import Spec
from paceline.settings.schedule import LiveNonNegative, LivePositive, Schedule
from paceline.settings.values import Count


class IMPALA(RolloutAlgorithm):
    lr: LiveNonNegative = Schedule(start=1e-3, end=1e-4)
    batch_size: Count = 128
    rollout_steps: Count = 128
    rho_clip: LivePositive = 1.0
    """The cap on a step's importance weight. It sets which policy's values are learned."""
    trace_clip: LivePositive = 1.0
    """The cap on V-trace's trace coefficient, c: how much of a later TD error flows back."""

    def create(self, spec: Spec, seed: int) -> "IMPALAAgent":
        return IMPALAAgent(self, spec, seed)


def vtrace(rollout: Rollout, rho: Array, trace: Array) -> tuple[Array, Array]:
    """The value targets and the advantages, both [N, streams]. `rho` and `trace` are [N]."""
    gamma, continues = rollout.gamma, rollout.continues[:, None]
    discount = gamma * ~rollout.terminated
    errors = rollout.reward + discount * rollout.next_value - rollout.value
    corrections = discounted_sums(rho[:, None] * errors, gamma * trace[:, None] * continues)
    advantages = errors + gamma * continues * np.roll(corrections, -1, axis=0)
    return rollout.value + corrections, advantages.astype(np.float32)


class IMPALAAgent(RolloutAgent):
    _objective = Objective(a2c.policy_loss)

    def _targets(self, rollout: Rollout, settings: dict[str, float]) -> Targets:
        log_probs = rollout.log_prob, rollout.acting_log_prob
        rho = importance_weights(*log_probs, settings["rho_clip"])
        trace = importance_weights(*log_probs, settings["trace_clip"])
        values, advantages = vtrace(rollout, rho, trace)
        return Targets(rollout.log_prob, rho, advantages.sum(axis=1), values)
