"""Acting: turns lineups, which never change, into segments, which never change."""

import math
import time
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from paceline.data import seeds
from paceline.data.batching import select
from paceline.data.portable import PortablePolicy
from paceline.data.rows import Records, Segment, are_all_middle, completes_step
from paceline.runs.background import Background
from paceline.training.lineup import Lineup, Match, Matchmaker
from paceline.training.pacer import Pacer
from paceline.training.seats import Seats
from paceline.workers import stint
from paceline.workers.pool import Pool

_SHORTEST_STINT = 3  # Rounds. Fewer are not worth sending the policy for.
_LONGEST_SHARED_STINT = 32  # If one worker's env turns slow, the others wait for this many steps.


class Haul(NamedTuple):
    """All that was collected between two cuts. Self-play's opponents leave no rows or steps."""

    segments: dict[str, Segment]
    steps: dict[str, int]
    info: dict[str, tuple[float, float]]
    matches: list[Match]
    revisited: int = 0
    """Offline: each policy's steps, for which there are no rows."""


class Collecting(Protocol):
    """Where the loop gets its steps: from envs here, from a cluster, or from a recording."""

    steps: int
    seconds: dict[str, float]

    def advance(self, lineup: Lineup, steps: float, pacer: Pacer) -> None:
        """Play some rounds, but none after the one that makes up `steps` more."""

    def cut(self) -> Haul: ...


class Collector:
    def __init__(
        self,
        pool: Pool,
        memories: Mapping[str, int],
        lineup: Lineup,
        seed: int,
        thread: Background,
        *,
        first_round: int = 0,
        in_lockstep: bool = True,
        deterministic: bool = False,
    ) -> None:
        """`memories` has the recurrent widths. Out of lockstep, no worker awaits another."""
        self._pool, self._in_lockstep, self._deterministic = pool, in_lockstep, deterministic
        self._thread, specs = thread, pool.description.specs
        self._seats = {
            name: Seats(spec, pool.envs, memories[name], seeds.derive(seed, "actions", name))
            for name, spec in specs.items()
        }
        in_self_play = () if lineup.team is None else self._seats.items()
        self._matchmakers = {name: Matchmaker(name, seats.count) for name, seats in in_self_play}
        self.steps = 0
        """Of the agents that learn."""
        self.seconds = {"env": 0.0, "acting": 0.0}
        self._first_round = self._round = first_round
        self._stint_rounds = 1
        self._longest_stint = min(
            stint.most_rounds(spec, memories[name], pool.envs) for name, spec in specs.items()
        )
        if pool.workers > 1:
            self._longest_stint = min(self._longest_stint, _LONGEST_SHARED_STINT)
        self._env_params = lineup.env_params
        self._parts: dict[str, list[Segment]] = {name: [] for name in specs}
        self._counts = dict.fromkeys(specs, 0)
        self._latest: dict[str, Segment] = {}
        self._receive(lineup, from_all=True)

    def advance(self, lineup: Lineup, steps: float, pacer: Pacer) -> None:
        rounds = self._round - self._first_round - 1
        left = math.ceil(steps * rounds / self.steps if self.steps else steps / self._pool.envs)
        most = min(self.most_rounds(lineup), math.ceil(steps / self._pool.envs))
        self.play(lineup, pacer.before_rounds(left, most))

    def most_rounds(self, lineup: Lineup) -> int:
        """How many `play` can take now. It depends on the clock, which no result does."""
        is_portable = all(isinstance(x, PortablePolicy) for x in lineup.policies.values())
        return self._stint_rounds if is_portable else 1

    def play(self, lineup: Lineup, rounds: int = 1) -> None:
        """Advance every env that many times."""
        if 1 < rounds < _SHORTEST_STINT:
            for _ in range(rounds):
                self.play(lineup)
            return
        self._thread.begin("acting")
        began = time.perf_counter()
        actions = {
            name: seats.decide(
                lineup.policies[name],
                self._latest[name],
                self._deterministic,
                self._matchmakers.get(name),
            )
            for name, seats in self._seats.items()
        }
        decided = time.perf_counter()
        self._thread.begin("waiting for the envs", is_timed=False)
        if lineup.env_params is not self._env_params:
            self._env_params = lineup.env_params
            self._pool.announce(dict(lineup.env_params))
        if rounds > 1:
            self._play_stint(lineup, actions, rounds - 1)
        else:
            self._pool.send(actions)
        self._receive(lineup, self._in_lockstep)
        ended = time.perf_counter()
        self.seconds["acting"] += decided - began
        self.seconds["env"] += ended - decided
        fitting = int(rounds * stint.USUAL_SECONDS / (ended - began))
        self._stint_rounds = max(1, min(fitting, 2 * self._stint_rounds, self._longest_stint))

    def cut(self) -> Haul:
        parts, self._parts = self._parts, {name: [] for name in self._parts}
        counts, self._counts = self._counts, dict.fromkeys(self._counts, 0)
        nothing = {name: Segment(*(x[:0] for x in part)) for name, part in self._latest.items()}
        segments = {name: Segment.merge(parts[name] or [nothing[name]]) for name in parts}
        matches = [
            match
            for matchmaker in self._matchmakers.values()
            for match in matchmaker.take_matches()
        ]
        return Haul(segments, counts, self._pool.info.take(), matches)

    def _play_stint(self, lineup: Lineup, actions: Mapping[str, Records], rounds: int) -> None:
        """These actions and that many rounds more, whose last is left for `_receive`."""
        ((name, seats),) = self._seats.items()
        policy, pool, last = lineup.policies[name], self._pool, self._round + rounds
        while True:
            pool.send(actions, stint=seats.stint(policy), rounds=rounds)
            behind = pool.receive_behind()
            for log in pool.take_logs():
                self._keep(name, seats.catch_up(log, last - log.owed), lineup)
            if behind is None:
                break
            rows, owed = behind[0][name], behind[1]
            arrived = seats.arrivals(rows, last - np.array([owed[env] for env in rows["env"]]))
            self._keep(name, arrived, lineup)
            actions = {name: seats.decide(policy, arrived, self._deterministic)}
        self._round = last

    def _receive(self, lineup: Lineup, from_all: bool) -> None:
        all_rows = self._pool.receive(from_all)
        for name, seats in self._seats.items():
            kept = self._latest[name] = seats.arrivals(all_rows[name], self._round)
            if matchmaker := self._matchmakers.get(name):
                learns = matchmaker.follow(kept.rows, seats.index(kept.rows), lineup)
                kept = select(kept, learns.nonzero()[0])
            self._keep(name, kept, lineup)
        self._round += 1

    def _keep(self, name: str, segment: Segment, lineup: Lineup) -> None:
        self._parts[name].append(segment)
        if name not in lineup.frozen:
            rows = segment.rows
            steps = len(rows) if are_all_middle(rows) else int(completes_step(rows).sum())
            self._counts[name] += steps
            self.steps += steps
