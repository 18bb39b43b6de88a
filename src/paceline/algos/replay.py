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
from paceline.data.buffer import Buffer
from paceline.data.ring import NO_ROW
from paceline.data.rows import Array, Observations
from paceline.nets.normalizers import Features
from paceline.nets.trunk import Trunk
from paceline.settings.base import SettingError
from paceline.settings.schedule import LivePositive, LiveShare
from paceline.settings.values import Count, Whole


class ReplayAlgorithm(NetworkAlgorithm):
    updates_per_step: LivePositive
    """Gradient steps for each env step. A fraction works."""
    warmup_steps: Whole = 1000
    """Steps of random play before learning starts."""
    replay_size: Count = 1_000_000
    """Steps kept for replay."""
    update_every: Count = 32
    """Steps between rounds of updates. It does not change how many updates there are."""
    n_step: Count = 1
    """How many real rewards a target sums before it bootstraps."""
    tau: LiveShare
    """How far the target network moves towards the live one, each time that it does."""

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


class Batch(NamedTuple):
    """Replayed steps, each spanning up to `n_step` real ones."""

    obs: Observations
    mask: Array
    memory: Array
    restarts: Array  # [B], true where a row does not follow from the one before it
    continuous: Array
    discrete: Array
    reward: Array  # [B, streams], discounted, summed and normalised
    discount: Array  # [B, streams], on the value of `next_obs`; zero after termination
    next_obs: Observations
    next_mask: Array

    def before(self, trunk: Trunk, features: Features) -> tuple[jax.Array, Any]:
        """The trunk's output for `obs`, and the memory afterwards."""
        return trunk.unroll(features(self.obs), self.memory, self.restarts)

    def after(self, trunk: Trunk, features: Features, memory: Any) -> jax.Array:
        """Its output for `next_obs`, given that memory."""
        return trunk(features(self.next_obs), memory)[0]


class ReplayAgent(NetworkAgent[Weights]):
    algorithm: ReplayAlgorithm
    _owed = 0.0
    """Gradient steps earned and not yet taken. The fraction carries over."""

    @abstractmethod
    def _replay(self, buffer: Buffer, context: Context, count: int) -> dict[str, Array]:
        """Sample, and take `count` gradient steps in one compiled call."""

    def update(self, buffer: Buffer, updates: int | None = None) -> Iterator[Progress]:
        self.cadence, new_steps = (
            self.algorithm.cadence(self.steps + self.steps_elsewhere),
            buffer.new_steps,
        )
        if len(ids := buffer.take_new()):
            steps = buffer.transitions(ids)
            self.normalizer.observe(steps.obs, steps.reward)
        if updates is None:
            self._owed += self.cadence.updates_between(buffer.steps - new_steps, buffer.steps)
        remaining = updates or math.floor(self._owed + 1e-6)
        yield Progress(0, remaining, {})
        while remaining:
            count = min(remaining, self.updates_per_call)
            outputs = self._replay(buffer, self._context(), count)
            outputs["value_mean"] = outputs["value_mean"] * self.normalizer.reward_scale.mean()
            remaining -= count
            self._owed -= count if updates is None else 0
            yield self._progress(outputs, remaining)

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

    def _sample(
        self, buffer: Buffer, rng: np.random.Generator, count: int, by_priority: bool = False
    ) -> tuple[Array, Batch]:
        """Ids, and their steps. Every array's shape starts with [count, batch_size]."""
        algorithm, shape = self.algorithm, (count, self.algorithm.batch_size)
        if algorithm.memory:
            length = algorithm.sequence_length
            ids, restarts = buffer.sample_sequences(rng, math.prod(shape) // length, length)
        else:
            ids = buffer.sample(rng, math.prod(shape), by_priority)
            restarts = np.ones(shape, np.bool_)
        chains, ids = buffer.follow(ids.ravel(), algorithm.n_step), ids.reshape(shape)
        steps = buffer.transitions(ids, last_ids=chains.max(axis=1).reshape(shape))
        reward, discount = n_step_returns(
            self.normalizer.rewards(buffer.rewards(chains)),
            chains != NO_ROW,
            steps.terminated.ravel(),
            self.live_settings()["gamma"],
        )
        return ids, Batch(
            obs=steps.obs,
            mask=steps.mask,
            memory=steps.memory,
            restarts=restarts.reshape(shape),
            continuous=steps.continuous,
            discrete=steps.discrete,
            reward=reward.reshape(*shape, -1),
            discount=discount.reshape(*shape, -1),
            next_obs=steps.next_obs,
            next_mask=steps.next_mask,
        )


def polyak(target: Any, weights: Any, tau: Any) -> Any:
    """Move each of `target`'s arrays a share `tau` of the way towards `weights`."""
    return jax.tree.map(lambda old, new: (1 - tau) * old + tau * new, target, weights)
