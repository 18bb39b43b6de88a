"""Matrix products: their precision, and a gradient that is fast on the CPU."""

import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp

from paceline.nets import runtime

Precision = Literal["float32", "bfloat16"]

precision: Any = jax.make_user_context("float32")  # type: ignore[no-untyped-call]
"""Code that is traced inside `with precision("bfloat16")` rounds its products' operands to that."""

materialized: Callable[[jax.Array], jax.Array] = jax.lax.optimization_barrier
"""Has XLA write an array to memory, where it would otherwise fuse it into its next use."""


def rounded(x: jax.Array) -> jax.Array:
    """`x` in the current precision."""
    return jnp.asarray(x).astype(precision.value)


def dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b`, summed in float32 whatever their type."""
    return jnp.matmul(a, b, preferred_element_type=jnp.float32)


def transposed(x: jax.Array) -> jax.Array:
    """A copy of `x.T`. XLA's fast CPU kernels take no transposed left operand."""
    # With no extra axis, XLA would see a column-major array, and widen bfloat16 to float32.
    return materialized(x.T[None])[0]


def matmul(x: jax.Array, weight: jax.Array) -> jax.Array:
    """[..., inputs] @ [inputs, outputs], in the current precision. The result is float32."""
    return _cpu_matmul(x, weight) if runtime.is_on_cpu() else dot(rounded(x), rounded(weight))


@jax.custom_vjp
def _cpu_matmul(x: jax.Array, weight: jax.Array) -> jax.Array:
    return dot(rounded(x), rounded(weight))


def _cpu_matmul_forward(x: jax.Array, weight: jax.Array) -> tuple[jax.Array, tuple[Any, Any]]:
    operands = rounded(x), rounded(weight)
    return dot(*operands), operands


def _cpu_matmul_backward(operands: tuple[Any, Any], grad: jax.Array) -> tuple[Any, Any]:
    x, weight = operands
    grad = grad.astype(x.dtype)
    # Only the float32 kernels take a transposed right operand.
    for_input = dot(grad, weight.T if x.dtype == jnp.float32 else transposed(weight))
    rows, grads = (y.reshape(math.prod(y.shape[:-1]), y.shape[-1]) for y in (x, grad))
    if rows.shape[1] <= grads.shape[1]:  # Copy the narrower one.
        return for_input, dot(transposed(rows), grads)
    return for_input, materialized(dot(transposed(grads), rows)).T


_cpu_matmul.defvjp(_cpu_matmul_forward, _cpu_matmul_backward)
