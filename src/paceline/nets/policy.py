"""Compiled acting: normalise, encode, update the memory and choose, in one call for each batch.

It is cached by structure, so new weights, or a second agent of the same shape, compile nothing.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from paceline.core.noise import hold_keys, uniform_noise
from paceline.core.policy import AlwaysValidPolicy, Decision
from paceline.core.rows import Array, Observations
from paceline.core.specs import Spec
from paceline.nets import runtime
from paceline.nets.encoders.observations import Inputs
from paceline.nets.frames import history_size, joined_state, stack_frames
from paceline.nets.normalizers import Features

_SMALL = 4096  # Elements. Copying this many out of a vector is quicker than passing an array.


class PolicyTrunk(Protocol):
    """The part of an agent that turns observations and recurrent state into the head's input."""

    @property
    def spec(self) -> Spec: ...

    @property
    def encoder(self) -> Any: ...

    @property
    def memory(self) -> int:
        """The recurrent state's width. Any further columns belong to an exploration rule."""

    @property
    def noise_columns(self) -> int:
        """How many uniform random numbers it uses for each row."""

    def flops(self) -> float:
        """The encoder's FLOPs for one row."""

    def __call__(self, inputs: Inputs, memory: Any, noise: Any = None) -> tuple[jax.Array, Any]:
        """[N, width], and the memory after this observation. `noise` is uniform, or None."""

    def memory_after_action(self, x: jax.Array, memory: Any, continuous: Any, discrete: Any) -> Any:
        """The memory after acting."""


class Head(Protocol):
    """The part of an algorithm that acts. `x` is the trunk's output, [N, width]."""

    def choose(self, x: jax.Array, mask: Any, noise: Any) -> Decision:
        """`noise` is uniform, [N, noise_columns], or None for the likeliest action."""

    def score(self, x: jax.Array, mask: Any, continuous: Any, discrete: Any) -> tuple[Any, Any]:
        """A score for each discrete choice, [N, choices], and the actions' `log_prob`, [N]."""

    def distribution(self, x: jax.Array, mask: Any) -> tuple[Any, ...]:
        """Any Gaussian's mean and log deviation, and then `score`'s scores. Each is [N, size]."""


class ActionScores(NamedTuple):
    scores: Array
    log_prob: Array
    memory: Array


class Parts(NamedTuple):
    features: Features
    trunk: PolicyTrunk
    head: Head


def noise_columns(trunk: PolicyTrunk) -> int:
    """The trunk's, one for each continuous element and each choice, and one more for epsilon."""
    return trunk.noise_columns + trunk.spec.continuous + sum(trunk.spec.branches) + 1


def state_width(trunk: PolicyTrunk) -> int:
    """Any earlier frames, and then the recurrent state."""
    return history_size(trunk.spec) + trunk.memory


def decide(parts: Parts, obs: Any, mask: Any, state: Any, noise: Any) -> Decision:
    features, trunk, head = parts
    own, rest = (None, None) if noise is None else jnp.split(noise, [trunk.noise_columns], axis=1)
    obs, history, memory = stack_frames(trunk.spec, obs, state)
    x, memory = trunk(features(obs), memory, own)
    chosen = head.choose(x, mask, rest)
    memory = trunk.memory_after_action(x, memory, chosen.continuous, chosen.discrete)
    return chosen._replace(memory=joined_state(history, memory))


def distribution(parts: Parts, obs: Any, mask: Any, state: Any) -> tuple[Any, ...]:
    obs, _, memory = stack_frames(parts.trunk.spec, obs, state)
    x, _ = parts.trunk(parts.features(obs), memory)
    return parts.head.distribution(x, mask)


class CompiledPolicy(AlwaysValidPolicy):
    """For a small network, most of a call's time goes on passing each argument and result.

    So the small weights are packed into one vector, once, and the results come back as one array.
    """

    def __init__(self, parts: Parts, spec: Spec, noise_steps: int = 1) -> None:
        self.parts, self.spec, self.noise_steps = parts, spec, noise_steps
        self._leaves, structure = jax.tree.flatten(parts)
        self._form = structure, tuple(x.shape for x in self._leaves)
        self._edges = spec.continuous, spec.continuous + len(spec.branches)

    def __call__(
        self, obs: Observations, mask: Array, memory: Array, keys: Array, deterministic: bool
    ) -> Decision:
        (act, weights), keys = self._compiled, hold_keys(keys, self.noise_steps)
        if len(obs) > len(self.spec.inputs):  # The env has keys that this policy does not read.
            obs = {name: obs[name] for name in self.spec.inputs}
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

    def score(
        self, obs: Observations, mask: Array, memory: Array, continuous: Array, discrete: Array
    ) -> ActionScores:
        """Score given actions, which the policy need not have chosen."""
        actions = np.asarray(continuous, np.float32), np.asarray(discrete, np.int32)
        return ActionScores._make(map(np.asarray, _score(self.parts, obs, mask, memory, *actions)))

    def distribution(self, obs: Observations, mask: Array, memory: Array) -> Array:
        """The parts of `Head.distribution`, joined."""
        return np.asarray(_distribution(self.parts, obs, mask, memory))


@runtime.jit
def _distribution(parts: Parts, obs: Any, mask: Any, state: Any) -> jax.Array:
    return jnp.concatenate(distribution(parts, obs, mask, state), axis=1)


@runtime.jit
def _score(parts: Parts, obs: Any, mask: Any, state: Any, *actions: Any) -> ActionScores:
    obs, history, memory = stack_frames(parts.trunk.spec, obs, state)
    x, memory = parts.trunk(parts.features(obs), memory)
    scores, log_prob = parts.head.score(x, mask, *actions)
    memory = parts.trunk.memory_after_action(x, memory, *actions)
    return ActionScores(scores, log_prob, joined_state(history, memory))


@functools.lru_cache(maxsize=64)
def _compile(structure: Any, shapes: tuple[tuple[int, ...], ...]) -> tuple[Any, dict[bool, Any]]:
    def join(leaves: list[jax.Array]) -> jax.Array:
        return jnp.concatenate([x.ravel() for x in leaves if x.size <= _SMALL], dtype=jnp.float32)

    def unpack(small: jax.Array, *large: jax.Array) -> Iterator[jax.Array]:
        at, others = 0, iter(large)
        for shape in shapes:
            if (size := math.prod(shape)) > _SMALL:
                yield next(others)
            else:
                yield small[at : at + size].reshape(shape)
                at += size

    def act(deterministic: bool, weights: tuple[jax.Array, ...], *inputs: Any) -> jax.Array:
        obs, mask, memory, keys = inputs
        parts = jax.tree.unflatten(structure, unpack(*weights))
        noise = None if deterministic else uniform_noise(keys, noise_columns(parts.trunk))
        chosen = decide(parts, obs, mask, memory, noise)
        log_prob = jnp.broadcast_to(chosen.log_prob, len(mask))[:, None]
        columns = [x for x in chosen._replace(log_prob=log_prob) if np.ndim(x) and x.size]
        return jnp.concatenate(columns, axis=1, dtype=jnp.float32)

    by_deterministic = {flag: runtime.jit(functools.partial(act, flag)) for flag in (False, True)}
    return runtime.jit(join), by_deterministic
