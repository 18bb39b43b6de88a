"""A 2-D convolution, with a gradient that is fast on the CPU.

XLA's own gradient is over twenty times slower there when it is inside a loop, as every gradient
step is. Images are [N, height, width, channels], and kernels [span, span, channels, filters].
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from paceline.nets import runtime
from paceline.nets.products import dot, materialized, rounded, transposed

_CHUNK_BYTES = 2**19
_NARROW = 16  # With fewer channels than this, products and copies are slow unless they are widened.


class Convolution(eqx.Module):
    """Without padding. Every back end uses the same weight layout."""

    dense: Any
    """A layer whose weight is [span, span, stride, stride, channels, filters], reshaped to
    [size * size * channels, filters], where span is size / stride."""
    size: int = eqx.field(static=True)
    stride: int = eqx.field(static=True)
    """It must divide `size`."""

    def __call__(self, x: jax.Array, activation: Callable[[Any], Any] = lambda x: x) -> jax.Array:
        """Of `activation(x)`: [N, height, width, channels] -> [N, height', width', filters]"""
        stride, span, filters = self.stride, self.size // self.stride, len(self.dense.bias)
        kernel = self.dense.weight.reshape(span, span, stride, stride, -1, filters)
        if runtime.is_on_cpu():
            cells = activation(_space_to_depth(x, stride))  # The gradient is faster in this order.
            y = _cpu_convolve(cells, kernel.reshape(span, span, -1, filters))
        else:
            kernel = kernel.swapaxes(1, 2).reshape(self.size, self.size, -1, filters)
            y = _convolve(rounded(activation(x)), rounded(kernel), stride)
        return jnp.add(y, self.dense.bias)


def _convolve(x: jax.Array, kernel: jax.Array, stride: int = 1, padding: int = 0) -> jax.Array:
    strides, paddings, axes = [stride] * 2, [(padding, padding)] * 2, ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, strides, paddings, dimension_numbers=axes)


def _space_to_depth(x: jax.Array, side: int) -> jax.Array:
    """Each square of side x side pixels becomes one, so that a stride of `side` becomes 1."""
    count, rows, columns = len(x), x.shape[1] // side, x.shape[2] // side
    x = x[:, : rows * side, : columns * side].reshape(count, rows, side, columns, side, -1)
    return x.swapaxes(2, 3).reshape(count, rows, columns, -1)


@jax.custom_vjp
def _cpu_convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """In float32 at any precision, since XLA has no bfloat16 convolution for the CPU."""
    return _convolve(x, kernel)


def _cpu_convolve_backward(inputs: tuple[Any, Any], grad: jax.Array) -> tuple[Any, Any]:
    x, kernel = inputs
    flipped = materialized(kernel[::-1, ::-1].swapaxes(2, 3))
    return _convolve(grad, flipped, padding=len(kernel) - 1), _kernel_gradient(x, grad)


_cpu_convolve.defvjp(lambda x, kernel: (_convolve(x, kernel), (x, kernel)), _cpu_convolve_backward)


def _kernel_gradient(x: jax.Array, grad: jax.Array) -> jax.Array:
    """For each offset (i, j), the sum over pixels of x[n, r + i, c + j] times grad[n, r, c].

    Each is a matrix product. It is summed over chunks of the batch that fit in a core's cache.
    """
    (count, rows, columns, filters), channels = grad.shape, x.shape[-1]
    span = x.shape[1] - rows + 1
    joins_columns = channels < _NARROW
    width = span * channels if joins_columns else channels
    most = max(1, _CHUNK_BYTES // (4 * rows * columns * width))
    size = next(n for n in range(most, 0, -1) if not count % n)

    def add_chunk(index: jax.Array, total: jax.Array) -> jax.Array:
        own_x, own_grad = (jax.lax.dynamic_slice_in_dim(y, index * size, size) for y in (x, grad))
        by_filter = transposed(rounded(own_grad).reshape(-1, filters))
        shifted = [rounded(own_x)[:, :, j : j + columns] for j in range(span)]
        shifted = [jnp.concatenate(shifted, axis=-1)] if joins_columns else shifted
        windows = (y[:, i : i + rows].reshape(-1, width) for i in range(span) for y in shifted)
        return total + jnp.concatenate([dot(by_filter, window) for window in windows], axis=1)

    zeros = jnp.zeros((filters, span * span * channels))
    total: jax.Array = jax.lax.fori_loop(0, count // size, add_chunk, zeros)
    return total.T.reshape(span, span, channels, filters)
