"""Soft actor-critic (arXiv:1812.05905), for continuous actions, with a learned temperature."""

from typing import Annotated, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from paceline.algos.base import Context, State
from paceline.algos.replay import Batch, ReplayAgent, ReplayAlgorithm, polyak
from paceline.data import seeds
from paceline.data.agent import Decision, Policy
from paceline.data.buffer import Buffer
from paceline.data.codecs import ActionCodec
from paceline.data.rows import Array
from paceline.data.specs import Spec
from paceline.errors import InputError
from paceline.nets.compiled import CompiledPolicy, Outputs, adam_step
from paceline.nets.distributions import squashed_normal, to_normal, uniform_noise
from paceline.nets.layers import MLP, Activation
from paceline.nets.normalizers import Features, feature_count
from paceline.settings.schedule import LiveNonNegative, LiveShare, Schedule
from paceline.settings.values import Count, Positive, Real, Widths

LOG_STD_RANGE = (-10.0, 2.0)


class SAC(ReplayAlgorithm):
    name = "sac"

    hidden: Widths = (128, 128)
    activation: Activation = "relu"
    lr: LiveNonNegative = Schedule(start=1e-3, end=1e-4)
    batch_size: Count = 128
    updates_per_step: Positive = 1.0
    tau: LiveShare = 0.005
    initial_temperature: Positive = 0.2
    """The first weight of entropy against normalised reward."""
    target_entropy: Annotated[Real, Field(lt=0.69)] = -1.0  # Uniform noise has ln 2.
    """For each element of the action. The temperature is tuned to hold the policy there."""

    def create(self, spec: Spec, seed: int) -> "SACAgent":
        if spec.branches:
            other = "dqn or ppo" if spec.actions.kind == "Discrete" else "ppo"
            raise InputError(
                f"SAC needs a Box action space, and this env has {spec.actions}. Use {other}."
            )
        codec = ActionCodec(spec)
        if not np.isfinite([codec.low, codec.high]).all():
            raise InputError(
                f"SAC squashes actions between their bounds, and {spec.actions} has infinite "
                "ones. Give the action space finite bounds, or use ppo."
            )
        return SACAgent(self, spec, seed)


# Networks


