"""Deep Q-learning, for one discrete action.

With double Q-learning (arXiv:1509.06461), a dueling head (arXiv:1511.06581), n-step returns and,
if asked for, prioritised replay (arXiv:1511.05952) and quantile regression (arXiv:1710.10044).
"""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.special import entr
from pydantic import model_validator

from paceline.algos.shared.critics import Quantiles, quantile_loss, td_targets
from paceline.algos.shared.settings import OutputLayerAlgorithm
from paceline.algos.shared.td import TDAgent, TDAlgorithm, TDBatch
from paceline.core import seeds
from paceline.core.policy import Decision
from paceline.core.rows import Array
from paceline.core.specs import Spec
from paceline.errors import InputError
from paceline.nets.distributions import masked, pick
from paceline.nets.gradient_steps import Context, Outputs, TrainState
from paceline.nets.layers import MLP, Activation, Columns
from paceline.nets.trunk import Trunk
from paceline.replay.buffer import Buffer
from paceline.settings.base import SettingError
from paceline.settings.schedule import LiveNonNegative, LivePositive, LiveShare, Schedule
from paceline.settings.values import Count, Share, Widths

_LOWEST_VALUE = -1e9


class DQN(TDAlgorithm, OutputLayerAlgorithm):
    losses = "loss", "value_mean", "entropy"
    structural_keys = *TDAlgorithm.structural_keys, "dueling", "quantiles"

    hidden: Widths = (128, 128)
    activation: Activation = "relu"
    lr: LiveNonNegative = Schedule(start=1e-3, end=2e-5)
    batch_size: Count = 128
    updates_per_step: LivePositive = 0.5
    n_step: Count = 5
    tau: LiveShare = 1.0
    target_update_steps: Count = 100
    """Env steps between updates of the target network."""
    epsilon: LiveShare = Schedule(start=1.0, end=0.03, fraction=0.2)
    """The chance of a random action."""
    double: bool = True
    """Double Q-learning: the online network picks the next action, and the target values it."""
    dueling: bool = True
    """A dueling head, which learns the state's value and each action's advantage separately."""
    quantiles: Quantiles = None
    max_grad_norm: LivePositive = 10.0
    prioritized: bool = False
    """Sample steps in proportion to their last TD error, to the power of `priority_alpha`."""
    priority_alpha: Share = 0.6
    """How strongly priorities bias sampling. 0 is uniform replay."""
    priority_beta: LiveShare = 0.5
    """The exponent of the importance weights. At 1 they fully correct the sampling bias."""

    @model_validator(mode="after")
    def _priorities_are_in_use(self) -> Self:
        if not self.prioritized:
            self._refuse_changes("unless prioritized is true", "priority_alpha", "priority_beta")
        elif self.memory:
            raise SettingError("prioritized draws single steps, so it cannot go with memory.")
        return self

    def create(self, spec: Spec, seed: int) -> "DQNAgent":
        if spec.continuous or len(spec.branches) != 1:
            raise InputError(
                f"{type(self).__name__} needs a Discrete action space, and this env has "
                f"{spec.actions}. Use sac or ppo."
            )
        return DQNAgent(self, spec, seed)


# Network


class QHead(eqx.Module):
    body: MLP | Columns
    dueling: bool = eqx.field(static=True)
    double: bool = eqx.field(static=True)
    quantiles: int | None = eqx.field(static=True, default=None)

    def __call__(self, x: jax.Array) -> jax.Array:
        """Q-values. [N, width] -> [N, choices]"""
        return jnp.mean(self.atoms(x), axis=1) if self.quantiles else self._combined(self.body(x))

    def atoms(self, x: jax.Array) -> jax.Array:
        """[N, quantiles, choices]. Without quantiles, the one atom is the Q-value."""
        return self._combined(self.body(x).reshape(len(x), self.quantiles or 1, -1))

    def _combined(self, outputs: jax.Array) -> jax.Array:
        return dueling_values(outputs[..., :1], outputs[..., 1:]) if self.dueling else outputs


def dueling_values(state_value: jax.Array, advantages: jax.Array) -> jax.Array:
    """[..., 1] and [..., choices] -> [..., choices]"""
    return state_value + advantages - jnp.mean(advantages, axis=-1, keepdims=True)


class QNetwork(NamedTuple):
    trunk: Trunk
    head: QHead


class EpsilonGreedy(NamedTuple):
    head: QHead
    epsilon: Any
    reward_scale: Any

    def choose(self, x: jax.Array, mask: Any, noise: Any) -> Decision:
        scores = self.head(x)
        if isinstance(self.head.body, Columns):  # An encoder may mask actions by their Q-values.
            mask = mask & (scores > _LOWEST_VALUE)
        if noise is not None:
            scores = jnp.where(noise[:, :1] < self.epsilon, noise[:, 1:], scores)
        return Decision(discrete=best_allowed(scores, mask)[:, None])

    def score(self, x: jax.Array, mask: Any, continuous: Any, discrete: Any) -> tuple[Any, Any]:
        return self.head(x) * self.reward_scale, jnp.zeros(len(x))

    def distribution(self, x: jax.Array, mask: Any) -> tuple[Any, ...]:
        return (masked(self.head(x) * self.reward_scale, mask),)


# Loss


def best_allowed(scores: jax.Array, mask: Any) -> jax.Array:
    """[N, choices] -> [N]"""
    return jnp.argmax(jnp.where(mask, scores, -jnp.inf), axis=-1)


