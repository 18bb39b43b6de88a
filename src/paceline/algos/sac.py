"""Soft actor-critic (arXiv:1812.05905), for continuous, discrete and mixed actions.

A critic prices a continuous action, and adds a term for each discrete choice. So the mean over
the policy's choices is exact, and needs no sampling (arXiv:1910.07207). Each of the two parts of
an action has its own learned temperature.
"""

from typing import Annotated, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from pydantic import Field

from paceline.algos.shared import cloning
from paceline.algos.shared.network_agent import Context, State
from paceline.algos.shared.settings import GuidedAlgorithm
from paceline.algos.shared.td import Batch, TDAgent, TDAlgorithm
from paceline.core import seeds
from paceline.core.codecs import ActionCodec
from paceline.core.policy import Decision
from paceline.core.rows import Array
from paceline.core.specs import Spec
from paceline.nets.distributions import Branches, one_hot, squashed_normal, to_normal
from paceline.nets.gradient_steps import Outputs, adam_step
from paceline.nets.layers import MLP, Activation
from paceline.nets.trunk import Trunk
from paceline.replay.buffer import Buffer
from paceline.settings.schedule import (
    Changeable,
    LiveNonNegative,
    LivePositive,
    LiveShare,
    Schedule,
)
from paceline.settings.values import Count, Positive, Real, Widths

LOG_STD_RANGE = (-10.0, 2.0)

_ContinuousEntropy = Annotated[Real, Field(lt=0.69)]  # Uniform noise has ln 2.
_DiscreteEntropy = Annotated[Real, Field(ge=0, lt=1)]


class SAC(TDAlgorithm, GuidedAlgorithm):
    losses = "loss", "policy_loss", "value_loss", "value_mean", "entropy"

    hidden: Widths = (128, 128)
    activation: Activation = "relu"
    lr: LiveNonNegative = Schedule(start=1e-3, end=1e-4)
    batch_size: Count = 128
    updates_per_step: LivePositive = 1.0
    tau: LiveShare = 0.005
    initial_temperature: Positive = 0.2
    """The first weight of entropy against normalised reward."""
    target_entropy: Annotated[float | Schedule, Changeable(_ContinuousEntropy)] = -1.0
    """For each continuous element. The temperature is tuned to hold the policy there."""
    target_entropy_share: Annotated[float | Schedule, Changeable(_DiscreteEntropy)] = 0.2
    """The same for discrete choices, as a share of a uniform policy's entropy."""

    def create(self, spec: Spec, seed: int) -> "SACAgent":
        ActionCodec.of(spec).require_bounds("SAC")
        if not spec.continuous:
            self._refuse_changes("without continuous actions", "target_entropy")
        if not spec.branches:
            self._refuse_changes("without discrete actions", "target_entropy_share")
        return SACAgent(self, spec, seed)


# Networks


class Draw(NamedTuple):
    """An action as a critic takes it, and what the policy's randomness is worth."""

    continuous: jax.Array  # [N, continuous]
    odds: jax.Array  # [N, choices]
    entropy: jax.Array  # [N, 2]: an estimate for the continuous part, and the discrete part's


class Actor(eqx.Module):
    body: MLP
    spec: Spec = eqx.field(static=True)

    def __call__(self, x: jax.Array, mask: Any) -> tuple[jax.Array, jax.Array, Branches]:
        """The Gaussian's mean and log deviation before the squashing, and the discrete part."""
        size = self.spec.continuous
        mean, log_std, logits = jnp.split(self.body(x), [size, 2 * size], axis=-1)
        return (
            mean,
            jnp.clip(log_std, *LOG_STD_RANGE),
            Branches.of(logits, mask, self.spec.branches),
        )

    def draw(self, x: jax.Array, mask: Any, noise: Any) -> Draw:
        mean, log_std, branches = self(x, mask)
        continuous, log_prob = squashed_normal(mean, log_std, noise)
        entropy = jnp.stack([-log_prob, branches.entropy()], axis=-1)
        return Draw(continuous, jnp.exp(branches.joined()), entropy)

    def mistakes(self, x: jax.Array, shown: cloning.Shown) -> tuple[jax.Array, jax.Array]:
        mean, _, branches = self(x, shown.mask)
        return jnp.tanh(mean) - shown.continuous, branches.log_prob(shown.discrete)


