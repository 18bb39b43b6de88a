"""Acting: turns policies, which never change, into segments, which never change."""

import time
from collections.abc import Callable, Mapping

import numpy as np

from paceline.data import seeds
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
from paceline.workers.pool import Pool


class Seats:
    """One behaviour's agents across all envs: what each chose last, and its random keys."""

    def __init__(self, spec: Spec, envs: int, memory: int, seed: int) -> None:
        self._spec, count = spec, envs * spec.max_agents
        self._block = min(count, LARGEST_BLOCK)
        self._last = np.zeros(count, spec.decision_dtype(memory))
        self._blank = np.zeros((), self._last.dtype)
        # A key is its seat's own number plus a count of decisions, wherever the env runs.
        self._keys = np.array([seeds.derive(seed, seat) for seat in range(count)], np.uint64)

    def arrivals(self, rows: Records) -> tuple[Segment, int]:
        """`rows`, each with the decision that led to it, and how many steps they complete."""
        decisions, steps = self._last.take(self._index(rows)), len(rows)
        if not are_all_middle(rows):
            is_step = completes_step(rows)
            decisions[~is_step], steps = self._blank, int(np.count_nonzero(is_step))
        return Segment(rows, decisions), steps

    def decide(self, policy: Policy, arrived: Segment, deterministic: bool) -> Records:
        """Actions for those rows that need one."""
        rows, led_here = arrived
        if not are_all_middle(rows):
            waiting = needs_action(rows).nonzero()[0]
            rows, led_here = rows.take(waiting), led_here.take(waiting)
        chosen, seats = np.empty(len(rows), self._last.dtype), self._index(rows)
        actions: Records = chosen["action"]
        if len(rows):
            keys = self._keys.take(seats) + 1
            self._keys.put(seats, keys)
            inputs = observations(rows), rows["mask"].copy(), led_here["memory"], _as_pairs(keys)
            decide(policy, inputs, deterministic, self._block, chosen)
            self._last.put(seats, chosen)
        return actions

    def _index(self, rows: Records) -> Array:
        envs: Array = rows["env"]
        return envs if self._spec.max_agents == 1 else envs * self._spec.max_agents + rows["agent"]


def _as_pairs(keys: Array) -> Array:
    """[N] uint64 -> [N, 2] uint32"""
    return keys.view(np.uint32).reshape(-1, 2)


class Collector:
    def __init__(
        self,
        pool: Pool,
        memories: Mapping[str, int],
        seed: int,
        thread: Background,
        *,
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
        self.most_steps_per_round = pool.envs * sum(spec.max_agents for spec in specs.values())
        self.steps, self.info = 0, pool.info
        self.seconds = {"env": 0.0, "acting": 0.0}
        self._parts: dict[str, list[Segment]] = {name: [] for name in specs}
        self._latest: dict[str, Segment] = {}
        self._receive(from_all=True)

    def collect(
        self,
        policies: Mapping[str, Policy],
        rounds: int,
        before_round: Callable[[int], None] = lambda rounds_left: None,
    ) -> None:
        """Advance every env `rounds` times. `before_round` may delay, but decides nothing."""
        for rounds_left in range(rounds, 0, -1):
            before_round(rounds_left)
            self._thread.begin("acting")
            began = time.perf_counter()
            actions = {
                name: seats.decide(policies[name], self._latest[name], self._deterministic)
                for name, seats in self._seats.items()
            }
            decided = time.perf_counter()
            self._thread.begin("waiting for the envs", is_timed=False)
            self._pool.send(actions)
            self._receive(self._in_lockstep)
            self.seconds["acting"] += decided - began
            self.seconds["env"] += time.perf_counter() - decided

    def cut(self) -> dict[str, Segment]:
        """Each behaviour's experience since the last cut."""
        parts, self._parts = self._parts, {name: [] for name in self._parts}
        nothing = {name: Segment(*(x[:0] for x in part)) for name, part in self._latest.items()}
        return {name: Segment.join(parts[name] or [nothing[name]]) for name in parts}

    def _receive(self, from_all: bool) -> None:
        rows = self._pool.receive(from_all)
        for name, seats in self._seats.items():
            self._latest[name], steps = seats.arrivals(rows[name])
            self._parts[name].append(self._latest[name])
            self.steps += steps
