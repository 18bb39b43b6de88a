"""A collector whose envs are on other nodes. It gives the very segments that a local one would."""

import math
import time
from collections.abc import Mapping

import numpy as np

from paceline.actors.cluster.remote_pool import Order, RemotePool, order
from paceline.actors.collector import Pacing, RolloutBatch
from paceline.actors.policy_snapshot import PolicySnapshot
from paceline.core.metrics import MetricAccumulator
from paceline.core.rows import Segment
from paceline.supervision.threads import WatchedThread
from paceline.workers.transport import lost_rows


class RemoteCollector:
    def __init__(
        self,
        pool: RemotePool,
        memories: Mapping[str, int],
        snapshot: PolicySnapshot,
        seed: int,
        thread: WatchedThread,
        first_round: int,
    ) -> None:
        self._pool, self._memories, self._seed, self._thread = pool, memories, seed, thread
        self._specs, self._snapshot = pool.description.specs, snapshot
        self.steps, self.seconds = 0, {"env": 0.0, "acting": 0.0}
        self._first_round = self._round = first_round
        self._batches: list[RolloutBatch] = []
        thread.begin("waiting for the cluster", is_timed=False)
        pool.carry_out([order("begin", memories, snapshot, seed, first_round)])

    def advance(self, snapshot: PolicySnapshot, steps: float, pacer: Pacing) -> None:
        """As many rounds as are sure to be needed: with a fixed number of agents, the segment."""
        seats = sum(x.max_agents for name, x in self._specs.items() if name not in snapshot.frozen)
        rounds = math.ceil(steps / (self._pool.envs * seats))
        expected = rounds * self.steps / (self._round - self._first_round) if self.steps else steps
        seconds, began = pacer.seconds_to_fill() * min(1, expected / steps), time.perf_counter()
        news, self._snapshot = None if snapshot is self._snapshot else snapshot, snapshot

        def catch_up(share: range) -> list[Order]:
            self._batches.append(self._loss_of(share))
            begin = order("begin", self._memories, snapshot, self._seed + self._round, self._round)
            return [begin, order("play", None, rounds, 0.0)]

        self._thread.begin("waiting for the cluster", is_timed=False)
        self._pool.broadcast(dict(snapshot.env_params))
        batches, acting = zip(
            *self._pool.carry_out([order("play", news, rounds, seconds)], catch_up), strict=True
        )
        self._batches += batches
        self._round += rounds
        self.steps += sum(sum(batch.steps.values()) for batch in batches)
        self.seconds["acting"] += max(acting)
        self.seconds["env"] += max(0, time.perf_counter() - began - seconds - max(acting))

    def cut(self) -> RolloutBatch:
        batches, self._batches, info = (
            self._batches or [self._loss_of(range(0))],
            [],
            MetricAccumulator(),
        )
        segments = {k: Segment.merge([batch.segments[k] for batch in batches]) for k in self._specs}
        for batch in batches:
            info.merge(batch.info)
        steps = {name: sum(batch.steps[name] for batch in batches) for name in self._specs}
        return RolloutBatch(
            segments, steps, info.take(), [x for batch in batches for x in batch.matches]
        )

    def _loss_of(self, share: range) -> RolloutBatch:
        segments = {}
        for name, spec in self._specs.items():
            rows = lost_rows(spec, share)
            segments[name] = Segment(
                rows, np.zeros(len(rows), spec.decision_dtype(self._memories[name]))
            )
            segments[name].decisions["round"] = self._round
        return RolloutBatch(segments, dict.fromkeys(segments, 0), {}, [])
