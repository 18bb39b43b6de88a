"""Random network distillation (arXiv:1810.12894): a reward for unfamiliar observations.

One network learns to copy another, which stays random. It does worst where it has seen least.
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
from paceline.nets.encoders import output_width
from paceline.nets.gradient_steps import Outputs
from paceline.nets.layers import MLP

_OUTPUTS = 64


class RND(eqx.Module):
    encoders: tuple[Any, Any]
    bodies: tuple[MLP, MLP]
    """The random network's part of each, and the copy's."""
    encoder_count: ClassVar[int] = 2
    imitates: ClassVar[bool] = False
    is_episodic: ClassVar[bool] = False

    def __init__(
        self,
        rng: np.random.Generator,
        settings: GuidedAlgorithm,
        spec: Spec,
        target: Any,
        predictor: Any,
    ) -> None:
        widths = output_width(target, spec), *settings.rnd_hidden, _OUTPUTS
        self.encoders = target, predictor
        self.bodies = MLP(rng, widths, "relu"), MLP(rng, widths, "relu")

    def reward(self, steps: Steps, context: Context) -> jax.Array:
        """The distance. Its square would soon be nothing beside the first rewards of a run."""
        return jnp.sqrt(self._error(steps, context))

    def loss(self, lesson: Lesson, context: Context) -> Outputs:
        return {"loss": jnp.mean(self._error(lesson.own, context))}

    def _error(self, steps: Steps, context: Context) -> jax.Array:
        inputs = context.features(steps.next_obs)
        wanted, copied = (f(g(inputs)) for f, g in zip(self.bodies, self.encoders, strict=True))
        return jnp.sum(jnp.square(copied - jax.lax.stop_gradient(wanted)), axis=-1)
