"""The convolutional networks that read images."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from paceline.core.spaces import Space
from paceline.errors import InputError
from paceline.nets.encoders.convolution import Convolution
from paceline.nets.layers import Dense

CnnName = Literal["auto", "none", "small", "simple", "nature", "match3", "resnet"]


class Architecture(NamedTuple):
    smallest_side: int
    layers: tuple[tuple[int, int, int], ...]
    """Filters, kernel size and stride."""
    width: int
    is_residual: bool = False
    """Each layer is then padded, and followed by pooling and two residual blocks."""


_ARCHITECTURES = {  # "auto" takes the first that fits.
    "nature": Architecture(64, ((32, 8, 4), (64, 4, 2), (64, 3, 1)), 512),
    "simple": Architecture(20, ((16, 8, 4), (32, 4, 2)), 256),
    "small": Architecture(3, ((16, 3, 1),), 128),
    "match3": Architecture(5, ((35, 3, 1), (144, 3, 1)), 128),
    "resnet": Architecture(15, ((16, 3, 1), (32, 3, 1), (32, 3, 1)), 256, is_residual=True),
}


class ResidualStage(eqx.Module):
    """One of the three stages of IMPALA's ResNet. It halves the height and width."""

    entry: Convolution
    blocks: tuple[tuple[Convolution, Convolution], ...]

    def __call__(self, x: jax.Array, activation: Callable[[Any], Any] = lambda x: x) -> jax.Array:
        x = max_pool(self.entry(_padded(activation(x))))
        for first, second in self.blocks:
            x += second(_padded(jax.nn.relu(first(_padded(jax.nn.relu(x))))))
        return jnp.asarray(x)


class CNN(eqx.Module):
    layers: tuple[Convolution | ResidualStage, ...]
    dense: Dense
    axes: tuple[int, int] = eqx.field(static=True)

    def __init__(
        self, rng: np.random.Generator, leaf: Space, axes: tuple[int, int], name: CnnName
    ) -> None:
        def conv(channels: int, filters: int, size: int, stride: int, gain: float) -> Convolution:
            return Convolution(Dense(rng, size * size * channels, filters, gain), size, stride)

        sides = np.array([leaf.shape[axis] for axis in axes])
        channels, layers = leaf.size // int(sides.prod()), list[Convolution | ResidualStage]()
        fitting = (d for d in _ARCHITECTURES.values() if d.smallest_side <= sides.min())
        architecture = next(fitting) if name == "auto" else _ARCHITECTURES[name]
        for filters, size, stride in architecture.layers:
            if sides.min() < size:
                raise InputError(f"An image of {leaf.shape} is too small for cnn={name}. Use auto.")
            entry, channels = conv(channels, filters, size, stride, 2**0.5), filters
            if architecture.is_residual:
                a, b, c, d = (conv(filters, filters, 3, 1, gain) for gain in (1.4, 0.3) * 2)
                layers.append(ResidualStage(entry, ((a, b), (c, d))))
                sides = (sides + 1) // 2
            else:
                layers.append(entry)
                sides = (sides - size) // stride + 1
        self.layers, self.axes = tuple(layers), axes
        self.dense = Dense(rng, int(sides.prod()) * channels, architecture.width, gain=1.0)

    def __call__(self, x: jax.Array) -> jax.Array:
        """[N, *leaf.shape] -> [N, width]"""
        x = jnp.moveaxis(x, [axis + 1 for axis in self.axes], [1, 2])
        x = self.layers[0](x.reshape(*x.shape[:3], -1))
        for layer in self.layers[1:]:
            x = layer(x, jax.nn.relu)
        return jax.nn.relu(self.dense(jax.nn.relu(x).reshape(len(x), -1)))


def max_pool(x: jax.Array) -> jax.Array:
    """Over 3x3 windows at stride 2, padded. On the CPU, `reduce_window` is far slower."""
    for axis in 1, 2:
        pairs, odd = divmod(x.shape[axis], 2)
        padding = [(odd, 2) if at == axis else (0, 0) for at in range(4)]
        x = jnp.pad(x, padding, constant_values=-jnp.inf)
        x = x.reshape(*x.shape[:axis], pairs + odd + 1, 2, *x.shape[axis + 1 :])
        before = (slice(None),) * axis
        x = jnp.maximum(jnp.maximum(x[*before, :-1, 0], x[*before, :-1, 1]), x[*before, 1:, 0])
    return x


def _padded(x: jax.Array) -> jax.Array:
    return jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
