"""Steps the envs with a snapshot of the policies, and gathers their rows into segments."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from paceline.actors.agent_slots import AgentSlots
from paceline.actors.policy_snapshot import Match, Matchmaker, PolicySnapshot
from paceline.agents.agent import Agent
from paceline.core import seeds
from paceline.core.batching import select
from paceline.core.infos import Ending, Info
from paceline.core.policy import StateSize
from paceline.core.rows import (
    Records,
    Segment,
    Status,
    are_all_middle,
    blank_segment,
    completes_step,
    without_history,
)
from paceline.supervision.threads import WatchedThread
from paceline.worker_rollouts.actor import MIN_ROUNDS, RolloutLength
from paceline.worker_rollouts.numpy_policy import NumpyPolicy
from paceline.workers.pool import Pool
from paceline.workers.transport import Message

_LONGEST_DELAY = 0.025  # Seconds. Shorter delays of several rounds are merged into one.


class RolloutBatch(NamedTuple):
    """All that was collected between two calls of `cut`. Self-play's opponents are left out."""

    segments: dict[str, Segment]
    steps: dict[str, int]
    info: dict[str, tuple[float, float]]
    matches: list[Match]
    offline_steps: int = 0
    """Offline: each policy's steps, for which there are no rows."""
    messages: Sequence[Message] = ()
    final_infos: Mapping[Ending, Info] = {}

    def infos_by_row(self, behaviour: str) -> dict[int, Info]:
        """The last `info` of each episode that has one, by the index of its last row."""
        if not self.final_infos:
            return {}
        rows, decisions = self.segments[behaviour]
        ends = np.flatnonzero(rows["status"] > Status.MIDDLE)
        columns = ends, decisions["round"][ends], rows["env"][ends], rows["agent"][ends]
        each = zip(*(column.tolist() for column in columns), strict=True)
        return {row: self.final_infos.get(Ending(behaviour, *who), {}) for row, *who in each}


class Pacing(Protocol):
    """Slows collecting to the learner's speed. `training.pacer` has the details."""

    def before_rounds(self, rounds_left: int, most: int) -> int:
        """Wait, and return how many rounds to play now."""

    def seconds_to_fill(self) -> float:
        """How long the rest of the segment may take."""


class Unpaced:
    """A `Pacing` that never waits."""

    def before_rounds(self, rounds_left: int, most: int) -> int:
        return most

    def seconds_to_fill(self) -> float:
        return 0.0


class Collector(Protocol):
    """Where the loop gets its steps: from envs here, from a cluster, or from a recording."""

    steps: int
    seconds: dict[str, float]

    def advance(self, snapshot: PolicySnapshot, steps: float, pacer: Pacing) -> None:
        """Play some rounds, but none after the one that makes up `steps` more."""

    def take_batch(self) -> RolloutBatch:
        """Take what was collected since the last call."""


