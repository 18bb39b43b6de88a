"""Proximal policy optimisation (arXiv:1707.06347), for discrete, continuous and mixed actions.

Learning overlaps acting, so a rollout comes from slightly older weights than those it trains.
The decoupled objective (arXiv:2110.00641) allows for that: the ratio is clipped against the
weights at the start of the update, and the rest of the gap is an importance weight.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from pydantic import model_validator

from paceline.algos.base import Context, NetworkAgent, NetworkAlgorithm, State
from paceline.algos.returns import discounted_sums, generalized_advantages
from paceline.data import seeds
from paceline.data.agent import Cadence, Decision, Policy, Progress
from paceline.data.batching import in_blocks, select
from paceline.data.buffer import Buffer, Transitions
from paceline.data.codecs import ActionCodec
from paceline.data.rows import Array, Observations
from paceline.data.specs import Spec
from paceline.nets.compiled import CompiledPolicy, Outputs, adam_step
from paceline.nets.distributions import Branches, ClippedNormal, to_normal, uniform_noise
from paceline.nets.layers import MLP, Activation
from paceline.nets.normalizers import Features, feature_count
from paceline.settings.base import SettingError
from paceline.settings.schedule import LiveNonNegative, Schedule
from paceline.settings.values import Count, Positive, Share, Widths

MAX_IMPORTANCE = 2.0


class PPO(NetworkAlgorithm):
    name = "ppo"
    default_envs = 8

    hidden: Widths = (64, 64)
    activation: Activation = "tanh"
    lr: LiveNonNegative = Schedule(start=1e-3, end=1e-4)
    batch_size: Count = 128
    rollout_steps: Count = 1024
    """Steps between updates, summed over all envs."""
    epochs: Count = 10
    """How many times each step is learned from."""
    gae_lambda: Share = 0.95
    clip: LiveNonNegative = 0.2
    entropy_coef: LiveNonNegative = 0.0
    value_coef: LiveNonNegative = 0.5
    max_grad_norm: Positive = 0.5
    initial_std: Positive = 0.6
    """Of continuous actions, on a scale where their bounds are -1 and 1."""

    @model_validator(mode="after")
    def _batch_fits_rollout(self) -> Self:
        both_chosen = {"batch_size", "rollout_steps"} <= self.model_fields_set
        if both_chosen and self.batch_size > self.rollout_steps:
            raise SettingError(
                f"batch_size ({self.batch_size}) is larger than rollout_steps "
                f"({self.rollout_steps}, summed over envs). Lower one or raise the other.",
                "batch_size",
            )
        return self

    def _reconciled(self, values: dict[str, Any]) -> dict[str, Any]:
        if "batch_size" in self.model_fields_set:
            return values | {"rollout_steps": max(values["rollout_steps"], self.batch_size)}
        return values | {"batch_size": min(values["batch_size"], values["rollout_steps"])}

    def create(self, spec: Spec, seed: int) -> "PPOAgent":
        return PPOAgent(self, spec, seed)


# Networks


class Actor(eqx.Module):
    body: MLP
    log_std: Any  # [continuous]
    spec: Spec = eqx.field(static=True)

    def __call__(self, features: jax.Array, mask: Any) -> tuple[ClippedNormal, Branches]:
        mean, logits = jnp.split(self.body(features), [self.spec.continuous], axis=-1)
        codec = ActionCodec(self.spec)
        return (
            ClippedNormal(mean, self.log_std, jnp.asarray(codec.low), jnp.asarray(codec.high)),
            Branches.of(logits, mask, self.spec.branches),
        )


class Networks(NamedTuple):
    actor: Actor
    critic: MLP  # -> [N, streams]


def decide(
    parts: tuple[Actor, Features], obs: Any, mask: Any, memory: Any, keys: Any, deterministic: bool
) -> Decision:
    actor, features = parts
    normal, branches = actor(features(obs), mask)
    if deterministic:
        continuous, discrete = normal.mode(), branches.mode()
    else:
        split = actor.spec.continuous
        noise = uniform_noise(keys, split + sum(actor.spec.branches))
        continuous = normal.sample(to_normal(noise[:, :split]))
        discrete = branches.sample(noise[:, split:])
    log_prob = normal.log_prob(continuous) + branches.log_prob(discrete)
    return Decision(continuous, discrete, log_prob, memory)


class Assessment(NamedTuple):
    """How the weights at the start of an update see a rollout."""

    log_prob: Any  # [N]
    value: Any  # [N, streams]
    next_value: Any  # [N, streams]


@jax.jit
def assess(networks: Networks, features: Features, steps: Transitions) -> Assessment:
    x = features(steps.obs)
    normal, branches = networks.actor(x, steps.mask)
    log_prob = normal.log_prob(steps.continuous) + branches.log_prob(steps.discrete)
    return Assessment(log_prob, networks.critic(x), networks.critic(features(steps.next_obs)))


# Loss


class Batch(NamedTuple):
    obs: Observations
    mask: Array
    continuous: Array
    discrete: Array
    log_prob: Array  # [B], at the start of the update
    importance: Array  # [B]
    advantage: Array  # [B]
    value_target: Array  # [B, streams]


def clipped_surrogate(ratio: jax.Array, advantage: Any, clip: Any) -> jax.Array:
    """PPO's objective for each row, to be maximised."""
    return jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)


