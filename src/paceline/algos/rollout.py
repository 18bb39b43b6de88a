"""What the on-policy algorithms share: an actor, a critic, and minibatches from one rollout.

Learning overlaps acting, so a rollout comes from slightly older weights than those it trains.
It is therefore assessed afresh at the start of each update, and each algorithm says how it allows
for the gap.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator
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
from paceline.data.batching import select
from paceline.data.buffer import Buffer
from paceline.data.codecs import ActionCodec
from paceline.data.policy import Decision
from paceline.data.ring import Transitions
from paceline.data.rows import Array, Observations
from paceline.data.specs import Spec
from paceline.nets import runtime
from paceline.nets.descent import Outputs, adam_step
from paceline.nets.distributions import Branches, ClippedNormal, to_normal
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
    mean_entropy: bool = False
    """Average the entropy of continuous actions over their elements, rather than summing it."""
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

    def choose(self, x: jax.Array, mask: Any, noise: Any) -> Decision:
        normal, branches = self(x, mask)
        if noise is None:
            continuous, discrete = normal.mode(), branches.mode()
        else:
            split = self.spec.continuous
            continuous = normal.sample(to_normal(noise[:, :split]))
            discrete = branches.sample(noise[:, split:-1])
        log_prob = normal.log_prob(continuous) + branches.log_prob(discrete)
        return Decision(continuous, discrete, log_prob)

    def review(self, x: jax.Array, mask: Any, continuous: Any, discrete: Any) -> tuple[Any, Any]:
        normal, branches = self(x, mask)
        return branches.joined(), normal.log_prob(continuous) + branches.log_prob(discrete)


class Networks(NamedTuple):
    trunk: Trunk
    actor: Actor
    critic: Any  # Usually an MLP, to [N, streams].


class Assessment(NamedTuple):
    """How the weights at the start of an update see a rollout."""

    log_prob: Any  # [N]
    value: Any  # [N, streams]
    next_value: Any  # [N, streams]


@runtime.jit
def assess(networks: Networks, features: Features, steps: Transitions) -> Assessment:
    x, memory = networks.trunk(features(steps.obs), steps.memory)
    next_x, _ = networks.trunk(features(steps.next_obs), memory)
    _, log_prob = networks.actor.review(x, steps.mask, steps.continuous, steps.discrete)
    return Assessment(log_prob, networks.critic(x), networks.critic(next_x))


@runtime.jit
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
    group: Any = None
    """The other agents, for a critic that sees them."""

    @classmethod
    def of(cls, steps: Transitions, restarts: Array, targets: Targets) -> "Batch":
        inputs = steps.obs, steps.mask, steps.memory, restarts
        return cls(*inputs, steps.continuous, steps.discrete, targets)


def value_loss(networks: Networks, x: jax.Array, batch: Batch, context: Context) -> Outputs:
    return {"value_loss": jnp.mean(jnp.square(networks.critic(x) - batch.targets.value))}


class Objective(NamedTuple):
    """Each gives the loss that it is named for, and anything else worth reporting."""

    policy_loss: Callable[[jax.Array, Targets, dict[str, Any]], Outputs]
    value_loss: Callable[[Networks, jax.Array, Batch, Context], Outputs] = value_loss


def loss(
    networks: Networks, batch: Batch, context: Context, objective: Objective
) -> tuple[jax.Array, Outputs]:
    settings = context.settings
    x, _ = networks.trunk.unroll(context.features(batch.obs), batch.memory, batch.restarts)
    normal, branches = networks.actor(x, batch.mask)
    log_prob = normal.log_prob(batch.continuous) + branches.log_prob(batch.discrete)
    outputs = objective.policy_loss(log_prob, batch.targets, settings)
    outputs |= objective.value_loss(networks, x, batch, context)
    entropy = jnp.mean(normal.entropy() * settings["entropy_share"] + branches.entropy())
    total = outputs["policy_loss"] + settings["value_coef"] * outputs["value_loss"]
    total -= settings["entropy_coef"] * entropy
    return total, {"loss": total, **outputs, "entropy": entropy}


@functools.cache
def gradient_step_for(objective: Objective) -> Callable[..., Any]:
    def gradient_step(
        state: State[Networks], batch: Batch, context: Context
    ) -> tuple[State[Networks], Outputs]:
        gradients, outputs = jax.grad(loss, has_aux=True)(state.weights, batch, context, objective)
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
    _objective: Objective
    _value_mean = 0.0

    def __init__(self, algorithm: RolloutAlgorithm, spec: Spec, seed: int) -> None:
        rng, trunk = seeds.generator(seed, "weights"), algorithm.new_trunk(spec, seed)
        widths = (trunk.width, *algorithm.hidden, spec.continuous + sum(spec.branches))
        body = MLP(rng, widths, algorithm.activation, output_gain=0.01)
        log_std = np.full(spec.continuous, np.log(algorithm.initial_std), np.float32)
        critic = self._new_critic(algorithm, spec, rng, trunk.width)
        cadence = Cadence(algorithm.rollout_steps, algorithm.epochs / algorithm.batch_size)
        networks = Networks(trunk, Actor(body, log_std, spec), critic)
        super().__init__(algorithm, spec, seed, cadence, networks)

    @abstractmethod
    def _targets(self, rollout: Rollout, settings: dict[str, float]) -> Targets: ...

    def update(self, buffer: Buffer, updates: int | None = None) -> Iterator[Progress]:
        ids, continues = buffer.by_episode(buffer.take_new())
        if not len(ids):
            return
        remaining = updates or max(1, round(len(ids) * self.cadence.updates_per_step))
        batch_of = yield from self._prepare(buffer, ids, continues, Progress(0, remaining, {}))
        step, context = gradient_step_for(self._objective), self._context()
        elements = max(1, self.spec.continuous * self.algorithm.mean_entropy)
        context.settings["entropy_share"] = np.float32(1 / elements)
        for rows in self._minibatches(len(ids), remaining):
            outputs = self._descend(step, batch_of(rows), context)
            remaining -= len(rows)
            yield self._progress(outputs | {"value_mean": np.array([self._value_mean])}, remaining)

    def _new_critic(
        self, algorithm: RolloutAlgorithm, spec: Spec, rng: np.random.Generator, inputs: int
    ) -> Any:
        widths = (inputs, *algorithm.hidden, spec.streams)
        return MLP(rng, widths, algorithm.activation, output_gain=0.1)

    def _prepare(
        self, buffer: Buffer, ids: Array, continues: Array, pause: Progress
    ) -> Generator[Progress, None, Callable[[Array], Batch]]:
        """Work out what stays fixed during the update. Returns a function from rows to batches."""
        steps, restarts = self._take_in(buffer.transitions(ids), continues)
        weights, features = self.state.weights, self.normalizer.features
        seen: Assessment = yield from self._assess(
            lambda rows: assess(weights, features, select(steps, rows)), len(ids), pause
        )
        rewards = self.normalizer.rewards(steps.reward)
        rollout = Rollout(rewards, steps.terminated, continues, steps.log_prob, *seen)
        whole = Batch.of(steps, restarts, self._targets(rollout, self.live_settings()))
        return lambda rows: select(whole, rows)

    def _take_in(self, steps: Transitions, continues: Array) -> tuple[Transitions, Array]:
        """Move the normaliser, and bring memories up to date. Also returns the restarts."""
        decays = self.live_settings()["gamma"] * continues[:, None]
        self.normalizer.observe(steps.obs, discounted_sums(steps.reward, decays))
        restarts = ~np.roll(continues, 1)
        if self.algorithm.memory:
            steps = steps._replace(memory=self._refreshed_memory(steps, restarts))
        return steps, restarts

    def _assess(
        self, assess_rows: Callable[[Array], Any], count: int, pause: Progress
    ) -> Generator[Progress, None, Any]:
        """A block at a time, with a pause between them. Returns the blocks' answers, joined."""
        parts: list[Any] = []
        for rows in self._blocks(count):
            if parts:
                yield pause
            parts.append(assess_rows(rows))
        seen = type(parts[0])(*(np.concatenate(x)[:count] for x in zip(*parts, strict=True)))
        self._value_mean = float(np.sum(seen.value.mean(axis=0) * self.normalizer.reward_scale))
        return seen

    def _blocks(self, count: int) -> Iterator[Array]:
        """All of one size, so that they share their compiled code. The last row pads."""
        size = min(self.algorithm.rollout_steps, max(self.algorithm.batch_size, 512))
        for start in range(0, count, size):
            yield np.minimum(np.arange(start, start + size), count - 1)

    def _refreshed_memory(self, steps: Transitions, restarts: Array) -> Array:
        """The memory before each row, as today's weights would have built it up."""
        memory = np.array(steps.memory)
        for rows in self._blocks(len(restarts)):
            inputs = select(steps.obs, rows), memory[rows], restarts[rows]
            after = np.asarray(recall(self.state.weights.trunk, self.normalizer.features, *inputs))
            leads_on = np.flatnonzero(~restarts[rows[0] + 1 : rows[0] + 1 + len(rows)])
            memory[rows[leads_on] + 1] = after[leads_on]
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
        return jnp.asarray(self.state.weights.critic(x))
