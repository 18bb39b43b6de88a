"""The encoder, from observations to an embedding, and the decoder, from a state to observations."""

import itertools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from paceline.algos.dreamerv3 import maths
from paceline.algos.dreamerv3.layers import BlockLinear, HiddenLayer, Linear, NormedMLP, norm_silu
from paceline.algos.dreamerv3.sizes import Size
from paceline.core.spaces import Space, image_axes
from paceline.core.specs import Spec
from paceline.nets.distributions import Branches
from paceline.nets.encoders.convolution import Convolution
from paceline.nets.encoders.observations import Inputs
from paceline.nets.normalizers import feature_shape

_KERNEL = 5
_CHANNELS = 2, 3, 4, 4
_SMALLEST_GRID = 3
_BLOCKS = 4


class ImageLayout(NamedTuple):
    """How one array of the observation is seen as [N, height, width, channels]."""

    leaf: Space
    axes: tuple[int, int]

    @property
    def sides(self) -> tuple[int, int]:
        return self.leaf.shape[self.axes[0]], self.leaf.shape[self.axes[1]]

    @property
    def channels(self) -> int:
        return self.leaf.size // math.prod(self.sides)

    @property
    def stages(self) -> int:
        """How many convolutions halve the sides. A small image has fewer than four."""
        return max(1, min(len(_CHANNELS), int(math.log2(min(self.sides) / _SMALLEST_GRID + 0.5))))

    @property
    def grid(self) -> tuple[int, int]:
        height, width = (math.ceil(side / 2**self.stages) for side in self.sides)
        return height, width

    def pixels(self, x: jax.Array) -> jax.Array:
        """Bytes are already scaled to [0, 1]. Floats may have any scale, so they get symlog."""
        x = jnp.moveaxis(x, [axis + 1 for axis in self.axes], [1, 2])
        x = x.reshape(*x.shape[:3], -1)
        return x if self.is_bounded else maths.symlog(x)

    @property
    def is_bounded(self) -> bool:
        return self.leaf.kind == "MultiBinary" or self.leaf.dtype in ("uint8", "bool")


def image_layouts(spec: Spec) -> dict[str, ImageLayout]:
    return {k: ImageLayout(x, axes) for k, x in spec.inputs.items() if (axes := image_axes(x))}


def vectors(spec: Spec) -> dict[str, Space]:
    return {name: leaf for name, leaf in spec.inputs.items() if not image_axes(leaf)}


def flattened(x: jax.Array, leaf: Space) -> jax.Array:
    """[N, size]. Categories are one-hot already."""
    x = x.reshape(len(x), -1)
    return x if leaf.is_categorical else maths.symlog(x)


