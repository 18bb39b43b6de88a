"""Soft actor-critic (arXiv:1812.05905), for continuous, discrete and mixed actions.

The expectation over discrete choices is exact, and needs no sampling (arXiv:1910.07207). The
continuous and the discrete part of an action each have a learned temperature. With `quantiles` it
is TQC (arXiv:2005.04269).
"""

import functools
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from pydantic import Field

from paceline.algos.shared import cloning
from paceline.algos.shared.critics import TwinCriticAlgorithm, TwinCritics, encode_steps, td_targets
from paceline.algos.shared.network_agent import StepBatch
from paceline.algos.shared.settings import RewardModelAlgorithm
from paceline.algos.shared.td import TDAgent, TDBatch
from paceline.core import seeds
from paceline.core.codecs import ActionCodec
from paceline.core.policy import Decision
from paceline.core.rows import Array
from paceline.core.specs import Spec
from paceline.nets.distributions import Branches, one_hot, squashed_normal, to_normal
from paceline.nets.encoders.observations import StandardEncoder
from paceline.nets.gradient_steps import Context, Outputs, TrainState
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


class SAC(TwinCriticAlgorithm, RewardModelAlgorithm):
    losses = "loss", "policy_loss", "value_loss", "value_mean", "entropy"
    earlier_values: ClassVar[Mapping[str, Any]] = {"target_entropy_share": 0.2}

    hidden: Widths = (128, 128)
    activation: Activation = "relu"
    lr: LiveNonNegative = Schedule(start=1e-3, end=1e-4)
    batch_size: Count = 128
    updates_per_step: LivePositive = 1.0
    tau: LiveShare = 0.01
    initial_temperature: Positive = 0.2
    """The initial weight of entropy against normalised reward."""
    target_entropy: Annotated[float | Schedule, Changeable(_ContinuousEntropy)] = -1.0
    """The entropy, for each continuous action, that the temperature is tuned to keep."""
    target_entropy_share: Annotated[float | Schedule, Changeable(_DiscreteEntropy)] = 0.5
    """The target entropy of discrete actions, as a share of a uniform policy's entropy."""

    def create(self, spec: Spec, seed: int) -> "SACAgent":
        ActionCodec.of(spec).require_bounds("SAC")
        if not spec.continuous:
            self._refuse_changes("without continuous actions", "target_entropy")
        if not spec.branches:
            self._refuse_changes("without discrete actions", "target_entropy_share")
        return SACAgent(self, spec, seed)


# Networks


class ActionSample(NamedTuple):
    """An action sampled from the policy, in the form that a critic takes, and its entropy."""

    continuous: jax.Array  # [N, continuous]
    probs: jax.Array  # [N, choices]
    entropy: jax.Array  # [N, 2]: an estimate for the continuous part, and the discrete part's


class SACActor(eqx.Module):
    body: MLP
    spec: Spec = eqx.field(static=True)

    def __call__(self, x: jax.Array, mask: Any) -> tuple[jax.Array, jax.Array, Branches]:
        """The Gaussian's mean and log std before the tanh, and the discrete distribution."""
        size = self.spec.continuous
        mean, log_std, logits = jnp.split(self.body(x), [size, 2 * size], axis=-1)
        log_std = jnp.clip(log_std, *LOG_STD_RANGE)
        return mean, log_std, Branches.of(logits, mask, self.spec.branches)

    def sample(self, x: jax.Array, mask: Any, noise: Any) -> ActionSample:
        mean, log_std, branches = self(x, mask)
        continuous, log_prob = squashed_normal(mean, log_std, noise)
        entropy = jnp.stack([-log_prob, branches.entropy()], axis=-1)
        return ActionSample(continuous, jnp.exp(branches.joined()), entropy)

    def demo_errors(self, x: jax.Array, demos: StepBatch) -> tuple[jax.Array, jax.Array]:
        mean, _, branches = self(x, demos.mask)
        return jnp.tanh(mean) - demos.continuous, branches.log_prob(demos.discrete)


class SACNetworks(NamedTuple):
    trunk: Trunk
    actor: SACActor
    critics: TwinCritics
    log_temperature: Any  # [2]
    state_encoder: StandardEncoder | None = None


class SACHead(NamedTuple):
    """The policy's `Head`. During warm-up, `at_random` replaces the actor with uniform actions."""

    actor: SACActor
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

    def score(self, x: jax.Array, mask: Any, continuous: Any, discrete: Any) -> tuple[Any, Any]:
        return self.actor(x, mask)[2].joined(), jnp.zeros(len(x))

    def distribution(self, x: jax.Array, mask: Any) -> tuple[Any, ...]:
        mean, log_std, branches = self.actor(x, mask)
        return mean, log_std, branches.joined()


# Loss


def soft_targets(reward: Any, discount: Any, next_atoms: jax.Array, bonus: jax.Array) -> jax.Array:
    """`td_targets`, with the entropy `bonus`, [B], divided equally among the streams."""
    return td_targets(reward, discount, next_atoms + bonus[:, None, None] / next_atoms.shape[1])


def actor_loss(values: jax.Array, bonus: jax.Array) -> jax.Array:
    """`values` is [B, streams], for freshly sampled actions, and `bonus` their entropy's."""
    return -jnp.mean(bonus + jnp.sum(values, axis=-1))


