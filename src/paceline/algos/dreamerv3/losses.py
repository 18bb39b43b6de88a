"""One gradient step: model real sequences, imagine on from each of their states, and learn to act.

The losses share one backward pass. T and B are the length and the number of the sequences,
N = T * B, and H is the horizon.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from paceline.algos.dreamerv3 import maths
from paceline.algos.dreamerv3.heads import Networks
from paceline.algos.dreamerv3.layers import Stack
from paceline.algos.dreamerv3.rssm import merged
from paceline.algos.shared.network_agent import Context, State
from paceline.core.rows import Array
from paceline.nets.distributions import action_vector, noise_from
from paceline.nets.gradient_steps import Outputs
from paceline.replay.sequences import History

WEIGHTS = {
    "reconstruction_loss": 1.0,
    "reward_loss": 1.0,
    "continuation_loss": 1.0,
    "mask_loss": 1.0,
    "dynamics_loss": 1.0,
    "representation_loss": 0.1,
    "policy_loss": 1.0,
    "value_loss": 1.0,
    "replay_value_loss": 0.3,
}


class Lesson(NamedTuple):
    """The input to one gradient step."""

    history: History
    key: Array  # [2] uint32


class Slow(NamedTuple):
    """What moves by averaging, and not by gradients."""

    critic: Stack
    return_range: Any  # [2]


class Dream(NamedTuple):
    """[H, N, ...]: the states, and what was chosen in each. The first are real."""

    states: jax.Array
    mask: jax.Array
    continuous: jax.Array
    discrete: jax.Array


def model_losses(networks: Networks, lesson: Lesson, context: Context) -> tuple[jax.Array, Outputs]:
    """Also gives the states, [T, B, width]."""
    world, flat = networks.trunk, jax.tree.map(merged, lesson.history)
    inputs = context.features(flat.obs)
    noise = noise_from(lesson.key, 0, len(flat.reward), world.noise_columns)
    observed = world.observe(inputs, lesson.history, noise)
    states, posterior = merged(observed.states), merged(observed.posterior)
    prior = world.prior(states[:, : world.memory])
    dynamics, representation = maths.kl_terms(posterior, prior)
    goes_on = context.settings["gamma"] * ~flat.terminated
    outputs = {
        "reconstruction_loss": networks.decoder.loss(states, inputs),
        "reward_loss": maths.cross_entropy(networks.reward(states), maths.two_hot(flat.reward)),
        "continuation_loss": maths.binary_cross_entropy(
            networks.continuation(states)[:, 0], goes_on
        ),
        "mask_loss": maths.binary_cross_entropy(networks.forbidden(states), ~flat.mask).sum(-1),
        "dynamics_loss": dynamics,
        "representation_loss": representation,
        "kl": maths.divergence(posterior, prior),
    }
    return observed.states, {key: jnp.mean(x) for key, x in outputs.items()}


def imagine(
    networks: Networks, start: jax.Array, mask: jax.Array, key: Any, horizon: int
) -> tuple[Dream, jax.Array]:
    """Also gives the state that the last action leads to."""
    world, spec = networks.trunk, networks.trunk.spec

    def step(carry: Any, at: jax.Array) -> tuple[Any, Dream]:
        state, mask = carry
        noise = noise_from(key, 2 * at + 1, len(start), spec.continuous + sum(spec.branches))
        continuous, discrete = networks.actor(state, mask).sample(noise)
        action = action_vector(jnp.clip(continuous, -1, 1), discrete, spec.branches)
        noise = noise_from(key, 2 * at + 2, len(start), world.noise_columns)
        later = world.imagine(state, action, noise)
        return (later, networks.forbidden(later) <= 0), Dream(state, mask, continuous, discrete)

    (last, _), dream = jax.lax.scan(step, (start, mask), jnp.arange(horizon))
    return dream, last


def critic_loss(logits: jax.Array, returns: jax.Array, slow_value: jax.Array) -> jax.Array:
    """Towards the returns, and towards the slow critic, which steadies it."""
    wanted = maths.two_hot(returns) + maths.two_hot(slow_value)
    return maths.cross_entropy(logits, stop_gradient(wanted))


class Appraisal(NamedTuple):
    """What imagination says of the real states."""

    returns: jax.Array  # [N]
    slow_value: jax.Array  # [N]
    return_range: jax.Array  # [2]


def imagination_losses(
    networks: Networks, slow: Slow, dream: Dream, last: jax.Array, settings: dict[str, Any]
) -> tuple[Appraisal, Outputs]:
    """The actor's and the critic's. No gradient reaches the world model from here."""
    fixed, states, count = stop_gradient(networks), merged(dream.states), len(last)

    def of_all(read: Callable[[jax.Array], jax.Array], known: Any = None) -> jax.Array:
        """[H + 1, N]"""
        own = read(states) if known is None else known
        return jnp.concatenate([own, read(last)]).reshape(-1, count)

    logits = networks.critic(states)
    value = of_all(lambda x: maths.bin_mean(fixed.critic(x)), maths.bin_mean(stop_gradient(logits)))
    reward = of_all(lambda x: maths.bin_mean(fixed.reward(x)))
    discount = of_all(lambda x: jax.nn.sigmoid(fixed.continuation(x)[:, 0]))
    returns = maths.lambda_returns(reward[1:], discount[1:], value[1:], settings["gae_lambda"])
    weight = jnp.cumprod(discount[:-1], axis=0).ravel()

    span = maths.return_range(slow.return_range, returns)
    advantage = (returns - value[:-1]).ravel() / jnp.maximum(1, span[1] - span[0])
    choices = networks.actor(states, merged(dream.mask))
    log_prob = choices.log_prob(merged(dream.continuous), merged(dream.discrete))
    gain = log_prob * advantage + settings["entropy_coef"] * choices.entropy()
    slow_value = maths.bin_mean(slow.critic(states))
    return Appraisal(returns[0], slow_value[:count], span), {
        "policy_loss": -jnp.mean(weight * gain),
        "value_loss": jnp.mean(weight * critic_loss(logits, returns.ravel(), slow_value)),
        "entropy": jnp.mean(choices.entropy()),
        "value_mean": jnp.mean(value[0]),
    }


def replay_value_loss(
    critic: Stack, states: jax.Array, history: History, seen: Appraisal, settings: dict[str, Any]
) -> jax.Array:
    """The critic also learns from the real rewards, up to the imagined returns that follow them."""
    imagined, slow_value = (x.reshape(states.shape[:2]) for x in (seen.returns, seen.slow_value))
    leads_on = jnp.pad(~history.restarts[1:], [(0, 1), (0, 0)])  # [T, B]
    discount = settings["gamma"] * ~history.terminated
    trace = settings["gae_lambda"] * leads_on
    returns = maths.lambda_returns(history.reward[1:], discount[1:], imagined[1:], trace[1:])
    terms = critic_loss(critic(merged(states[:-1])), returns.ravel(), slow_value[:-1].ravel())
    return jnp.mean(terms * leads_on[:-1].ravel())


def loss(
    networks: Networks, slow: Slow, lesson: Lesson, context: Context, horizon: int
) -> tuple[jax.Array, tuple[Outputs, jax.Array]]:
    """With the outputs, and the new range of returns."""
    history, settings = lesson.history, context.settings
    states, outputs = model_losses(networks, lesson, context)
    fixed, starts = stop_gradient((networks, merged(states)))
    dream, last = imagine(fixed, starts, merged(history.mask), lesson.key, horizon)
    seen, imagined = imagination_losses(networks, slow, dream, last, settings)
    outputs |= imagined | {
        "replay_value_loss": replay_value_loss(networks.critic, states, history, seen, settings),
        "memory": states[..., : networks.trunk.memory],
    }
    total = sum((scale * outputs[key] for key, scale in WEIGHTS.items()), jnp.zeros(()))
    return total, ({"loss": total, **outputs}, seen.return_range)


@functools.cache
def gradient_step_for(horizon: int) -> Callable[..., Any]:
    def gradient_step(
        state: State[Networks], lesson: Lesson, context: Context
    ) -> tuple[State[Networks], Outputs]:
        gradients, (outputs, span) = jax.grad(loss, has_aux=True)(
            state.weights, state.target, lesson, context, horizon
        )
        settings = context.settings
        warmth = jnp.minimum(1, (state.optimizer.count + 1) / settings["lr_warmup"])
        lr = warmth * settings["lr"]
        weights, optimizer = maths.laprop_step(state.weights, state.optimizer, gradients, lr)
        slow = Slow(
            optax.incremental_update(weights.critic, state.target.critic, settings["tau"]), span
        )
        return State(weights, optimizer, slow), outputs

    return gradient_step