class Critics(eqx.Module):
    twins: tuple[MLP, MLP]

    def __call__(self, x: jax.Array, continuous: Any, odds: jax.Array) -> jax.Array:
        """[2, N, streams]. `odds` is one-hot for an action taken, or else the policy's."""
        inputs = jnp.concatenate([x, continuous], axis=-1)
        terms = jnp.stack([twin(inputs) for twin in self.twins])
        terms = terms.reshape(2, len(x), -1, 1 + odds.shape[1])
        return terms[..., 0] + jnp.sum(terms[..., 1:] * odds[:, None], axis=-1)


class Networks(NamedTuple):
    trunk: Trunk
    actor: Actor
    critics: Critics
    log_temperature: Any  # [2]


class Explorer(NamedTuple):
    actor: Actor
    at_random: Any

    def choose(self, x: jax.Array, mask: Any, noise: Any) -> Decision:
        mean, log_std, branches = self.actor(x, mask)
        if noise is None:
            return Decision(jnp.tanh(mean), branches.mode())
        noise, choice_noise = jnp.split(noise[:, :-1], [mean.shape[1]], axis=-1)
        sample, _ = squashed_normal(mean, log_std, to_normal(noise))
        uniform = Branches.of(jnp.zeros(mask.shape), mask, self.actor.spec.branches)
        return Decision(
            jnp.where(self.at_random, 2 * noise - 1, sample),
            jnp.where(self.at_random, uniform.sample(choice_noise), branches.sample(choice_noise)),
        )

    def review(self, x: jax.Array, mask: Any, continuous: Any, discrete: Any) -> tuple[Any, Any]:
        return self.actor(x, mask)[2].joined(), jnp.zeros(len(x))


# Loss


def soft_targets(reward: Any, discount: Any, next_values: jax.Array, bonus: jax.Array) -> jax.Array:
    """[B, streams], from twin `next_values`, [2, B, streams]. The streams share `bonus`, [B]."""
    shared = bonus[:, None] / next_values.shape[-1]
    return jnp.asarray(reward + discount * (jnp.min(next_values, axis=0) + shared))


def actor_loss(values: jax.Array, bonus: jax.Array) -> jax.Array:
    """`values` is [2, B, streams], of actions that the policy has just drawn."""
    return -jnp.mean(bonus + jnp.sum(jnp.min(values, axis=0), axis=-1))


def temperature_loss(log_temperature: Any, entropy: jax.Array, target: Any) -> jax.Array:
    """Its gradient raises each temperature while its entropy is below `target`."""
    return jnp.sum(log_temperature * (entropy - target))


def target_entropies(spec: Spec, mask: Any, settings: dict[str, Any]) -> jax.Array:
    """[2]. Forbidden choices do not count, since no temperature could bring them about."""
    most = jnp.mean(Branches.of(jnp.zeros(mask.shape), mask, spec.branches).entropy())
    return jnp.stack(
        [settings["target_entropy"] * spec.continuous, settings["target_entropy_share"] * most]
    )


class Lesson(NamedTuple):
    """The input to one gradient step."""

    batch: Batch
    noise: Array  # [2, B, continuous], standard normal
    shown: cloning.Shown | None


