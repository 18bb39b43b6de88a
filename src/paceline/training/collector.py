"""Acting: turns lineups, which never change, into segments, which never change."""

import math
import time
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from paceline.data import seeds
from paceline.data.batching import select
from paceline.data.policy import LARGEST_BLOCK, Policy, decide
from paceline.data.rows import (
    Array,
    Records,
    Segment,
    are_all_middle,
    completes_step,
    needs_action,
    observations,
)
from paceline.data.specs import Spec
from paceline.runs.background import Background
from paceline.training.lineup import Lineup, Match, Matchmaker
from paceline.training.pacer import Pacer
from paceline.workers.pool import Pool

_SPARSE_BLOCK, _SPARSE_STRIDE = 32, 13


class Seats:
    """One behaviour's agents across all envs: what each chose last, and its random keys."""

    def __init__(self, spec: Spec, envs: int, memory: int, seed: int) -> None:
        self._spec, self.count = spec, envs * spec.max_agents
        self._block = min(self.count, _SPARSE_BLOCK if spec.open_ended else LARGEST_BLOCK)
        self._last = np.zeros(self.count, spec.decision_dtype(memory))
        self._blank = np.zeros((), self._last.dtype)
        self._in_order = np.arange(self.count, dtype=np.int32).tobytes()
        # A game fills its lowest seats first, so each game's begin at another place.
        stride = _SPARSE_STRIDE if spec.open_ended else spec.max_agents
        self._places = np.add.outer(stride * np.arange(envs), np.arange(spec.max_agents)).ravel()
        self._places %= self._block
        # A key is its seat's own number plus a count of decisions, wherever the env runs.
        self._keys = np.array([seeds.derive(seed, seat) for seat in range(self.count)], np.uint64)

    def arrivals(self, rows: Records, round_number: int) -> Segment:
        """`rows`, each with the decision that led to it."""
        decisions = self._last.take(self.index(rows))
        if not are_all_middle(rows):
            decisions[~completes_step(rows)] = self._blank
        decisions["round"] = round_number
        return Segment(rows, decisions)

    def decide(
        self,
        policy: Policy,
        arrived: Segment,
        deterministic: bool,
        matchmaker: Matchmaker | None = None,
    ) -> Records:
        """Actions for those rows that need one."""
        rows, led_here = arrived
        if not are_all_middle(rows):
            rows, led_here = select(arrived, needs_action(rows).nonzero()[0])
        chosen, seats = np.empty(len(rows), self._last.dtype), self.index(rows)
        if len(rows):
            keys = self._keys.take(seats) + 1
            self._keys.put(seats, keys)
            inputs = observations(rows), rows["mask"].copy(), led_here["memory"], _as_pairs(keys)
            if matchmaker is None and len(rows) == self.count and self._are_in_order(seats):
                decide(policy, self._spec, inputs, deterministic, self._block, chosen)
            else:
                everyone = [(policy, list(range(len(rows))))]
                for player, own in matchmaker.players(seats, policy) if matchmaker else everyone:
                    self._decide_in_place(
                        player, np.array(own), seats, inputs, deterministic, chosen
                    )
            self._last.put(seats, chosen)
        actions: Records = chosen["action"]
        return actions

    def _are_in_order(self, seats: Array) -> bool:
        return not self._spec.open_ended and seats.tobytes() == self._in_order

    def _decide_in_place(
        self,
        policy: Policy,
        rows: Array,
        seats: Array,
        inputs: tuple[Any, ...],
        deterministic: bool,
        into: Records,
    ) -> None:
        """Each seat keeps its own place in a block, since a row's last bits depend on that too.

        So its action is the same whichever other agents are deciding, here or on another node.
        """
        answers = np.empty(self._block, into.dtype)
        while len(rows):
            places, first = np.unique(self._places[seats[rows]], return_index=True)
            block = np.full(self._block, rows[0])
            block[places] = rows[first]
            padded = tuple(select(x, block) for x in inputs)
            decide(policy, self._spec, padded, deterministic, self._block, answers)
            into[rows[first]] = answers[places]
            rows = np.delete(rows, first)

    def index(self, rows: Records) -> Array:
        envs: Array = rows["env"]
        return envs if self._spec.max_agents == 1 else envs * self._spec.max_agents + rows["agent"]


def _as_pairs(keys: Array) -> Array:
    """[N] uint64 -> [N, 2] uint32"""
    return keys.view(np.uint32).reshape(-1, 2)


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
        self._env_params = lineup.env_params
        self._parts: dict[str, list[Segment]] = {name: [] for name in specs}
        self._counts = dict.fromkeys(specs, 0)
        self._latest: dict[str, Segment] = {}
        self._receive(lineup, from_all=True)

    def advance(self, lineup: Lineup, steps: float, pacer: Pacer) -> None:
        rounds = self._round - self._first_round - 1
        pacer.before_round(
            math.ceil(steps * rounds / self.steps if self.steps else steps / self._pool.envs)
        )
        self.play_round(lineup)

    def play_round(self, lineup: Lineup) -> None:
        """Advance every env once."""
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
        self._pool.send(actions)
        self._receive(lineup, self._in_lockstep)
        self.seconds["acting"] += decided - began
        self.seconds["env"] += time.perf_counter() - decided

    def cut(self) -> Haul:
        parts, self._parts = self._parts, {name: [] for name in self._parts}
        counts, self._counts = self._counts, dict.fromkeys(self._counts, 0)
        nothing = {name: Segment(*(x[:0] for x in part)) for name, part in self._latest.items()}
        segments = {name: Segment.join(parts[name] or [nothing[name]]) for name in parts}
        matches = [
            match
            for matchmaker in self._matchmakers.values()
            for match in matchmaker.take_matches()
        ]
        return Haul(segments, counts, self._pool.info.take(), matches)

    def _receive(self, lineup: Lineup, from_all: bool) -> None:
        all_rows = self._pool.receive(from_all)
        for name, seats in self._seats.items():
            kept = self._latest[name] = seats.arrivals(all_rows[name], self._round)
            if matchmaker := self._matchmakers.get(name):
                learns = matchmaker.follow(kept.rows, seats.index(kept.rows), lineup)
                kept = select(kept, learns.nonzero()[0])
            self._parts[name].append(kept)
            rows = kept.rows
            steps = len(rows) if are_all_middle(rows) else int(completes_step(rows).sum())
            if name not in lineup.frozen:
                self._counts[name] += steps
                self.steps += steps
        self._round += 1