class Actor(eqx.Module):
    body: MLP

    def __call__(self, features: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The Gaussian's mean and log deviation, before the squashing. Both [N, continuous]."""
        mean, log_std = jnp.split(self.body(features), 2, axis=-1)
        return mean, jnp.clip(log_std, *LOG_STD_RANGE)


class Critics(eqx.Module):
    twins: tuple[MLP, MLP]

    def __call__(self, features: jax.Array, action: Any) -> jax.Array:
        """[2, N, streams]"""
        x = jnp.concatenate([features, action], axis=-1)
        return jnp.stack([twin(x) for twin in self.twins])


class Networks(NamedTuple):
    actor: Actor
    critics: Critics
    log_temperature: Any


def decide(
    parts: tuple[Actor, Features, Any],
    obs: Any,
    mask: Any,
    memory: Any,
    keys: Any,
    deterministic: bool,
) -> Decision:
    actor, features, at_random = parts
    mean, log_std = actor(features(obs))
    if deterministic:
        action = jnp.tanh(mean)
    else:
        noise = uniform_noise(keys, mean.shape[1])
        sample, _ = squashed_normal(mean, log_std, to_normal(noise))
        action = jnp.where(at_random, 2 * noise - 1, sample)
    return Decision(action, jnp.zeros((len(mean), 0), jnp.int32), jnp.zeros(len(mean)), memory)


# Loss


def soft_targets(
    reward: Any, discount: Any, next_values: jax.Array, next_log_prob: jax.Array, temperature: Any
) -> jax.Array:
    """[B, streams], from twin `next_values`, [2, B, streams]. The streams share the entropy."""
    bonus = -temperature * next_log_prob[:, None] / next_values.shape[-1]
    return jnp.asarray(reward + discount * (jnp.min(next_values, axis=0) + bonus))


def actor_loss(values: jax.Array, log_prob: jax.Array, temperature: Any) -> jax.Array:
    """`values` is [2, B, streams], of actions that the policy has just drawn."""
    return jnp.mean(temperature * log_prob - jnp.sum(jnp.min(values, axis=0), axis=-1))


def temperature_loss(log_temperature: Any, entropy: jax.Array, target: Any) -> jax.Array:
    """Its gradient raises the temperature while entropy is below `target`."""
    return jnp.asarray(log_temperature * (entropy - target))


class Lesson(NamedTuple):
    """The input to one gradient step."""

    batch: Batch
    noise: Array  # [2, B, continuous], standard normal


def gradient_step(
    state: State[Networks], lesson: Lesson, context: Context
) -> tuple[State[Networks], Outputs]:
    (batch, noise), settings, fixed = lesson, context.settings, state.weights
    x, next_x = context.features(batch.obs), context.features(batch.next_obs)
    temperature = jnp.exp(fixed.log_temperature)
    next_action, next_log_prob = squashed_normal(*fixed.actor(next_x), jnp.asarray(noise[0]))
    next_values = state.target(next_x, next_action)
    targets = soft_targets(batch.reward, batch.discount, next_values, next_log_prob, temperature)

    # Each term reaches only its own part of `networks`, so one backward pass serves all three.
    def loss(networks: Networks) -> tuple[jax.Array, Outputs]:
        values = networks.critics(x, batch.continuous)
        action, log_prob = squashed_normal(*networks.actor(x), jnp.asarray(noise[1]))
        entropy = jax.lax.stop_gradient(-jnp.mean(log_prob))
        target_entropy = settings["target_entropy"] * action.shape[1]
        value_loss = jnp.mean(jnp.square(values - targets))
        policy_loss = actor_loss(fixed.critics(x, action), log_prob, temperature)
        tuning_loss = temperature_loss(networks.log_temperature, entropy, target_entropy)
        total = value_loss + policy_loss + tuning_loss
        return total, {
            "loss": total,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "value_mean": jnp.mean(values),
            "entropy": entropy,
            "temperature": temperature,
        }

    gradients, outputs = jax.grad(loss, has_aux=True)(state.weights)
    weights, optimizer = adam_step(state.weights, state.optimizer, gradients, settings["lr"])
    target = polyak(state.target, weights.critics, settings["tau"])
    return State(weights, optimizer, target), outputs


# Update


class SACAgent(ReplayAgent[Networks]):
    algorithm: SAC

    def __init__(self, sac: SAC, spec: Spec, seed: int) -> None:
        rng, inputs, size = seeds.generator(seed, "weights"), feature_count(spec), spec.continuous
        actor = Actor(MLP(rng, (inputs, *sac.hidden, 2 * size), sac.activation, output_gain=0.01))
        widths = (inputs + size, *sac.hidden, spec.streams)
        first, second = (MLP(rng, widths, sac.activation, output_gain=0.1) for _ in range(2))
        log_temperature = np.array(np.log(sac.initial_temperature), np.float32)
        networks = Networks(actor, Critics((first, second)), log_temperature)
        super().__init__(sac, spec, seed, sac.cadence(), networks, target=networks.critics)

    def _replay(self, buffer: Buffer, context: Context, count: int) -> dict[str, Array]:
        rng, calls, rows = self._generator(), self.updates_per_call, self.algorithm.batch_size
        ids = buffer.sample(rng, calls * rows).reshape(calls, rows)
        noise = rng.standard_normal((calls, 2, rows, self.spec.continuous), np.float32)
        return self._descend(
            gradient_step, Lesson(self._batches(buffer, ids), noise), context, count
        )

    def _make_policy(self) -> Policy:
        parts = self.state.weights.actor, self.normalizer.features, np.array(self._is_untrained)
        return CompiledPolicy(decide, parts, self.spec)

    def _values(self, features: jax.Array, mask: Array) -> jax.Array:
        """The soft value, which counts the entropy of later steps as reward."""
        networks = self.state.weights
        return jnp.min(networks.critics(features, jnp.tanh(networks.actor(features)[0])), axis=0)
