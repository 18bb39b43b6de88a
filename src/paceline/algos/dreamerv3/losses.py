"""One gradient step: fit the world model, imagine from each real state, and train the actor-critic.

The losses share one backward pass. T and B are the length and the number of the sequences,
N = T * B, and H is the horizon.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from paceline.algos.dreamerv3 import maths
from paceline.algos.dreamerv3.heads import DreamerNetworks
from paceline.algos.dreamerv3.layers import NormedMLP
from paceline.algos.dreamerv3.rssm import flatten_time
from paceline.core.rows import Array
from paceline.nets.distributions import action_vector, noise_from
from paceline.nets.gradient_steps import Context, Outputs, TrainState
from paceline.replay.sequences import SequenceBatch

LOSS_WEIGHTS = {
    "reconstruction_loss": 1.0,
    "continuation_loss": 1.0,
    "mask_loss": 1.0,
    "dynamics_loss": 1.0,
    "representation_loss": 0.1,
    "policy_loss": 1.0,
    "value_loss": 1.0,
    "replay_value_loss": 0.3,
}


class DreamerBatch(NamedTuple):
    sequences: SequenceBatch
    key: Array  # [2] uint32


class MovingAverages(NamedTuple):
    """The state that is updated by moving averages rather than by gradients."""

    critic: NormedMLP
    return_range: Any  # [2], the 5th and 95th percentiles, which scale the advantages


class Trajectory(NamedTuple):
    """Imagined states, and the action taken in each: [H, N, ...]. The first states are real."""

    states: jax.Array
    mask: jax.Array
    continuous: jax.Array
    discrete: jax.Array


def world_model_losses(
    networks: DreamerNetworks, batch: SequenceBatch, key: Array, context: Context
) -> tuple[jax.Array, Outputs]:
    """The posterior states, [T, B, width], and the losses."""
    world, flat = networks.trunk, jax.tree.map(flatten_time, batch)
    inputs = context.features(flat.obs)
    noise = noise_from(key, 0, len(flat.reward), world.noise_columns)
    by_time, posterior = world.observe(inputs, batch, noise)
    states, posterior = flatten_time(by_time), flatten_time(posterior)
    prior = world.prior(states[:, : world.memory])
    dynamics, representation = maths.kl_terms(posterior, prior)
    discount = context.settings["gamma"] * ~flat.terminated
    outputs = {
        "reconstruction_loss": networks.decoder.loss(states, inputs),
        "reward_loss": maths.cross_entropy(networks.reward(states), maths.two_hot(flat.reward)),
        "continuation_loss": maths.binary_cross_entropy(
            networks.continuation(states)[:, 0], discount
        ),
        "mask_loss": maths.binary_cross_entropy(networks.forbidden(states), ~flat.mask).sum(-1),
        "dynamics_loss": dynamics,
        "representation_loss": representation,
        "kl": maths.kl_divergence(posterior, prior),
    }
    return by_time, {key: jnp.mean(x) for key, x in outputs.items()}


def imagine(
    networks: DreamerNetworks, start: jax.Array, mask: jax.Array, key: Any, horizon: int
) -> tuple[Trajectory, jax.Array]:
    """Roll the policy out in the model from `start`. Also returns the final state, [N, width]."""
    world, spec = networks.trunk, networks.trunk.spec

    def step(carry: Any, at: jax.Array) -> tuple[Any, Trajectory]:
        state, mask = carry
        noise = noise_from(key, 2 * at + 1, len(start), spec.continuous + sum(spec.branches))
        continuous, discrete = networks.actor(state, mask).sample(noise)
        action = action_vector(jnp.clip(continuous, -1, 1), discrete, spec.branches)
        noise = noise_from(key, 2 * at + 2, len(start), world.noise_columns)
        later = world.imagine(state, action, noise)
        next_mask = networks.forbidden(later) <= 0
        return (later, next_mask), Trajectory(state, mask, continuous, discrete)

    (last, _), trajectory = jax.lax.scan(step, (start, mask), jnp.arange(horizon))
    return trajectory, last


def critic_loss(logits: jax.Array, returns: jax.Array, slow_value: jax.Array) -> jax.Array:
    """Two-hot cross-entropy to the returns, and to the slow critic's value as a regulariser."""
    wanted = maths.two_hot(returns) + maths.two_hot(slow_value)
    return maths.cross_entropy(logits, stop_gradient(wanted))


