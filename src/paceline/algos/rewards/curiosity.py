"""Curiosity (ICM, arXiv:1705.05363): the reward is a forward model's prediction error.

It predicts features that an inverse model learns, by predicting the action between two
observations. So the features omit what the agent cannot affect, such as noise.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from paceline.algos.rewards.base import RewardBatch, RewardInputs, RewardModel, RewardSettings
from paceline.core.specs import Spec
from paceline.nets.distributions import Branches, action_vector
from paceline.nets.encoders.observations import output_width
from paceline.nets.gradient_steps import Context, Outputs
from paceline.nets.layers import MLP

_MODEL_WIDTH = 128
_FORWARD_SHARE = 0.2


class Curiosity(RewardModel):
    encoder: Any
    embed: MLP
    forward: MLP
    inverse: MLP
    branches: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self, rng: np.random.Generator, settings: RewardSettings, spec: Spec, encoder: Any
    ) -> None:
        widths = output_width(encoder, spec.inputs), *settings.curiosity_hidden
        actions = spec.continuous + sum(spec.branches)
        self.encoder, self.branches = encoder, spec.branches
        self.embed = MLP(rng, widths, "silu")
        self.forward = MLP(rng, (widths[-1] + actions, _MODEL_WIDTH, widths[-1]), "silu")
        self.inverse = MLP(rng, (2 * widths[-1], _MODEL_WIDTH, actions), "silu")

    def reward(self, steps: RewardInputs, context: Context) -> jax.Array:
        return self._forward_error(*self._features(steps, context), steps)

    def loss(self, batch: RewardBatch, context: Context) -> Outputs:
        steps = batch.own
        before, after = self._features(steps, context)
        predicted = self.inverse(jnp.concatenate([before, after], axis=-1))
        continuous, logits = jnp.split(predicted, [steps.continuous.shape[1]], axis=-1)
        choices = Branches.of(logits, jnp.ones(logits.shape, bool), self.branches)
        errors = jnp.sum(jnp.square(continuous - steps.continuous), axis=-1)
        inverse = jnp.mean(errors - choices.log_prob(steps.discrete))
        # Without the stop, the features would collapse to a constant, which is easiest to predict.
        forward = jnp.mean(self._forward_error(*jax.lax.stop_gradient((before, after)), steps))
        total = _FORWARD_SHARE * forward + (1 - _FORWARD_SHARE) * inverse
        return {"loss": total, "forward_loss": forward, "inverse_loss": inverse}

    def _features(self, steps: RewardInputs, context: Context) -> tuple[jax.Array, jax.Array]:
        before, after = (self.encoder(context.features(x)) for x in (steps.obs, steps.next_obs))
        # Bounded, or the reward would mostly follow the features' magnitude.
        return jnp.tanh(self.embed(before)), jnp.tanh(self.embed(after))

    def _forward_error(self, before: jax.Array, after: jax.Array, steps: RewardInputs) -> jax.Array:
        action = action_vector(steps.continuous, steps.discrete, self.branches)
        predicted = self.forward(jnp.concatenate([before, action], axis=-1))
        return jnp.sum(jnp.square(predicted - after), axis=-1) / 2
