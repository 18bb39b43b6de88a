"""A node's part of a run: a supervised pool and a collector, which the trainer calls remotely."""

import collections
import pickle
import threading
import time
from collections.abc import Mapping
from concurrent import futures
from typing import Any, NamedTuple

from paceline.actors.agent_slots import compile_acting
from paceline.actors.collector import LocalCollector, RolloutBatch, burst_rounds
from paceline.actors.policy_snapshot import PolicySnapshot
from paceline.core.events import Event
from paceline.core.policy import StateSize
from paceline.errors import InputError, RunError
from paceline.nets import cache, runtime
from paceline.supervision.threads import WatchedThread
from paceline.workers import stacks
from paceline.workers.env_factory import PickledEnvFactory
from paceline.workers.faults import Halted, Limits, Supervision
from paceline.workers.pool import Pool
from paceline.workers.transport import EnvDescription

_ANSWER_SECONDS = 0.5
_MAX_PRINTED = 256  # Pieces of the envs' output in one answer.


class RemoteWorkerConfig(NamedTuple):
    env_factory: PickledEnvFactory
    envs: int
    """Of the whole run."""
    share: range
    workers: int
    seed: int
    limits: Limits
    threads: int


class RemoteStatus(NamedTuple):
    is_done: bool
    result: Any
    error: BaseException | None
    events: list[Event]
    printed: str
    restarts: int
    longest_wait: float
    activity: list[dict[str, Any]] | None
    """Only now and then."""
    stuck: tuple[float, str]
    """For how long a call that has no deadline of its own has lasted, and its stack."""


class RemoteWorker:
    """A Ray actor. Calls run on another thread, so that `exchange` can always answer."""

    def __init__(self) -> None:
        self._thread, self._halt = WatchedThread("acting", lambda error: None), threading.Event()
        self._events = collections.deque[Event]()
        self._printed = collections.deque[str](maxlen=_MAX_PRINTED)
        self._pool: Pool | None = None
        self._call: futures.Future[Any] = futures.Future()
        self._described_at = 0.0

    def exchange(self, name: str = "", arguments: bytes = b"") -> RemoteStatus:
        """Start the named method, if one is named, and report on the method that is running."""
        if name == "close":
            self._halt.set()
        if name:
            method = getattr(self, f"_{name}")
            self._call = self._thread.submit("acting", lambda: method(*pickle.loads(arguments)))
        is_done = bool(futures.wait([self._call], _ANSWER_SECONDS).done)
        error = self._call.exception() if is_done else None
        if error is not None and not isinstance(error, InputError | RunError):
            error = RunError(f"{error!r}\n{stacks.render(stacks.of_exception(error))}")
        pool, doing, now, activity = self._pool, self._thread.activity, time.monotonic(), None
        if pool is not None and now > self._described_at + 1:
            self._described_at, activity = now, pool.activity()
        is_busy = doing.is_timed and not is_done
        return RemoteStatus(
            is_done,
            self._call.result() if is_done and error is None else None,
            error,
            _drained(self._events),
            "".join(_drained(self._printed)),
            pool.restarts if pool else 0,
            pool.longest_wait if pool else 0.0,
            activity,
            (now - doing.since, stacks.render(self._thread.stack())) if is_busy else (0.0, ""),
        )

    def _open(self, config: RemoteWorkerConfig, env_params: Any) -> EnvDescription:
        cache.want()
        runtime.start(config.threads)
        watch = Supervision(config.limits, self._events.append, self._printed.append, self._halt)
        env_factory, envs, share, workers, seed, *_ = config
        self._pool = pool = Pool(env_factory, envs, workers, seed, watch, share)
        self._thread.begin("starting the envs", is_timed=False)
        return pool.open(env_params)

    def _begin(
        self,
        state_sizes: Mapping[str, StateSize],
        snapshot: PolicySnapshot,
        seed: int,
        first_round: int,
    ) -> None:
        pool = self._pool
        assert pool is not None
        for name, spec in pool.description.specs.items():  # Before any env is kept waiting.
            compile_acting(snapshot.policies[name], spec, state_sizes[name], pool.envs, False)
        self._collector = LocalCollector(
            pool, state_sizes, snapshot, seed, self._thread, first_round
        )
        self._snapshot = snapshot

    def _play(
        self, snapshot: PolicySnapshot | None, rounds: int, seconds: float
    ) -> tuple[RolloutBatch, float]:
        """Spread the rounds over at least `seconds`. Also returns the time spent acting."""
        self._snapshot, began = snapshot or self._snapshot, time.monotonic()
        acting = self._collector.seconds["acting"]
        done, burst = 0, burst_rounds(seconds / rounds, rounds)
        while done < rounds:
            delay = began + seconds * done / rounds - time.monotonic()
            if self._halt.wait(delay) if delay > 0.001 else self._halt.is_set():
                raise Halted
            count = min(self._collector.most_rounds(self._snapshot), burst, rounds - done)
            self._collector.play(self._snapshot, count)
            done += count
        batch = self._collector.take_batch()
        # The trainer knows the opponents' weights already.
        for at, match in enumerate(batch.matches):
            opponents = tuple(x._replace(policy=None) for x in match.opponents)
            batch.matches[at] = match._replace(opponents=opponents)
        return batch, self._collector.seconds["acting"] - acting

    def _close(self, is_hurried: bool) -> None:
        self._thread.begin("closing the envs", is_timed=False)
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close(is_hurried)


def _drained(items: collections.deque[Any]) -> list[Any]:
    return [items.popleft() for _ in range(len(items))]
