"""Acting: turns lineups, which never change, into segments, which never change."""

import math
import time
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from paceline.actors.agent_slots import AgentSlots
from paceline.actors.policy_snapshot import Match, Matchmaker, PolicySnapshot
from paceline.core import seeds
from paceline.core.batching import select
from paceline.core.rows import Records, Segment, are_all_middle, completes_step
from paceline.supervision.threads import WatchedThread
from paceline.worker_rollouts import actor
from paceline.worker_rollouts.numpy_policy import NumpyPolicy
from paceline.workers.pool import Pool

_LONGEST_DELAY = 0.025  # Seconds. Shorter delays of several rounds are taken as one.
_SHORTEST_STINT = 3  # Rounds. Fewer are not worth sending the policy for.
_LONGEST_SHARED_STINT = 32  # If one worker's env turns slow, the others wait for this many steps.


class RolloutBatch(NamedTuple):
    """All that was collected between two cuts. Self-play's opponents leave no rows or steps."""

    segments: dict[str, Segment]
    steps: dict[str, int]
    info: dict[str, tuple[float, float]]
    matches: list[Match]
    offline_steps: int = 0
    """Offline: each policy's steps, for which there are no rows."""


class Pacing(Protocol):
    """Slows collecting to the learner's speed. `training.pacer` has the details."""

    def before_rounds(self, rounds_left: int, most: int) -> int:
        """Wait, and return how many rounds to play now."""

    def seconds_to_fill(self) -> float:
        """How long the rest of the segment may take."""


class Collector(Protocol):
    """Where the loop gets its steps: from envs here, from a cluster, or from a recording."""

    steps: int
    seconds: dict[str, float]

    def advance(self, snapshot: PolicySnapshot, steps: float, pacer: Pacing) -> None:
        """Play some rounds, but none after the one that makes up `steps` more."""

    def cut(self) -> RolloutBatch: ...


