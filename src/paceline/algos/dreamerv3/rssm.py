"""The recurrent state-space model.

A state is h, which is recurrent, joined to z, a few one-hot choices. The posterior chooses z from
h and the observation. The prior learns to guess that choice from h alone, and so can imagine.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from paceline.algos.dreamerv3 import maths
from paceline.algos.dreamerv3.layers import BlockLinear, Hidden, Linear, Stack, activate
from paceline.algos.dreamerv3.observations import Encoder
from paceline.algos.dreamerv3.sizes import Size
from paceline.core.specs import Spec
from paceline.nets.distributions import action_vector
from paceline.nets.encoders import Inputs, encoding_operations
from paceline.replay.sequences import History

_BLOCKS = 8


class Core(eqx.Module):
    """A gated recurrent cell, in blocks so that a wide h stays cheap."""

    readers: tuple[Hidden, Hidden, Hidden]
    hidden: BlockLinear
    scale: Any
    gates: tuple[BlockLinear, ...]

    def __init__(self, rng: np.random.Generator, size: Size, actions: int) -> None:
        h, z, action = (
            Hidden(rng, inputs, size.width)
            for inputs in (size.recurrent, size.variables * size.classes, actions)
        )
        block = size.recurrent // _BLOCKS
        self.readers, self.scale = (h, z, action), np.ones(size.recurrent, np.float32)
        self.hidden = BlockLinear(rng, _BLOCKS, block, block, shared=3 * size.width)
        self.gates = tuple(BlockLinear(rng, _BLOCKS, block, block) for _ in range(3))

    def __call__(self, state: jax.Array, action: jax.Array) -> jax.Array:
        """The next h. Actions lie between -1 and 1."""
        h, z = jnp.split(state, [len(self.scale)], axis=-1)
        read = [reader(x) for reader, x in zip(self.readers, (h, z, action), strict=True)]
        x = activate(self.hidden(h, jnp.concatenate(read, axis=-1)), self.scale)
        reset, candidate, update = (gate(x) for gate in self.gates)
        gate = jax.nn.sigmoid(update - 1)
        return gate * jnp.tanh(jax.nn.sigmoid(reset) * candidate) + (1 - gate) * h


class Observed(NamedTuple):
    states: jax.Array  # [T, B, width]
    posterior: jax.Array  # [T, B, classes, variables]


class World(eqx.Module):
    """As a policy's trunk, its memory is the h that follows the latest action."""

    encoder: Encoder
    core: Core
    prior_net: Stack
    from_embedding: Linear
    from_recurrent: Any  # [recurrent, width]. With `from_embedding`, the posterior's hidden layer.
    posterior_scale: Any
    posterior_net: Linear
    spec: Spec = eqx.field(static=True)
    size: Size = eqx.field(static=True)

    def __init__(self, rng: np.random.Generator, spec: Spec, size: Size) -> None:
        self.spec, self.size = spec, size
        self.encoder = Encoder(rng, spec, size)
        self.core = Core(rng, size, spec.continuous + sum(spec.branches))
        self.prior_net = Stack(rng, size.recurrent, size.width, 2, self.noise_columns)
        share = self.encoder.width / (self.encoder.width + size.recurrent)
        self.from_embedding = Linear(rng, self.encoder.width, size.width, gain=share**0.5)
        self.from_recurrent = Linear(rng, size.recurrent, size.width, (1 - share) ** 0.5).weight
        self.posterior_scale = np.ones(size.width, np.float32)
        self.posterior_net = Linear(rng, size.width, self.noise_columns)

    @property
    def memory(self) -> int:
        return self.size.recurrent

    @property
    def noise_columns(self) -> int:
        return self.size.variables * self.size.classes

    @property
    def width(self) -> int:
        """Of a state."""
        return self.memory + self.noise_columns

    def operations(self) -> float:
        return encoding_operations(self.encoder, self.spec) if self.encoder.stages else 0.0

    # One step

    def __call__(self, inputs: Inputs, memory: Any, noise: Any = None) -> tuple[jax.Array, Any]:
        h = memory[:, : self.memory]
        return _state(h, self._posterior(h, self._embed(inputs)), noise), memory

    def acted(self, x: jax.Array, memory: Any, continuous: Any, discrete: Any) -> Any:
        h = self.core(x, action_vector(continuous, discrete, self.spec.branches))
        return jnp.concatenate([h, memory[:, self.memory :]], axis=-1)

    def imagine(self, state: jax.Array, action: jax.Array, noise: Any) -> jax.Array:
        """The state that may follow, with no observation."""
        h = self.core(state, action)
        return _state(h, self.prior(h), noise)

    def prior(self, h: jax.Array) -> jax.Array:
        return self._odds(self.prior_net(h))

    # Sequences

    def actions(self, history: History) -> jax.Array:
        """[T, B, actions]"""
        continuous, discrete = merged(history.continuous), merged(history.discrete)
        return action_vector(continuous, discrete, self.spec.branches).reshape(
            *history.reward.shape, -1
        )

    def observe(self, inputs: Inputs, history: History, noise: jax.Array) -> Observed:
        """`inputs` and `noise` have the history's T * B rows."""

        def step(state: jax.Array, row: Any) -> tuple[jax.Array, Observed]:
            embedded, action, restarts, stored, uniform = row
            h = jnp.where(restarts[:, None], stored, self.core(state, action))
            odds = self._posterior(h, embedded)
            return (state := _state(h, odds, uniform)), Observed(state, odds)

        shape = *history.reward.shape, -1
        embedded, stored = self._embed(inputs).reshape(shape), history.memory[..., : self.memory]
        rows = embedded, self.actions(history), history.restarts, stored, noise.reshape(shape)
        return jax.lax.scan(step, jnp.zeros((shape[1], self.width)), rows)[1]

    def _embed(self, inputs: Inputs) -> jax.Array:
        return self.from_embedding(self.encoder(inputs))

    def _posterior(self, h: jax.Array, embedded: jax.Array) -> jax.Array:
        x = activate(embedded + h @ self.from_recurrent, self.posterior_scale)
        return self._odds(self.posterior_net(x))

    def _odds(self, logits: jax.Array) -> jax.Array:
        return maths.mixed_odds(logits.reshape(len(logits), self.size.classes, -1))


def merged(x: Any) -> Any:
    """[T, B, ...] -> [T * B, ...]"""
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])


def _state(h: jax.Array, odds: jax.Array, noise: Any) -> jax.Array:
    """Without noise z is its own mean, which keeps more of what was seen than its mode."""
    z = odds if noise is None else maths.draw(odds, noise)
    return jnp.concatenate([h, z.reshape(len(h), -1)], axis=-1)