def importance_weights(log_prob_now: Array, log_prob_when_acting: Array) -> Array:
    """Truncated, so that no stale row can dominate a batch."""
    log_weights = np.minimum(
        log_prob_now - log_prob_when_acting, np.float32(np.log(MAX_IMPORTANCE))
    )
    return np.asarray(np.exp(log_weights))


def standardized(advantages: Array) -> Array:
    """Zero mean and unit deviation. Rows that are all equal, or just one row, give zeros."""
    return np.asarray((advantages - advantages.mean()) / (advantages.std() + 1e-8))


def loss(networks: Networks, batch: Batch, context: Context) -> tuple[jax.Array, Outputs]:
    settings, x = context.settings, context.features(batch.obs)
    normal, branches = networks.actor(x, batch.mask)
    log_prob = normal.log_prob(batch.continuous) + branches.log_prob(batch.discrete)
    log_ratio = jnp.clip(log_prob - batch.log_prob, -20, 20)
    ratio = jnp.exp(log_ratio)

    objective = batch.importance * clipped_surrogate(ratio, batch.advantage, settings["clip"])
    policy_loss = -jnp.mean(objective)
    value_loss = jnp.mean(jnp.square(networks.critic(x) - batch.value_target))
    entropy = jnp.mean(normal.entropy() + branches.entropy())
    total = policy_loss + settings["value_coef"] * value_loss - settings["entropy_coef"] * entropy
    return total, {
        "loss": total,
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "approx_kl": jnp.mean(ratio - 1 - log_ratio),
        "clip_fraction": jnp.mean(jnp.abs(ratio - 1) > settings["clip"]),
    }


def gradient_step(
    state: State[Networks], batch: Batch, context: Context
) -> tuple[State[Networks], Outputs]:
    gradients, outputs = jax.grad(loss, has_aux=True)(state.weights, batch, context)
    lr, max_norm = context.settings["lr"], context.settings["max_grad_norm"]
    return State(*adam_step(state.weights, state.optimizer, gradients, lr, max_norm)), outputs


# Update


class PPOAgent(NetworkAgent[Networks]):
    algorithm: PPO

    def __init__(self, ppo: PPO, spec: Spec, seed: int) -> None:
        rng, trunk = seeds.generator(seed, "weights"), (feature_count(spec), *ppo.hidden)
        outputs = spec.continuous + sum(spec.branches)
        body = MLP(rng, (*trunk, outputs), ppo.activation, output_gain=0.01)
        log_std = np.full(spec.continuous, np.log(ppo.initial_std), np.float32)
        critic = MLP(rng, (*trunk, spec.streams), ppo.activation, output_gain=0.1)
        cadence = Cadence(ppo.rollout_steps, ppo.epochs / ppo.batch_size)
        super().__init__(ppo, spec, seed, cadence, Networks(Actor(body, log_std, spec), critic))

    def update(self, buffer: Buffer, updates: int | None = None) -> Iterator[Progress]:
        ppo, new_steps = self.algorithm, buffer.new_steps
        ids, continues = buffer.by_episode(buffer.take_new())
        if not len(ids):
            return
        rollout, value_mean = self._prepare(buffer.transitions(ids), continues)
        context = self._context()
        self.steps += new_steps

        # The epochs form one shuffled stream, so every minibatch is full whatever the length.
        remaining = updates or max(1, round(len(ids) * self.cadence.updates_per_step))
        rng, per_call = seeds.generator(self.seed, "shuffle", self.updates), self.updates_per_call
        needed = -(-remaining // per_call) * per_call * ppo.batch_size
        stream = rng.permuted(np.tile(np.arange(len(ids)), (-(-needed // len(ids)), 1)), axis=1)
        for rows in stream.ravel()[:needed].reshape(-1, per_call, ppo.batch_size):
            count = min(per_call, remaining)
            outputs = self._descend(gradient_step, select(rollout, rows), context, count)
            remaining -= count
            outputs["value_mean"] = np.full(count, value_mean)
            yield self._progress(outputs, context, remaining)

    def _prepare(self, steps: Transitions, continues: Array) -> tuple[Batch, float]:
        """Everything that stays fixed during an update, and the mean value in the env's units."""
        ppo, normalizer = self.algorithm, self.normalizer
        normalizer.observe(steps.obs, discounted_sums(steps.reward, ppo.gamma * continues[:, None]))

        def assess_block(block: Transitions) -> Assessment:
            seen = assess(self.state.weights, normalizer.features, block)
            return Assessment._make(map(np.asarray, seen))

        block_size = min(ppo.rollout_steps, max(ppo.batch_size, 512))
        seen = in_blocks(assess_block, block_size, len(continues), steps)
        advantages = generalized_advantages(
            normalizer.rewards(steps.reward),
            seen.value,
            seen.next_value,
            steps.terminated,
            continues,
            ppo.gamma,
            ppo.gae_lambda,
        )
        batch = Batch(
            obs=steps.obs,
            mask=steps.mask,
            continuous=steps.continuous,
            discrete=steps.discrete,
            log_prob=seen.log_prob,
            importance=importance_weights(seen.log_prob, steps.log_prob),
            advantage=standardized(advantages.sum(axis=1)),
            value_target=seen.value + advantages,
        )
        return batch, float(np.sum(seen.value.mean(axis=0) * normalizer.reward_scale))

    def _make_policy(self) -> Policy:
        parts = self.state.weights.actor, self.normalizer.features
        return CompiledPolicy(decide, parts, self.spec)

    def _values(self, features: jax.Array, mask: Array) -> jax.Array:
        return self.state.weights.critic(features)