def q_targets(
    reward: Any, discount: Any, next_atoms: jax.Array, next_scores: jax.Array, next_mask: Any
) -> jax.Array:
    """TD targets, [B, atoms], for the action with the best `next_scores`, [B, choices].

    `reward` and `discount` are [B], and `next_atoms` is [B, atoms, choices].
    """
    best = best_allowed(next_scores, next_mask)
    return td_targets(reward, discount, pick(next_atoms, best[:, None]))


def greedy_entropy(epsilon: Any, choices: jax.Array) -> jax.Array:
    """The entropy of an epsilon-greedy policy with this many allowed choices."""
    other = epsilon / choices
    return entr(1 - epsilon + other) + (choices - 1) * entr(other)


def replay_weights(priorities: Array, beta: float) -> Array:
    """Weights that undo the bias of sampling by priority, at most 1 in each batch. [..., B]"""
    return np.asarray((priorities.min(axis=-1, keepdims=True) / priorities) ** beta, np.float32)


class DQNBatch(NamedTuple):
    batch: TDBatch
    weight: Array  # [B], the importance weights of prioritised replay
    moves_target: Array  # [], whether this gradient step also updates the target network


def gradient_step(
    state: TrainState[QNetwork], inputs: DQNBatch, context: Context
) -> tuple[TrainState[QNetwork], Outputs]:
    (batch, weight, moves_target), (features, settings) = inputs, context
    head = state.weights.head

    def atoms_after(network: QNetwork) -> jax.Array:
        _, memory = batch.steps.encode(network.trunk, features)
        return network.head.atoms(network.trunk(features(batch.next_obs), memory)[0])

    next_atoms = atoms_after(state.target)
    next_scores = jnp.mean(atoms_after(state.weights) if head.double else next_atoms, axis=1)
    reward, discount = jnp.sum(batch.reward, axis=-1), batch.discount[:, 0]
    targets = q_targets(reward, discount, next_atoms, next_scores, batch.next_mask)

    def loss(network: QNetwork) -> Outputs:
        x, _ = batch.steps.encode(network.trunk, features)
        atoms = pick(network.head.atoms(x), jnp.asarray(batch.steps.discrete))
        errors = jnp.mean(atoms, axis=1) - jnp.mean(targets, axis=1)
        # Not the Huber loss, which would down-weight the rare, large errors at an episode's end.
        losses = quantile_loss(atoms, targets) if head.quantiles else jnp.square(errors) / 2
        return {"loss": jnp.mean(weight * losses), "value_mean": jnp.mean(atoms), "error": errors}

    state, outputs = state.minimize(loss, settings)
    target = optax.incremental_update(state.weights, state.target, settings["tau"] * moves_target)
    allowed = jnp.sum(batch.steps.mask, axis=-1)
    outputs["entropy"] = jnp.mean(greedy_entropy(settings["epsilon"], allowed))
    return state._replace(target=target), outputs


# Update


class DQNAgent(TDAgent[QNetwork]):
    algorithm: DQN

    def __init__(self, dqn: DQN, spec: Spec, seed: int) -> None:
        rng, trunk = seeds.generator(seed, "weights"), dqn.new_trunk(spec, seed)
        outputs = (spec.branches[0] + dqn.dueling) * (dqn.quantiles or 1)
        body: MLP | Columns = Columns(0, outputs)
        if dqn.output_layer:
            body = MLP(rng, (trunk.width, *dqn.hidden, outputs), dqn.activation, output_gain=0.1)
        else:
            dqn.require_outputs(trunk, outputs, "the Q-values", "dueling", "quantiles")
        network = QNetwork(trunk, QHead(body, dqn.dueling, dqn.double, dqn.quantiles))
        super().__init__(dqn, spec, seed, network, target=network)

    def _replay(self, buffer: Buffer, context: Context, count: int) -> dict[str, Array]:
        dqn = self.algorithm
        ids, batches = self._sample(buffer, self._generator(), count, dqn.prioritized)
        weight = np.ones(ids.shape, np.float32)
        if dqn.prioritized:
            weight = replay_weights(buffer.priorities(ids), context.settings["priority_beta"])
        period = max(1, round(dqn.target_update_steps * self.cadence.updates_per_step))
        moves_target = (self.updates + 1 + np.arange(count)) % period == 0

        outputs = self._train(gradient_step, DQNBatch(batches, weight, moves_target), context)
        if dqn.prioritized:
            priorities = (np.abs(outputs["error"]) + 1e-4) ** dqn.priority_alpha
            buffer.prioritize(ids.ravel(), priorities.ravel())
        return outputs

    def _head(self) -> EpsilonGreedy:
        epsilon = 0 if self.algorithm.exploration else self.live_settings()["epsilon"]
        if self._is_untrained:
            epsilon = 1
        numbers = (np.array(x, np.float32) for x in (epsilon, self.normalizer.reward_scale.mean()))
        return EpsilonGreedy(self.state.weights.head, *numbers)

    def _values(self, x: jax.Array, mask: Array) -> jax.Array:
        values = self.state.weights.head(x)
        return pick(values, best_allowed(values, mask))[:, None]

    def _action_values(self, x: jax.Array, continuous: Array, discrete: Array) -> jax.Array:
        return pick(self.state.weights.head(x), jnp.asarray(discrete[:, 0]))[:, None]

    def probabilities(self, obs: Any, state: Any = None, mask: Any = None) -> Array:
        """Of the epsilon-greedy policy, at the current `epsilon`."""
        values, epsilon = self.q_values(obs, state, mask), float(self._head().epsilon)
        is_allowed, is_best = np.isfinite(values), np.arange(len(values)) == values.argmax()
        return np.asarray(epsilon * is_allowed / is_allowed.sum() + (1 - epsilon) * is_best)
