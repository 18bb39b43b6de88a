"""Posthumous credit assignment (MA-POCA, arXiv:2111.05992): PPO for agents paid as a group.

Each agent acts on its own observation. The critic sees the whole group through attention, so the
group may have any size. It gives two numbers: the group's value, and a baseline which also knows
what every other member did. An agent's advantage is the group's return less that baseline. One that
leaves early bootstraps from the value of those who remain, and so is credited with what they earn.
"""

import warnings
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from paceline.agents.agent import Progress
from paceline.algos import ppo
from paceline.algos.actor_critic import Batch, Networks, Objective, Targets
from paceline.algos.shared.groups import NOBODY, company, earnings
from paceline.algos.shared.network_agent import Context
from paceline.algos.shared.returns import generalized_advantages, importance_weights
from paceline.core.batching import select
from paceline.core.rows import Array, Observations
from paceline.core.specs import Spec
from paceline.nets import runtime
from paceline.nets.attention import HEADS, SetEncoder
from paceline.nets.distributions import one_hot
from paceline.nets.gradient_steps import Outputs
from paceline.nets.layers import MLP
from paceline.nets.normalizers import Features
from paceline.replay.buffer import Buffer
from paceline.replay.storage import Transitions
from paceline.settings.values import Count

_BASELINE_WEIGHT = 0.5
_WIDEST_MEMBER = 128
_USUAL_GROUP, _LARGEST_GROUP = 8, 32


class POCA(ppo.PPO):
    group_size: Count | None = None
    """The most members that the critic sees: by default the env's largest group, up to 32, or 8
    if that is unknown. The cost grows with it."""
    posthumous_credit: bool = True
    """Credit an agent with what its group earns after it has left."""

    def create(self, spec: Spec, seed: int) -> "POCAAgent":
        return POCAAgent(self, spec, seed)


# Networks


class Members(NamedTuple):
    """Every array starts with [N, group_size]. A step's own agent, if present, is the first."""

    obs: Observations
    memory: Array
    continuous: Array
    discrete: Array
    present: Array
    has_acted: Array


class GroupCritic(eqx.Module):
    encoder: SetEncoder
    body: MLP

    def __call__(self, x: jax.Array, actions: jax.Array, present: Any) -> jax.Array:
        """[N, M, width], [N, M, A] and [N, M] -> [N, streams]"""
        return self.body(self.encoder(jnp.concatenate([x, actions], axis=-1), present))


class Critics(NamedTuple):
    value: GroupCritic
    baseline: GroupCritic


def encode(networks: Networks, features: Features, members: Members) -> jax.Array:
    """[N, M, width]"""
    rows = members.present.size
    flat = jax.tree.map(lambda x: x.reshape(rows, *x.shape[2:]), members)
    x, _ = networks.trunk(features(flat.obs), flat.memory)
    return x.reshape(*members.present.shape, -1)


def group_value(networks: Networks, x: jax.Array, members: Members) -> jax.Array:
    return jnp.asarray(networks.critic.value(x, x[..., :0], members.present))


def counterfactual_baseline(networks: Networks, x: jax.Array, members: Members) -> jax.Array:
    """It knows which member is being judged, and every action but that member's."""
    count, size = members.present.shape
    choices = one_hot(members.discrete.reshape(count * size, -1), networks.actor.spec.branches)
    parts = members.continuous, choices.reshape(count, size, -1), jnp.ones((count, size, 1))
    is_own = jnp.broadcast_to(jnp.arange(size) == 0, (count, size))[..., None]
    known = jnp.concatenate(parts, axis=-1) * (members.has_acted[..., None] & ~is_own)
    actions = jnp.concatenate([known, is_own], axis=-1)
    return jnp.asarray(networks.critic.baseline(x, actions, members.present))


class Assessment(NamedTuple):
    log_prob: Any  # [N]
    value: Any  # [N, streams], like the rest
    baseline: Any
    next_value: Any


@runtime.jit
def assess(
    networks: Networks, features: Features, steps: Transitions, now: Members, later: Members
) -> Assessment:
    x, next_x = encode(networks, features, now), encode(networks, features, later)
    _, log_prob = networks.actor.review(x[:, 0], steps.mask, steps.continuous, steps.discrete)
    value, next_value = group_value(networks, x, now), group_value(networks, next_x, later)
    return Assessment(log_prob, value, counterfactual_baseline(networks, x, now), next_value)


# Loss


