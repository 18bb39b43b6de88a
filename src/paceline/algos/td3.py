"""Twin delayed DDPG (arXiv:1802.09477): a deterministic actor, for continuous actions."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from paceline.algos.shared.critics import TwinCriticAlgorithm, TwinCritics, encode_steps, td_targets
from paceline.algos.shared.td import TDAgent, TDBatch
from paceline.core import seeds
from paceline.core.codecs import ActionCodec
from paceline.core.policy import Decision
from paceline.core.rows import Array
from paceline.core.specs import Spec
from paceline.errors import InputError
from paceline.nets.distributions import to_normal
from paceline.nets.encoders.observations import StandardEncoder
from paceline.nets.gradient_steps import Context, Outputs, TrainState
from paceline.nets.layers import MLP, Activation
from paceline.nets.optimizers import DEFAULT, Optimizer, adam
from paceline.nets.trunk import Trunk
from paceline.replay.buffer import Buffer
from paceline.settings.schedule import LiveNonNegative, LivePositive, LiveShare, Schedule
from paceline.settings.values import Count, Widths


class TD3(TwinCriticAlgorithm):
    losses = "loss", "value_loss", "value_mean"

    hidden: Widths = (128, 128)
    activation: Activation = "relu"
    lr: LiveNonNegative = Schedule(start=1e-3, end=1e-4)
    batch_size: Count = 128
    updates_per_step: LivePositive = 1.0
    tau: LiveShare = 0.01
    action_noise: LiveNonNegative = 0.2
    """The standard deviation of exploration noise, where an action's bounds are -1 and 1."""
    target_noise: LiveNonNegative = 0.2
    """The standard deviation of the noise that smooths the target's action."""
    target_noise_clip: LiveNonNegative = 0.5
    """That noise is clipped at this size."""
    policy_delay: Count = 2
    """The actor and the target networks move once in this many gradient steps."""

    def optimizers(self) -> dict[str, Optimizer]:
        return {"actor": adam, DEFAULT: adam}

    def create(self, spec: Spec, seed: int) -> "TD3Agent":
        if spec.branches:
            raise InputError(f"TD3 needs continuous actions, not {spec.actions}. Use sac or ppo.")
        ActionCodec.of(spec).require_bounds("TD3")
        return TD3Agent(self, spec, seed)


# Networks


class DeterministicActor(eqx.Module):
    body: MLP

    def __call__(self, x: jax.Array) -> jax.Array:
        """[N, width] -> [N, continuous]"""
        return jnp.tanh(self.body(x))


class TD3Networks(NamedTuple):
    trunk: Trunk
    actor: DeterministicActor
    critics: TwinCritics
    state_encoder: StandardEncoder | None


class TargetNetworks(NamedTuple):
    actor: DeterministicActor
    critics: TwinCritics


class GaussianExploration(NamedTuple):
    """The policy's `Head`. During warm-up, `at_random` replaces the actor with uniform actions."""

    actor: DeterministicActor
    std: Any
    at_random: Any

    def choose(self, x: jax.Array, mask: Any, noise: Any) -> Decision:
        action = self.actor(x)
        if noise is None:
            return Decision(action)
        noisy = jnp.clip(action + self.std * to_normal(noise[:, :-1]), -1, 1)
        return Decision(jnp.where(self.at_random, 2 * noise[:, :-1] - 1, noisy))

    def score(self, x: jax.Array, mask: Any, continuous: Any, discrete: Any) -> tuple[Any, Any]:
        return jnp.zeros((len(x), 0)), jnp.zeros(len(x))

    def distribution(self, x: jax.Array, mask: Any) -> tuple[Any, ...]:
        mean = self.actor(x)
        return mean, jnp.full(mean.shape, jnp.log(self.std))


# Loss


def smoothed(action: jax.Array, normal: Any, std: Any, clip: Any) -> jax.Array:
    """Target policy smoothing: `action` with clipped noise, kept within its bounds."""
    return jnp.clip(action + jnp.clip(std * normal, -clip, clip), -1, 1)


