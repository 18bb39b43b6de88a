"""Deep Q-learning, for one discrete action.

With double Q-learning (arXiv:1509.06461), a dueling head (arXiv:1511.06581), n-step returns and,
if asked for, prioritised replay (arXiv:1511.05952).
"""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from pydantic import model_validator

from paceline.algos.base import Context, State
from paceline.algos.replay import Batch, ReplayAgent, ReplayAlgorithm, polyak
from paceline.data import seeds
from paceline.data.agent import Decision, Policy
from paceline.data.buffer import Buffer
from paceline.data.rows import Array
from paceline.data.specs import Spec
from paceline.errors import InputError
from paceline.nets.compiled import CompiledPolicy, Outputs, adam_step
from paceline.nets.distributions import pick, uniform_noise
from paceline.nets.layers import MLP, Activation
from paceline.nets.normalizers import Features, feature_count
from paceline.settings.schedule import LiveNonNegative, LiveShare, Schedule
from paceline.settings.values import Count, Positive, Share, Widths


class DQN(ReplayAlgorithm):
    name = "dqn"

    hidden: Widths = (128, 128)
    activation: Activation = "relu"
    lr: LiveNonNegative = Schedule(start=1e-3, end=2e-5)
    batch_size: Count = 128
    updates_per_step: Positive = 0.5
    n_step: Count = 5
    tau: LiveShare = 1.0
    target_update_steps: Count = 100
    """Env steps between moves of the target network."""
    epsilon: LiveShare = Schedule(start=1.0, end=0.03, fraction=0.2)
    """The chance of a random action."""
    double: bool = True
    dueling: bool = True
    max_grad_norm: Positive = 10.0
    prioritized: bool = False
    """Replay steps in proportion to their last error, to the power of `priority_alpha`."""
    priority_alpha: Share = 0.6
    priority_beta: Share = 0.5
    """How much of the bias that priorities bring is undone."""

    @model_validator(mode="after")
    def _priorities_are_in_use(self) -> Self:
        if not self.prioritized:
            self._refuse_changes("unless prioritized is true", "priority_alpha", "priority_beta")
        return self

    def create(self, spec: Spec, seed: int) -> "DQNAgent":
        if spec.continuous or len(spec.branches) != 1:
            other = "ppo" if spec.branches else "sac or ppo"
            raise InputError(
                f"DQN needs a Discrete action space, and this env has {spec.actions}. Use {other}."
            )
        return DQNAgent(self, spec, seed)


# Network


class QNetwork(eqx.Module):
    body: MLP
    dueling: bool = eqx.field(static=True)
    double: bool = eqx.field(static=True)

    def __call__(self, features: jax.Array) -> jax.Array:
        """[N, features] -> [N, choices]"""
        outputs = self.body(features)
        return dueling_values(outputs[:, :1], outputs[:, 1:]) if self.dueling else outputs


def dueling_values(state_value: jax.Array, advantages: jax.Array) -> jax.Array:
    """[N, 1] and [N, choices] -> [N, choices]"""
    return state_value + advantages - jnp.mean(advantages, axis=-1, keepdims=True)


def decide(
    parts: tuple[QNetwork, Features, Any],
    obs: Any,
    mask: Any,
    memory: Any,
    keys: Any,
    deterministic: bool,
) -> Decision:
    network, features, epsilon = parts
    scores = network(features(obs))
    if not deterministic:
        noise = uniform_noise(keys, 1 + scores.shape[1])
        scores = jnp.where(noise[:, :1] < epsilon, noise[:, 1:], scores)
    choice = best_allowed(scores, mask)[:, None]
    return Decision(jnp.zeros((len(mask), 0)), choice, jnp.zeros(len(mask)), memory)


# Loss


def best_allowed(scores: jax.Array, mask: Any) -> jax.Array:
    """[N, choices] -> [N]"""
    return jnp.argmax(jnp.where(mask, scores, -jnp.inf), axis=-1)


def q_targets(
    reward: Any, discount: Any, next_values: jax.Array, next_scores: jax.Array, next_mask: Any
) -> jax.Array:
    """[B]. `next_scores` chooses the next action and `next_values` prices it: both [B, choices]."""
    return jnp.asarray(reward + discount * pick(next_values, best_allowed(next_scores, next_mask)))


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
    batch, settings = lesson.batch, context.settings
    x, next_x = context.features(batch.obs), context.features(batch.next_obs)
    next_values = state.target(next_x)
    next_scores = state.weights(next_x) if state.weights.double else next_values
    reward, discount = jnp.sum(batch.reward, axis=-1), batch.discount[:, 0]
    targets = q_targets(reward, discount, next_values, next_scores, batch.next_mask)

    def loss(network: QNetwork) -> tuple[jax.Array, Outputs]:
        values = pick(network(x), jnp.asarray(batch.discrete[:, 0]))
        # Not Huber's loss, which plays down the rare, large errors that mark an episode's end.
        total = jnp.mean(lesson.weight * jnp.square(values - targets)) / 2
        return total, {"loss": total, "value_mean": jnp.mean(values), "error": values - targets}

    gradients, outputs = jax.grad(loss, has_aux=True)(state.weights)
    weights, optimizer = adam_step(
        state.weights, state.optimizer, gradients, settings["lr"], settings["max_grad_norm"]
    )
    target = polyak(state.target, weights, settings["tau"] * lesson.moves_target)
    return State(weights, optimizer, target), outputs


# Update


class DQNAgent(ReplayAgent[QNetwork]):
    algorithm: DQN

    def __init__(self, dqn: DQN, spec: Spec, seed: int) -> None:
        widths = (feature_count(spec), *dqn.hidden, spec.branches[0] + dqn.dueling)
        body = MLP(seeds.generator(seed, "weights"), widths, dqn.activation, output_gain=0.1)
        network = QNetwork(body, dqn.dueling, dqn.double)
        super().__init__(dqn, spec, seed, dqn.cadence(), network, target=network)

    def _replay(self, buffer: Buffer, context: Context, count: int) -> dict[str, Array]:
        dqn, shape = self.algorithm, (self.updates_per_call, self.algorithm.batch_size)
        ids = buffer.sample(self._generator(), shape[0] * shape[1], dqn.prioritized).reshape(shape)
        weight = np.ones(shape, np.float32)
        if dqn.prioritized:
            weight = replay_weights(buffer.priorities(ids), dqn.priority_beta)
        period = max(1, round(dqn.target_update_steps * dqn.updates_per_step))
        moves_target = (self.updates + 1 + np.arange(shape[0])) % period == 0

        lessons = Lesson(self._batches(buffer, ids), weight, moves_target)
        outputs = self._descend(gradient_step, lessons, context, count)
        if dqn.prioritized:
            priorities = (np.abs(outputs["error"]) + 1e-4) ** dqn.priority_alpha
            buffer.prioritize(ids[:count].ravel(), priorities.ravel())
        return outputs

    def _make_policy(self) -> Policy:
        epsilon = 1.0 if self._is_untrained else self.algorithm.live_values(self.steps)["epsilon"]
        parts = self.state.weights, self.normalizer.features, np.array(epsilon, np.float32)
        return CompiledPolicy(decide, parts, self.spec)

    def _values(self, features: jax.Array, mask: Array) -> jax.Array:
        values = self.state.weights(features)
        return pick(values, best_allowed(values, mask))[:, None]
