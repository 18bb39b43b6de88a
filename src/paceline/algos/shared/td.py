"""Temporal-difference learning: n-step batches from replay, and a target network's settings."""

import functools
import math
from abc import abstractmethod
from typing import Annotated, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field, model_validator

from paceline.agents.agent import Cadence, Progress
from paceline.algos.shared.network_agent import StepBatch, Weights
from paceline.algos.shared.replay_agent import ReplayAgent
from paceline.algos.shared.returns import n_step_returns
from paceline.algos.shared.settings import ValueAlgorithm
from paceline.algos.shared.value_agent import ValueAgent
from paceline.core.codecs import ActionCodec
from paceline.core.rows import Array, Observations
from paceline.core.specs import Spec
from paceline.errors import InputError
from paceline.replay import hindsight
from paceline.replay.buffer import Buffer
from paceline.replay.links import NO_ROW
from paceline.replay.storage import Transitions
from paceline.settings.base import SettingError
from paceline.settings.schedule import LivePositive, LiveShare
from paceline.settings.values import Count, Whole, flag_or

_USUAL_HINDSIGHT_RATIO = 4


class TDAlgorithm(ValueAlgorithm):
    updates_per_step: LivePositive
    """Gradient steps for each env step. A fraction works."""
    warmup_steps: Whole = 1000
    """Steps before learning starts. All but DreamerV3 play them at random."""
    replay_size: Count = 1_000_000
    """The size of the replay buffer, in steps. It is refused if it cannot fit in memory."""
    update_every: Count = 32
    """Env steps between updates. It does not change the number of gradient steps."""
    n_step: Count = 1
    """How many real rewards a target sums before it bootstraps."""
    noise_steps: Annotated[Count, Field(le=2**20)] = 1
    """Exploration noise is redrawn every this many steps. Larger values explore further."""
    tau: LiveShare
    """The step size of each update of a target network. SAC and IQL make one at every gradient
    step."""
    her: Annotated[bool | int, flag_or(Count)] = False
    """Hindsight replay, for a goal env: how many steps get a goal that was reached later in their
    episode, for each that keeps its own. `true` is 4."""

    @property
    def needs_goal_env(self) -> bool:
        return bool(self.her)

    def agent_spec(self, spec: Spec) -> Spec:
        own = super().agent_spec(spec)
        if self.her:
            hindsight.require_goals(own)
            if hindsight.DESIRED not in self.acting_spec(own).inputs:
                raise SettingError("her needs the policy to see the key desired_goal.", "her")
        return own

    def _learning_inputs(self, spec: Spec) -> set[str]:
        goals = {hindsight.ACHIEVED, hindsight.DESIRED} if self.her else set()
        return super()._learning_inputs(spec) | goals

    @model_validator(mode="after")
    def _replay_settings_agree(self) -> Self:
        if self.memory and self.her:
            raise SettingError("her relabels single steps, so it cannot go with memory.", "her")
        if self.her and self.needs_env_state:
            raise SettingError(
                "her cannot relabel a goal inside env.state(). Put the rest of the state in the "
                "observation, and give its key as critic_state.",
                "critic_state",
            )
        if (self.memory or self.her) and self._were_chosen("n_step") and self.n_step > 1:
            cause = "her" if self.her else "memory"
            raise SettingError(f"n_step must be 1 with {cause}. Leave it out.", "n_step")
        if self._were_chosen("batch_size", "replay_size") and self.batch_size > self.replay_size:
            raise SettingError(
                f"replay_size ({self.replay_size}) is smaller than batch_size "
                f"({self.batch_size}). Raise replay_size.",
                "replay_size",
            )
        return self

    def _reconciled(self, values: dict[str, Any]) -> dict[str, Any]:
        has_single_steps = values["memory"] or values["her"]
        return super()._reconciled(values) | ({"n_step": 1} if has_single_steps else {})

    def cadence(self, step: int = 0) -> Cadence:
        ratio = self.live_values(step)["updates_per_step"]
        return Cadence(self.update_every, ratio, self.warmup_steps, self.replay_size)


class TDBatch(NamedTuple):
    """Replayed steps, each spanning up to `n_step` real ones."""

    steps: StepBatch
    reward: Array  # [B, streams], discounted, summed and normalised
    discount: Array  # [B, streams], on the value of `next_obs`; zero after termination
    next_obs: Observations
    next_mask: Array


