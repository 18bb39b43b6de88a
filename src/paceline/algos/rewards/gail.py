"""GAIL (arXiv:1606.03476): a reward for steps that a discriminator classifies as demonstrated.

If that reward stopped at a termination, its sign alone would favour short or long episodes. So a
termination leads to an absorbing state (arXiv:1809.02925), whose reward comes from a second
discriminator that compares terminal observations with the demonstrations'.
"""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from paceline.algos.rewards.base import RewardBatch, RewardInputs, RewardModel, RewardSettings
from paceline.core.specs import Spec
from paceline.nets.distributions import action_vector, noise_from, to_normal
from paceline.nets.encoders.observations import output_width
from paceline.nets.gradient_steps import Context, Outputs
from paceline.nets.layers import MLP, Dense

_PENALTY = 0.1
_CODE_WIDTH, _CODE_NATS = 64, 0.5
_ENDING_WIDTH = 64
_LONGEST_HORIZON = 1000


def discriminator_loss(own: jax.Array, demos: jax.Array, weights: tuple[Any, Any] = (1, 1)) -> Any:
    """Binary cross-entropy of logits, [B], with label 0 for `own` steps and 1 for `demos`."""
    return jnp.mean(weights[0] * jax.nn.softplus(own) + weights[1] * jax.nn.softplus(-demos))


def imitation_reward(step: jax.Array, ending: jax.Array, terminated: Any, gamma: Any) -> jax.Array:
    """-log(1 - D) from the logits, plus the absorbing state's return after a termination.

    It is shifted to be zero at D = 0.5. That keeps values small, and favours no policy.
    """
    horizon = gamma / jnp.maximum(1 - gamma, 1 / _LONGEST_HORIZON)
    step, ending = (jax.nn.softplus(x) - np.log(2) for x in (step, ending))
    return jnp.asarray(step + terminated * horizon * ending)


class Bottleneck(eqx.Module):
    """The variational discriminator bottleneck (arXiv:1810.00821): a code with limited KL."""

    log_std: Any  # [code]
    log_price: Any  # [], the log of the KL constraint's Lagrange multiplier
    read: Dense

    def __init__(self, rng: np.random.Generator) -> None:
        self.log_std, self.log_price = np.zeros(_CODE_WIDTH, np.float32), np.zeros((), np.float32)
        self.read = Dense(rng, _CODE_WIDTH, 1, gain=1.0)

    def information(self, code: jax.Array) -> jax.Array:
        """The mean KL divergence from a standard normal."""
        terms = jnp.square(code) + jnp.exp(2 * self.log_std) - 1 - 2 * self.log_std
        return jnp.mean(jnp.sum(terms, axis=-1)) / 2

    def loss(self, information: jax.Array) -> jax.Array:
        """The multiplier rises while the KL is above its target."""
        beta, excess = jax.lax.stop_gradient((jnp.exp(self.log_price), information - _CODE_NATS))
        return jnp.asarray(beta * information - self.log_price * excess)


class GAIL(RewardModel):
    encoder: Any
    body: MLP
    bottleneck: Bottleneck | None
    ending: MLP  # The discriminator of terminal observations.
    branches: tuple[int, ...] | None = eqx.field(static=True)
    """None if the discriminator does not see actions."""
    needs_demos: ClassVar[bool] = True
    is_episodic: ClassVar[bool] = True

    def __init__(
        self, rng: np.random.Generator, settings: RewardSettings, spec: Spec, encoder: Any
    ) -> None:
        width = output_width(encoder, spec.inputs)
        inputs = width + (spec.continuous + sum(spec.branches) if settings.gail_actions else width)
        outputs = _CODE_WIDTH if settings.gail_bottleneck else 1
        self.encoder, self.branches = encoder, spec.branches if settings.gail_actions else None
        self.body = MLP(rng, (inputs, *settings.gail_hidden, outputs), "silu", output_gain=0.1)
        self.bottleneck = Bottleneck(rng) if settings.gail_bottleneck else None
        self.ending = MLP(rng, (width, _ENDING_WIDTH, 1), "silu", output_gain=0.1)

    def reward(self, steps: RewardInputs, context: Context) -> jax.Array:
        x, ending = self._inputs(steps, context)
        gamma = context.settings["gail_gamma"]
        return imitation_reward(self._logits(self.body(x)), ending, steps.terminated, gamma)

    def loss(self, batch: RewardBatch, context: Context) -> Outputs:
        own_x, own_ending = self._inputs(batch.own, context)
        demo_x, demo_ending = self._inputs(batch.demos, context)
        code, outputs = self.body(jnp.concatenate([own_x, demo_x])), {}
        ends = batch.own.terminated, batch.demos.terminated
        total = discriminator_loss(own_ending, demo_ending, ends)
        if (bottleneck := self.bottleneck) is not None:
            outputs["information"] = bottleneck.information(code)
            total += bottleneck.loss(outputs["information"])
            code += jnp.exp(bottleneck.log_std) * to_normal(noise_from(batch.key, 0, *code.shape))
        own, demos = jnp.split(self._logits(code), 2)
        rows = -(-len(own) // 4)  # The penalty costs the most, and a quarter of the rows is enough.
        share = noise_from(batch.key, 1, rows, 1)
        interpolated = share * own_x[:rows] + (1 - share) * demo_x[:rows]
        outputs["penalty"] = self._gradient_penalty(interpolated)
        return outputs | {
            "loss": total + discriminator_loss(own, demos) + _PENALTY * outputs["penalty"],
            "policy_estimate": jnp.mean(jax.nn.sigmoid(own)),
            "expert_estimate": jnp.mean(jax.nn.sigmoid(demos)),
        }

    def _inputs(self, steps: RewardInputs, context: Context) -> tuple[jax.Array, jax.Array]:
        """The discriminator's input, [B, inputs], and the terminal discriminator's logit, [B]."""
        x, next_x = (self.encoder(context.features(obs)) for obs in (steps.obs, steps.next_obs))
        if self.branches is None:
            action = next_x - x
        else:
            action = action_vector(steps.continuous, steps.discrete, self.branches)
        return jnp.concatenate([x, action], axis=-1), self.ending(next_x)[:, 0]

    def _logits(self, code: jax.Array) -> jax.Array:
        return (code if self.bottleneck is None else self.bottleneck.read(code))[:, 0]

    def _gradient_penalty(self, x: jax.Array) -> jax.Array:
        """Keeps the reward smooth, and stops the discriminator from memorising a few demos."""
        gradients = jax.grad(lambda x: jnp.sum(self._logits(self.body(x))))(x)
        return jnp.mean(jnp.sum(jnp.square(gradients), axis=-1))
