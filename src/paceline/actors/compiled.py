"""Collects from a JAX env: the policy and the envs step together, in one compiled loop."""

import functools
import math
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from paceline.actors.collector import Pacing, RolloutBatch
from paceline.actors.policy_snapshot import PolicySnapshot
from paceline.agents.agent import Agent
from paceline.core import seeds
from paceline.core.codecs import ActionCodec
from paceline.core.infos import Ending, Info
from paceline.core.metrics import MetricAccumulator
from paceline.core.noise import hold_keys, uniform_noise
from paceline.core.policy import Decision, require_finite
from paceline.core.rows import Array, Records, Segment, Status, settle_masks
from paceline.envs.gymnasium import BEHAVIOUR
from paceline.errors import InputError, RunError
from paceline.jax_envs.batched import BatchedEnv, EnvStates, Outcome, Seen
from paceline.nets import runtime
from paceline.nets.frames import history_size
from paceline.nets.policy import CompiledPolicy, Parts, decide, noise_columns
from paceline.supervision.threads import WatchedThread
from paceline.worker_rollouts.actor import RolloutLength
from paceline.workers.faults import Fault, Supervision
from paceline.workers.heartbeat import Call

_BYTES_PER_CALL = 2**24
_MAX_LOST_IN_A_ROW = 100


class Carry(NamedTuple):
    envs: EnvStates
    memory: Any  # [envs, state size]
    env_key: Any
    action_keys: Any  # [envs, 2] uint32. Column 0 counts decisions.


class Round(NamedTuple):
    decision: Decision
    outcome: Outcome
    next_seen: Seen
    """After any reset."""


def play_round(
    env: BatchedEnv, noise_steps: int, parts: Parts, carry: Carry
) -> tuple[Carry, Round]:
    spec, keys = env.spec, carry.action_keys + np.array([1, 0], np.uint32)
    noise = uniform_noise(hold_keys(keys, noise_steps), noise_columns(parts.trunk))
    chosen = decide(parts, *carry.envs.seen, carry.memory, noise)
    decision = Decision(
        jnp.broadcast_to(chosen.continuous, (env.count, spec.continuous)).astype(jnp.float32),
        jnp.broadcast_to(chosen.discrete, (env.count, len(spec.branches))).astype(jnp.int32),
        jnp.broadcast_to(chosen.log_prob, env.count).astype(jnp.float32),
        chosen.memory,
    )
    arrays = ActionCodec.of(spec).leaves(decision.continuous, decision.discrete, jnp)
    types = (jax.dtypes.canonicalize_dtype(leaf.dtype) for _, leaf in spec.actions.leaves())
    actions = spec.actions.assemble(x.astype(kind) for x, kind in zip(arrays, types, strict=True))
    env_key, own_key = jax.random.split(carry.env_key)
    envs, outcome = env.step(own_key, carry.envs, actions)
    memory = jnp.where((outcome.status == Status.MIDDLE)[:, None], decision.memory, 0)
    stored = decision._replace(memory=decision.memory[:, history_size(parts.trunk.spec) :])
    return Carry(envs, memory, env_key, keys), Round(stored, outcome, envs.seen)


def roll_out(play: Any, most: int, parts: Parts, carry: Carry, rounds: int) -> tuple[Carry, Round]:
    """A scan of `play` whose length is traced. The results are [most, ...], padded with zeros."""
    play = functools.partial(jax.jit(play), parts)

    def body(index: jax.Array, both: tuple[Carry, Round]) -> tuple[Carry, Round]:
        carry, one = play(both[0])
        return carry, jax.tree.map(lambda stacked, x: stacked.at[index].set(x), both[1], one)

    shapes = jax.eval_shape(play, carry)[1]
    blank = jax.tree.map(lambda x: jnp.zeros((most, *x.shape), x.dtype), shapes)
    result: tuple[Carry, Round] = jax.lax.fori_loop(0, rounds, body, (carry, blank))
    return result