class ImaginedTargets(NamedTuple):
    """From imagination: the lambda return and slow value of each real state, and the new range."""

    returns: jax.Array  # [N]
    slow_value: jax.Array  # [N]
    return_range: jax.Array  # [2]


def imagination_losses(
    networks: DreamerNetworks,
    slow: MovingAverages,
    trajectory: Trajectory,
    last: jax.Array,
    settings: dict[str, Any],
) -> tuple[ImaginedTargets, Outputs]:
    """The actor's and the critic's losses. No gradient reaches the world model from here."""
    states, mask, continuous, discrete = map(flatten_time, trajectory)
    fixed, count = stop_gradient(networks), len(last)

    def of_all(read: Callable[[jax.Array], jax.Array], known: Any = None) -> jax.Array:
        """`read` of every state and the last, [H + 1, N]. `known` is `read(states)`, if given."""
        own = read(states) if known is None else known
        return jnp.concatenate([own, read(last)]).reshape(-1, count)

    logits = networks.critic(states)
    value = of_all(lambda x: maths.bin_mean(fixed.critic(x)), maths.bin_mean(stop_gradient(logits)))
    reward = of_all(lambda x: maths.bin_mean(fixed.reward(x)))
    discount = of_all(lambda x: jax.nn.sigmoid(fixed.continuation(x)[:, 0]))
    returns = maths.lambda_returns(reward[1:], discount[1:], value[1:], settings["gae_lambda"])
    weight = jnp.cumprod(discount[:-1], axis=0).ravel()  # Discounts each step, endings included.

    span = maths.return_range(slow.return_range, returns)
    advantage = (returns - value[:-1]).ravel() / jnp.maximum(1, span[1] - span[0])
    policy = networks.actor(states, mask)
    log_prob = policy.log_prob(continuous, discrete)
    objective = log_prob * advantage + settings["entropy_coef"] * policy.entropy()  # REINFORCE
    slow_value = maths.bin_mean(slow.critic(states))
    return ImaginedTargets(returns[0], slow_value[:count], span), {
        "policy_loss": -jnp.mean(weight * objective),
        "value_loss": jnp.mean(weight * critic_loss(logits, returns.ravel(), slow_value)),
        "entropy": jnp.mean(policy.entropy()),
        "value_mean": jnp.mean(value[0]),
    }


def replay_value_loss(
    critic: NormedMLP,
    states: jax.Array,
    batch: SequenceBatch,
    targets: ImaginedTargets,
    settings: dict[str, Any],
) -> jax.Array:
    """The critic's loss on real rewards, with lambda returns that bootstrap from imagined ones."""
    imagined, slow_value = (x.reshape(states.shape[:2]) for x in targets[:2])
    leads_on = jnp.pad(~batch.restarts[1:], [(0, 1), (0, 0)])  # [T, B]
    discount = settings["gamma"] * ~batch.terminated
    trace = settings["gae_lambda"] * leads_on
    returns = maths.lambda_returns(batch.reward[1:], discount[1:], imagined[1:], trace[1:])
    terms = critic_loss(critic(flatten_time(states[:-1])), returns.ravel(), slow_value[:-1].ravel())
    return jnp.mean(terms * leads_on[:-1].ravel())


def gradient_step(
    horizon: int, state: TrainState[DreamerNetworks], inputs: DreamerBatch, context: Context
) -> tuple[TrainState[DreamerNetworks], Outputs]:
    (batch, key), settings, slow = inputs, context.settings, state.target

    def loss(networks: DreamerNetworks) -> Outputs:
        states, terms = world_model_losses(networks, batch, key, context)
        fixed, starts = stop_gradient((networks, flatten_time(states)))
        trajectory, last = imagine(fixed, starts, flatten_time(batch.mask), key, horizon)
        targets, imagined = imagination_losses(networks, slow, trajectory, last, settings)
        replay_value = replay_value_loss(networks.critic, states, batch, targets, settings)
        terms |= imagined | {"replay_value_loss": replay_value}
        weights = LOSS_WEIGHTS | {"reward_loss": settings["reward_loss_coef"]}
        total = sum((weight * terms[name] for name, weight in weights.items()), jnp.zeros(()))
        memory = states[..., : networks.trunk.memory]
        return {"loss": total, **terms, "memory": memory, "return_range": targets.return_range}

    state, outputs = state.minimize(loss, settings)
    critic = optax.incremental_update(state.weights.critic, slow.critic, settings["tau"])
    return state._replace(target=MovingAverages(critic, outputs.pop("return_range"))), outputs
