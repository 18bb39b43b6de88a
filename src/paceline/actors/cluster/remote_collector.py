"""A collector whose envs are on other nodes. Its segments equal those of a local collector."""

import math
import time
from collections.abc import Mapping

import numpy as np

from paceline.actors.cluster.remote_pool import RemoteCall, RemotePool, remote_call
from paceline.actors.collector import Pacing, RolloutBatch
from paceline.actors.policy_snapshot import PolicySnapshot
from paceline.core.metrics import MetricAccumulator
from paceline.core.policy import StateSize
from paceline.core.rows import Segment
from paceline.supervision.threads import WatchedThread
from paceline.workers.transport import in_env_order, lost_rows


class RemoteCollector:
    def __init__(
        self,
        pool: RemotePool,
        state_sizes: Mapping[str, StateSize],
        snapshot: PolicySnapshot,
        seed: int,
        thread: WatchedThread,
        first_round: int,
    ) -> None:
        self._pool, self._state_sizes, self._seed, self._thread = pool, state_sizes, seed, thread
        self._specs, self._snapshot = pool.description.specs, snapshot
        self.steps, self.seconds = 0, {"env": 0.0, "acting": 0.0}
        self._first_round = self._round = first_round
        self._batches: list[RolloutBatch] = []
        thread.begin("waiting for the cluster", is_timed=False)
        pool.run([remote_call("begin", state_sizes, snapshot, seed, first_round)])

    def advance(self, snapshot: PolicySnapshot, steps: float, pacer: Pacing) -> None:
        """Plays the rounds that are sure to be needed: all, if the number of agents is fixed."""
        slots = sum(x.max_agents for name, x in self._specs.items() if name not in snapshot.frozen)
        rounds = math.ceil(steps / (self._pool.envs * slots))
        expected = rounds * self.steps / (self._round - self._first_round) if self.steps else steps
        seconds, began = pacer.seconds_to_fill() * min(1, expected / steps), time.perf_counter()
        changed, self._snapshot = None if snapshot is self._snapshot else snapshot, snapshot

        def recover(share: range) -> list[RemoteCall]:
            self._batches.append(self._lost_batch(share))
            seed = self._seed + self._round
            begin = remote_call("begin", self._state_sizes, snapshot, seed, self._round)
            return [begin, remote_call("play", None, rounds, 0.0)]

        self._thread.begin("waiting for the cluster", is_timed=False)
        self._pool.env_params = dict(snapshot.env_params)
        results = self._pool.run([remote_call("play", changed, rounds, seconds)], recover)
        batches, acting = zip(*results, strict=True)
        self._batches += batches
        self._round += rounds
        self.steps += sum(sum(batch.steps.values()) for batch in batches)
        self.seconds["acting"] += max(acting)
        self.seconds["env"] += max(0, time.perf_counter() - began - seconds - max(acting))

    def take_batch(self) -> RolloutBatch:
        batches, self._batches = self._batches or [self._lost_batch(range(0))], []
        segments = {k: Segment.merge([batch.segments[k] for batch in batches]) for k in self._specs}
        info = MetricAccumulator()
        for batch in batches:
            info.merge(batch.info)
        steps = {name: sum(batch.steps[name] for batch in batches) for name in self._specs}
        matches = [match for batch in batches for match in batch.matches]
        messages = in_env_order(x for batch in batches for x in batch.messages)
        infos = {ending: x for batch in batches for ending, x in batch.final_infos.items()}
        return RolloutBatch(segments, steps, info.take(), matches, 0, messages, infos)

    def _lost_batch(self, share: range) -> RolloutBatch:
        segments = {}
        for name, spec in self._specs.items():
            rows = lost_rows(spec, share)
            decisions = np.zeros(len(rows), spec.decision_dtype(self._state_sizes[name].memory))
            decisions["round"] = self._round
            segments[name] = Segment(rows, decisions)
        return RolloutBatch(segments, dict.fromkeys(segments, 0), {}, [])
