"""Dreamer's layers. A hidden one is linear, then RMS normalisation, then SiLU."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from paceline.core.rows import Array
from paceline.nets.products import matmul

_DENSE_WIDTH = 256
_DENSE_ROWS = 8


def truncated_normal(rng: np.random.Generator, shape: tuple[int, ...], gain: float = 1.0) -> Array:
    """A normal truncated at two deviations, with variance 1 / fan-in. The fan-in is `shape[-2]`."""
    values = rng.standard_normal(shape, np.float32)
    while (is_far := np.abs(values) > 2).any():
        values[is_far] = rng.standard_normal(int(is_far.sum()), np.float32)
    return values * np.float32(gain * 1.1368 / np.sqrt(shape[-2]))


def norm_silu(x: jax.Array, scale: Any) -> jax.Array:
    size = jnp.mean(jnp.square(x), axis=-1, keepdims=True)
    return jax.nn.silu(x * jax.lax.rsqrt(size + 1e-4) * scale)


class Linear(eqx.Module):
    weight: Any  # [inputs, outputs]
    bias: Any

    def __init__(
        self, rng: np.random.Generator, inputs: int, outputs: int, gain: float = 1.0
    ) -> None:
        self.weight = truncated_normal(rng, (inputs, outputs), gain)
        self.bias = np.zeros(outputs, np.float32)

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.add(matmul(x, self.weight), self.bias)


class BlockLinear(eqx.Module):
    """A block-diagonal linear layer: each block of inputs feeds only its own block of outputs."""

    weight: Any  # [blocks, inputs, outputs]
    shared_weight: Any  # [shared, blocks * outputs]
    bias: Any

    def __init__(
        self, rng: np.random.Generator, blocks: int, inputs: int, outputs: int, shared: int = 0
    ) -> None:
        weight = truncated_normal(rng, (blocks, inputs + shared, outputs))
        self.weight, rest = np.split(weight, [inputs], axis=1)
        self.shared_weight = np.hstack(list(rest)) if shared else None
        self.bias = np.zeros(blocks * outputs, np.float32)

    def __call__(self, own: jax.Array, shared: Any = None) -> jax.Array:
        """[N, blocks * inputs] -> [N, blocks * outputs]. Every block reads all of `shared` too."""
        blocks, inputs, outputs = self.weight.shape
        # With enough rows, building the full matrix for one product beats many tiny products.
        if own.shape[1] <= _DENSE_WIDTH and len(own) >= _DENSE_ROWS:
            dense = np.eye(blocks, dtype=np.float32)[:, None, :, None] * self.weight[:, :, None]
            y = matmul(own, dense.reshape(blocks * inputs, blocks * outputs))
        else:
            y = jnp.einsum("nbi,bio->nbo", own.reshape(-1, blocks, inputs), self.weight)
        y = y.reshape(len(own), -1) + self.bias
        return jnp.asarray(y if shared is None else y + matmul(shared, self.shared_weight))


class HiddenLayer(eqx.Module):
    linear: Linear
    scale: Any

    def __init__(self, rng: np.random.Generator, inputs: int, outputs: int) -> None:
        self.linear, self.scale = Linear(rng, inputs, outputs), np.ones(outputs, np.float32)

    def __call__(self, x: jax.Array) -> jax.Array:
        return norm_silu(self.linear(x), self.scale)


class NormedMLP(eqx.Module):
    """Hidden layers, and then a linear one if it has `outputs`."""

    layers: tuple[HiddenLayer | Linear, ...]

    def __init__(
        self,
        rng: np.random.Generator,
        inputs: int,
        width: int,
        count: int,
        outputs: int = 0,
        gain: float = 1.0,
    ) -> None:
        hidden = [HiddenLayer(rng, width if at else inputs, width) for at in range(count)]
        self.layers = (*hidden, Linear(rng, width, outputs, gain)) if outputs else (*hidden,)

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in self.layers:
            x = layer(x)
        return x
