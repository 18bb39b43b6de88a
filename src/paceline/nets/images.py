"""Which observations are pictures, and the convolutional networks that read them."""

from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from paceline.data.spaces import Space
from paceline.errors import InputError
from paceline.nets.layers import Dense

CnnName = Literal["auto", "none", "small", "simple", "nature"]


class Design(NamedTuple):
    smallest_side: int
    layers: tuple[tuple[int, int, int], ...]
    """Filters, kernel size and stride."""
    width: int


_DESIGNS = {  # "auto" takes the first that fits.
    "nature": Design(64, ((32, 8, 4), (64, 4, 2), (64, 3, 1)), 512),
    "simple": Design(20, ((16, 8, 4), (32, 4, 2)), 256),
    "small": Design(3, ((16, 3, 1),), 128),
}


def picture_axes(leaf: Space) -> tuple[int, int] | None:
    """The axes of height and width, if `leaf` is a picture. All the others are channels."""
    shape = leaf.shape
    if leaf.kind in ("Discrete", "MultiDiscrete", "Sequence") or not 2 <= len(shape) <= 4:
        return None
    if len(shape) == 2:  # A table of floats is more likely a list of things than a picture.
        return (0, 1) if leaf.dtype in ("uint8", "bool") and min(shape) >= 8 else None
    starts = [at for at in (len(shape) - 3, len(shape) - 2) if min(shape[at : at + 2]) >= 5]
    squarest = min(starts, key=lambda at: abs(np.log(shape[at] / shape[at + 1])), default=None)
    return None if squarest is None else (squarest, squarest + 1)


class Convolution(eqx.Module):
    """As one matrix product over gathered patches.

    On the CPU, XLA's own convolution takes four to eight times as long to learn with.
    """

    dense: Dense  # [size * size * channels, filters]
    size: int = eqx.field(static=True)
    stride: int = eqx.field(static=True)
    """It divides `size`."""

    def __call__(self, x: jax.Array) -> jax.Array:
        """[N, height, width, channels] -> [N, height', width', filters]"""
        # Each square of stride x stride pixels becomes one cell, so there is less to gather.
        stride, span = self.stride, self.size // self.stride
        count, rows, columns = len(x), x.shape[1] // stride, x.shape[2] // stride
        x = x[:, : rows * stride, : columns * stride].reshape(count, rows, stride, columns, -1)
        cells = x.swapaxes(2, 3).reshape(count, rows * columns, -1)
        windows = sliding_window_view(np.arange(rows * columns).reshape(rows, -1), (span, span))
        patches = cells[:, windows.ravel()].reshape(-1, len(self.dense.weight))
        return self.dense(patches).reshape(count, *windows.shape[:2], -1)


class CNN(eqx.Module):
    convolutions: tuple[Convolution, ...]
    dense: Dense
    axes: tuple[int, int] = eqx.field(static=True)

    def __init__(
        self, rng: np.random.Generator, leaf: Space, axes: tuple[int, int], name: CnnName
    ) -> None:
        height, width = (leaf.shape[axis] for axis in axes)
        channels = leaf.size // (height * width)
        fitting = (d for d in _DESIGNS.values() if d.smallest_side <= min(height, width))
        design, convolutions = next(fitting) if name == "auto" else _DESIGNS[name], []
        for filters, size, stride in design.layers:
            if min(height, width) < size:
                raise InputError(
                    f"A picture of {leaf.shape} is too small for cnn={name}. Use auto."
                )
            dense = Dense(rng, size * size * channels, filters, gain=2**0.5)
            convolutions.append(Convolution(dense, size, stride))
            height, width = ((side - size) // stride + 1 for side in (height, width))
            channels = filters
        self.convolutions, self.axes = tuple(convolutions), axes
        self.dense = Dense(rng, height * width * channels, design.width, gain=1.0)

    def __call__(self, x: jax.Array) -> jax.Array:
        """[N, *leaf.shape] -> [N, width]"""
        x = jnp.moveaxis(x, [axis + 1 for axis in self.axes], [1, 2])
        x = x.reshape(*x.shape[:3], -1)
        for convolution in self.convolutions:
            x = jax.nn.relu(convolution(x))
        return jax.nn.relu(self.dense(x.reshape(len(x), -1)))