class TDAgent(ReplayAgent[Weights], ValueAgent[Weights]):
    algorithm: TDAlgorithm
    _reward_metrics: dict[str, Array] = {}  # noqa: RUF012

    @property
    def _noise_steps(self) -> int:
        return self.algorithm.noise_steps

    @functools.cached_property
    def _reward_check(self) -> hindsight.RewardCheck:
        return hindsight.RewardCheck()

    def _observe(self, steps: Transitions) -> None:
        self._reward_metrics = self._reward_means(self._measure(steps))
        if self.algorithm.her:  # Replay will also show goals that were reached, and their rewards.
            paid, everything = steps.reward.copy(), np.ones(len(steps.reward), np.bool_)
            self._relabel(steps, everything, self._newest(steps.next_obs[hindsight.DESIRED]))
            self._reward_check.add(paid, steps.reward)
            self._relabel(steps, everything, self._newest(steps.next_obs[hindsight.ACHIEVED]))
            self._measure(steps)

    def _newest(self, stacks: Array) -> Array:
        return stacks[:, -1] if self._frames > 1 else stacks

    def _measure(self, steps: Transitions) -> Array:
        """Update the normaliser, and return the unscaled rewards."""
        super()._observe(steps)
        rewards = self._rewards(steps)
        self.normalizer.observe_rewards(self._scale_inputs(rewards))
        return rewards

    def _relabel(self, steps: Transitions, chosen: Array, goals: Array) -> None:
        assert self.goal_function is not None
        hindsight.relabel(steps, self.spec.stacked(self._frames), chosen, goals, self.goal_function)

    def _use_hindsight(
        self, buffer: Buffer, rng: np.random.Generator, ids: Array, steps: Transitions
    ) -> None:
        """Give most of `steps` a goal that was reached later in their episode."""
        ratio = _USUAL_HINDSIGHT_RATIO if self.algorithm.her is True else self.algorithm.her
        future = buffer.episodes.future_steps(buffer, rng, ids)
        chosen = (future != NO_ROW) & (rng.random(ids.shape) < ratio / (ratio + 1))
        if chosen.any():
            self._relabel(steps, chosen, buffer.field(future[chosen], hindsight.ACHIEVED))

    def _progress(self, outputs: dict[str, Array], remaining: int) -> Progress:
        outputs = outputs | {"value_mean": self._in_envs_units(outputs["value_mean"])}
        return super()._progress(outputs | self._reward_metrics, remaining)

    def _sample(
        self, buffer: Buffer, rng: np.random.Generator, count: int, by_priority: bool = False
    ) -> tuple[Array, TDBatch]:
        """Ids, and their steps. Every array's shape starts with [count, batch_size]."""
        algorithm, shape = self.algorithm, (count, self.algorithm.batch_size)
        if algorithm.memory:
            length = algorithm.sequence_length
            ids, restarts = buffer.sample_sequences(rng, math.prod(shape) // length, length)
        else:
            ids = buffer.sample(rng, math.prod(shape), by_priority)
            restarts = np.ones(shape, np.bool_)
        chains, ids = buffer.successors(ids.ravel(), algorithm.n_step), ids.reshape(shape)
        steps = buffer.transitions(ids, chains.max(axis=1).reshape(shape), self._frames)
        rewards, happened = self._clipped(buffer.rewards(chains)), chains != NO_ROW
        if algorithm.reward_models:  # Recomputed, since the reward models have been trained since.
            each = np.where(happened, chains, chains[:, :1]).ravel()
            rewards = self._rewards(buffer.transitions(each, frames=self._frames))
            rewards = rewards.reshape(*chains.shape, -1)
        if algorithm.her:
            self._use_hindsight(buffer, rng, ids, steps)
            rewards[:, 0, 0] = self._clipped(steps.reward).ravel()
        ends = self._stream_ends(steps.terminated.ravel())
        reward, discount = n_step_returns(self._weighted(rewards), happened, ends, self._gammas())
        n_step = reward.reshape(*shape, -1), discount.reshape(*shape, -1)
        batch = StepBatch.of(steps, restarts.reshape(shape))
        return ids, TDBatch(batch, *n_step, steps.next_obs, steps.next_mask)

    def q_values(self, obs: Any, state: Any = None, mask: Any = None) -> Array:
        """`q_value` for each choice of a Discrete space. It is -inf where `mask` forbids one."""
        if self.spec.continuous or len(self.spec.branches) != 1:
            raise InputError(
                f"{self.spec.actions} has no list of choices. Use q_value(obs, action)."
            )
        (x, masks), count = self._encode(obs, state, mask), self.spec.branches[0]
        choices, nothing = np.arange(count)[:, None], np.zeros((count, 0), np.float32)
        values = self._action_values(jnp.repeat(x, count, axis=0), nothing, choices)
        return np.where(masks[0], self._in_envs_units(np.asarray(values)[:, 0]), -np.inf)

    def q_value(self, obs: Any, action: Any, state: Any = None) -> float:
        """The discounted return that the agent expects from `action`, in the env's own units."""
        x, masks = self._encode(obs, state, None)
        continuous, discrete = ActionCodec.of(self.spec).encode(action, np.ones_like(masks[0]))
        values = self._action_values(x, continuous[None].astype(np.float32), discrete[None])
        return float(self._in_envs_units(np.asarray(values)[0, 0]))

    @abstractmethod
    def _action_values(self, x: jax.Array, continuous: Array, discrete: Array) -> jax.Array:
        """[N, streams], like `_values`."""
