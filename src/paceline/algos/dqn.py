"""Deep Q-learning, for one discrete action.

With double Q-learning (arXiv:1509.06461), a dueling head (arXiv:1511.06581), n-step returns and,
if asked for, prioritised replay (arXiv:1511.05952).
"""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.special import entr
from pydantic import model_validator

from paceline.algos.shared.network_agent import Context, State
from paceline.algos.shared.td import Batch, TDAgent, TDAlgorithm
from paceline.core import seeds
from paceline.core.policy import Decision
from paceline.core.rows import Array
from paceline.core.specs import Spec
from paceline.errors import InputError
from paceline.nets.distributions import pick
from paceline.nets.gradient_steps import Outputs, adam_step
from paceline.nets.layers import MLP, Activation
from paceline.nets.trunk import Trunk
from paceline.replay.buffer import Buffer
from paceline.settings.base import SettingError
from paceline.settings.schedule import LiveNonNegative, LivePositive, LiveShare, Schedule
from paceline.settings.values import Count, Share, Widths


class DQN(TDAlgorithm):
    losses = "loss", "value_mean", "entropy"

    hidden: Widths = (128, 128)
    activation: Activation = "relu"
    lr: LiveNonNegative = Schedule(start=1e-3, end=2e-5)
    batch_size: Count = 128
    updates_per_step: LivePositive = 0.5
    n_step: Count = 5
    tau: LiveShare = 1.0
    target_update_steps: Count = 100
    """Env steps between moves of the target network."""
    epsilon: LiveShare = Schedule(start=1.0, end=0.03, fraction=0.2)
    """The chance of a random action."""
    double: bool = True
    """The live network chooses the next action, and the target network prices it."""
    dueling: bool = True
    """Learn the observation's value apart from each action's advantage."""
    max_grad_norm: LivePositive = 10.0
    prioritized: bool = False
    """Replay steps in proportion to their last error, to the power of `priority_alpha`."""
    priority_alpha: Share = 0.6
    """0 is uniform replay."""
    priority_beta: LiveShare = 0.5
    """How much of the bias that priorities bring is undone."""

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
    body: MLP
    dueling: bool = eqx.field(static=True)
    double: bool = eqx.field(static=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        """[N, width] -> [N, choices]"""
        outputs = self.body(x)
        return dueling_values(outputs[:, :1], outputs[:, 1:]) if self.dueling else outputs


def dueling_values(state_value: jax.Array, advantages: jax.Array) -> jax.Array:
    """[N, 1] and [N, choices] -> [N, choices]"""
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
        if noise is not None:
            scores = jnp.where(noise[:, :1] < self.epsilon, noise[:, 1:], scores)
        return Decision(discrete=best_allowed(scores, mask)[:, None])

    def review(self, x: jax.Array, mask: Any, continuous: Any, discrete: Any) -> tuple[Any, Any]:
        return self.head(x) * self.reward_scale, jnp.zeros(len(x))


# Loss


def best_allowed(scores: jax.Array, mask: Any) -> jax.Array:
    """[N, choices] -> [N]"""
    return jnp.argmax(jnp.where(mask, scores, -jnp.inf), axis=-1)


def q_targets(
    reward: Any, discount: Any, next_values: jax.Array, next_scores: jax.Array, next_mask: Any
) -> jax.Array:
    """[B]. `next_scores` chooses the next action and `next_values` prices it: both [B, choices]."""
    return jnp.asarray(reward + discount * pick(next_values, best_allowed(next_scores, next_mask)))


def greedy_entropy(epsilon: Any, choices: jax.Array) -> jax.Array:
    """Of epsilon-greedy acting among this many allowed choices."""
    other = epsilon / choices
    return entr(1 - epsilon + other) + (choices - 1) * entr(other)


def replay_weights(priorities: Array, beta: float) -> Array:
    """Weights that undo the bias of sampling by priority, at most 1 in each batch. [..., B]"""
    return np.asarray((priorities.min(axis=-1, keepdims=True) / priorities) ** beta, np.float32)


class Lesson(NamedTuple):
    """The input to one gradient step."""

    batch: Batch
    weight: Array  # [B]
    moves_target: Array  # []


def gradient_step(
    state: State[QNetwork], lesson: Lesson, context: Context
) -> tuple[State[QNetwork], Outputs]:
    batch, (features, settings) = lesson.batch, context

    def values_after(network: QNetwork) -> jax.Array:
        _, memory = batch.before(network.trunk, features)
        return network.head(batch.after(network.trunk, features, memory))

    next_values = values_after(state.target)
    next_scores = values_after(state.weights) if state.weights.head.double else next_values
    reward, discount = jnp.sum(batch.reward, axis=-1), batch.discount[:, 0]
    targets = q_targets(reward, discount, next_values, next_scores, batch.next_mask)

    def loss(network: QNetwork) -> tuple[jax.Array, Outputs]:
        x, _ = batch.before(network.trunk, features)
        values = pick(network.head(x), jnp.asarray(batch.discrete[:, 0]))
        # Not Huber's loss, which plays down the rare, large errors that mark an episode's end.
        total = jnp.mean(lesson.weight * jnp.square(values - targets)) / 2
        return total, {"loss": total, "value_mean": jnp.mean(values), "error": values - targets}

    gradients, outputs = jax.grad(loss, has_aux=True)(state.weights)
    weights, optimizer = adam_step(
        state.weights, state.optimizer, gradients, settings["lr"], settings["max_grad_norm"]
    )
    target = optax.incremental_update(weights, state.target, settings["tau"] * lesson.moves_target)
    outputs["entropy"] = jnp.mean(greedy_entropy(settings["epsilon"], jnp.sum(batch.mask, axis=-1)))
    return State(weights, optimizer, target), outputs


# Update


class DQNAgent(TDAgent[QNetwork]):
    algorithm: DQN

    def __init__(self, dqn: DQN, spec: Spec, seed: int) -> None:
        trunk = dqn.new_trunk(spec, seed)
        widths = (trunk.width, *dqn.hidden, spec.branches[0] + dqn.dueling)
        body = MLP(seeds.generator(seed, "weights"), widths, dqn.activation, output_gain=0.1)
        network = QNetwork(trunk, QHead(body, dqn.dueling, dqn.double))
        super().__init__(dqn, spec, seed, network, target=network)

    def _replay(self, buffer: Buffer, context: Context, count: int) -> dict[str, Array]:
        dqn = self.algorithm
        ids, batches = self._sample(buffer, self._generator(), count, dqn.prioritized)
        weight = np.ones(ids.shape, np.float32)
        if dqn.prioritized:
            weight = replay_weights(buffer.priorities(ids), context.settings["priority_beta"])
        period = max(1, round(dqn.target_update_steps * self.cadence.updates_per_step))
        moves_target = (self.updates + 1 + np.arange(count)) % period == 0

        outputs = self._descend(gradient_step, Lesson(batches, weight, moves_target), context)
        if dqn.prioritized:
            priorities = (np.abs(outputs["error"]) + 1e-4) ** dqn.priority_alpha
            buffer.prioritize(ids.ravel(), priorities.ravel())
        return outputs

    def _head(self) -> EpsilonGreedy:
        epsilon = self.live_settings()["epsilon"]
        epsilon = 1 if self._is_untrained else 0 if self.algorithm.exploration else epsilon
        numbers = (np.array(x, np.float32) for x in (epsilon, self.normalizer.reward_scale.mean()))
        return EpsilonGreedy(self.state.weights.head, *numbers)

    def _values(self, x: jax.Array, mask: Array) -> jax.Array:
        values = self.state.weights.head(x)
        return pick(values, best_allowed(values, mask))[:, None]
