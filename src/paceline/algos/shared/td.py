"""Temporal-difference learning: n-step batches from replay, and a target network's settings."""

import math
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from paceline.agents.agent import Cadence, Progress
from paceline.algos.shared.network_agent import StepBatch, Weights
from paceline.algos.shared.replay_agent import ReplayAgent
from paceline.algos.shared.returns import n_step_returns
from paceline.algos.shared.settings import ValueAlgorithm
from paceline.algos.shared.value_agent import ValueAgent
from paceline.core.rows import Array, Observations
from paceline.replay.buffer import Buffer
from paceline.replay.links import NO_ROW
from paceline.replay.storage import Transitions
from paceline.settings.base import SettingError
from paceline.settings.schedule import LivePositive, LiveShare
from paceline.settings.values import Count, Whole


class TDAlgorithm(ValueAlgorithm):
    updates_per_step: LivePositive
    """Gradient steps for each env step. A fraction works."""
    warmup_steps: Whole = 1000
    """Steps before learning starts. DQN, SimpleQ and SAC play them at random."""
    replay_size: Count = 1_000_000
    """The size of the replay buffer, in steps. It is refused if it cannot fit in memory."""
    update_every: Count = 32
    """Env steps between updates. It does not change the number of gradient steps."""
    n_step: Count = 1
    """How many real rewards a target sums before it bootstraps."""
    noise_steps: Annotated[Count, Field(le=2**20)] = 1
    """Exploration noise is redrawn every this many steps. Larger values explore further."""
    tau: LiveShare
    """The step size of each target network update. SAC makes one at every gradient step."""

    @model_validator(mode="after")
    def _replay_settings_agree(self) -> Self:
        if self.memory and self._were_chosen("n_step") and self.n_step > 1:
            raise SettingError("n_step must be 1 with memory. Leave it out.", "n_step")
        if self._were_chosen("batch_size", "replay_size") and self.batch_size > self.replay_size:
            raise SettingError(
                f"replay_size ({self.replay_size}) is smaller than batch_size "
                f"({self.batch_size}). Raise replay_size.",
                "replay_size",
            )
        return self

    def _reconciled(self, values: dict[str, Any]) -> dict[str, Any]:
        return super()._reconciled(values) | ({"n_step": 1} if values["memory"] else {})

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

    def _observe(self, steps: Transitions) -> None:
        super()._observe(steps)
        rewards = self._rewards(steps)
        self.normalizer.observe_rewards(self._scale_inputs(rewards))
        self._reward_metrics = self._reward_means(rewards)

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
        steps = buffer.transitions(ids, last_ids=chains.max(axis=1).reshape(shape))
        rewards, happened = buffer.rewards(chains), chains != NO_ROW
        if algorithm.reward_models:  # Recomputed, since the reward models have been trained since.
            each = buffer.transitions(np.where(happened, chains, chains[:, :1]).ravel())
            rewards = self._rewards(each).reshape(*chains.shape, -1)
        ends = self._stream_ends(steps.terminated.ravel())
        reward, discount = n_step_returns(self._weighted(rewards), happened, ends, self._gammas())
        n_step = reward.reshape(*shape, -1), discount.reshape(*shape, -1)
        batch = StepBatch.of(steps, restarts.reshape(shape))
        return ids, TDBatch(batch, *n_step, steps.next_obs, steps.next_mask)
