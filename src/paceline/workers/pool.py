"""Many copies of an env, spread over supervised workers, stepped a round at a time."""

import itertools
import os
import pickle
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from paceline.core.clock import AwakeClock
from paceline.core.infos import Ending, Info, shift_rounds
from paceline.core.rows import Records, needs_action
from paceline.envs.source import EnvSource
from paceline.worker_rollouts.actor import RolloutChunk, RolloutRequest
from paceline.workers import process_tree, system
from paceline.workers.env_factory import PickledEnvFactory
from paceline.workers.faults import Supervision
from paceline.workers.handle import PoolState, WorkerHandle
from paceline.workers.heartbeat import NO_ENV, Call
from paceline.workers.runners import ProcessRunner, Runner, ThreadRunner
from paceline.workers.transport import EnvDescription, Message, in_env_order, pickle_message

_POLL_SECONDS = 0.05
_FILES_PER_WORKER, _OTHER_FILES = 8, 1024
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def split_envs(envs: range, instance_size: int, shares: Sequence[int]) -> list[range]:
    """Consecutive parts of `envs`, in proportion to `shares`. No instance is divided."""
    instances, total = len(envs[::instance_size]), sum(shares)
    edges = (instances * n // total * instance_size for n in itertools.accumulate([0, *shares]))
    return [envs[start:stop] for start, stop in itertools.pairwise(edges)]


class Pool:
    """Call `open`, then `receive` and `send` in turn, then `close`, all from one thread.

    A fault never reaches the caller, who sees only a LOST row and then a FIRST one. If an env
    keeps failing, the call raises RunError.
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
        """`share` has the indices of the envs to run here, if the rest run on other nodes."""
        self.envs, self._share, self.supervision = envs, share or range(envs), supervision
        self._processes = min(workers, len(self._share[:: source.instance_size]))
        if workers and isinstance(source, EnvSource):
            source = PickledEnvFactory.pack(source)
        self._source, self._launches = source, itertools.count()
        self._reaper: process_tree.Reaper | None = None
        self.state = PoolState(seed, source.instance_size, supervision, self._launch)
        self.workers: list[WorkerHandle] = []
        self._answered: list[tuple[WorkerHandle, dict[str, int]]] = []  # With their row counts.
        self._rows: dict[str, Records] = {}
        self._clock = AwakeClock()

    @property
    def description(self) -> EnvDescription:
        assert self.state.description is not None, "known after `open`"
        return self.state.description

    @property
    def restarts(self) -> int:
        return self.state.restarts

    @property
    def longest_wait(self) -> float:
        """The longest that any worker has been idle between two steps, in seconds."""
        return max((worker.longest_wait for worker in self.workers), default=0.0)

    def open(self, env_params: Any = None) -> EnvDescription:
        """Start the envs with these parameters, and wait for their first rows."""
        self.supervision.raise_if_halted()  # Else nothing might be left to close the workers.
        if env_params is not None:
            self.broadcast(env_params)
        system.allow_open_files(_OTHER_FILES + _FILES_PER_WORKER * self._processes)
        self._reaper = process_tree.Reaper() if self._processes else None
        shares = [1] * max(1, self._processes)
        for envs in split_envs(self._share, self.state.instance_size, shares):
            self.workers.append(WorkerHandle(envs, self.state))
        self.wait()
        return self.description

    def wait(self, for_all: bool = True) -> list[WorkerHandle]:
        """Wait until all the workers have answered, or else any. Returns those that have."""
        selector, timeout = self.state.selector, _POLL_SECONDS if for_all else 0.0
        busy = workers = self.workers
        while True:
            # A worker that has answered can still die, so all are looked at again at the end.
            busy = [w for w in busy if not w.is_ready] or [w for w in workers if not w.is_ready]
            if not busy:
                return workers
            if timeout and not for_all and (ready := [w for w in workers if w.is_ready]):
                return ready
            for key, _ in system.select(selector, timeout):
                key.data.read()
            timeout = _POLL_SECONDS
            if elapsed := self._poll_clock():
                self.supervision.raise_if_halted()
                for worker in workers:
                    worker.supervise(elapsed)

    def receive(self, from_all: bool = True) -> dict[str, Records]:
        """The next rows of each behaviour, in env order."""
        return self._take_rows(self.wait(from_all))

    def receive_unfinished(self) -> tuple[dict[str, Records], dict[int, int]] | None:
        """The rows of workers that ended an in-worker rollout early, and each env's rounds left.

        `send` continues those workers. Once there are none, `receive` has everybody's last round.
        """
        if not (behind := [worker for worker in self.wait() if worker.rounds_left]):
            return None
        return self._take_rows(behind), {env: w.rounds_left for w in behind for env in w.envs}

    def take_chunks(self) -> list[RolloutChunk]:
        chunks, self.state.chunks = self.state.chunks, []
        return chunks

    def send(
        self,
        actions: Mapping[str, Records],
        messages: Mapping[int, Any] | None = None,
        rollout: RolloutRequest | None = None,
        rounds: int = 0,
    ) -> None:
        """Give one action for each received row that needs one, in the order of those rows.

        `messages`, by instance, go to `Simulator.receive_from_trainer`. With a `rollout`, the
        workers then choose their own actions for `rounds` more rounds.
        """
        pickled_rollout = pickle.dumps(rollout, pickle.HIGHEST_PROTOCOL) if rollout else b""
        pickled = {index: pickle_message(x) for index, x in messages.items()} if messages else {}
        requests: list[dict[str, bytes]] = [{} for _ in self._answered]
        for behaviour, records in actions.items():
            rows, data = self._rows[behaviour], records.tobytes()
            # One byte for each row, 1 if it needs an action: bytes are quicker than small arrays.
            is_all = len(rows) == len(records)
            waiting = b"\1" * len(rows) if is_all else needs_action(rows).tobytes()
            row = start = 0
            for request, (_, counts) in zip(requests, self._answered, strict=True):
                stop = start + waiting.count(1, row, row + counts[behaviour]) * records.itemsize
                request[behaviour] = data[start:stop]
                row, start = row + counts[behaviour], stop
        for request, (worker, _) in zip(requests, self._answered, strict=True):
            own = pickled and {x: pickled[x] for x in worker.instances if x in pickled}
            worker.step(request, own, pickled_rollout, rounds)

    def broadcast(self, message: Any) -> None:
        """Send a message to every instance, and to any that starts or restarts later."""
        self.state.broadcast = pickle_message(message)

    def take_messages(self) -> list[Message]:
        """Those sent since the previous call, in env order."""
        messages, self.state.messages = self.state.messages, []
        return in_env_order(messages)

    def take_final_infos(self, last_round: int) -> dict[Ending, Info]:
        """Of the episodes that have ended since the previous call. Call it after each `receive`."""
        infos, self.state.final_infos = self.state.final_infos, {}
        return infos and shift_rounds(infos, last_round)

    def take_answers(self) -> dict[int, Any]:
        """By instance, the last message that each has sent since the previous call, unpickled."""
        return {index: pickle.loads(x) for index, x in dict(self.take_messages()).items()}

    def reset(self, seeds: Sequence[int]) -> None:
        """In place of `send`: abandon every episode, and start each env from its seed."""
        workers = self.wait()
        self.state.messages.clear()  # They are about the abandoned episodes.
        for worker in workers:
            worker.reset(seeds)

    def activity(self) -> list[dict[str, Any]]:
        """What each worker is doing. Any thread may ask."""
        report = []
        for worker in self.workers:
            entry: dict[str, Any] = {"envs": list(worker.envs), "doing": "restarting"}
            if runner := worker.runner:
                now = runner.heartbeat.read()
                env = "" if now.env == NO_ENV else f" of env {now.env}"
                entry |= {"pid": runner.pid, "doing": Call.NAMES[now.call] + env}
                entry |= {"seconds": runner.heartbeat.seconds_in_call(), "stack": runner.stack()}
            report.append(entry)
        return report

    def close(self, is_hurried: bool = False) -> None:
        """Waits two seconds, or up to `step_timeout` for an env's `close` unless `is_hurried`."""
        try:
            for worker in self.workers:
                worker.begin_closing()
            waited = elapsed = 0.0
            self._clock.poll()  # The time since the last step is not the envs'.
            while closing := [worker for worker in self.workers if worker.is_closing(elapsed)]:
                if waited > 2 and (is_hurried or not any(w.is_in_close for w in closing)):
                    break
                time.sleep(0.005)
                waited += (elapsed := self._poll_clock())
        finally:
            for worker in self.workers:
                worker.release()
            self._answered = []
            if self._reaper is not None:
                self._reaper.close()
                self._reaper = None
            self.state.selector.close()

    def _take_rows(self, workers: list[WorkerHandle]) -> dict[str, Records]:
        answers = [(worker, worker.take_rows()) for worker in workers]
        self._answered = [(worker, {}) for worker, _ in answers]
        for behaviour, spec in self.description.specs.items():
            parts = [b"".join(answer.get(behaviour, ())) for _, answer in answers]
            self._rows[behaviour] = np.frombuffer(b"".join(parts), spec.row_dtype)
            for (_, counts), part in zip(self._answered, parts, strict=True):
                counts[behaviour] = len(part) // spec.row_dtype.itemsize
        return self._rows

    def _poll_clock(self) -> float:
        """Seconds since the last poll, not counting suspension, or zero if the next is not due."""
        is_due = time.monotonic() - self._clock.polled_at >= _POLL_SECONDS
        return self._clock.poll() if is_due else 0.0

    def _launch(self, envs: range) -> Runner:
        if isinstance(self._source, EnvSource):
            return ThreadRunner(envs, self._source)
        assert self._reaper is not None
        threads = str(max(1, system.usable_cores() // self._processes))
        environment = dict.fromkeys(_THREAD_VARIABLES, threads) | dict(os.environ)
        environment[process_tree.MARK_VARIABLE] = f"{self._reaper.mark}.{next(self._launches)}."
        limits = self.supervision.limits
        # Often enough that a stuck call is in the stack dump by the time it is reported.
        dump_every = min(0.5, limits.warn_after / 4, limits.step_timeout / 4)
        return ProcessRunner(envs, self._source, environment, dump_every, self.supervision.show)
