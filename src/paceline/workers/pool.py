"""Many copies of an env, spread over supervised workers, stepped a round at a time."""

import itertools
import os
import pickle
import selectors
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline.core.clock import AwakeClock
from paceline.core.metrics import MetricAccumulator
from paceline.core.rows import Records, needs_action
from paceline.envs.source import EnvSource
from paceline.worker_rollouts.actor import RolloutChunk, RolloutRequest
from paceline.workers import process_tree, system
from paceline.workers.env_factory import PickledEnvFactory
from paceline.workers.faults import Halted, Supervision
from paceline.workers.handle import Shared, WorkerHandle
from paceline.workers.heartbeat import NO_ENV, Call
from paceline.workers.runners import ProcessRunner, Runner, ThreadRunner
from paceline.workers.transport import EnvDescription, seal

_TICK = 0.05
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class Pool:
    """Call `start`, then `receive` and `send` in turn, then `close`, all from one thread.

    A fault never reaches the caller, who sees only a LOST row and then a FIRST one, unless the
    env is past helping: then the call raises RunError.
    """

    def __init__(
        self,
        source: EnvSource | PickledEnvFactory,
        envs: int,
        workers: int,
        seed: int,
        supervision: Supervision,
        share: range | None = None,
    ) -> None:
        """`share` has the numbers of the envs to run here, if the rest run elsewhere."""
        self.envs, self._share = envs, share or range(envs)
        self._supervision, self._processes = supervision, min(workers, len(self._share))
        self._source = (
            PickledEnvFactory.pack(source) if workers and isinstance(source, EnvSource) else source
        )
        self._reaper: process_tree.Reaper | None = None
        self._launches = itertools.count()
        selector = selectors.DefaultSelector()
        self._shared = Shared(seed, supervision, self._launch, selector, MetricAccumulator())
        self._workers: list[WorkerHandle] = []
        self._answered: list[
            tuple[WorkerHandle, dict[str, int]]
        ] = []  # With each one's row counts.
        self._rows: dict[str, Records] = {}
        self._clock = AwakeClock()

    @property
    def description(self) -> EnvDescription:
        assert self._shared.description is not None, "known after the first `wait`"
        return self._shared.description

    @property
    def workers(self) -> int:
        return len(self._workers)

    @property
    def info(self) -> MetricAccumulator:
        """The numbers in the envs' `info`."""
        return self._shared.info

    @property
    def restarts(self) -> int:
        return self._shared.restarts

    @property
    def resets(self) -> int:
        """How often an env has ended all its agents, and so begun again."""
        return self._shared.resets

    @property
    def longest_wait(self) -> float:
        """The longest that any worker has stood idle between two steps, in seconds."""
        return max((worker.longest_wait for worker in self._workers), default=0.0)

    def open(self, env_params: Any = None) -> EnvDescription:
        """Start the envs with these parameters, and wait for their first rows."""
        if env_params is not None:
            self.broadcast(env_params)
        self.start()
        self.wait()
        return self.description

    def start(self) -> None:
        """Launch the workers, without waiting for them."""
        if self._supervision.halt.is_set():
            raise Halted  # Whoever would have closed them may have gone.
        self._reaper = process_tree.Reaper() if self._processes else None
        count, share = max(1, self._processes), self._share
        for start, stop in itertools.pairwise(len(share) * n // count for n in range(count + 1)):
            self._workers.append(WorkerHandle(share[start:stop], self._shared))

    def wait(self, for_all: bool = True) -> list[WorkerHandle]:
        """Wait until all the workers have answered, or else any. Returns those that have."""
        selector, timeout = self._shared.selector, _TICK if for_all else 0.0
        busy = self._workers
        while True:
            # A worker that has answered can still die, so all are looked at again at the end.
            busy = [w for w in busy if not w.is_ready] or [
                w for w in self._workers if not w.is_ready
            ]
            if not busy:
                return self._workers
            if timeout and not for_all and (ready := [w for w in self._workers if w.is_ready]):
                return ready
            for key, _ in system.select(selector, timeout):
                key.data.read()
            timeout = _TICK
            if elapsed := self._tick():
                if self._supervision.halt.is_set():
                    raise Halted
                for worker in self._workers:
                    worker.supervise(elapsed)

    def receive(self, from_all: bool = True) -> dict[str, Records]:
        """The next rows of each behaviour, in env order."""
        return self._take_rows(self.wait(from_all))

    def receive_behind(self) -> tuple[dict[str, Records], dict[int, int]] | None:
        """After a stint: the rows of the workers that ended it early, and what each env still owes.

        `send` has those go on. Once there are none, `receive` has everybody's last round.
        """
        if not (behind := [worker for worker in self.wait() if worker.owed]):
            return None
        return self._take_rows(behind), {env: w.owed for w in behind for env in w.envs}

    def take_logs(self) -> list[RolloutChunk]:
        logs, self._shared.logs = self._shared.logs, []
        return logs

    def send(
        self,
        actions: Mapping[str, Records],
        letters: Mapping[int, Any] | None = None,
        stint: RolloutRequest | None = None,
        rounds: int = 0,
    ) -> None:
        """Give one action for each received row that needs one, in the order of those rows.

        `letters`, by env, are for `Env.receive`. With a `stint`, that many `rounds` more follow.
        """
        order = pickle.dumps(stint, pickle.HIGHEST_PROTOCOL) if stint else b""
        sealed = {env: seal(letter) for env, letter in letters.items()} if letters else {}
        requests: list[dict[str, bytes]] = [{} for _ in self._answered]
        for behaviour, records in actions.items():
            rows, data = self._rows[behaviour], records.tobytes()
            waiting = (
                b"\1" * len(rows) if len(rows) == len(records) else needs_action(rows).tobytes()
            )
            row = start = 0
            for request, (_, counts) in zip(requests, self._answered, strict=True):
                stop = start + waiting.count(1, row, row + counts[behaviour]) * records.itemsize
                request[behaviour] = data[start:stop]
                row, start = row + counts[behaviour], stop
        for request, (worker, _) in zip(requests, self._answered, strict=True):
            own = sealed and {env: sealed[env] for env in worker.envs if env in sealed}
            worker.step(request, own, order, rounds)

    def broadcast(self, letter: Any) -> None:
        """A letter for every env, and for any that starts or restarts later."""
        self._shared.notice = seal(letter)

    def take_messages(self) -> dict[int, Any]:
        """By env, the last that each has posted since the previous call."""
        letters, self._shared.letters = self._shared.letters, {}
        return {env: pickle.loads(letter) for env, letter in letters.items()}

    def reset(self, seeds: list[int]) -> None:
        """In place of `send`: abandon every episode, and start each env from its seed."""
        for worker in self.wait():
            worker.reset({env: seeds[env] for env in worker.envs})

    def activity(self) -> list[dict[str, Any]]:
        """What each worker is doing. Any thread may ask."""
        report = []
        for worker in self._workers:
            entry: dict[str, Any] = {"envs": list(worker.envs), "doing": "restarting"}
            if runner := worker.runner:
                pulse = runner.heartbeat.pulse()
                env = "" if pulse.env == NO_ENV else f" of env {pulse.env}"
                entry |= {
                    "pid": runner.pid,
                    "doing": Call.NAMES[pulse.call] + env,
                    "seconds": runner.heartbeat.seconds_in_call(),
                    "stack": runner.stack(),
                }
            report.append(entry)
        return report

    def close(self, is_hurried: bool = False) -> None:
        """An env's `close` gets `step_timeout`, unless in a hurry. All else gets two seconds."""
        try:
            for worker in self._workers:
                worker.hang_up()
            waited = elapsed = 0.0
            while closing := [worker for worker in self._workers if worker.is_closing(elapsed)]:
                if waited > 2 and (is_hurried or not any(w.is_in_close for w in closing)):
                    break
                time.sleep(0.005)
                waited += (elapsed := self._tick())
        finally:
            for worker in self._workers:
                worker.release()
            self._answered = []
            if self._reaper is not None:
                self._reaper.dismiss()
                self._reaper = None
            self._shared.selector.close()

    def _take_rows(self, workers: list[WorkerHandle]) -> dict[str, Records]:
        answers = [(worker, worker.take_rows()) for worker in workers]
        self._answered = [(worker, {}) for worker, _ in answers]
        for behaviour, spec in self.description.specs.items():
            parts = [b"".join(answer.get(behaviour, ())) for _, answer in answers]
            self._rows[behaviour] = np.frombuffer(b"".join(parts), spec.row_dtype)
            for (_, counts), part in zip(self._answered, parts, strict=True):
                counts[behaviour] = len(part) // spec.row_dtype.itemsize
        return self._rows

    def _tick(self) -> float:
        """The waking time since the last tick, or zero if the next is not due."""
        return self._clock.poll() if time.monotonic() - self._clock.polled_at >= _TICK else 0.0

    def _launch(self, envs: range) -> Runner:
        if isinstance(self._source, EnvSource):
            return ThreadRunner(envs, self._source)
        assert self._reaper is not None
        threads = str(max(1, system.usable_cores() // self._processes))
        environment = dict.fromkeys(_THREAD_VARIABLES, threads) | dict(os.environ)
        environment[process_tree.MARK_VARIABLE] = f"{self._reaper.mark}.{next(self._launches)}."
        limits = self._supervision.limits
        # Often enough that a stuck call is in the dump by the time anybody looks.
        dump_every = min(0.5, limits.warn_after / 4, limits.step_timeout / 4)
        return ProcessRunner(envs, self._source, environment, dump_every, self._supervision.show)
