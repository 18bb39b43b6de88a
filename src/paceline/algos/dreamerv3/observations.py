"""From observations to an embedding, and from a state back to observations."""

import itertools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from paceline.algos.dreamerv3 import maths
from paceline.algos.dreamerv3.layers import BlockLinear, Hidden, Linear, Stack, activate
from paceline.algos.dreamerv3.sizes import Size
from paceline.core.spaces import Space
from paceline.core.specs import Spec
from paceline.nets.distributions import Branches
from paceline.nets.encoders import Inputs
from paceline.nets.images import Convolution, picture_axes
from paceline.nets.normalizers import feature_shape

_KERNEL = 5
_CHANNELS = 2, 3, 4, 4
_SMALLEST_GRID = 3
_BLOCKS = 4


class Picture(NamedTuple):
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
        """Each halves the sides. A small picture has fewer than four."""
        return max(1, min(len(_CHANNELS), int(math.log2(min(self.sides) / _SMALLEST_GRID + 0.5))))

    @property
    def grid(self) -> tuple[int, int]:
        height, width = (math.ceil(side / 2**self.stages) for side in self.sides)
        return height, width

    def pixels(self, x: jax.Array) -> jax.Array:
        """Bytes have been brought between 0 and 1 already. Floats may be of any size."""
        x = jnp.moveaxis(x, [axis + 1 for axis in self.axes], [1, 2])
        x = x.reshape(*x.shape[:3], -1)
        return x if self.is_bounded else maths.symlog(x)

    @property
    def is_bounded(self) -> bool:
        return self.leaf.kind == "MultiBinary" or self.leaf.dtype in ("uint8", "bool")


def pictures(spec: Spec) -> dict[str, Picture]:
    return {k: Picture(x, axes) for k, x in spec.inputs.items() if (axes := picture_axes(x))}


def vectors(spec: Spec) -> dict[str, Space]:
    return {name: leaf for name, leaf in spec.inputs.items() if not picture_axes(leaf)}


def flattened(x: jax.Array, leaf: Space) -> jax.Array:
    """[N, size]. Categories are one-hot already."""
    x = x.reshape(len(x), -1)
    return x if leaf.is_categorical else maths.symlog(x)


