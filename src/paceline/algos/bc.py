"""Behavioural cloning: supervised learning of a recording's actions. Rewards play no part."""

from typing import NamedTuple

import numpy as np

from paceline.agents.agent import Cadence
from paceline.algos.actor_critic import Actor
from paceline.algos.shared import cloning
from paceline.algos.shared.network_agent import StepBatch
from paceline.algos.shared.replay_agent import ReplayAgent
from paceline.algos.shared.settings import NetworkAlgorithm
from paceline.core import seeds
from paceline.core.rows import Array
from paceline.core.specs import Spec
from paceline.nets.gradient_steps import Context, Outputs, TrainState
from paceline.nets.layers import MLP, Activation
from paceline.nets.trunk import Trunk
from paceline.replay.buffer import Buffer
from paceline.settings.schedule import LiveNonNegative, Schedule
from paceline.settings.values import Count, Widths

_UPDATES_AT_ONCE = 100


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


class BCNetworks(NamedTuple):
    trunk: Trunk
    actor: Actor


def gradient_step(
    state: TrainState[BCNetworks], demos: StepBatch, context: Context
) -> tuple[TrainState[BCNetworks], Outputs]:
    def loss(networks: BCNetworks) -> Outputs:
        x, _ = demos.encode(networks.trunk, context.features)
        errors, log_prob = networks.actor.demo_errors(x, demos)
        std_loss = cloning.std_loss(networks.actor.log_std, errors)
        cloning_loss = cloning.loss(errors, log_prob)
        return {"loss": cloning_loss + std_loss, "cloning_loss": cloning_loss}

    state, outputs = state.minimize(loss, context.settings)
    return state, {"loss": outputs["cloning_loss"]}


class BCAgent(ReplayAgent[BCNetworks]):
    algorithm: BC

    def __init__(self, bc: BC, spec: Spec, seed: int) -> None:
        trunk = bc.new_trunk(spec, seed)
        widths = (trunk.width, *bc.hidden, spec.continuous + sum(spec.branches))
        body = MLP(seeds.generator(seed, "weights"), widths, bc.activation, output_gain=0.01)
        log_std = np.full(spec.continuous, -1, np.float32)
        super().__init__(bc, spec, seed, BCNetworks(trunk, Actor(body, log_std, spec)))

    def _replay(self, buffer: Buffer, context: Context, count: int) -> dict[str, Array]:
        bc = self.algorithm
        demos = cloning.sample_demos(buffer, self._generator(), count, bc.batch_size, bc)
        return self._train(gradient_step, demos, context)

    def _head(self) -> Actor:
        return self.state.weights.actor
