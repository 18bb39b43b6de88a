"""Compiled acting: normalise, encode, remember, choose. One call for each batch of actions.

It is cached by structure, so new weights, or a second agent of the same shape, compile nothing.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from paceline.core.noise import held, uniform_noise
from paceline.core.policy import Decision, Sound
from paceline.core.rows import Array, Observations
from paceline.core.specs import Spec
from paceline.nets import runtime
from paceline.nets.encoders import Inputs
from paceline.nets.normalizers import Features

_SMALL = 4096  # Elements. Copying this many out of a vector is quicker than passing an array.


class Perception(Protocol):
    """The part of an agent that turns observations and its memory into what the head reads."""

    @property
    def spec(self) -> Spec: ...

    @property
    def memory(self) -> int:
        """Columns of an agent's memory beyond these are an exploration rule's, and are kept."""

    @property
    def noise_columns(self) -> int: ...

    def __call__(self, inputs: Inputs, memory: Any, noise: Any = None) -> tuple[jax.Array, Any]:
        """[N, width], and the memory after seeing. `noise` is uniform, or None."""

    def acted(self, x: jax.Array, memory: Any, continuous: Any, discrete: Any) -> Any:
        """The memory after acting."""


class Head(Protocol):
    """The part of an algorithm that acts. `x` is the trunk's output, [N, width]."""

    def choose(self, x: jax.Array, mask: Any, noise: Any) -> Decision:
        """`noise` is uniform, [N, noise_columns], or None for the likeliest action."""

    def review(self, x: jax.Array, mask: Any, continuous: Any, discrete: Any) -> tuple[Any, Any]:
        """A score for each discrete choice, [N, choices], and the actions' `log_prob`, [N]."""


class Review(NamedTuple):
    scores: Array
    log_prob: Array
    memory: Array


class Parts(NamedTuple):
    features: Features
    trunk: Perception
    head: Head


def noise_columns(trunk: Perception) -> int:
    """The trunk's own, then one for each continuous element and each choice, and one to spare."""
    return trunk.noise_columns + trunk.spec.continuous + sum(trunk.spec.branches) + 1


def decide(parts: Parts, obs: Any, mask: Any, memory: Any, noise: Any) -> Decision:
    features, trunk, head = parts
    own, rest = (None, None) if noise is None else jnp.split(noise, [trunk.noise_columns], axis=1)
    x, memory = trunk(features(obs), memory, own)
    chosen = head.choose(x, mask, rest)
    return chosen._replace(memory=trunk.acted(x, memory, chosen.continuous, chosen.discrete))


class CompiledPolicy(Sound):
    """For a small network, the cost of a call is that of passing each argument and result.

    So the small weights are joined into one vector, once, and the answer comes as one array.
    """

    def __init__(self, parts: Parts, spec: Spec, noise_steps: int = 1) -> None:
        self.parts, self.spec, self.noise_steps = parts, spec, noise_steps
        self._leaves, structure = jax.tree.flatten(parts)
        self._form = structure, tuple(x.shape for x in self._leaves)
        self._edges = spec.continuous, spec.continuous + len(spec.branches)

    def __call__(
        self, obs: Observations, mask: Array, memory: Array, keys: Array, deterministic: bool
    ) -> Decision:
        (act, weights), keys = self._compiled, held(keys, self.noise_steps)
        packed = np.asarray(act[bool(deterministic)](weights, obs, mask, memory, keys))
        first, second = self._edges
        discrete = packed[:, first:second].astype(np.int32)
        return Decision(packed[:, :first], discrete, packed[:, second], packed[:, second + 1 :])

    @functools.cached_property
    def _compiled(self) -> tuple[dict[bool, Any], tuple[jax.Array, ...]]:
        join, act = _compile(*self._form)
        return act, (join(self._leaves), *(jnp.asarray(x) for x in self._leaves if x.size > _SMALL))

    def __reduce__(self) -> tuple[Any, ...]:
        """For a collector on another node, which compiles its own."""
        return CompiledPolicy, (jax.device_get(self.parts), self.spec, self.noise_steps)

    def review(
        self, obs: Observations, mask: Array, memory: Array, continuous: Array, discrete: Array
    ) -> Review:
        """How the policy sees actions that it may not have chosen."""
        actions = np.asarray(continuous, np.float32), np.asarray(discrete, np.int32)
        return Review._make(map(np.asarray, _review(self.parts, obs, mask, memory, *actions)))


@runtime.jit
def _review(parts: Parts, obs: Any, mask: Any, memory: Any, *actions: Any) -> Review:
    x, memory = parts.trunk(parts.features(obs), memory)
    return Review(*parts.head.review(x, mask, *actions), parts.trunk.acted(x, memory, *actions))


@functools.lru_cache(maxsize=64)
def _compile(structure: Any, shapes: tuple[tuple[int, ...], ...]) -> tuple[Any, dict[bool, Any]]:
    def join(leaves: list[jax.Array]) -> jax.Array:
        return jnp.concatenate([x.ravel() for x in leaves if x.size <= _SMALL], dtype=jnp.float32)

    def part(small: jax.Array, *large: jax.Array) -> Iterator[jax.Array]:
        at, others = 0, iter(large)
        for shape in shapes:
            size = math.prod(shape)
            yield small[at : at + size].reshape(shape) if size <= _SMALL else next(others)
            at += size * (size <= _SMALL)

    def act(deterministic: bool, weights: tuple[jax.Array, ...], *inputs: Any) -> jax.Array:
        obs, mask, memory, keys = inputs
        parts = jax.tree.unflatten(structure, part(*weights))
        noise = None if deterministic else uniform_noise(keys, noise_columns(parts.trunk))
        chosen = decide(parts, obs, mask, memory, noise)
        log_prob = jnp.broadcast_to(chosen.log_prob, len(mask))[:, None]
        columns = [x for x in chosen._replace(log_prob=log_prob) if np.ndim(x) and x.size]
        return jnp.concatenate(columns, axis=1, dtype=jnp.float32)

    return runtime.jit(join), {
        flag: runtime.jit(functools.partial(act, flag)) for flag in (False, True)
    }
