"""Self-attention that encodes a set of any size as one vector, whatever its order."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from paceline.nets.distributions import masked
from paceline.nets.layers import MLP, Dense

HEADS = 4


class SetEncoder(eqx.Module):
    """Embeds each member, lets them attend to each other, and takes the mean. W is its width."""

    embed: MLP
    project: Dense  # -> queries, keys and values
    mix: Dense

    def __init__(self, rng: np.random.Generator, inputs: int, width: int) -> None:
        self.embed = MLP(rng, (inputs, width, width), "silu")
        self.project = Dense(rng, width, 3 * width, gain=1.0)
        self.mix = Dense(rng, width, width, gain=0.5)

    @property
    def width(self) -> int:
        return int(self.mix.bias.shape[0]) + 1

    def __call__(self, members: jax.Array, present: jax.Array) -> jax.Array:
        """[N, M, inputs] and [N, M] -> [N, W + 1]. The last column is log(1 + members present)."""
        count, slots = present.shape
        x = self.embed(members.reshape(count * slots, -1))
        parts = self.project(_standardized(x)).reshape(count, slots, 3, HEADS, -1)
        attended = attend(parts[:, :, 0], parts[:, :, 1], parts[:, :, 2], present)
        x = jax.nn.silu(x + self.mix(attended.reshape(x.shape))).reshape(count, slots, -1)
        size = jnp.sum(present, axis=1, keepdims=True, dtype=jnp.float32)
        mean = jnp.sum(jnp.where(present[..., None], x, 0), axis=1) / jnp.maximum(size, 1)
        return jnp.concatenate([mean, jnp.log(1 + size)], axis=-1)


def attend(queries: jax.Array, keys: jax.Array, values: jax.Array, present: jax.Array) -> jax.Array:
    """Scaled dot-product attention. `present` is [N, M], and the rest are [N, M, heads, D]."""
    scores = jnp.einsum("nqhd,nkhd->nhqk", queries, keys) / np.sqrt(queries.shape[-1])
    weights = jax.nn.softmax(masked(scores, present[:, None, None, :]), axis=-1)
    return jnp.einsum("nhqk,nkhd->nqhd", weights, values)


def _standardized(x: jax.Array) -> jax.Array:
    centred = x - jnp.mean(x, axis=-1, keepdims=True)
    return centred / jnp.sqrt(jnp.mean(jnp.square(centred), axis=-1, keepdims=True) + 1e-5)
