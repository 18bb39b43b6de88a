"""A collector whose envs are on other nodes. It gives the very segments that a local one would."""

import math
import time
from collections.abc import Mapping

import numpy as np

from paceline.data.rows import Segment
from paceline.data.tally import Tally
from paceline.runs.background import Background
from paceline.training.cluster.fleet import Fleet, Order, order
from paceline.training.collector import Haul
from paceline.training.lineup import Lineup
from paceline.training.pacer import Pacer
from paceline.workers.exchange import lost_rows


class RemoteCollector:
    def __init__(
        self,
        fleet: Fleet,
        memories: Mapping[str, int],
        lineup: Lineup,
        seed: int,
        thread: Background,
        first_round: int,
    ) -> None:
        self._fleet, self._memories, self._seed, self._thread = fleet, memories, seed, thread
        self._specs, self._lineup = fleet.description.specs, lineup
        self.steps, self.seconds = 0, {"env": 0.0, "acting": 0.0}
        self._first_round = self._round = first_round
        self._hauls: list[Haul] = []
        thread.begin("waiting for the cluster", is_timed=False)
        fleet.carry_out([order("begin", memories, lineup, seed, first_round)])

    def advance(self, lineup: Lineup, steps: float, pacer: Pacer) -> None:
        """As many rounds as are sure to be needed: with a fixed number of agents, the segment."""
        seats = sum(x.max_agents for name, x in self._specs.items() if name not in lineup.frozen)
        rounds = math.ceil(steps / (self._fleet.envs * seats))
        expected = rounds * self.steps / (self._round - self._first_round) if self.steps else steps
        seconds, began = pacer.seconds_to_fill() * min(1, expected / steps), time.perf_counter()
        news, self._lineup = None if lineup is self._lineup else lineup, lineup

        def catch_up(share: range) -> list[Order]:
            self._hauls.append(self._loss_of(share))
            begin = order("begin", self._memories, lineup, self._seed + self._round, self._round)
            return [begin, order("play", None, rounds, 0.0)]

        self._thread.begin("waiting for the cluster", is_timed=False)
        self._fleet.announce(dict(lineup.env_params))
        hauls, acting = zip(
            *self._fleet.carry_out([order("play", news, rounds, seconds)], catch_up), strict=True
        )
        self._hauls += hauls
        self._round += rounds
        self.steps += sum(sum(haul.steps.values()) for haul in hauls)
        self.seconds["acting"] += max(acting)
        self.seconds["env"] += max(0, time.perf_counter() - began - seconds - max(acting))

    def cut(self) -> Haul:
        hauls, self._hauls, info = self._hauls or [self._loss_of(range(0))], [], Tally()
        segments = {k: Segment.merge([haul.segments[k] for haul in hauls]) for k in self._specs}
        for haul in hauls:
            info.merge(haul.info)
        steps = {name: sum(haul.steps[name] for haul in hauls) for name in self._specs}
        return Haul(segments, steps, info.take(), [x for haul in hauls for x in haul.matches])

    def _loss_of(self, share: range) -> Haul:
        segments = {}
        for name, spec in self._specs.items():
            rows = lost_rows(spec, share)
            segments[name] = Segment(
                rows, np.zeros(len(rows), spec.decision_dtype(self._memories[name]))
            )
            segments[name].decisions["round"] = self._round
        return Haul(segments, dict.fromkeys(segments, 0), {}, [])