class LocalCollector:
    def __init__(
        self,
        pool: Pool,
        memories: Mapping[str, int],
        snapshot: PolicySnapshot,
        seed: int,
        thread: WatchedThread,
        *,
        first_round: int = 0,
        in_lockstep: bool = True,
        deterministic: bool = False,
    ) -> None:
        """`memories` has the recurrent widths. Out of lockstep, no worker awaits another."""
        self._pool, self._in_lockstep, self._deterministic = pool, in_lockstep, deterministic
        self._thread, specs = thread, pool.description.specs
        self._seats = {
            name: AgentSlots(spec, pool.envs, memories[name], seeds.derive(seed, "actions", name))
            for name, spec in specs.items()
        }
        in_self_play = () if snapshot.team is None else self._seats.items()
        self._matchmakers = {name: Matchmaker(name, seats.count) for name, seats in in_self_play}
        self.steps = 0
        """Of the agents that learn."""
        self.seconds = {"env": 0.0, "acting": 0.0}
        self._first_round = self._round = first_round
        self._stint_rounds = 1
        self._longest_stint = min(
            actor.most_rounds(spec, memories[name], pool.envs) for name, spec in specs.items()
        )
        if pool.workers > 1:
            self._longest_stint = min(self._longest_stint, _LONGEST_SHARED_STINT)
        self._env_params = snapshot.env_params
        self._parts: dict[str, list[Segment]] = {name: [] for name in specs}
        self._counts = dict.fromkeys(specs, 0)
        self._latest: dict[str, Segment] = {}
        self._receive(snapshot, from_all=True)

    def advance(self, snapshot: PolicySnapshot, steps: float, pacer: Pacing) -> None:
        rounds = self._round - self._first_round - 1
        left = math.ceil(steps * rounds / self.steps if self.steps else steps / self._pool.envs)
        most = min(self.most_rounds(snapshot), math.ceil(steps / self._pool.envs))
        self.play(snapshot, pacer.before_rounds(left, most))

    def most_rounds(self, snapshot: PolicySnapshot) -> int:
        """How many `play` can take now. It depends on the clock, which no result does."""
        is_portable = all(isinstance(x, NumpyPolicy) for x in snapshot.policies.values())
        return self._stint_rounds if is_portable else 1

    def play(self, snapshot: PolicySnapshot, rounds: int = 1) -> None:
        """Advance every env that many times."""
        if 1 < rounds < _SHORTEST_STINT:
            for _ in range(rounds):
                self.play(snapshot)
            return
        self._thread.begin("acting")
        began = time.perf_counter()
        actions = {
            name: seats.decide(
                snapshot.policies[name],
                self._latest[name],
                self._deterministic,
                self._matchmakers.get(name),
            )
            for name, seats in self._seats.items()
        }
        decided = time.perf_counter()
        self._thread.begin("waiting for the envs", is_timed=False)
        if snapshot.env_params is not self._env_params:
            self._env_params = snapshot.env_params
            self._pool.broadcast(dict(snapshot.env_params))
        if rounds > 1:
            self._play_stint(snapshot, actions, rounds - 1)
        else:
            self._pool.send(actions)
        self._receive(snapshot, self._in_lockstep)
        ended = time.perf_counter()
        self.seconds["acting"] += decided - began
        self.seconds["env"] += ended - decided
        fitting = int(rounds * actor.USUAL_SECONDS / (ended - began))
        self._stint_rounds = max(1, min(fitting, 2 * self._stint_rounds, self._longest_stint))

    def cut(self) -> RolloutBatch:
        parts, self._parts = self._parts, {name: [] for name in self._parts}
        counts, self._counts = self._counts, dict.fromkeys(self._counts, 0)
        nothing = {name: Segment(*(x[:0] for x in part)) for name, part in self._latest.items()}
        segments = {name: Segment.merge(parts[name] or [nothing[name]]) for name in parts}
        matches = [
            match
            for matchmaker in self._matchmakers.values()
            for match in matchmaker.take_matches()
        ]
        return RolloutBatch(segments, counts, self._pool.info.take(), matches)

    def _play_stint(
        self, snapshot: PolicySnapshot, actions: Mapping[str, Records], rounds: int
    ) -> None:
        """These actions and that many rounds more, whose last is left for `_receive`."""
        ((name, seats),) = self._seats.items()
        policy, pool, last = snapshot.policies[name], self._pool, self._round + rounds
        while True:
            pool.send(actions, stint=seats.stint(policy), rounds=rounds)
            behind = pool.receive_behind()
            for log in pool.take_logs():
                self._keep(name, seats.catch_up(log, last - log.owed), snapshot)
            if behind is None:
                break
            rows, owed = behind[0][name], behind[1]
            arrived = seats.arrivals(rows, last - np.array([owed[env] for env in rows["env"]]))
            self._keep(name, arrived, snapshot)
            actions = {name: seats.decide(policy, arrived, self._deterministic)}
        self._round = last

    def _receive(self, snapshot: PolicySnapshot, from_all: bool) -> None:
        all_rows = self._pool.receive(from_all)
        for name, seats in self._seats.items():
            kept = self._latest[name] = seats.arrivals(all_rows[name], self._round)
            if matchmaker := self._matchmakers.get(name):
                learns = matchmaker.follow(kept.rows, seats.index(kept.rows), snapshot)
                kept = select(kept, learns.nonzero()[0])
            self._keep(name, kept, snapshot)
        self._round += 1

    def _keep(self, name: str, segment: Segment, snapshot: PolicySnapshot) -> None:
        self._parts[name].append(segment)
        if name not in snapshot.frozen:
            rows = segment.rows
            steps = len(rows) if are_all_middle(rows) else int(completes_step(rows).sum())
            self._counts[name] += steps
            self.steps += steps


def burst_rounds(delay: float, most: int) -> int:
    """How many rounds may take their delays together, and then be played with none."""
    return max(1, int(_LONGEST_DELAY / delay)) if delay * most > _LONGEST_DELAY else most
