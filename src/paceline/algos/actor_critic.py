"""The networks and the loss that the on-policy algorithms share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from paceline.algos.shared import cloning
from paceline.algos.shared.network_agent import Context, State
from paceline.core.codecs import ActionCodec
from paceline.core.policy import Decision
from paceline.core.rows import Array, Observations
from paceline.core.specs import Spec
from paceline.nets import runtime
from paceline.nets.distributions import Branches, ClippedNormal, to_normal
from paceline.nets.gradient_steps import Outputs, adam_step
from paceline.nets.layers import MLP
from paceline.nets.normalizers import Features
from paceline.nets.trunk import Trunk
from paceline.replay.storage import Transitions

# Networks


class Actor(eqx.Module):
    body: MLP
    log_std: Any  # [continuous]
    spec: Spec = eqx.field(static=True)

    def __call__(self, x: jax.Array, mask: Any) -> tuple[ClippedNormal, Branches]:
        mean, logits = jnp.split(self.body(x), [self.spec.continuous], axis=-1)
        codec = ActionCodec.of(self.spec)
        return (
            ClippedNormal(mean, self.log_std, jnp.asarray(codec.low), jnp.asarray(codec.high)),
            Branches.of(logits, mask, self.spec.branches),
        )

    def choose(self, x: jax.Array, mask: Any, noise: Any) -> Decision:
        normal, branches = self(x, mask)
        if noise is None:
            continuous, discrete = normal.mode(), branches.mode()
        else:
            split = self.spec.continuous
            continuous = normal.sample(to_normal(noise[:, :split]))
            discrete = branches.sample(noise[:, split:-1])
        log_prob = normal.log_prob(continuous) + branches.log_prob(discrete)
        return Decision(continuous, discrete, log_prob)

    def review(self, x: jax.Array, mask: Any, continuous: Any, discrete: Any) -> tuple[Any, Any]:
        normal, branches = self(x, mask)
        return branches.joined(), normal.log_prob(continuous) + branches.log_prob(discrete)

    def mistakes(self, x: jax.Array, shown: cloning.Shown) -> tuple[jax.Array, jax.Array]:
        normal, branches = self(x, shown.mask)
        return normal.error(shown.continuous), branches.log_prob(shown.discrete)


class Networks(NamedTuple):
    trunk: Trunk
    actor: Actor
    critic: Any  # Usually an MLP, to [N, streams].


class Assessment(NamedTuple):
    """How the weights at the start of an update see a rollout."""

    log_prob: Any  # [N]
    value: Any  # [N, streams]
    next_value: Any  # [N, streams]


@runtime.jit
def assess(networks: Networks, features: Features, steps: Transitions) -> Assessment:
    x, memory = networks.trunk(features(steps.obs), steps.memory)
    next_x, _ = networks.trunk(features(steps.next_obs), memory)
    _, log_prob = networks.actor.review(x, steps.mask, steps.continuous, steps.discrete)
    return Assessment(log_prob, networks.critic(x), networks.critic(next_x))


@runtime.jit
def recall(trunk: Trunk, features: Features, obs: Any, memory: Any, restarts: Any) -> Any:
    """The memory after each of N consecutive rows."""
    return trunk.unroll(features(obs), memory, restarts, length=len(restarts))[1]


# Loss


class Targets(NamedTuple):
    """What stays fixed during an update."""

    log_prob: Array  # [B], at the start of the update
    importance: Array  # [B]
    advantage: Array  # [B]
    value: Array  # [B, streams]


class Batch(NamedTuple):
    obs: Observations
    mask: Array
    memory: Array
    restarts: Array  # [B], true where a row does not follow from the one before it
    continuous: Array
    discrete: Array
    targets: Targets
    group: Any = None
    """The other agents, for a critic that sees them."""
    shown: cloning.Shown | None = None

    @classmethod
    def of(cls, steps: Transitions, restarts: Array, targets: Targets) -> "Batch":
        inputs = steps.obs, steps.mask, steps.memory, restarts
        return cls(*inputs, steps.continuous, steps.discrete, targets)


def value_loss(networks: Networks, x: jax.Array, batch: Batch, context: Context) -> Outputs:
    return {"value_loss": jnp.mean(jnp.square(networks.critic(x) - batch.targets.value))}


class Objective(NamedTuple):
    """Each gives the loss that it is named for, and anything else worth reporting."""

    policy_loss: Callable[[jax.Array, Targets, dict[str, Any]], Outputs]
    value_loss: Callable[[Networks, jax.Array, Batch, Context], Outputs] = value_loss


def loss(
    networks: Networks, batch: Batch, context: Context, objective: Objective
) -> tuple[jax.Array, Outputs]:
    settings = context.settings
    x, _ = networks.trunk.unroll(context.features(batch.obs), batch.memory, batch.restarts)
    normal, branches = networks.actor(x, batch.mask)
    log_prob = normal.log_prob(batch.continuous) + branches.log_prob(batch.discrete)
    outputs = objective.policy_loss(log_prob, batch.targets, settings)
    outputs |= objective.value_loss(networks, x, batch, context)
    entropy = jnp.mean(normal.entropy() * settings["entropy_share"] + branches.entropy())
    total = outputs["policy_loss"] + settings["value_coef"] * outputs["value_loss"]
    total -= settings["entropy_coef"] * entropy
    outputs |= cloning.extra_loss(networks.trunk, networks.actor, context, batch.shown)
    total += settings.get("cloning", 0) * outputs.get("cloning_loss", 0)
    return total, {"loss": total, **outputs, "entropy": entropy}


@functools.cache
def gradient_step_for(objective: Objective) -> Callable[..., Any]:
    def gradient_step(
        state: State[Networks], batch: Batch, context: Context
    ) -> tuple[State[Networks], Outputs]:
        gradients, outputs = jax.grad(loss, has_aux=True)(state.weights, batch, context, objective)
        lr, max_norm = context.settings["lr"], context.settings["max_grad_norm"]
        return State(*adam_step(state.weights, state.optimizer, gradients, lr, max_norm)), outputs

    return gradient_step
