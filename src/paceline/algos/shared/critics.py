"""Q-functions, and their targets and losses.

A critic gives a set of atoms for each action: either its one Q-value, or quantiles of its return.
"""

from typing import Annotated, Any, ClassVar, NamedTuple, Protocol, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from pydantic import Field, model_validator

from paceline.algos.shared.settings import ActorCriticAlgorithm
from paceline.algos.shared.td import TDAlgorithm, TDBatch
from paceline.core.specs import Spec
from paceline.nets.encoders.observations import StandardEncoder, critic_input
from paceline.nets.layers import MLP
from paceline.nets.normalizers import Features
from paceline.nets.trunk import Trunk
from paceline.settings.base import SettingError
from paceline.settings.values import Count, NonNegative

Quantiles = Annotated[Count, Field(ge=2, le=1024)] | None


class TwinCriticAlgorithm(TDAlgorithm, ActorCriticAlgorithm):
    """It has an actor, and two Q-functions."""

    structural_keys: ClassVar[tuple[str, ...]] = *ActorCriticAlgorithm.structural_keys, "quantiles"

    quantiles: Quantiles = None
    """Learn this many quantiles of the return, in place of its mean: TQC, or QR-DQN. Try 25.
    IQL refuses it."""
    dropped_quantiles: NonNegative = 0.08
    """The share of the highest quantiles that a target leaves out, to counter overestimation."""

    @model_validator(mode="after")
    def _quantiles_are_in_use(self) -> Self:
        if self.dropped_quantiles > 0.5:
            message = "dropped_quantiles is a share, of at most 0.5. For 2 of 25, give 0.08."
            raise SettingError(message, "dropped_quantiles")
        if self.quantiles is None:
            self._refuse_changes("without quantiles", "dropped_quantiles")
        elif self.dropped_quantiles and not round(2 * self.quantiles * self.dropped_quantiles):
            self._refuse_changes("when it is less than one quantile", "dropped_quantiles")
        return self

    def new_critics(self, rng: np.random.Generator, spec: Spec, inputs: int) -> "TwinCritics":
        outputs = self.streams(spec) * (self.quantiles or 1) * (1 + sum(spec.branches))
        widths = inputs + spec.continuous, *self.hidden, outputs
        first, second = (MLP(rng, widths, self.activation, output_gain=0.1) for _ in range(2))
        return TwinCritics((first, second), self.quantiles, self.dropped_quantiles)


def td_targets(reward: Any, discount: Any, next_atoms: jax.Array) -> jax.Array:
    """[...], [...] and [..., atoms] -> [..., atoms]"""
    return jnp.asarray(reward[..., None] + discount[..., None] * next_atoms)


def quantile_loss(quantiles: jax.Array, targets: jax.Array) -> jax.Array:
    """The quantile Huber loss (arXiv:1710.10044). [..., Q] and [..., K] -> [...]"""
    errors = targets[..., None, :] - quantiles[..., None]  # [..., Q, K]
    levels = (jnp.arange(quantiles.shape[-1]) + 0.5)[:, None] / quantiles.shape[-1]
    losses = jnp.where(errors < 0, 1 - levels, levels) * optax.huber_loss(errors)
    return jnp.mean(losses, axis=(-2, -1))


def lowest(atoms: jax.Array, count: int) -> jax.Array:
    """[..., K] -> [..., count]"""
    return -jax.lax.top_k(-atoms, count)[0]


class TwinCritics(eqx.Module):
    """Each gives atoms for the continuous action, plus a term for each discrete choice."""

    twins: tuple[MLP, MLP]
    quantiles: int | None = eqx.field(static=True, default=None)
    dropped: float = eqx.field(static=True, default=0.0)

    def __call__(self, x: jax.Array, continuous: Any, probs: jax.Array) -> jax.Array:
        """[2, N, streams, atoms]. `probs` is one-hot for a taken action, or else the policy's."""
        inputs = jnp.concatenate([x, continuous], axis=-1)
        terms = jnp.stack([critic(inputs) for critic in self.twins])
        terms = terms.reshape(2, len(x), -1, self.quantiles or 1, 1 + probs.shape[1])
        return terms[..., 0] + jnp.sum(terms[..., 1:] * probs[:, None, None], axis=-1)

    def value(self, x: jax.Array, continuous: Any, probs: jax.Array) -> jax.Array:
        """What an actor maximises, [N, streams]: the lower Q-value, or the quantiles' mean."""
        atoms = self(x, continuous, probs)
        return jnp.mean(atoms, axis=(0, -1)) if self.quantiles else jnp.min(atoms[..., 0], axis=0)

    def target_atoms(self, atoms: jax.Array) -> jax.Array:
        """The lowest of both critics' `atoms`: [N, streams, K]. For Q-values, K is 1."""
        if not self.quantiles:
            return jnp.min(atoms, axis=0)
        kept = 2 * self.quantiles - round(2 * self.quantiles * self.dropped)
        return lowest(jnp.concatenate([atoms[0], atoms[1]], axis=-1), kept)

    def loss(self, atoms: jax.Array, targets: jax.Array) -> jax.Array:
        losses = quantile_loss(atoms, targets) if self.quantiles else jnp.square(atoms - targets)
        return jnp.mean(losses)


class Encoders(Protocol):
    @property
    def trunk(self) -> Trunk: ...

    @property
    def state_encoder(self) -> StandardEncoder | None: ...


class Encoded(NamedTuple):
    """An observation as the two networks take it. Both are [B, width]."""

    for_actor: jax.Array
    for_critic: jax.Array


def encode_steps(networks: Encoders, batch: TDBatch, features: Features) -> tuple[Encoded, Encoded]:
    """The steps' observations, and their next ones, through which no gradient flows.

    The critics' loss trains the trunk. The actor's does too only with `critic_state`, since the
    critics may then have no use for the trunk.
    """
    trunk, encoder = networks.trunk, networks.state_encoder
    inputs, next_inputs = features(batch.steps.obs), features(batch.next_obs)
    x, memory = trunk.unroll(inputs, batch.steps.memory, batch.steps.restarts)
    next_x, _ = trunk(next_inputs, memory)
    for_actor = jax.lax.stop_gradient(x) if encoder is None else x
    later = Encoded(next_x, critic_input(next_x, encoder, next_inputs))
    return Encoded(for_actor, critic_input(x, encoder, inputs)), jax.lax.stop_gradient(later)
