"""Dense networks. They take whole batches, and NumPy initialises them, which compiles nothing."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from paceline.nets import runtime

Activation = Literal["tanh", "relu", "silu", "elu", "linear"]

_ACTIVATIONS: dict[Activation, Callable[[jax.Array], jax.Array]] = {
    "tanh": jax.nn.tanh,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "elu": jax.nn.elu,
    "linear": lambda x: x,
}


@jax.custom_vjp
def _cpu_matmul(x: jax.Array, weight: jax.Array) -> jax.Array:
    """`x @ weight`, with a gradient that is faster on the CPU."""
    return x @ weight


def _cpu_matmul_vjp(inputs: tuple[Any, Any], grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    """XLA's fast CPU kernels take no transposed left operand, so copy the narrower one."""
    x, weight = inputs
    copied: Callable[[jax.Array], jax.Array] = jax.lax.optimization_barrier  # Prevents fusion.
    rows, grads = (y.reshape(math.prod(y.shape[:-1]), y.shape[-1]) for y in (x, grad))
    if rows.shape[1] <= grads.shape[1]:
        return grad @ weight.T, copied(rows.T) @ grads
    return grad @ weight.T, copied(copied(grads.T) @ rows).T


_cpu_matmul.defvjp(lambda x, weight: (x @ weight, (x, weight)), _cpu_matmul_vjp)


class Dense(eqx.Module):
    weight: Any  # [inputs, outputs]
    bias: Any  # [outputs]

    def __init__(self, rng: np.random.Generator, inputs: int, outputs: int, gain: float) -> None:
        scale = gain / np.sqrt(inputs)
        self.weight = rng.normal(0, scale, (inputs, outputs)).astype(np.float32)
        # Not zeros: a constant input is normalised to zero, and every unit would then output zero.
        self.bias = rng.uniform(-scale, scale, outputs).astype(np.float32)

    def __call__(self, x: jax.Array) -> jax.Array:
        """[..., inputs] -> [..., outputs]"""
        y = _cpu_matmul(x, self.weight) if runtime.is_on_cpu() else x @ self.weight
        return jnp.add(y, self.bias)


class MLP(eqx.Module):
    layers: tuple[Dense, ...]
    activation: Activation = eqx.field(static=True)

    def __init__(
        self,
        rng: np.random.Generator,
        widths: Sequence[int],
        activation: Activation,
        output_gain: float = 1.0,
    ) -> None:
        """`widths` runs from the input to the output."""
        gains = [1.0] * (len(widths) - 2) + [output_gain]
        shapes = zip(itertools.pairwise(widths), gains, strict=True)
        self.layers = tuple(Dense(rng, *shape, gain) for shape, gain in shapes)
        self.activation = activation

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in self.layers[:-1]:
            x = _ACTIVATIONS[self.activation](layer(x))
        return self.layers[-1](x)
