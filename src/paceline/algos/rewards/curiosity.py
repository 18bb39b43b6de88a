"""Curiosity (arXiv:1705.05363): a reward for steps whose outcome a model failed to predict.

It predicts features that are learned by guessing the action between two observations. So whatever
the agent cannot affect, such as noise, is left out of them and earns nothing.
"""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from paceline.algos.rewards.base import Lesson, Steps
from paceline.algos.shared.network_agent import Context
from paceline.algos.shared.settings import GuidedAlgorithm
from paceline.core.specs import Spec
from paceline.nets.distributions import Branches, action_vector
from paceline.nets.encoders import output_width
from paceline.nets.gradient_steps import Outputs
from paceline.nets.layers import MLP

_MODEL_WIDTH = 128
_FORWARD_SHARE = 0.2


class Curiosity(eqx.Module):
    encoder: Any
    embed: MLP
    forward: MLP
    inverse: MLP
    branches: tuple[int, ...] = eqx.field(static=True)
    encoder_count: ClassVar[int] = 1
    imitates: ClassVar[bool] = False
    is_episodic: ClassVar[bool] = False

    def __init__(
        self, rng: np.random.Generator, settings: GuidedAlgorithm, spec: Spec, encoder: Any
    ) -> None:
        widths = output_width(encoder, spec), *settings.curiosity_hidden
        actions = spec.continuous + sum(spec.branches)
        self.encoder, self.branches = encoder, spec.branches
        self.embed = MLP(rng, widths, "silu")
        self.forward = MLP(rng, (widths[-1] + actions, _MODEL_WIDTH, widths[-1]), "silu")
        self.inverse = MLP(rng, (2 * widths[-1], _MODEL_WIDTH, actions), "silu")

    def reward(self, steps: Steps, context: Context) -> jax.Array:
        return self._surprise(*self._features(steps, context), steps)

    def loss(self, lesson: Lesson, context: Context) -> Outputs:
        steps = lesson.own
        before, after = self._features(steps, context)
        guess = self.inverse(jnp.concatenate([before, after], axis=-1))
        continuous, logits = jnp.split(guess, [steps.continuous.shape[1]], axis=-1)
        choices = Branches.of(logits, jnp.ones(logits.shape, bool), self.branches)
        gaps = jnp.sum(jnp.square(continuous - steps.continuous), axis=-1)
        inverse = jnp.mean(gaps - choices.log_prob(steps.discrete))
        # Else the features would shrink to nothing, which is easiest to predict.
        forward = jnp.mean(self._surprise(*jax.lax.stop_gradient((before, after)), steps))
        total = _FORWARD_SHARE * forward + (1 - _FORWARD_SHARE) * inverse
        return {"loss": total, "forward_loss": forward, "inverse_loss": inverse}

    def _features(self, steps: Steps, context: Context) -> tuple[jax.Array, jax.Array]:
        before, after = (self.encoder(context.features(x)) for x in (steps.obs, steps.next_obs))
        # Bounded, or the reward would mostly follow how far the features have grown.
        return jnp.tanh(self.embed(before)), jnp.tanh(self.embed(after))

    def _surprise(self, before: jax.Array, after: jax.Array, steps: Steps) -> jax.Array:
        action = action_vector(steps.continuous, steps.discrete, self.branches)
        predicted = self.forward(jnp.concatenate([before, action], axis=-1))
        return jnp.sum(jnp.square(predicted - after), axis=-1) / 2