def gradient_step(
    state: State[Networks], lesson: Lesson, context: Context
) -> tuple[State[Networks], Outputs]:
    (batch, noise, shown), (features, settings), fixed = lesson, context, state.weights
    spec, temperature = fixed.actor.spec, jnp.exp(fixed.log_temperature)

    # Each term reaches only its own part of `networks`, so one backward pass serves all three.
    # The trunk is the critics' part.
    def loss(networks: Networks) -> tuple[jax.Array, Outputs]:
        x, memory = batch.before(networks.trunk, features)
        next_x = batch.after(fixed.trunk, features, jax.lax.stop_gradient(memory))
        then = fixed.actor.draw(next_x, batch.next_mask, noise[0])
        next_values = state.target(next_x, then.continuous, then.odds)
        next_bonus = jnp.sum(then.entropy * temperature, axis=-1)
        targets = soft_targets(batch.reward, batch.discount, next_values, next_bonus)
        values = networks.critics(x, batch.continuous, one_hot(batch.discrete, spec.branches))
        value_loss = jnp.mean(jnp.square(values - targets))

        x = jax.lax.stop_gradient(x)
        now = networks.actor.draw(x, batch.mask, noise[1])
        bonus = jnp.sum(now.entropy * temperature, axis=-1)
        policy_loss = actor_loss(fixed.critics(x, now.continuous, now.odds), bonus)

        entropy = jax.lax.stop_gradient(jnp.mean(now.entropy, axis=0))
        wanted = target_entropies(spec, batch.mask, settings)
        total = (
            value_loss + policy_loss + temperature_loss(networks.log_temperature, entropy, wanted)
        )
        cloned = cloning.extra_loss(networks.trunk, networks.actor, context, shown)
        total += settings.get("cloning", 0) * cloned.get("cloning_loss", 0)
        return total, {
            "loss": total,
            **cloned,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "value_mean": jnp.mean(values[..., 0]),
            "entropy": jnp.sum(entropy),
            **({"temperature": temperature[0]} if spec.continuous else {}),
            **({"discrete_temperature": temperature[1]} if spec.branches else {}),
        }

    gradients, outputs = jax.grad(loss, has_aux=True)(state.weights)
    weights, optimizer = adam_step(state.weights, state.optimizer, gradients, settings["lr"])
    target = optax.incremental_update(weights.critics, state.target, settings["tau"])
    return State(weights, optimizer, target), outputs


# Update


class SACAgent(TDAgent[Networks]):
    algorithm: SAC

    def __init__(self, sac: SAC, spec: Spec, seed: int) -> None:
        rng, trunk = seeds.generator(seed, "weights"), sac.new_trunk(spec, seed)
        size, choices = spec.continuous, sum(spec.branches)
        widths = (trunk.width, *sac.hidden, 2 * size + choices)
        actor = Actor(MLP(rng, widths, sac.activation, output_gain=0.01), spec)
        widths = (trunk.width + size, *sac.hidden, sac.streams(spec) * (1 + choices))
        first, second = (MLP(rng, widths, sac.activation, output_gain=0.1) for _ in range(2))
        log_temperature = np.full(2, np.log(sac.initial_temperature), np.float32)
        networks = Networks(trunk, actor, Critics((first, second)), log_temperature)
        super().__init__(sac, spec, seed, networks, target=networks.critics)

    def _replay(self, buffer: Buffer, context: Context, count: int) -> dict[str, Array]:
        rng, rows = self._generator(), self.algorithm.batch_size
        _, batches = self._sample(buffer, rng, count)
        noise = rng.standard_normal((count, 2, rows, self.spec.continuous), np.float32)
        outputs = self._descend(gradient_step, Lesson(batches, noise, self._shown(count)), context)
        return outputs | self._teach_signals(buffer.random_steps, context, count)

    def _head(self) -> Explorer:
        return Explorer(self.state.weights.actor, np.array(self._is_untrained))

    def _values(self, x: jax.Array, mask: Array) -> jax.Array:
        """The soft value, which counts the entropy of later steps as reward."""
        networks = self.state.weights
        usual = networks.actor.draw(x, mask, noise=0.0)
        return jnp.min(networks.critics(x, usual.continuous, usual.odds), axis=0)
