"""Random network distillation (arXiv:1810.12894): a reward for unfamiliar observations.

A predictor network is trained to match a fixed random one. Its error is largest on rare inputs.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from paceline.algos.rewards.base import RewardBatch, RewardInputs, RewardModel, RewardSettings
from paceline.core.specs import Spec
from paceline.nets.encoders.observations import output_width
from paceline.nets.gradient_steps import Context, Outputs
from paceline.nets.layers import MLP

_OUTPUTS = 64


class RND(RewardModel):
    encoders: tuple[Any, Any]
    bodies: tuple[MLP, MLP]
    """Both are pairs: the random target network's, and the predictor's."""
    encoder_count: ClassVar[int] = 2

    def __init__(
        self, rng: np.random.Generator, settings: RewardSettings, spec: Spec, *encoders: Any
    ) -> None:
        target, predictor = encoders
        widths = output_width(target, spec.inputs), *settings.rnd_hidden, _OUTPUTS
        self.encoders = target, predictor
        self.bodies = MLP(rng, widths, "relu"), MLP(rng, widths, "relu")

    def reward(self, steps: RewardInputs, context: Context) -> jax.Array:
        """The distance, not its square, which would soon be tiny beside a run's first rewards."""
        return jnp.sqrt(self._error(steps, context))

    def loss(self, batch: RewardBatch, context: Context) -> Outputs:
        return {"loss": jnp.mean(self._error(batch.own, context))}

    def _error(self, steps: RewardInputs, context: Context) -> jax.Array:
        inputs = context.features(steps.next_obs)
        target, predicted = (f(g(inputs)) for f, g in zip(self.bodies, self.encoders, strict=True))
        return jnp.sum(jnp.square(predicted - jax.lax.stop_gradient(target)), axis=-1)