class CompiledCollector:
    """The number of rounds in a call depends on timing, and changes no result."""

    def __init__(
        self,
        env: BatchedEnv,
        agent: Agent,
        policy: CompiledPolicy,
        seed: int,
        thread: WatchedThread,
        supervision: Supervision,
        first_round: int,
    ) -> None:
        self._env, self._spec, self._thread = env, env.spec, thread
        self._supervision, self._round = supervision, first_round
        self._decision_dtype = env.spec.decision_dtype(agent.memory)
        self.steps, self.seconds = 0, {"env": 0.0, "acting": 0.0}
        self._steps_taken, self._info = 0, MetricAccumulator()
        self._final_infos: dict[Ending, Info] = {}
        self._lost_in_a_row = 0  # Rounds in which every env gave NaN or infinity.

        round_bytes = env.count * (2 * env.spec.row_dtype.itemsize + self._decision_dtype.itemsize)
        usual = math.ceil(agent.cadence.segment_steps / env.count)
        most = max(1, min(usual, _BYTES_PER_CALL // round_bytes))
        self._length = RolloutLength(most, workers=1)
        play = functools.partial(play_round, env, policy.noise_steps)
        self._roll_out = runtime.jit(functools.partial(roll_out, play, most))

        @runtime.jit
        def start(key_data: jax.Array, action_keys: Array) -> Carry:
            env_key, own_key = jax.random.split(jax.random.wrap_key_data(key_data))
            memory = jnp.zeros((env.count, agent.state_size.total), jnp.float32)
            return Carry(env.reset(own_key), memory, env_key, action_keys)

        keys = seeds.generator(seed, "keys").integers(
            2**32, size=(env.count + 1, 2), dtype=np.uint32
        )
        self._carry = start(keys[0], keys[1:])
        self._roll_out(policy.parts, self._carry, 0)  # Compiles.
        rows = np.zeros(env.count, env.spec.row_dtype)
        self._write_first(rows, np.arange(env.count), np.arange(env.count), self._carry.envs.seen)
        decisions = np.zeros(env.count, self._decision_dtype)
        decisions["round"] = first_round
        self._parts = [Segment(rows, decisions)]
        settle_masks(rows, self._spec)

    def advance(self, snapshot: PolicySnapshot, steps: float, pacer: Pacing) -> None:
        """No simulator is waiting, so there is no wait for the pacer to spread."""
        self._supervision.raise_if_halted()
        self._thread.begin("stepping the JAX env")
        policy, began = snapshot.policies[BEHAVIOUR], time.perf_counter()
        assert isinstance(policy, CompiledPolicy)
        rounds = min(self._length.rounds, math.ceil(steps / self._env.count))
        self._carry, played = self._roll_out(policy.parts, self._carry, rounds)
        played = jax.tree.map(lambda x: np.asarray(x)[:rounds], played)
        require_finite(played.decision.continuous)
        is_lost = played.outcome.status == Status.LOST
        self._report_non_finite(played.outcome, is_lost)
        self._parts.append(self._segment(played))
        self._info.merge(played.outcome.info_sums())
        endings = np.argwhere(played.outcome.status != Status.MIDDLE).tolist()
        for at, env in endings if played.outcome.info else ():
            ending = Ending(BEHAVIOUR, self._round + 1 + at, env, 0)
            self._final_infos[ending] = played.outcome.info_at(at, env)
        self.steps += is_lost.size - int(is_lost.sum())
        self._round += rounds
        self.seconds["env"] += (seconds := time.perf_counter() - began)
        self._length.adapt(rounds, seconds)

    def take_batch(self) -> RolloutBatch:
        parts, self._parts = self._parts, [Segment(*(x[:0] for x in self._parts[0]))]
        steps, self._steps_taken = self.steps - self._steps_taken, self.steps
        segments = {BEHAVIOUR: Segment.join(parts)}
        infos, self._final_infos = self._final_infos, {}
        return RolloutBatch(segments, {BEHAVIOUR: steps}, self._info.take(), [], final_infos=infos)

    def _segment(self, played: Round) -> Segment:
        """In order of round and then of env. An episode's last row is followed by a FIRST one."""
        rounds, envs = (x.ravel() for x in np.indices(played.outcome.status.shape))
        unstacked = played._replace(outcome=played.outcome._replace(info={}))
        decision, outcome, next_seen = jax.tree.map(
            lambda x: x.reshape(len(envs), *x.shape[2:]), unstacked
        )
        has_ended = outcome.status != Status.MIDDLE
        rows = np.zeros(len(envs), self._spec.row_dtype)
        rows["env"], rows["status"], rows["reward"][:, 0] = envs, outcome.status, outcome.reward
        for name, array in {**outcome.seen.obs, "mask": outcome.seen.mask}.items():
            rows[name] = array
        decisions = np.zeros(len(envs), self._decision_dtype)
        actions = decisions["action"]
        actions["continuous"], actions["discrete"] = decision.continuous, decision.discrete
        decisions["log_prob"], decisions["memory"] = decision.log_prob, decision.memory
        if len(lost := np.flatnonzero(outcome.status == Status.LOST)):
            rows[lost], decisions[lost] = np.zeros((), rows.dtype), np.zeros((), decisions.dtype)
            rows["env"][lost], rows["status"][lost] = envs[lost], Status.LOST

        sources, ended = np.repeat(np.arange(len(envs)), 1 + has_ended), np.flatnonzero(has_ended)
        rows, decisions = rows.take(sources), decisions.take(sources)
        firsts = ended + np.arange(1, len(ended) + 1)
        self._write_first(rows, firsts, envs[ended], jax.tree.map(lambda x: x[ended], next_seen))
        decisions[firsts] = np.zeros((), decisions.dtype)
        decisions["round"] = self._round + 1 + rounds[sources]
        settle_masks(rows, self._spec)
        return Segment(rows, decisions)

    def _write_first(self, rows: Records, at: Array, envs: Array, seen: Seen) -> None:
        rows["env"][at], rows["status"][at], rows["reward"][at] = envs, Status.FIRST, 0
        for name, array in {**seen.obs, "mask": seen.mask}.items():
            if not np.isfinite(array := np.asarray(array)).all():
                raise InputError(f"reset gave NaN or infinity in {name}. Return finite values.")
            rows[name][at] = array

    def _report_non_finite(self, outcome: Outcome, is_lost: Array) -> None:
        """`is_lost` is [rounds, envs]. One event names the first such env of the call."""
        self._lost_in_a_row = self._lost_in_a_row + len(is_lost) if is_lost.all() else 0
        if not is_lost.any():
            return
        (at, env), *others = np.argwhere(is_lost).tolist()
        arrays = {"reward": outcome.reward, **outcome.seen.obs}
        name = next(key for key, x in arrays.items() if not np.isfinite(x[at, env]).all())
        more = f", as in {len(others):,} other steps" if others else ""
        fault = Fault("non_finite", env, Call.STEP, f"{name} holds NaN or infinity{more}")
        if self._lost_in_a_row >= _MAX_LOST_IN_A_ROW:
            raise RunError(f"Every step of the env fails. Fix it.\n{fault.message}")
        self._supervision.notify(fault.event("The episode is cut and the env is reset."))
