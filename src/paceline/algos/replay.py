"""What the off-policy algorithms share: which updates new steps earn, and what each replays."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from pydantic import model_validator

from paceline.algos.base import Context, NetworkAgent, NetworkAlgorithm, Weights
from paceline.algos.returns import n_step_returns
from paceline.data import seeds
from paceline.data.agent import Cadence, Progress
from paceline.data.buffer import NO_ROW, Buffer
from paceline.data.rows import Array, Observations
from paceline.settings.base import SettingError
from paceline.settings.schedule import LiveShare
from paceline.settings.values import Count, Positive, Whole


class ReplayAlgorithm(NetworkAlgorithm):
    updates_per_step: Positive
    """Gradient steps for each env step. A fraction works."""
    warmup_steps: Whole = 1000
    """Steps of random play before learning starts."""
    replay_size: Count = 1_000_000
    """Observations kept for replay."""
    update_every: Count = 32
    """Steps between rounds of updates. It does not change how many updates there are."""
    n_step: Count = 1
    """How many real rewards a target sums before it bootstraps."""
    tau: LiveShare
    """How far the target network moves towards the live one, each time that it does."""

    @model_validator(mode="after")
    def _batch_fits_replay(self) -> Self:
        both_chosen = {"batch_size", "replay_size"} <= self.model_fields_set
        if both_chosen and self.batch_size > self.replay_size:
            raise SettingError(
                f"replay_size ({self.replay_size}) is smaller than batch_size "
                f"({self.batch_size}). Raise replay_size.",
                "replay_size",
            )
        return self

    def cadence(self) -> Cadence:
        return Cadence(
            self.update_every, self.updates_per_step, self.warmup_steps, self.replay_size
        )


class Batch(NamedTuple):
    """Replayed steps, each spanning up to `n_step` real ones."""

    obs: Observations
    continuous: Array
    discrete: Array
    reward: Array  # [B, streams], discounted, summed and normalised
    discount: Array  # [B, streams], on the value of `next_obs`; zero after termination
    next_obs: Observations
    next_mask: Array


class ReplayAgent(NetworkAgent[Weights]):
    algorithm: ReplayAlgorithm
    _owed = 0.0
    """Gradient steps earned and not yet taken. The fraction carries over."""

    @abstractmethod
    def _replay(self, buffer: Buffer, context: Context, count: int) -> dict[str, Array]:
        """Sample, and take `count` gradient steps in one compiled call."""

    def update(self, buffer: Buffer, updates: int | None = None) -> Iterator[Progress]:
        new_steps = buffer.new_steps
        steps = buffer.transitions(buffer.take_new())
        self.normalizer.observe(steps.obs, steps.reward)
        self.steps += new_steps
        if updates is None:
            self._owed += self.cadence.updates_between(buffer.steps - new_steps, buffer.steps)
        remaining = updates or math.floor(self._owed + 1e-6)
        context = self._context()
        yield Progress(0, remaining, {})
        while remaining:
            count = min(remaining, self.updates_per_call)
            outputs = self._replay(buffer, context, count)
            outputs["value_mean"] = outputs["value_mean"] * self.normalizer.reward_scale.mean()
            remaining -= count
            self._owed -= count if updates is None else 0
            yield self._progress(outputs, context, remaining)

    def arrays(self) -> dict[str, Array]:
        return super().arrays() | {"updates_owed": np.array(self._owed)}

    def restore(self, arrays: Mapping[str, Array]) -> None:
        super().restore(arrays)
        self._owed = float(arrays["updates_owed"])

    @property
    def _is_untrained(self) -> bool:
        """Whether to play at random. Weights taken from another run are trusted at once."""
        return self.steps < self.algorithm.warmup_steps and not np.asarray(
            self.state.optimizer.count
        )

    def _generator(self) -> np.random.Generator:
        """For the next compiled call. It depends on counts alone, so there is no state to save."""
        return seeds.generator(self.seed, "replay", self.updates)

    def _batches(self, buffer: Buffer, ids: Array) -> Batch:
        """`ids` is [updates_per_call, batch_size], and so is the start of every array's shape."""
        chains = buffer.follow(ids.ravel(), self.algorithm.n_step)
        steps = buffer.transitions(ids, last_ids=chains.max(axis=1).reshape(ids.shape))
        rewards = self.normalizer.rewards(buffer.rewards(chains))
        reward, discount = n_step_returns(
            rewards, chains != NO_ROW, steps.terminated.ravel(), self.algorithm.gamma
        )
        return Batch(
            obs=steps.obs,
            continuous=steps.continuous,
            discrete=steps.discrete,
            reward=reward.reshape(*ids.shape, -1),
            discount=discount.reshape(*ids.shape, -1),
            next_obs=steps.next_obs,
            next_mask=steps.next_mask,
        )


def polyak(target: Any, weights: Any, tau: Any) -> Any:
    """Move each of `target`'s arrays a share `tau` of the way towards `weights`."""
    return jax.tree.map(lambda old, new: (1 - tau) * old + tau * new, target, weights)
