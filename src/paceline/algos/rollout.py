"""What the on-policy algorithms share: their settings, and minibatches from one rollout.

Learning overlaps acting, so a rollout comes from slightly older weights than those it trains.
It is therefore assessed afresh at the start of each update, and each algorithm says how it allows
for the gap.
"""

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import model_validator

from paceline.agents.agent import Cadence, Progress
from paceline.algos.actor_critic import (
    Actor,
    Assessment,
    Batch,
    Networks,
    Objective,
    Targets,
    assess,
    gradient_step_for,
    recall,
)
from paceline.algos.shared.open_episodes import OpenEpisodes
from paceline.algos.shared.returns import discounted_sums, generalized_advantages
from paceline.algos.shared.settings import GuidedAlgorithm
from paceline.algos.shared.value_agent import ValueAgent
from paceline.core import seeds
from paceline.core.batching import select
from paceline.core.rows import Array
from paceline.core.specs import Spec
from paceline.nets.layers import MLP, Activation
from paceline.replay.buffer import Buffer
from paceline.replay.storage import StepOrigins, Transitions
from paceline.settings.base import SettingError
from paceline.settings.schedule import LiveNonNegative, LivePositive
from paceline.settings.values import Count, Positive, Widths


class RolloutAlgorithm(GuidedAlgorithm):
    default_envs = 8
    losses: ClassVar[tuple[str, ...]] = "loss", "policy_loss", "value_loss", "value_mean", "entropy"

    hidden: Widths = (64, 64)
    activation: Activation = "tanh"
    rollout_steps: Count
    """Steps between updates, summed over all envs."""
    epochs: Count = 1
    """How many times each step is learned from."""
    entropy_coef: LiveNonNegative = 0.0
    """The weight of the policy's entropy in its objective."""
    mean_entropy: bool = False
    """Average the entropy of any continuous actions over their elements, rather than summing it."""
    value_coef: LiveNonNegative = 0.5
    """The weight of the critic's loss."""
    max_grad_norm: LivePositive = 0.5
    """A longer gradient is shortened to this."""
    initial_std: Positive = 0.6
    """Of any continuous actions, on a scale where their bounds are -1 and 1."""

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

    def cadence(self, step: int = 0) -> Cadence:
        return Cadence(self.rollout_steps, self.epochs / self.batch_size)


class Rollout(NamedTuple):
    """N steps with each episode's adjacent, as an algorithm needs them to set its targets."""

    reward: Array  # [N, streams], normalised
    terminated: Array  # [N, streams]
    continues: Array  # [N], whether the next row is the next step of the same episode
    acting_log_prob: Array  # [N], under the weights that acted
    log_prob: Array  # [N], under the weights as they are now, like the values
    value: Array  # [N, streams]
    next_value: Array  # [N, streams]
    gamma: Array  # [streams]

    def advantages(self, gae_lambda: float) -> Array:
        ends = self.terminated, self.continues
        return generalized_advantages(
            self.reward, self.value, self.next_value, *ends, self.gamma, gae_lambda
        )