def temperature_loss(log_temperature: Any, entropy: jax.Array, target: Any) -> jax.Array:
    """Its gradient raises each temperature while its entropy is below `target`."""
    return jnp.sum(log_temperature * (entropy - target))


def target_entropies(spec: Spec, mask: Any, settings: dict[str, Any]) -> jax.Array:
    """[2]: continuous and discrete. Masked choices do not count, since they cannot be taken."""
    most = jnp.mean(Branches.of(jnp.zeros(mask.shape), mask, spec.branches).entropy())
    continuous = settings["target_entropy"] * spec.continuous
    return jnp.stack([continuous, settings["target_entropy_share"] * most])


class SACBatch(NamedTuple):
    batch: TDBatch
    noise: Array  # [2, B, continuous], standard normal: for the next action and the current one
    demos: StepBatch | None


def gradient_step(
    state: TrainState[SACNetworks], inputs: SACBatch, context: Context
) -> tuple[TrainState[SACNetworks], Outputs]:
    (batch, noise, demos), (features, settings), fixed = inputs, context, state.weights
    steps, spec, temperature = batch.steps, fixed.actor.spec, jnp.exp(fixed.log_temperature)

    # Each of the three losses depends on only its own part of `networks`, and reads the others from
    # `fixed`, so one backward pass serves all.
    def loss(networks: SACNetworks) -> Outputs:
        now, later = encode_steps(networks, batch, features)
        next_action = fixed.actor.sample(later.for_actor, batch.next_mask, noise[0])
        next_values = state.target(later.for_critic, next_action.continuous, next_action.probs)
        next_bonus = jnp.sum(next_action.entropy * temperature, axis=-1)
        next_atoms = fixed.critics.target_atoms(next_values)
        targets = soft_targets(batch.reward, batch.discount, next_atoms, next_bonus)
        taken = steps.continuous, one_hot(steps.discrete, spec.branches)
        values = networks.critics(now.for_critic, *taken)
        value_loss = networks.critics.loss(values, targets)

        action = networks.actor.sample(now.for_actor, steps.mask, noise[1])
        bonus = jnp.sum(action.entropy * temperature, axis=-1)
        x = jax.lax.stop_gradient(now.for_critic)
        policy_loss = actor_loss(fixed.critics.value(x, action.continuous, action.probs), bonus)

        entropy = jax.lax.stop_gradient(jnp.mean(action.entropy, axis=0))
        target_entropy = target_entropies(spec, steps.mask, settings)
        total = value_loss + policy_loss
        total += temperature_loss(networks.log_temperature, entropy, target_entropy)
        cloned = cloning.extra_loss(networks.trunk, networks.actor, context, demos)
        total += settings.get("cloning", 0) * cloned.get("cloning_loss", 0)
        return {
            "loss": total,
            **cloned,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "value_mean": jnp.mean(values[:, :, 0]),
            "entropy": jnp.sum(entropy),
            **({"temperature": temperature[0]} if spec.continuous else {}),
            **({"discrete_temperature": temperature[1]} if spec.branches else {}),
        }

    state, outputs = state.minimize(loss, settings)
    target = optax.incremental_update(state.weights.critics, state.target, settings["tau"])
    return state._replace(target=target), outputs


# Update


class SACAgent(TDAgent[SACNetworks]):
    algorithm: SAC

    def __init__(self, sac: SAC, spec: Spec, seed: int) -> None:
        rng, trunk = seeds.generator(seed, "weights"), sac.new_trunk(spec, seed)
        size, choices = spec.continuous, sum(spec.branches)
        widths = (trunk.width, *sac.hidden, 2 * size + choices)
        actor = SACActor(MLP(rng, widths, sac.activation, output_gain=0.01), spec)
        state_encoder, state_width = sac.new_state_encoder(spec, seed)
        critics = sac.new_critics(rng, spec, trunk.width + state_width)
        log_temperature = np.full(2, np.log(sac.initial_temperature), np.float32)
        networks = SACNetworks(trunk, actor, critics, log_temperature, state_encoder)
        super().__init__(sac, spec, seed, networks, target=networks.critics)

    def _replay(self, buffer: Buffer, context: Context, count: int) -> dict[str, Array]:
        rng, rows = self._generator(), self.algorithm.batch_size
        _, batches = self._sample(buffer, rng, count)
        noise = rng.standard_normal((count, 2, rows, self.spec.continuous), np.float32)
        inputs = SACBatch(batches, noise, self._sample_demos(count))
        outputs = self._train(gradient_step, inputs, context)
        sample = functools.partial(buffer.random_steps, frames=self._frames)
        return outputs | self._train_reward_models(sample, context, count)

    def _head(self) -> SACHead:
        return SACHead(self.state.weights.actor, np.array(self._is_untrained))

    def _values(self, x: jax.Array, mask: Array) -> jax.Array:
        """The soft value, which counts the entropy of later steps as reward."""
        networks = self.state.weights
        action = networks.actor.sample(x[:, : networks.trunk.width], mask, noise=0.0)
        return networks.critics.value(x, action.continuous, action.probs)

    def _action_values(self, x: jax.Array, continuous: Array, discrete: Array) -> jax.Array:
        return self.state.weights.critics.value(
            x, continuous, one_hot(discrete, self.spec.branches)
        )
