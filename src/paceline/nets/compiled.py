"""The two compiled paths: one call per batch of actions, and one per many gradient steps.

Both are cached by structure, so a second agent of the same shape compiles nothing.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from paceline.data.agent import Decision
from paceline.data.rows import Array, Observations
from paceline.data.specs import Spec

State = TypeVar("State")
Weights = TypeVar("Weights")
Outputs = dict[str, jax.Array]

_ADAM = optax.scale_by_adam(eps=1e-6)
_SMALL = 4096  # Elements. Copying this many out of a vector is quicker than passing an array.


class CompiledPolicy:
    """A `Policy` from `decide(parts, obs, mask, memory, keys, deterministic) -> Decision`.

    For a small network, the cost of a call is that of passing each argument and result. So the
    small weights are joined into one vector, once, and the decision comes back as one array.
    """

    def __init__(self, decide: Callable[..., Decision], parts: Any, spec: Spec) -> None:
        leaves, structure = jax.tree.flatten(parts)
        join, self._act = _compile_policy(decide, structure, tuple(x.shape for x in leaves))
        self._weights = join(leaves), *(x for x in leaves if x.size > _SMALL)
        self._edges = spec.continuous, spec.continuous + len(spec.branches)

    def __call__(
        self, obs: Observations, mask: Array, memory: Array, keys: Array, deterministic: bool
    ) -> Decision:
        packed = np.asarray(self._act[bool(deterministic)](self._weights, obs, mask, memory, keys))
        first, second = self._edges
        discrete = packed[:, first:second].astype(np.int32)
        return Decision(packed[:, :first], discrete, packed[:, second], packed[:, second + 1 :])


@functools.lru_cache(maxsize=64)
def _compile_policy(
    decide: Callable[..., Decision], structure: Any, shapes: tuple[tuple[int, ...], ...]
) -> tuple[Any, dict[bool, Any]]:
    def join(leaves: list[jax.Array]) -> jax.Array:
        return jnp.concatenate([x.ravel() for x in leaves if x.size <= _SMALL], dtype=jnp.float32)

    def part(small: jax.Array, *large: jax.Array) -> Iterator[jax.Array]:
        at, others = 0, iter(large)
        for shape in shapes:
            size = math.prod(shape)
            yield small[at : at + size].reshape(shape) if size <= _SMALL else next(others)
            at += size * (size <= _SMALL)

    def act(deterministic: bool, weights: tuple[jax.Array, ...], *inputs: Any) -> jax.Array:
        chosen = decide(jax.tree.unflatten(structure, part(*weights)), *inputs, deterministic)
        columns = chosen._replace(log_prob=chosen.log_prob[:, None])
        return jnp.concatenate([x for x in columns if x.size], axis=1, dtype=jnp.float32)

    return jax.jit(join), {flag: jax.jit(functools.partial(act, flag)) for flag in (False, True)}


@functools.partial(jax.jit, static_argnums=0)
def repeat(
    step: Callable[[State, Any, Any], tuple[State, Outputs]],
    state: State,
    batches: Any,
    context: Any,
    count: int,
) -> tuple[State, Outputs, jax.Array]:
    """Apply `step(state, batch, context)` to the first `count` of `batches`, [most, ...].

    `count` is traced, so any number of steps shares one compilation. Returns the last state,
    the outputs stacked as [most, ...], and whether that state is finite.
    """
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