class RolloutAgent(ValueAgent[Networks]):
    algorithm: RolloutAlgorithm
    _objective: Objective

    def __init__(self, algorithm: RolloutAlgorithm, spec: Spec, seed: int) -> None:
        rng, trunk = seeds.generator(seed, "weights"), algorithm.new_trunk(spec, seed)
        widths = (trunk.width, *algorithm.hidden, spec.continuous + sum(spec.branches))
        body = MLP(rng, widths, algorithm.activation, output_gain=0.01)
        log_std = np.full(spec.continuous, np.log(algorithm.initial_std), np.float32)
        critic = self._new_critic(algorithm, spec, rng, trunk.width)
        networks = Networks(trunk, Actor(body, log_std, spec), critic)
        super().__init__(algorithm, spec, seed, networks)
        self._figures: dict[str, Array] = {}  # Of the latest rollout.
        self._open_episodes = OpenEpisodes.none(algorithm.streams(spec))

    @abstractmethod
    def _targets(self, rollout: Rollout, settings: dict[str, float]) -> Targets: ...

    def update(self, buffer: Buffer, updates: int | None = None) -> Iterator[Progress]:
        ids, continues = buffer.by_episode(buffer.take_new())
        if not len(ids):
            return
        remaining = updates or max(1, round(len(ids) * self.cadence.updates_per_step))
        steps, pause = buffer.transitions(ids), Progress(0, remaining, {})
        batch_of = yield from self._prepare(buffer, ids, steps, continues, pause)
        step, context = gradient_step_for(self._objective), self._context()
        elements = max(1, self.spec.continuous * self.algorithm.mean_entropy)
        context.settings["entropy_share"] = np.float32(1 / elements)
        for rows in self._minibatches(len(ids), remaining):
            batches = batch_of(rows)._replace(shown=self._shown(len(rows)))
            outputs = self._descend(step, batches, context) | self._teach_signals(
                lambda rng, shape: select(steps, rng.integers(len(ids), size=shape)),
                context,
                len(rows),
            )
            remaining -= len(rows)
            yield self._progress(outputs | self._figures, remaining)

    def arrays(self) -> dict[str, Array]:
        episodes = self._open_episodes
        own = {f"open_episodes/{name}": x for name, x in episodes._asdict().items()}
        return super().arrays() | (own if len(episodes.slots) else {})

    def restore(self, arrays: Mapping[str, Array]) -> None:
        # Emptied first: their number varies, so they have no part in the check of shapes.
        self._open_episodes = OpenEpisodes.none(self.algorithm.streams(self.spec))
        super().restore(arrays)
        if "open_episodes/slots" in arrays:
            saved = (arrays[f"open_episodes/{name}"] for name in OpenEpisodes._fields)
            self._open_episodes = OpenEpisodes(*saved)

    def adopt(self, algo: str, arrays: Mapping[str, Array]) -> bool:
        """A cloned policy has the same actor, but no critic, and too little noise to explore."""
        if algo != "bc":
            return super().adopt(algo, arrays)
        taken = "weights/trunk/", "weights/actor/body/", "normalizer/obs"
        self.restore(self.arrays() | {k: x for k, x in arrays.items() if k.startswith(taken)})
        return True

    def _new_critic(
        self, algorithm: RolloutAlgorithm, spec: Spec, rng: np.random.Generator, inputs: int
    ) -> Any:
        widths = (inputs, *algorithm.hidden, algorithm.streams(spec))
        return MLP(rng, widths, algorithm.activation, output_gain=0.1)

    def _prepare(
        self, buffer: Buffer, ids: Array, steps: Transitions, continues: Array, pause: Progress
    ) -> Generator[Progress, None, Callable[[Array], Batch]]:
        """Work out what stays fixed during the update. Returns a function from rows to batches."""
        steps, restarts = self._take_in(steps, buffer.origins(ids), continues)
        weights, features = self.state.weights, self.normalizer.features
        seen: Assessment = yield from self._assess(
            lambda rows: assess(weights, features, select(steps, rows)), len(ids), pause
        )
        rewards, ends = self._weighted(steps.reward), self._ends(steps.terminated)
        rollout = Rollout(rewards, ends, continues, steps.log_prob, *seen, self._gammas())
        whole = Batch.of(steps, restarts, self._targets(rollout, self.live_settings()))
        return lambda rows: select(whole, rows)

    def _take_in(
        self, steps: Transitions, where: StepOrigins, continues: Array
    ) -> tuple[Transitions, Array]:
        """Move the normaliser, and bring rewards and memories up to date. Also gives restarts."""
        self.normalizer.observe(steps.obs)
        steps = steps._replace(reward=self._rewards(steps))
        if self.algorithm.normalize_rewards:
            self._measure_returns(steps.reward, where, continues)
        self._figures = self._reward_means(steps.reward)
        restarts = ~np.roll(continues, 1)
        if self.algorithm.memory:
            steps = steps._replace(memory=self._refreshed_memory(steps, restarts))
        return steps, restarts

    def _measure_returns(self, rewards: Array, where: StepOrigins, continues: Array) -> None:
        """Move the reward scale by these steps' returns, and by what they add to earlier ones."""
        gammas, normalizer = self._gammas(), self.normalizer
        returns = discounted_sums(rewards, gammas * continues[:, None])
        measured = self._measured(returns)
        usual = np.where(normalizer.is_usual_reward(measured), returns, 0)
        self._open_episodes, growth = self._open_episodes.extended(where, continues, usual, gammas)
        # `_measured` is linear, so applying it along both axes turns products into its squares.
        normalizer.revise_rewards(np.diagonal(self._measured(self._measured(growth).T)))
        normalizer.observe_rewards(measured)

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
        self._figures["value_mean"] = self._in_envs_units(seen.value[:, 0].mean(keepdims=True))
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
