"""Running statistics that make learning indifferent to the scale of observations and rewards."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from paceline.core.rows import Array, Observations
from paceline.core.spaces import Space, image_axes
from paceline.core.specs import Spec
from paceline.nets.distributions import one_hot

CLIP = 10.0
"""Normalised observations stay within this many deviations of the mean."""

_ELEMENTS_AT_ONCE = 2**20
_REWARD_OUTLIER_FACTOR = 1e6


class Moments(NamedTuple):
    """A running mean and variance. Kept in float64, so that they stay right past 2**31 rows."""

    rows: Array
    mean: Array
    variance: Array

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Moments":
        return cls(np.zeros((), np.int64), np.zeros(shape), np.zeros(shape))

    def updated(self, batch: Array) -> "Moments":
        """The moments of all earlier rows and of `batch`, [N, ...] (Chan's parallel formula)."""
        count, mean, variance = self
        rows_at_once = max(1, _ELEMENTS_AT_ONCE // mean.size)
        for start in range(0, len(batch), rows_at_once):
            part = batch[start : start + rows_at_once].astype(np.float64)
            count = count + len(part)
            share, part_mean = len(part) / count, part.sum(axis=0) / len(part)
            part_variance = np.square(part - part_mean).sum(axis=0) / len(part)
            between = share * (1 - share) * np.square(part_mean - mean)
            variance = (1 - share) * variance + share * part_variance + between
            mean = mean + share * (part_mean - mean)
        return Moments(*map(np.asarray, (count, mean, variance)))

    def with_more_squares(self, growth: Array) -> "Moments":
        """As if the sum of the squares of the rows so far were larger by `growth`."""
        square = np.maximum(self.variance + np.square(self.mean) + growth / max(1, self.rows), 0)
        mean = np.clip(self.mean, -np.sqrt(square), np.sqrt(square))
        return Moments(self.rows, mean, np.maximum(square - np.square(mean), 0))

    def deviation(self) -> Array:
        """The standard deviation. For a constant: its magnitude, or 1 if that is larger."""
        deviation, size = np.sqrt(self.variance), np.abs(self.mean)
        return np.where(deviation > 1e-7 * size + 1e-30, deviation, np.maximum(size, 1.0))

    def root_mean_square(self) -> Array:
        """1 where every value so far was zero."""
        size = np.sqrt(self.variance + np.square(self.mean))
        return np.where(size > 1e-30, size, 1.0)


def without_outliers(batch: Array, known: Moments, factor: float) -> Array:
    """`batch`, [N, D], with the median in place of values over `factor` times the usual distance.

    A simulation that diverges gives huge finite values before its first infinity, and just one
    of them would set the scale for good. A column that is mostly one value is left alone.
    """
    if batch.dtype.kind != "f":
        return batch
    is_unusual = np.abs(batch - known.mean) > CLIP * np.sqrt(known.variance)
    if not is_unusual.any():
        return batch
    median = np.median(batch, axis=0)
    distance = np.abs(batch - median.astype(np.float64))
    usual = np.quantile(distance, 0.75, axis=0)
    return np.where(is_unusual & (usual > 0) & (distance > factor * usual), median, batch)


class Features(eqx.Module):
    """Preprocesses observations into floats: standardises numbers, and one-hots categories."""

    mean: dict[str, Any]
    deviation: dict[str, Any]
    inputs: tuple[tuple[str, Space], ...] = eqx.field(static=True)

    def __call__(self, obs: Mapping[str, Any]) -> dict[str, jax.Array]:
        """{name: [N, ...]} -> {name: [N, *feature_shape]}"""
        features = {}
        for name, leaf in self.inputs:
            x = jnp.reshape(obs[name], (-1, leaf.size))
            if leaf.kind == "Sequence":
                x = x.reshape(-1, leaf.shape[1])
                present = jnp.any(x != 0, axis=-1, keepdims=True)
                x = jnp.concatenate([self._standardized(name, x) * present, present], axis=-1)
            elif leaf.is_categorical:
                x = one_hot(x.astype(jnp.int32) - np.array(leaf.low, np.int32), leaf.choices)
            elif name in self.mean:
                x = self._standardized(name, x)
            else:
                is_byte_image = leaf.dtype == "uint8" and image_axes(leaf)
                x = x.astype(jnp.float32) / (255 if is_byte_image else 1)
            features[name] = x.reshape(-1, *feature_shape(leaf))
        return features

    def only(self, names: Collection[str]) -> "Features":
        """For these inputs alone."""
        if len(names) == len(self.inputs):
            return self
        kept = ({k: x for k, x in own.items() if k in names} for own in (self.mean, self.deviation))
        return Features(next(kept), next(kept), tuple(x for x in self.inputs if x[0] in names))

    def _standardized(self, name: str, x: jax.Array) -> jax.Array:
        if name not in self.mean:
            return x
        return jnp.clip((x - self.mean[name]) / self.deviation[name], -CLIP, CLIP)


def feature_shape(leaf: Space) -> tuple[int, ...]:
    if leaf.kind == "Sequence":
        return leaf.shape[0], leaf.shape[1] + 1  # The last column says whether a row is there.
    return (sum(leaf.choices),) if leaf.is_categorical else leaf.shape


class Normalizer:
    """Running statistics of observations and rewards. Only learning updates them, not acting."""

    def __init__(self, spec: Spec, observations: bool, rewards: bool, streams: int = 1) -> None:
        self._inputs = tuple(spec.inputs.items())
        self._obs = {
            name: Moments.empty((_statistics_size(leaf),))
            for name, leaf in self._inputs
            if observations and leaf.kind in ("Box", "Sequence") and leaf.dtype != "bool"
        }
        self._reward, self._scales_rewards = Moments.empty((streams,)), rewards
        self._publish()

    def observe(self, obs: Observations) -> None:
        for name, moments in self._obs.items():
            batch = obs[name].reshape(-1, moments.mean.size)
            if dict(self._inputs)[name].kind == "Sequence":
                batch = batch[batch.any(axis=1)]
            self._obs[name] = moments.updated(without_outliers(batch, moments, 1e2))
        self._publish()

    def observe_rewards(self, rewards: Array) -> None:
        """`rewards`, [N, streams], is whatever should come out with a root mean square of 1."""
        if self._scales_rewards:
            usual = without_outliers(rewards, self._reward, _REWARD_OUTLIER_FACTOR)
            self._reward = self._reward.updated(usual)
            self._publish_reward_scale()

    def is_usual_reward(self, rewards: Array) -> Array:
        """[N, streams]: false where `observe_rewards` would replace a value as an outlier."""
        usual = without_outliers(rewards, self._reward, _REWARD_OUTLIER_FACTOR)
        return np.asarray(usual == rewards)

    def revise_rewards(self, growth: Array) -> None:
        """Correct earlier values: add `growth`, [streams], to the sum of their squares."""
        if self._scales_rewards:
            self._reward = self._reward.with_more_squares(growth)
            self._publish_reward_scale()

    def rewards(self, rewards: Array) -> Array:
        """Scaled, and kept to a size whose square is finite."""
        return np.clip(rewards / self.reward_scale, -1e6, 1e6)

    def arrays(self) -> dict[str, Array]:
        groups = self._obs | {"reward": self._reward}
        return {f"{k}/{part}": x for k, v in groups.items() for part, x in v._asdict().items()}

    def restore(self, arrays: Mapping[str, Array]) -> None:
        def moments(name: str) -> Moments:
            return Moments(*(arrays[f"{name}/{part}"] for part in Moments._fields))

        self._obs, self._reward = {name: moments(name) for name in self._obs}, moments("reward")
        self._publish()

    def _publish(self) -> None:
        mean = {name: moments.mean.astype(np.float32) for name, moments in self._obs.items()}
        deviation = {name: m.deviation().astype(np.float32) for name, m in self._obs.items()}
        self.features = Features(mean, deviation, self._inputs)
        self._publish_reward_scale()

    def _publish_reward_scale(self) -> None:
        self.reward_scale: Array = self._reward.root_mean_square().astype(np.float32)
        """[streams]. Rewards are divided by it, never shifted: a shift would change the task."""


def _statistics_size(leaf: Space) -> int:
    """An image's pixels share one mean and deviation, since most pixels hardly vary."""
    if image_axes(leaf):
        return 1
    return leaf.shape[1] if leaf.kind == "Sequence" else leaf.size