def value_loss(networks: Networks, own: jax.Array, batch: Batch, context: Context) -> Outputs:
    """Both critics learn the group's return."""
    x, returns = encode(networks, context.features, batch.group), batch.targets.value
    value = jnp.mean(jnp.square(group_value(networks, x, batch.group) - returns))
    baseline = jnp.mean(jnp.square(counterfactual_baseline(networks, x, batch.group) - returns))
    return {"value_loss": value + _BASELINE_WEIGHT * baseline, "baseline_loss": baseline}


# Update


class POCAAgent(ppo.PPOAgent):
    algorithm: POCA
    _objective = Objective(ppo.policy_loss, value_loss)

    def _new_critic(self, poca: Any, spec: Spec, rng: np.random.Generator, inputs: int) -> Critics:
        self._size = poca.group_size or min(spec.max_group or _USUAL_GROUP, _LARGEST_GROUP)
        self._rows_per_step = self._size
        width = -(-min([*poca.hidden[:1], _WIDEST_MEMBER]) // HEADS) * HEADS

        def critic(inputs: int) -> GroupCritic:
            encoder = SetEncoder(rng, inputs, width)
            widths = (encoder.width, *poca.hidden[1:], poca.streams(spec))
            return GroupCritic(encoder, MLP(rng, widths, poca.activation, output_gain=0.1))

        return Critics(critic(inputs), critic(inputs + spec.continuous + sum(spec.branches) + 2))

    def _prepare(
        self, buffer: Buffer, ids: Array, steps: Transitions, continues: Array, pause: Progress
    ) -> Generator[Progress, None, Callable[[Array], Batch]]:
        where = buffer.origins(ids)
        group = company(where, continues, self._size)
        steps = steps._replace(reward=_group_rewards(buffer, ids))
        steps, restarts = self._take_in(steps, where, continues)
        members = _member_finder(steps, buffer.memories(ids))

        def assess_rows(rows: Array) -> Any:
            inputs = select(steps, rows), members(group.now[rows]), members(group.later[rows])
            return assess(self.state.weights, self.normalizer.features, *inputs)

        seen: Assessment = yield from self._assess(assess_rows, len(ids), pause)
        # With nobody left there is no value to bootstrap from, in any stream.
        ends = self._ends(steps.terminated) | (group.later[:, :1] == NOBODY)
        if self.algorithm.posthumous_credit:
            ends[:, 0] = group.later[:, 0] == NOBODY
        returns = seen.value + generalized_advantages(
            self._weighted(steps.reward),
            seen.value,
            seen.next_value,
            ends,
            continues,
            self._gammas(),
            self.live_settings()["gae_lambda"],
        )
        targets = Targets(
            log_prob=seen.log_prob,
            importance=importance_weights(seen.log_prob, steps.log_prob),
            advantage=ppo.standardized((returns - seen.baseline).sum(axis=1), returns.sum(axis=1)),
            value=returns,
        )
        own = Batch.of(steps, restarts, targets)
        return lambda rows: select(own, rows)._replace(group=members(group.now[rows]))

    def _values(self, x: jax.Array, mask: Array) -> jax.Array:
        """Of a group that has only this agent."""
        present = np.ones((len(x), 1), np.bool_)
        return jnp.asarray(self.state.weights.critic.value(x[:, None], x[:, None, :0], present))


def _group_rewards(buffer: Buffer, ids: Array) -> Array:
    """[N, streams]. A step that began before this rollout is owed some of the earlier rewards."""
    paying = np.append(ids, buffer.steps_during(ids))
    own, shared = buffer.rewards(paying), np.zeros_like(buffer.rewards(paying))
    shared[:, 0] = buffer.group_rewards(paying)  # What all members get alike counts only once.
    total = (earnings(buffer.origins(paying), own - shared) + shared)[: len(ids)]
    if np.abs(total).sum() < 1e-3 * np.abs(own).sum():
        problem = (
            "The rewards in each of POCA's groups cancel out. Put opponents on separate teams."
        )
        warnings.warn(problem, stacklevel=1)
    return np.asarray(total)


def _member_finder(steps: Transitions, next_memory: Array) -> Callable[[Array], Members]:
    """From `groups`' numbers for observations, [..., group_size], to what the critic is given."""
    obs = {name: np.concatenate([x, steps.next_obs[name]]) for name, x in steps.obs.items()}
    memory, count = np.concatenate([steps.memory, next_memory]), len(next_memory)

    def members(numbers: Array) -> Members:
        present, step = numbers != NOBODY, numbers % count
        actions = steps.continuous[step], steps.discrete[step]
        seen = select(obs, numbers), memory[numbers]
        return Members(*seen, *actions, present, present & (numbers < count))

    return members
