"""What the on-policy algorithms share: an actor, a critic, and minibatches from one rollout.

Learning overlaps acting, so a rollout comes from slightly older weights than those it trains.
It is therefore assessed afresh at the start of each update, and each algorithm says how it allows
for the gap.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from pydantic import model_validator

from paceline.algos.base import Context, NetworkAgent, NetworkAlgorithm, State
from paceline.algos.returns import discounted_sums
from paceline.data import seeds
from paceline.data.agent import Cadence, Progress
from paceline.data.batching import in_blocks, select
from paceline.data.buffer import Buffer
from paceline.data.codecs import ActionCodec
from paceline.data.policy import Decision
from paceline.data.ring import Transitions
from paceline.data.rows import Array, Observations
from paceline.data.specs import Spec
from paceline.nets.descent import Outputs, adam_step
from paceline.nets.distributions import Branches, ClippedNormal, to_normal, uniform_noise
from paceline.nets.layers import MLP, Activation
from paceline.nets.normalizers import Features
from paceline.nets.trunk import Trunk
from paceline.settings.base import SettingError
from paceline.settings.schedule import LiveNonNegative, LivePositive
from paceline.settings.values import Count, Positive, Widths


class RolloutAlgorithm(NetworkAlgorithm):
    default_envs = 8

    hidden: Widths = (64, 64)
    activation: Activation = "tanh"
    rollout_steps: Count
    """Steps between updates, summed over all envs."""
    epochs: Count = 1
    """How many times each step is learned from."""
    entropy_coef: LiveNonNegative = 0.0
    value_coef: LiveNonNegative = 0.5
    max_grad_norm: LivePositive = 0.5
    initial_std: Positive = 0.6
    """Of continuous actions, on a scale where their bounds are -1 and 1."""

    @model_validator(mode="after")
    def _batch_fits_rollout(self) -> Self:
        if (
            self._were_chosen("batch_size", "rollout_steps")
            and self.batch_size > self.rollout_steps
        ):
            raise SettingError(
                f"batch_size ({self.batch_size}) is larger than rollout_steps "
                f"({self.rollout_steps}, summed over envs). Lower one or raise the other.",
                "batch_size",
            )
        return self

    def _reconciled(self, values: dict[str, Any]) -> dict[str, Any]:
        if not self._were_chosen("batch_size"):
            is_whole = self.batch_size == type(self).model_fields["rollout_steps"].default
            rollout = values["rollout_steps"]
            values["batch_size"] = rollout if is_whole else min(values["batch_size"], rollout)
        values = super()._reconciled(values)
        if not self._were_chosen("rollout_steps"):
            values["rollout_steps"] = max(values["rollout_steps"], values["batch_size"])
        return values


# Networks


class Actor(eqx.Module):
    body: MLP
    log_std: Any  # [continuous]
    spec: Spec = eqx.field(static=True)

    def __call__(self, x: jax.Array, mask: Any) -> tuple[ClippedNormal, Branches]:
        mean, logits = jnp.split(self.body(x), [self.spec.continuous], axis=-1)
        codec = ActionCodec.of(self.spec)
        return (
            ClippedNormal(mean, self.log_std, jnp.asarray(codec.low), jnp.asarray(codec.high)),
            Branches.of(logits, mask, self.spec.branches),
        )

    def choose(self, x: jax.Array, mask: Any, keys: Any, deterministic: bool) -> Decision:
        normal, branches = self(x, mask)
        if deterministic:
            continuous, discrete = normal.mode(), branches.mode()
        else:
            split = self.spec.continuous
            noise = uniform_noise(keys, split + sum(self.spec.branches))
            continuous = normal.sample(to_normal(noise[:, :split]))
            discrete = branches.sample(noise[:, split:])
        log_prob = normal.log_prob(continuous) + branches.log_prob(discrete)
        return Decision(continuous, discrete, log_prob)

    def review(self, x: jax.Array, mask: Any, continuous: Any, discrete: Any) -> tuple[Any, Any]:
        normal, branches = self(x, mask)
        return branches.joined(), normal.log_prob(continuous) + branches.log_prob(discrete)


class Networks(NamedTuple):
    trunk: Trunk
    actor: Actor
    critic: MLP  # -> [N, streams]


class Assessment(NamedTuple):
    """How the weights at the start of an update see a rollout."""

    log_prob: Any  # [N]
    value: Any  # [N, streams]
    next_value: Any  # [N, streams]


@jax.jit
def assess(networks: Networks, features: Features, steps: Transitions) -> Assessment:
    x, memory = networks.trunk(features(steps.obs), steps.memory)
    next_x, _ = networks.trunk(features(steps.next_obs), memory)
    _, log_prob = networks.actor.review(x, steps.mask, steps.continuous, steps.discrete)
    return Assessment(log_prob, networks.critic(x), networks.critic(next_x))


@jax.jit
def recall(trunk: Trunk, features: Features, obs: Any, memory: Any, restarts: Any) -> Any:
    """The memory after each of N consecutive rows."""
    return trunk.unroll(features(obs), memory, restarts, length=len(restarts))[1]


# Loss


class Targets(NamedTuple):
    """What stays fixed during an update."""

    log_prob: Array  # [B], at the start of the update
    importance: Array  # [B]
    advantage: Array  # [B]
    value: Array  # [B, streams]


class Batch(NamedTuple):
    obs: Observations
    mask: Array
    memory: Array
    restarts: Array  # [B], true where a row does not follow from the one before it
    continuous: Array
    discrete: Array
    targets: Targets


PolicyLoss = Callable[[jax.Array, Targets, dict[str, Any]], Outputs]
"""(log_prob, targets, settings) -> "policy_loss", and anything else worth reporting."""


def loss(
    networks: Networks, batch: Batch, context: Context, policy_loss: PolicyLoss
) -> tuple[jax.Array, Outputs]:
    settings = context.settings
    x, _ = networks.trunk.unroll(context.features(batch.obs), batch.memory, batch.restarts)
    normal, branches = networks.actor(x, batch.mask)
    log_prob = normal.log_prob(batch.continuous) + branches.log_prob(batch.discrete)
    outputs = policy_loss(log_prob, batch.targets, settings)
    value_loss = jnp.mean(jnp.square(networks.critic(x) - batch.targets.value))
    entropy = jnp.mean(normal.entropy() + branches.entropy())
    total = outputs["policy_loss"] + settings["value_coef"] * value_loss
    total -= settings["entropy_coef"] * entropy
    return total, {"loss": total, **outputs, "value_loss": value_loss, "entropy": entropy}


@functools.cache
def gradient_step_for(policy_loss: PolicyLoss) -> Callable[..., Any]:
    def gradient_step(
        state: State[Networks], batch: Batch, context: Context
    ) -> tuple[State[Networks], Outputs]:
        gradients, outputs = jax.grad(loss, has_aux=True)(
            state.weights, batch, context, policy_loss
        )
        lr, max_norm = context.settings["lr"], context.settings["max_grad_norm"]
        return State(*adam_step(state.weights, state.optimizer, gradients, lr, max_norm)), outputs

    return gradient_step


# Update


class Rollout(NamedTuple):
    """N steps with each episode's adjacent, as an algorithm needs them to set its targets."""

    reward: Array  # [N, streams], normalised
    terminated: Array  # [N]
    continues: Array  # [N], whether the next row is the next step of the same episode
    acting_log_prob: Array  # [N], under the weights that acted
    log_prob: Array  # [N], under the weights as they are now, like the values
    value: Array  # [N, streams]
    next_value: Array  # [N, streams]