class ConvLayer(eqx.Module):
    convolution: Convolution
    scale: Any

    def __init__(self, rng: np.random.Generator, inputs: int, outputs: int, is_last: bool) -> None:
        self.convolution = Convolution(Linear(rng, _KERNEL**2 * inputs, outputs), _KERNEL, 1)
        self.scale = None if is_last else np.ones(outputs, np.float32)

    def __call__(self, x: jax.Array) -> jax.Array:
        """A same-padded convolution. The caller applies the norm, with `scale`."""
        return self.convolution(jnp.pad(x, [(0, 0), *[(_KERNEL // 2,) * 2] * 2, (0, 0)]))


class Encoder(eqx.Module):
    vector: NormedMLP | None
    stages: dict[str, list[ConvLayer]]
    spec: Spec = eqx.field(static=True)
    width: int = eqx.field(static=True)

    def __init__(self, rng: np.random.Generator, spec: Spec, size: Size) -> None:
        inputs = sum(math.prod(feature_shape(leaf)) for leaf in vectors(spec).values())
        self.vector = NormedMLP(rng, inputs, size.width, size.layers) if inputs else None
        self.spec, self.stages, width = spec, {}, size.width if inputs else 0
        for name, layout in image_layouts(spec).items():
            channels = _channels(layout, size)
            pairs = itertools.pairwise(channels)
            self.stages[name] = [ConvLayer(rng, *pair, is_last=False) for pair in pairs]
            width += math.prod(layout.grid) * channels[-1]
        self.width = width

    def __call__(self, inputs: Inputs) -> jax.Array:
        """[N, width]"""
        parts = []
        if self.vector is not None:
            flat = [flattened(inputs[name], leaf) for name, leaf in vectors(self.spec).items()]
            parts.append(self.vector(jnp.concatenate(flat, axis=-1)))
        for name, layout in image_layouts(self.spec).items():
            x = layout.pixels(inputs[name]) - 0.5 * layout.is_bounded
            for stage in self.stages[name]:
                x = norm_silu(_pooled(stage(x)), stage.scale)
            parts.append(x.reshape(len(x), -1))
        return jnp.concatenate(parts, axis=-1)


class ImageDecoder(eqx.Module):
    from_recurrent: BlockLinear
    from_stochastic: tuple[HiddenLayer, Linear]
    scale: Any
    stages: list[ConvLayer]
    layout: ImageLayout = eqx.field(static=True)

    def __init__(self, rng: np.random.Generator, layout: ImageLayout, size: Size) -> None:
        channels = _channels(layout, size)[::-1]
        cells = math.prod(layout.grid) * channels[0]
        self.from_recurrent = BlockLinear(rng, _BLOCKS, size.recurrent // _BLOCKS, cells // _BLOCKS)
        hidden = HiddenLayer(rng, size.variables * size.classes, 2 * size.width)
        self.from_stochastic = hidden, Linear(rng, 2 * size.width, cells)
        self.scale, self.layout = np.ones(channels[0], np.float32), layout
        pairs = enumerate(itertools.pairwise(channels), 1)
        self.stages = [ConvLayer(rng, *pair, is_last=at == layout.stages) for at, pair in pairs]

    def __call__(self, state: jax.Array) -> jax.Array:
        """[N, height, width, channels], as `ImageLayout.pixels` has them."""
        blocks, size, _ = self.from_recurrent.weight.shape
        h, z = jnp.split(state, [blocks * size], axis=-1)
        grid = len(state), *self.layout.grid, -1
        # Each block produces some of the channels of every cell.
        x = self.from_recurrent(h).reshape(len(h), blocks, *grid[1:]).transpose(0, 2, 3, 1, 4)
        from_z = self.from_stochastic[1](self.from_stochastic[0](z))
        x = norm_silu(x.reshape(grid) + from_z.reshape(grid), self.scale)
        for stage in self.stages:
            x = stage(x.repeat(2, axis=1).repeat(2, axis=2))
            x = x if stage.scale is None else norm_silu(x, stage.scale)
        x = x[:, : self.layout.sides[0], : self.layout.sides[1]]
        return jax.nn.sigmoid(x) if self.layout.is_bounded else x


class Decoder(eqx.Module):
    vector: NormedMLP | None
    painters: dict[str, ImageDecoder]  # One for each image. The name is a key in checkpoints.
    spec: Spec = eqx.field(static=True)

    def __init__(self, rng: np.random.Generator, spec: Spec, size: Size, inputs: int) -> None:
        outputs = sum(math.prod(feature_shape(leaf)) for leaf in vectors(spec).values())
        self.vector = NormedMLP(rng, inputs, size.width, size.layers, outputs) if outputs else None
        self.painters = {k: ImageDecoder(rng, x, size) for k, x in image_layouts(spec).items()}
        self.spec = spec

    def __call__(self, state: jax.Array) -> dict[str, jax.Array]:
        """Each array as `targets` has it, but categories as log-probabilities."""
        decoded = {name: decoder(state) for name, decoder in self.painters.items()}
        rest = jnp.zeros(0) if self.vector is None else self.vector(state)
        for name, leaf in vectors(self.spec).items():
            x, rest = jnp.split(rest, [math.prod(feature_shape(leaf))], axis=-1)
            if leaf.is_categorical:
                x = Branches.of(x, jnp.ones(x.shape, bool), leaf.choices).joined()
            decoded[name] = x
        return decoded

    def targets(self, inputs: Inputs) -> dict[str, jax.Array]:
        flat = {name: flattened(inputs[name], leaf) for name, leaf in vectors(self.spec).items()}
        return flat | {name: x.pixels(inputs[name]) for name, x in image_layouts(self.spec).items()}

    def loss(self, state: jax.Array, inputs: Inputs) -> jax.Array:
        """The reconstruction loss, [N]: squared error or cross-entropy, summed over elements."""
        decoded, total = self(state), jnp.zeros(len(state))
        for name, wanted in self.targets(inputs).items():
            is_category = self.spec.inputs[name].is_categorical
            errors = -wanted * decoded[name] if is_category else jnp.square(decoded[name] - wanted)
            total += jnp.sum(errors.reshape(len(state), -1), axis=-1)
        return total


def _channels(layout: ImageLayout, size: Size) -> list[int]:
    return [layout.channels, *(size.depth * n for n in _CHANNELS[: layout.stages])]


def _pooled(x: jax.Array) -> jax.Array:
    """2x2 max pooling. An odd side is padded."""
    x = jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), (0, x.shape[2] % 2), (0, 0)])
    return jnp.max(x.reshape(len(x), x.shape[1] // 2, 2, x.shape[2] // 2, 2, -1), axis=(2, 4))
