"""Behavioural cloning: supervised learning of a recording's actions. Rewards play no part."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from paceline.agents.agent import Cadence
from paceline.algos.actor_critic import Actor
from paceline.algos.shared import cloning
from paceline.algos.shared.network_agent import Context, State
from paceline.algos.shared.replay_agent import ReplayAgent
from paceline.algos.shared.settings import NetworkAlgorithm
from paceline.core import seeds
from paceline.core.rows import Array
from paceline.core.specs import Spec
from paceline.nets.gradient_steps import Outputs, adam_step
from paceline.nets.layers import MLP, Activation
from paceline.nets.trunk import Trunk
from paceline.replay.buffer import Buffer
from paceline.settings.schedule import LiveNonNegative, Schedule
from paceline.settings.values import Count, Widths

_UPDATES_AT_ONCE = 100
_LEAST_STD = 0.01


class BC(NetworkAlgorithm):
    """Each step of its run is one gradient step."""

    default_steps = 5000
    is_offline = True
    losses = ("loss",)

    hidden: Widths = (64, 64)
    activation: Activation = "tanh"
    lr: LiveNonNegative = Schedule(start=1e-3, end=1e-4)
    batch_size: Count = 128

    def cadence(self, step: int = 0) -> Cadence:
        return Cadence(_UPDATES_AT_ONCE, updates_per_step=1, replay_size=2**62)

    def create(self, spec: Spec, seed: int) -> "BCAgent":
        return BCAgent(self, spec, seed)


class Networks(NamedTuple):
    trunk: Trunk
    actor: Actor


def gradient_step(
    state: State[Networks], shown: cloning.Shown, context: Context
) -> tuple[State[Networks], Outputs]:
    def loss(networks: Networks) -> tuple[jax.Array, Outputs]:
        gaps, log_prob = cloning.mistakes(*networks, context.features, shown)
        # Sampled actions stray from the mean as far as the recording's do.
        spread = jnp.sqrt(jnp.mean(jnp.square(jax.lax.stop_gradient(gaps)), axis=0))
        misfit = jnp.sum(jnp.square(networks.actor.log_std - jnp.log(spread + _LEAST_STD)))
        own = cloning.loss(gaps, log_prob)
        return own + misfit, {"loss": own}

    gradients, outputs = jax.grad(loss, has_aux=True)(state.weights)
    lr = context.settings["lr"]
    return State(*adam_step(state.weights, state.optimizer, gradients, lr)), outputs


class BCAgent(ReplayAgent[Networks]):
    algorithm: BC

    def __init__(self, bc: BC, spec: Spec, seed: int) -> None:
        trunk = bc.new_trunk(spec, seed)
        widths = (trunk.width, *bc.hidden, spec.continuous + sum(spec.branches))
        body = MLP(seeds.generator(seed, "weights"), widths, bc.activation, output_gain=0.01)
        log_std = np.full(spec.continuous, -1, np.float32)
        super().__init__(bc, spec, seed, Networks(trunk, Actor(body, log_std, spec)))

    def _replay(self, buffer: Buffer, context: Context, count: int) -> dict[str, Array]:
        bc = self.algorithm
        shown = cloning.draw(buffer, self._generator(), count, bc.batch_size, bc)
        return self._descend(gradient_step, shown, context)

    def _head(self) -> Actor:
        return self.state.weights.actor