class LocalCollector:
    def __init__(
        self,
        pool: Pool,
        state_sizes: Mapping[str, StateSize],
        snapshot: PolicySnapshot,
        seed: int,
        thread: WatchedThread,
        first_round: int = 0,
        in_lockstep: bool = True,
        deterministic: bool = False,
    ) -> None:
        """Unless `in_lockstep`, no worker waits for another."""
        self._pool, self._in_lockstep, self._deterministic = pool, in_lockstep, deterministic
        self._thread, specs = thread, pool.description.specs
        self._histories = {name: size.history for name, size in state_sizes.items()}
        widths = {name: size.total for name, size in state_sizes.items()}
        self._slots = {
            name: AgentSlots(spec, pool.envs, widths[name], seeds.derive(seed, "actions", name))
            for name, spec in specs.items()
        }
        in_self_play = () if snapshot.team is None else self._slots.items()
        self._matchmakers = {name: Matchmaker(name, slots.count) for name, slots in in_self_play}
        self.steps = 0
        """Of the agents that learn."""
        self.seconds = {"env": 0.0, "acting": 0.0}
        self._first_round = self._round = first_round
        sizes = (RolloutLength.limit(x, widths[name], pool.envs) for name, x in specs.items())
        self._rollout_length = RolloutLength(min(sizes), len(pool.workers))
        self._env_params = snapshot.env_params
        self._parts: dict[str, list[Segment]] = {name: [] for name in specs}
        self._counts = dict.fromkeys(specs, 0)
        self._latest: dict[str, Segment] = {}
        self._final_infos: dict[Ending, Info] = {}
        self._receive(snapshot, from_all=True)

    def advance(self, snapshot: PolicySnapshot, steps: float, pacer: Pacing) -> None:
        rounds = self._round - self._first_round - 1
        left = math.ceil(steps * rounds / self.steps if self.steps else steps / self._pool.envs)
        most = min(self.most_rounds(snapshot), math.ceil(steps / self._pool.envs))
        self.play(snapshot, pacer.before_rounds(left, most))

    def most_rounds(self, snapshot: PolicySnapshot) -> int:
        """How many rounds to `play` at once. It depends on timing, but does not alter results."""
        is_numpy = all(isinstance(x, NumpyPolicy) for x in snapshot.policies.values())
        return self._rollout_length.rounds if is_numpy else 1

    def play(self, snapshot: PolicySnapshot, rounds: int = 1) -> None:
        """Step every env `rounds` times."""
        if 1 < rounds < MIN_ROUNDS:
            for _ in range(rounds):
                self.play(snapshot)
            return
        self._thread.begin("acting")
        began = time.perf_counter()
        policies, matchmakers = snapshot.policies, self._matchmakers
        actions = {
            k: slots.decide(policies[k], self._latest[k], self._deterministic, matchmakers.get(k))
            for k, slots in self._slots.items()
        }
        decided = time.perf_counter()
        self._thread.begin("waiting for the envs", is_timed=False)
        if snapshot.env_params is not self._env_params:
            self._env_params = snapshot.env_params
            self._pool.broadcast(dict(snapshot.env_params))
        if rounds > 1:
            self._roll_out(snapshot, actions, rounds - 1)
        else:
            self._pool.send(actions)
        self._receive(snapshot, self._in_lockstep)
        ended = time.perf_counter()
        self.seconds["acting"] += decided - began
        self.seconds["env"] += ended - decided
        self._rollout_length.adapt(rounds, ended - began)

    def take_batch(self) -> RolloutBatch:
        parts, self._parts = self._parts, {name: [] for name in self._parts}
        counts, self._counts = self._counts, dict.fromkeys(self._counts, 0)
        for name in (name for name in parts if not parts[name]):
            parts[name] = [self._stored(name, Segment(*(x[:0] for x in self._latest[name])))]
        segments = {name: Segment.merge(own) for name, own in parts.items()}
        matches = [match for x in self._matchmakers.values() for match in x.take_matches()]
        info, messages = self._pool.state.info.take(), self._pool.take_messages()
        infos, self._final_infos = self._final_infos, {}
        return RolloutBatch(segments, counts, info, matches, messages=messages, final_infos=infos)

    def _roll_out(
        self, snapshot: PolicySnapshot, actions: Mapping[str, Records], rounds: int
    ) -> None:
        """Send `actions`, and have the workers act for `rounds` more. `_receive` gets the last."""
        ((name, slots),) = self._slots.items()
        policy, pool, last = snapshot.policies[name], self._pool, self._round + rounds
        while True:
            pool.send(actions, rollout=slots.rollout_request(policy), rounds=rounds)
            unfinished = pool.receive_unfinished()
            for chunk in pool.take_chunks():
                self._keep(name, slots.add_chunk(chunk, last - chunk.rounds_left), snapshot)
            if unfinished is None:
                break
            rows, left = unfinished[0][name], unfinished[1]
            arrived = slots.with_decisions(rows, last - np.array([left[x] for x in rows["env"]]))
            self._keep(name, arrived, snapshot)
            actions = {name: slots.decide(policy, arrived, self._deterministic)}
        self._round = last

    def _receive(self, snapshot: PolicySnapshot, from_all: bool) -> None:
        all_rows = self._pool.receive(from_all)
        self._final_infos |= self._pool.take_final_infos(self._round)
        for name, slots in self._slots.items():
            kept = self._latest[name] = slots.with_decisions(all_rows[name], self._round)
            if matchmaker := self._matchmakers.get(name):
                learns = matchmaker.follow(kept.rows, slots.index(kept.rows), snapshot)
                kept = select(kept, learns.nonzero()[0])
            self._keep(name, kept, snapshot)
        self._round += 1

    def _stored(self, name: str, segment: Segment) -> Segment:
        return without_history(segment, self._pool.description.specs[name], self._histories[name])

    def _keep(self, name: str, segment: Segment, snapshot: PolicySnapshot) -> None:
        self._parts[name].append(self._stored(name, segment))
        if name not in snapshot.frozen:
            rows = segment.rows
            steps = len(rows) if are_all_middle(rows) else int(completes_step(rows).sum())
            self._counts[name] += steps
            self.steps += steps


class OfflineCollector:
    """For offline learning: it gives no rows, but counts steps, which schedule the updates."""

    def __init__(self, agents: Mapping[str, Agent]) -> None:
        self.steps, self.seconds = 0, {"env": 0.0, "acting": 0.0}
        self._each = 0  # Each policy's steps since the last cut.
        blank = {name: blank_segment(x.spec, x.memory) for name, x in agents.items()}
        self._empty = {name: Segment(x.rows[:0], x.decisions[:0]) for name, x in blank.items()}

    def advance(self, snapshot: PolicySnapshot, steps: float, pacer: Pacing) -> None:
        pacer.before_rounds(1, 1)
        each = math.ceil(steps / len(self._empty))
        self._each, self.steps = self._each + each, self.steps + each * len(self._empty)

    def take_batch(self) -> RolloutBatch:
        each, self._each = self._each, 0
        return RolloutBatch(self._empty, dict.fromkeys(self._empty, each), {}, [], each)


def burst_rounds(delay: float, most: int) -> int:
    """How many rounds to play back to back, when each should be delayed by `delay` seconds."""
    return max(1, int(_LONGEST_DELAY / delay)) if delay * most > _LONGEST_DELAY else most