class TD3Batch(NamedTuple):
    batch: TDBatch
    noise: Array  # [B, continuous], standard normal
    moves_actor: Array  # [], whether this gradient step also updates the actor and the targets


def gradient_step(
    state: TrainState[TD3Networks], inputs: TD3Batch, context: Context
) -> tuple[TrainState[TD3Networks], Outputs]:
    (batch, noise, moves_actor), (features, settings) = inputs, context
    fixed, target, no_choices = state.weights, state.target, jnp.zeros((len(noise), 0))

    def critic_loss(networks: TD3Networks) -> Outputs:
        now, later = encode_steps(networks, batch, features)
        smoothing = settings["target_noise"], settings["target_noise_clip"]
        next_action = smoothed(target.actor(later.for_actor), noise, *smoothing)
        next_atoms = target.critics(later.for_critic, next_action, no_choices)
        targets = td_targets(batch.reward, batch.discount, target.critics.target_atoms(next_atoms))
        atoms = networks.critics(now.for_critic, batch.steps.continuous, no_choices)
        loss = networks.critics.loss(atoms, targets)
        return {"loss": loss, "value_loss": loss, "value_mean": jnp.mean(atoms)}

    def both_losses(networks: TD3Networks) -> Outputs:
        outputs, (now, _) = critic_loss(networks), encode_steps(networks, batch, features)
        x = jax.lax.stop_gradient(now.for_critic)
        # The actor follows the first critic alone.
        inputs = jnp.concatenate([x, networks.actor(now.for_actor)], axis=-1)
        return outputs | {"loss": outputs["loss"] - jnp.mean(fixed.critics.twins[0](inputs))}

    def train_critics() -> tuple[TrainState[TD3Networks], Outputs]:
        after, outputs = state.minimize(critic_loss, settings)
        return after.with_part_of(state, "actor"), outputs

    def train_all() -> tuple[TrainState[TD3Networks], Outputs]:
        after, outputs = state.minimize(both_losses, settings)
        online = TargetNetworks(after.weights.actor, after.weights.critics)
        moved = optax.incremental_update(online, target, settings["tau"])
        return after._replace(target=moved), outputs

    after, outputs = jax.lax.cond(moves_actor, train_all, train_critics)
    return after, outputs


# Update


class TD3Agent(TDAgent[TD3Networks]):
    algorithm: TD3

    def __init__(self, td3: TD3, spec: Spec, seed: int) -> None:
        rng, trunk = seeds.generator(seed, "weights"), td3.new_trunk(spec, seed)
        widths = (trunk.width, *td3.hidden, spec.continuous)
        actor = DeterministicActor(MLP(rng, widths, td3.activation, output_gain=0.01))
        state_encoder, state_width = td3.new_state_encoder(spec, seed)
        critics = td3.new_critics(rng, spec, trunk.width + state_width)
        networks = TD3Networks(trunk, actor, critics, state_encoder)
        super().__init__(td3, spec, seed, networks, TargetNetworks(actor, critics))

    def _replay(self, buffer: Buffer, context: Context, count: int) -> dict[str, Array]:
        rng, td3 = self._generator(), self.algorithm
        _, batches = self._sample(buffer, rng, count)
        noise = rng.standard_normal((count, td3.batch_size, self.spec.continuous), np.float32)
        moves_actor = (self.updates + 1 + np.arange(count)) % td3.policy_delay == 0
        return self._train(gradient_step, TD3Batch(batches, noise, moves_actor), context)

    def _head(self) -> GaussianExploration:
        std = 0 if self.algorithm.exploration else self.live_settings()["action_noise"]
        numbers = np.array(std, np.float32), np.array(self._is_untrained)
        return GaussianExploration(self.state.weights.actor, *numbers)

    def _values(self, x: jax.Array, mask: Array) -> jax.Array:
        networks = self.state.weights
        action = networks.actor(x[:, : networks.trunk.width])
        return networks.critics.value(x, action, jnp.zeros((len(x), 0)))

    def _action_values(self, x: jax.Array, continuous: Array, discrete: Array) -> jax.Array:
        return self.state.weights.critics.value(x, continuous, jnp.zeros((len(x), 0)))
