"""GAIL (arXiv:1606.03476): a reward for steps that a discriminator takes for demonstrated ones.

If that reward stopped at a termination, its mere sign would teach an agent to finish or not to.
So a termination leads to a state that lasts for ever, and a second discriminator prices it
(arXiv:1809.02925): an ending is worth as much as it resembles the demonstrations' endings.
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
from paceline.nets.distributions import action_vector, noise_from, to_normal
from paceline.nets.encoders import output_width
from paceline.nets.gradient_steps import Outputs
from paceline.nets.layers import MLP, Dense

_PENALTY = 0.1
_CODE_WIDTH, _CODE_NATS = 64, 0.5
_ENDING_WIDTH = 64
_LONGEST_HORIZON = 1000


def discriminator_loss(own: jax.Array, shown: jax.Array, weights: tuple[Any, Any] = (1, 1)) -> Any:
    """The cross-entropy of logits, [B], that should be low for `own` steps and high for `shown`."""
    return jnp.mean(weights[0] * jax.nn.softplus(own) + weights[1] * jax.nn.softplus(-shown))


def imitation_reward(step: jax.Array, ending: jax.Array, terminated: Any, gamma: Any) -> jax.Array:
    """-log(1 - D) from the logits, with all of the later rewards that a termination leads to.

    It is measured from its value at even odds. That keeps values small, and favours no policy.
    """
    horizon = gamma / jnp.maximum(1 - gamma, 1 / _LONGEST_HORIZON)
    step, ending = (jax.nn.softplus(x) - np.log(2) for x in (step, ending))
    return jnp.asarray(step + terminated * horizon * ending)


class Bottleneck(eqx.Module):
    """A noisy code that may carry only so much information (arXiv:1810.00821)."""

    log_std: Any  # [code]
    log_price: Any  # [], of a nat
    read: Dense

    def __init__(self, rng: np.random.Generator) -> None:
        self.log_std, self.log_price = np.zeros(_CODE_WIDTH, np.float32), np.zeros((), np.float32)
        self.read = Dense(rng, _CODE_WIDTH, 1, gain=1.0)

    def information(self, code: jax.Array) -> jax.Array:
        """The mean divergence from a standard normal."""
        terms = jnp.square(code) + jnp.exp(2 * self.log_std) - 1 - 2 * self.log_std
        return jnp.mean(jnp.sum(terms, axis=-1)) / 2

    def loss(self, information: jax.Array) -> jax.Array:
        """The price rises for as long as the code carries too much."""
        price, excess = jax.lax.stop_gradient((jnp.exp(self.log_price), information - _CODE_NATS))
        return jnp.asarray(price * information - self.log_price * excess)


class GAIL(eqx.Module):
    encoder: Any
    body: MLP
    bottleneck: Bottleneck | None
    ending: MLP
    branches: tuple[int, ...] | None = eqx.field(static=True)
    """None if actions are not judged."""
    encoder_count: ClassVar[int] = 1
    imitates: ClassVar[bool] = True
    is_episodic: ClassVar[bool] = True

    def __init__(
        self, rng: np.random.Generator, settings: GuidedAlgorithm, spec: Spec, encoder: Any
    ) -> None:
        width = output_width(encoder, spec)
        inputs = width + (spec.continuous + sum(spec.branches) if settings.gail_actions else width)
        outputs = _CODE_WIDTH if settings.gail_bottleneck else 1
        self.encoder, self.branches = encoder, spec.branches if settings.gail_actions else None
        self.body = MLP(rng, (inputs, *settings.gail_hidden, outputs), "silu", output_gain=0.1)
        self.bottleneck = Bottleneck(rng) if settings.gail_bottleneck else None
        self.ending = MLP(rng, (width, _ENDING_WIDTH, 1), "silu", output_gain=0.1)

    def reward(self, steps: Steps, context: Context) -> jax.Array:
        x, ending = self._read(steps, context)
        gamma = context.settings["gail_gamma"]
        return imitation_reward(self._logits(self.body(x)), ending, steps.terminated, gamma)

    def loss(self, lesson: Lesson, context: Context) -> Outputs:
        (own_x, own_ending), (shown_x, shown_ending) = (self._read(x, context) for x in lesson[:2])
        code, outputs = self.body(jnp.concatenate([own_x, shown_x])), {}
        ends = lesson.own.terminated, lesson.shown.terminated
        total = discriminator_loss(own_ending, shown_ending, ends)
        if (bottleneck := self.bottleneck) is not None:
            outputs["information"] = bottleneck.information(code)
            total += bottleneck.loss(outputs["information"])
            code += jnp.exp(bottleneck.log_std) * to_normal(noise_from(lesson.key, 0, *code.shape))
        own, shown = jnp.split(self._logits(code), 2)
        rows = -(-len(own) // 4)  # A sample of the slopes does as well, and they cost the most.
        share = noise_from(lesson.key, 1, rows, 1)
        outputs["penalty"] = self._steepness(share * own_x[:rows] + (1 - share) * shown_x[:rows])
        return outputs | {
            "loss": total + discriminator_loss(own, shown) + _PENALTY * outputs["penalty"],
            "policy_estimate": jnp.mean(jax.nn.sigmoid(own)),
            "expert_estimate": jnp.mean(jax.nn.sigmoid(shown)),
        }

    def _read(self, steps: Steps, context: Context) -> tuple[jax.Array, jax.Array]:
        """What is judged of each step, [B, inputs], and the logit of its ending, [B]."""
        x, next_x = (self.encoder(context.features(obs)) for obs in (steps.obs, steps.next_obs))
        if self.branches is None:
            deed = next_x - x
        else:
            deed = action_vector(steps.continuous, steps.discrete, self.branches)
        return jnp.concatenate([x, deed], axis=-1), self.ending(next_x)[:, 0]

    def _logits(self, code: jax.Array) -> jax.Array:
        return (code if self.bottleneck is None else self.bottleneck.read(code))[:, 0]

    def _steepness(self, x: jax.Array) -> jax.Array:
        """Penalised, so that the reward has a slope to climb and few examples are not memorised."""
        slopes = jax.grad(lambda x: jnp.sum(self._logits(self.body(x))))(x)
        return jnp.mean(jnp.sum(jnp.square(slopes), axis=-1))