class Stage(eqx.Module):
    convolution: Convolution
    scale: Any

    def __init__(self, rng: np.random.Generator, inputs: int, outputs: int, is_last: bool) -> None:
        self.convolution = Convolution(Linear(rng, _KERNEL**2 * inputs, outputs), _KERNEL, 1)
        self.scale = None if is_last else np.ones(outputs, np.float32)

    def __call__(self, x: jax.Array) -> jax.Array:
        """Only the convolution, which keeps the sides."""
        return self.convolution(jnp.pad(x, [(0, 0), *[(_KERNEL // 2,) * 2] * 2, (0, 0)]))


class Encoder(eqx.Module):
    vector: Stack | None
    stages: dict[str, list[Stage]]
    spec: Spec = eqx.field(static=True)
    width: int = eqx.field(static=True)

    def __init__(self, rng: np.random.Generator, spec: Spec, size: Size) -> None:
        inputs = sum(math.prod(feature_shape(leaf)) for leaf in vectors(spec).values())
        self.vector = Stack(rng, inputs, size.width, size.layers) if inputs else None
        self.spec, self.stages, width = spec, {}, size.width * bool(inputs)
        for name, picture in pictures(spec).items():
            channels = _channels(picture, size)
            self.stages[name] = [Stage(rng, *pair, False) for pair in itertools.pairwise(channels)]
            width += math.prod(picture.grid) * channels[-1]
        self.width = width

    def __call__(self, inputs: Inputs) -> jax.Array:
        """[N, width]"""
        parts = []
        if self.vector is not None:
            flat = [flattened(inputs[name], leaf) for name, leaf in vectors(self.spec).items()]
            parts.append(self.vector(jnp.concatenate(flat, axis=-1)))
        for name, picture in pictures(self.spec).items():
            x = picture.pixels(inputs[name]) - 0.5 * picture.is_bounded
            for stage in self.stages[name]:
                x = activate(_pooled(stage(x)), stage.scale)
            parts.append(x.reshape(len(x), -1))
        return jnp.concatenate(parts, axis=-1)


class PictureDecoder(eqx.Module):
    from_recurrent: BlockLinear
    from_stochastic: tuple[Hidden, Linear]
    scale: Any
    stages: list[Stage]
    picture: Picture = eqx.field(static=True)

    def __init__(self, rng: np.random.Generator, picture: Picture, size: Size) -> None:
        channels = _channels(picture, size)[::-1]
        cells = math.prod(picture.grid) * channels[0]
        self.from_recurrent = BlockLinear(rng, _BLOCKS, size.recurrent // _BLOCKS, cells // _BLOCKS)
        hidden = Hidden(rng, size.variables * size.classes, 2 * size.width)
        self.from_stochastic = hidden, Linear(rng, 2 * size.width, cells)
        self.scale, self.picture = np.ones(channels[0], np.float32), picture
        pairs = enumerate(itertools.pairwise(channels), 1)
        self.stages = [Stage(rng, *pair, is_last=at == picture.stages) for at, pair in pairs]

    def __call__(self, state: jax.Array) -> jax.Array:
        """[N, height, width, channels], as `Picture.pixels` has them."""
        blocks, size, _ = self.from_recurrent.weight.shape
        h, z = jnp.split(state, [blocks * size], axis=-1)
        grid = len(state), *self.picture.grid, -1
        # Each block draws some of the channels of every cell.
        x = self.from_recurrent(h).reshape(len(h), blocks, *grid[1:]).transpose(0, 2, 3, 1, 4)
        drawn = self.from_stochastic[1](self.from_stochastic[0](z))
        x = activate(x.reshape(grid) + drawn.reshape(grid), self.scale)
        for stage in self.stages:
            x = stage(x.repeat(2, axis=1).repeat(2, axis=2))
            x = x if stage.scale is None else activate(x, stage.scale)
        x = x[:, : self.picture.sides[0], : self.picture.sides[1]]
        return jax.nn.sigmoid(x) if self.picture.is_bounded else x


class Decoder(eqx.Module):
    vector: Stack | None
    painters: dict[str, PictureDecoder]
    spec: Spec = eqx.field(static=True)

    def __init__(self, rng: np.random.Generator, spec: Spec, size: Size, inputs: int) -> None:
        outputs = sum(math.prod(feature_shape(leaf)) for leaf in vectors(spec).values())
        self.vector = Stack(rng, inputs, size.width, size.layers, outputs) if outputs else None
        self.painters = {k: PictureDecoder(rng, x, size) for k, x in pictures(spec).items()}
        self.spec = spec

    def __call__(self, state: jax.Array) -> dict[str, jax.Array]:
        """Each array as `targets` has it, but categories as log-probabilities."""
        decoded = {name: painter(state) for name, painter in self.painters.items()}
        rest = jnp.zeros(0) if self.vector is None else self.vector(state)
        for name, leaf in vectors(self.spec).items():
            x, rest = jnp.split(rest, [math.prod(feature_shape(leaf))], axis=-1)
            is_category = leaf.is_categorical
            decoded[name] = (
                Branches.of(x, jnp.ones(x.shape, bool), leaf.choices).joined() if is_category else x
            )
        return decoded

    def targets(self, inputs: Inputs) -> dict[str, jax.Array]:
        flat = {name: flattened(inputs[name], leaf) for name, leaf in vectors(self.spec).items()}
        return flat | {name: x.pixels(inputs[name]) for name, x in pictures(self.spec).items()}

    def loss(self, state: jax.Array, inputs: Inputs) -> jax.Array:
        """[N], summed over every element."""
        decoded, total = self(state), jnp.zeros(len(state))
        for name, wanted in self.targets(inputs).items():
            is_category = self.spec.inputs[name].is_categorical
            errors = -wanted * decoded[name] if is_category else jnp.square(decoded[name] - wanted)
            total += jnp.sum(errors.reshape(len(state), -1), axis=-1)
        return total


def _channels(picture: Picture, size: Size) -> list[int]:
    return [picture.channels, *(size.depth * n for n in _CHANNELS[: picture.stages])]


def _pooled(x: jax.Array) -> jax.Array:
    """The largest of each 2x2 square. An odd side is padded."""
    x = jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), (0, x.shape[2] % 2), (0, 0)])
    return jnp.max(x.reshape(len(x), x.shape[1] // 2, 2, x.shape[2] // 2, 2, -1), axis=(2, 4))
