"""Implicit Q-learning (arXiv:2110.06169), for offline data of mixed quality.

It never asks a critic about an action that is not in the data. A value network learns an upper
expectile of the recorded actions' Q-values, and the actor clones those actions, weighted by their
advantage over that value.
"""

from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from pydantic import Field

from paceline.algos.actor_critic import Actor
from paceline.algos.shared import cloning
from paceline.algos.shared.critics import TwinCriticAlgorithm, TwinCritics, encode_steps, td_targets
from paceline.algos.shared.td import TDAgent, TDBatch
from paceline.core import seeds
from paceline.core.rows import Array
from paceline.core.specs import Spec
from paceline.nets.distributions import one_hot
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
from paceline.settings.values import Count, Real, Widths

_WEIGHT_RANGE = 1e-20, 100.0  # Never zero, since a weighted mean divides by their sum.


class IQL(TwinCriticAlgorithm):
    """Each step of its run is one gradient step."""

    default_steps = 50_000
    is_offline = True
    losses = "loss", "policy_loss", "q_loss", "value_loss", "value_mean"

    hidden: Widths = (128, 128)
    activation: Activation = "relu"
    lr: LiveNonNegative = Schedule(start=1e-3, end=1e-5)
    batch_size: Count = 256
    updates_per_step: LivePositive = 1.0
    tau: LiveShare = 0.01
    expectile: Annotated[float | Schedule, Changeable(Annotated[Real, Field(ge=0.5, lt=1)])] = 0.7
    """At 0.5 the values are those of the recorded policy. Nearer 1, those of its best actions."""
    advantage_scale: LiveNonNegative = 3.0
    """The inverse temperature: an action is cloned with the weight exp(this * its advantage). At
    0 it is plain cloning."""

    def create(self, spec: Spec, seed: int) -> "IQLAgent":
        self._refuse_changes("in IQL, whose targets come from its value network", "quantiles")
        return IQLAgent(self, spec, seed)


class IQLNetworks(NamedTuple):
    trunk: Trunk
    actor: Actor
    critics: TwinCritics
    value: MLP
    state_encoder: StandardEncoder | None


def expectile_loss(errors: jax.Array, expectile: Any) -> jax.Array:
    """`errors` are targets less predictions. Positive ones have the weight `expectile`."""
    return jnp.mean(jnp.where(errors > 0, expectile, 1 - expectile) * jnp.square(errors))


def advantage_weights(advantages: jax.Array, scale: Any) -> jax.Array:
    return jnp.exp(jnp.clip(scale * advantages, *np.log(_WEIGHT_RANGE)))


def gradient_step(
    state: TrainState[IQLNetworks], batch: TDBatch, context: Context
) -> tuple[TrainState[IQLNetworks], Outputs]:
    (features, settings), steps = context, batch.steps
    taken = steps.continuous, one_hot(steps.discrete, state.weights.actor.spec.branches)

    def loss(networks: IQLNetworks) -> Outputs:
        now, later = encode_steps(networks, batch, features)
        next_value = state.weights.value(later.for_critic)[..., None]
        targets = td_targets(batch.reward, batch.discount, next_value)
        q_loss = networks.critics.loss(networks.critics(now.for_critic, *taken), targets)

        value = networks.value(now.for_critic)
        advantages = jax.lax.stop_gradient(state.target.value(now.for_critic, *taken)) - value
        value_loss = expectile_loss(advantages, settings["expectile"])

        total = jax.lax.stop_gradient(jnp.sum(advantages, axis=-1))
        weights = advantage_weights(total, settings["advantage_scale"])
        errors, log_prob = networks.actor.demo_errors(now.for_actor, steps)
        policy_loss = cloning.loss(errors, log_prob, weights)
        std_loss = cloning.std_loss(networks.actor.log_std, errors, weights)
        return {
            "loss": q_loss + value_loss + policy_loss + std_loss,
            "policy_loss": policy_loss,
            "q_loss": q_loss,
            "value_loss": value_loss,
            "value_mean": jnp.mean(value),
        }

    state, outputs = state.minimize(loss, settings)
    target = optax.incremental_update(state.weights.critics, state.target, settings["tau"])
    return state._replace(target=target), outputs


class IQLAgent(TDAgent[IQLNetworks]):
    algorithm: IQL

    def __init__(self, iql: IQL, spec: Spec, seed: int) -> None:
        rng, trunk = seeds.generator(seed, "weights"), iql.new_trunk(spec, seed)
        widths = (trunk.width, *iql.hidden, spec.continuous + sum(spec.branches))
        body = MLP(rng, widths, iql.activation, output_gain=0.01)
        actor = Actor(body, np.full(spec.continuous, -1, np.float32), spec)
        state_encoder, state_width = iql.new_state_encoder(spec, seed)
        critics = iql.new_critics(rng, spec, inputs := trunk.width + state_width)
        value = MLP(rng, (inputs, *iql.hidden, iql.streams(spec)), iql.activation, output_gain=0.1)
        networks = IQLNetworks(trunk, actor, critics, value, state_encoder)
        super().__init__(iql, spec, seed, networks, target=critics)

    def _replay(self, buffer: Buffer, context: Context, count: int) -> dict[str, Array]:
        _, batches = self._sample(buffer, self._generator(), count)
        return self._train(gradient_step, batches, context)

    def _head(self) -> Actor:
        return self.state.weights.actor

    def _values(self, x: jax.Array, mask: Array) -> jax.Array:
        return self.state.weights.value(x)

    def _action_values(self, x: jax.Array, continuous: Array, discrete: Array) -> jax.Array:
        return self.state.weights.critics.value(
            x, continuous, one_hot(discrete, self.spec.branches)
        )