class RolloutAgent(NetworkAgent[Networks]):
    algorithm: RolloutAlgorithm
    _policy_loss: PolicyLoss

    def __init__(self, algorithm: RolloutAlgorithm, spec: Spec, seed: int) -> None:
        rng, trunk = seeds.generator(seed, "weights"), algorithm.new_trunk(spec, seed)
        widths, activation = (trunk.width, *algorithm.hidden), algorithm.activation
        outputs = spec.continuous + sum(spec.branches)
        body = MLP(rng, (*widths, outputs), activation, output_gain=0.01)
        log_std = np.full(spec.continuous, np.log(algorithm.initial_std), np.float32)
        critic = MLP(rng, (*widths, spec.streams), activation, output_gain=0.1)
        cadence = Cadence(algorithm.rollout_steps, algorithm.epochs / algorithm.batch_size)
        networks = Networks(trunk, Actor(body, log_std, spec), critic)
        super().__init__(algorithm, spec, seed, cadence, networks)

    @abstractmethod
    def _targets(self, rollout: Rollout, settings: dict[str, float]) -> Targets: ...

    def update(self, buffer: Buffer, updates: int | None = None) -> Iterator[Progress]:
        ids, continues = buffer.by_episode(buffer.take_new())
        if not len(ids):
            return
        rollout, value_mean = self._prepare(buffer.transitions(ids), continues)
        step, context = gradient_step_for(self._policy_loss), self._context()
        remaining = updates or max(1, round(len(ids) * self.cadence.updates_per_step))
        for rows in self._minibatches(len(ids), remaining):
            outputs = self._descend(step, select(rollout, rows), context)
            remaining -= len(rows)
            yield self._progress(outputs | {"value_mean": np.array([value_mean])}, remaining)

    def _prepare(self, steps: Transitions, continues: Array) -> tuple[Batch, float]:
        """Everything that stays fixed during an update, and the mean value in the env's units."""
        settings, normalizer = self.algorithm.live_values(self.steps), self.normalizer
        returns = discounted_sums(steps.reward, settings["gamma"] * continues[:, None])
        normalizer.observe(steps.obs, returns)
        restarts = ~np.roll(continues, 1)
        block = min(self.algorithm.rollout_steps, max(self.algorithm.batch_size, 512))
        if self.algorithm.memory:
            steps = steps._replace(memory=self._refreshed_memory(steps, restarts, block))

        def assess_block(part: Transitions) -> Assessment:
            seen = assess(self.state.weights, normalizer.features, part)
            return Assessment._make(map(np.asarray, seen))

        seen = in_blocks(assess_block, block, len(continues), steps)
        rewards = normalizer.rewards(steps.reward)
        rollout = Rollout(rewards, steps.terminated, continues, steps.log_prob, *seen)
        inputs = steps.obs, steps.mask, steps.memory, restarts, steps.continuous, steps.discrete
        value_mean = float(np.sum(seen.value.mean(axis=0) * normalizer.reward_scale))
        return Batch(*inputs, self._targets(rollout, settings)), value_mean

    def _refreshed_memory(self, steps: Transitions, restarts: Array, block: int) -> Array:
        """The memory before each row, as today's weights would have built it up."""
        memory, count = np.array(steps.memory), len(restarts)
        for start in range(0, count, block):
            rows = np.minimum(np.arange(start, start + block), count - 1)
            inputs = select(steps.obs, rows), memory[rows], restarts[rows]
            after = np.asarray(recall(self.state.weights.trunk, self.normalizer.features, *inputs))
            later = start + 1 + np.flatnonzero(~restarts[start + 1 : start + 1 + block])
            memory[later] = after[later - 1 - start]
        return memory

    def _minibatches(self, steps: int, updates: int) -> Iterator[Array]:
        """Rows for each compiled call, [up to updates_per_call, batch_size].

        The epochs form one shuffled stream, so every minibatch is full whatever the rollout's
        length. With memory it is a stream of sequences, cut at new places in each epoch.
        """
        algorithm, rng = self.algorithm, seeds.generator(self.seed, "shuffle", self.updates)
        length = algorithm.sequence_length if algorithm.memory else 1
        starts, needed = np.arange(0, steps, length), updates * algorithm.batch_size // length
        epochs = np.tile(starts, (-(-needed // len(starts)), 1))
        epochs = rng.permuted(epochs, axis=1) + rng.integers(length, size=(len(epochs), 1))
        rows = (epochs.ravel()[:needed, None] + np.arange(length)).reshape(updates, -1) % steps
        for start in range(0, updates, self.updates_per_call):
            yield rows[start : start + self.updates_per_call]

    def _head(self) -> Actor:
        return self.state.weights.actor

    def _values(self, x: jax.Array, mask: Array) -> jax.Array:
        return self.state.weights.critic(x)
