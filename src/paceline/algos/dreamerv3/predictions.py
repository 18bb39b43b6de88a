"""Plots of the world model's open-loop predictions, from actions alone, beside what happened."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from paceline.algos.dreamerv3 import maths
from paceline.algos.dreamerv3.heads import DreamerNetworks
from paceline.algos.dreamerv3.rssm import flatten_time
from paceline.core.rows import Array
from paceline.nets import runtime
from paceline.nets.distributions import noise_from
from paceline.nets.normalizers import Features
from paceline.replay.sequences import SequenceBatch

EXAMPLES, LENGTH = 4, 20
CONTEXT_STEPS = 5
"""The model sees this many observations, and after that only the first of each new episode."""

_SMALLEST_SIDE = 48
_MAX_CHARTS, _CHART = 8, (200, 60)
_TRUTH, _PREDICTION, _SEEN = "black", "#d55e00", "#e8e8e8"


@runtime.jit
def forecast(networks: DreamerNetworks, features: Features, batch: SequenceBatch) -> dict[str, Any]:
    """(truth, prediction), both [T, B, ...], for the reward and each array that is decoded."""
    world, shape = networks.trunk, batch.reward.shape
    inputs = features(jax.tree.map(flatten_time, batch.obs))
    noise = noise_from(np.zeros(2, np.uint32), 0, batch.reward.size, world.noise_columns)
    seen, _ = world.observe(inputs, batch, noise)

    def step(state: jax.Array, row: Any) -> tuple[jax.Array, jax.Array]:
        known, is_seen, action, uniform = row
        state = jnp.where(is_seen[:, None], known, world.imagine(state, action, uniform))
        return state, state

    is_seen = batch.restarts | (jnp.arange(shape[0]) < CONTEXT_STEPS)[:, None]
    rows = seen, is_seen, world.actions(batch), noise.reshape(*shape, -1)
    states = flatten_time(jax.lax.scan(step, seen[0], rows)[1])
    truth = networks.decoder.targets(inputs) | {"reward": batch.reward.reshape(-1, 1)}
    predicted = networks.decoder(states)
    for name, leaf in world.spec.inputs.items():
        if leaf.is_categorical:
            predicted[name] = jnp.exp(predicted[name])
    predicted["reward"] = maths.bin_mean(networks.reward(states))[:, None]
    pairs = {name: (truth[name], predicted[name]) for name in truth}
    return dict(jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), pairs))


def plot(comparisons: Mapping[str, Any]) -> dict[str, Array]:
    """[height, width, 3] bytes for each."""
    pairs = {name: np.asarray(pair) for name, pair in comparisons.items()}
    return {f"prediction/{k}": _strips(x) if x.ndim == 6 else _charts(x) for k, x in pairs.items()}


def _strips(pair: Array) -> Array:
    """Time runs to the right. Each example has what happened above what was predicted."""
    low, high = min(0.0, pair[0].min()), max(1e-6, pair[0].max())
    pair = (pair - low) / (high - low)
    if pair.shape[-1] != 3:  # Each channel gets a hue, and a single one is grey.
        turns = np.arange(pair.shape[-1])[:, None] / pair.shape[-1] + np.arange(3) / 3
        pair = pair @ (0.5 + 0.5 * np.cos(2 * np.pi * turns * (pair.shape[-1] > 1)))
    zoom = max(1, _SMALLEST_SIDE // min(pair.shape[3:5]))
    pair = pair.repeat(zoom, axis=3).repeat(zoom, axis=4)
    framed = np.pad(pair, [(0, 0)] * 3 + [(0, 2), (0, 2), (0, 0)], constant_values=1)
    sheet = framed.transpose(2, 0, 3, 1, 4, 5)  # Example, truth or not, y, time, x, colour.
    sheet = sheet.reshape(np.prod(sheet.shape[:3]), -1, 3)
    return np.asarray(np.clip(sheet, 0, 1) * 255, np.uint8)


def _charts(pair: Array) -> Array:
    """A row for each element and a column for each example. The observed steps are shaded."""
    from PIL import Image, ImageDraw

    pair, (width, height) = pair[..., :_MAX_CHARTS], _CHART
    _, length, examples, elements = pair.shape
    low, high = pair[0].min(axis=(0, 1)), pair[0].max(axis=(0, 1))
    spans = np.where(high > low, high - low, 1)
    levels = np.clip(0.5 + 0.7 * ((low + high) / 2 - pair) / spans, 0, 1)
    image = Image.new("RGB", (examples * width, elements * height), "white")
    pen = ImageDraw.Draw(image)
    for example, element in np.ndindex(examples, elements):
        xs, top = example * width + np.linspace(4, width - 4, length), element * height
        pen.rectangle((xs[0], top + 2, xs[CONTEXT_STEPS - 1], top + height - 2), _SEEN)
        for level, colour in zip(levels[..., example, element], (_TRUTH, _PREDICTION), strict=True):
            pen.line(list(zip(xs, top + level * height, strict=True)), colour, 2)
    return np.asarray(image)
