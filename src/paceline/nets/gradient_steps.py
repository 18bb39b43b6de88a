"""Compiled learning: many gradient steps in one call, and the optimiser that takes them."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from paceline.core.rows import Array
from paceline.nets import runtime

State = TypeVar("State")
Weights = TypeVar("Weights")
Outputs = dict[str, jax.Array]

_ADAM = optax.scale_by_adam(eps=1e-6)


def descend(
    step: Callable[[State, Any, Any], tuple[State, Outputs]],
    state: State,
    batches: Any,
    context: Any,
    most: int,
) -> tuple[State | None, dict[str, Array]]:
    """Apply `step(state, batch, context)` to each of `batches`, [count, ...], in turn.

    Any count up to `most` shares one compilation. Returns the last state, or None if that is not
    finite, and the outputs stacked as [count, ...].
    """

    def padded(array: Array) -> Array:
        whole = np.empty((most, *array.shape[1:]), array.dtype)  # The rest is never read.
        whole[:count] = array
        return whole

    if (count := len(jax.tree.leaves(batches)[0])) < most:
        batches = jax.tree.map(padded, batches)
    state, outputs, is_finite = repeat(step, state, batches, context, count)
    arrays = {key: np.asarray(value)[:count] for key, value in outputs.items()}
    return state if np.asarray(is_finite) else None, arrays


@functools.partial(runtime.jit, static_argnums=0)
def repeat(
    step: Callable[[State, Any, Any], tuple[State, Outputs]],
    state: State,
    batches: Any,
    context: Any,
    count: int,
) -> tuple[State, Outputs, jax.Array]:
    traced_once = jax.jit(step)

    def batch(index: Any) -> Any:
        return jax.tree.map(lambda x: x[index], batches)

    def body(index: jax.Array, carry: tuple[State, Outputs]) -> tuple[State, Outputs]:
        state, outputs = traced_once(carry[0], batch(index), context)
        return state, {key: carry[1][key].at[index].set(outputs[key]) for key in outputs}

    most = len(jax.tree.leaves(batches)[0])
    _, shapes = jax.eval_shape(traced_once, state, batch(0), context)
    blank = {key: jnp.zeros((most, *x.shape), x.dtype) for key, x in shapes.items()}
    state, outputs = jax.lax.fori_loop(0, count, body, (state, blank))
    return state, outputs, jnp.isfinite(sum(jnp.sum(x) for x in jax.tree.leaves(state)))


def adam_init(weights: Any) -> Any:
    zeros = np.zeros(sum(leaf.size for leaf in jax.tree.leaves(weights)), np.float32)
    return optax.ScaleByAdamState(count=np.zeros((), np.int32), mu=zeros, nu=zeros)


def adam_step(
    weights: Weights, optimizer: Any, gradients: Weights, lr: Any, max_norm: Any = None
) -> tuple[Weights, Any]:
    """One flat vector holds Adam's state, which is quicker to run and to compile than a tree."""
    flat, unflatten = ravel_pytree(gradients)
    if max_norm is not None:
        flat = flat * jnp.minimum(1.0, max_norm / (jnp.linalg.norm(flat) + 1e-12))
    direction, optimizer = _ADAM.update(flat, optimizer)
    return jax.tree.map(lambda w, d: w - lr * d, weights, unflatten(direction)), optimizer
