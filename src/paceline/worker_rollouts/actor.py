"""The worker's actor, and the shared memory that carries its rounds to the trainer.

The worker chooses exactly what the trainer would have, so the length of a rollout changes only the
speed. Each round is written to shared memory as it ends, so a crash loses none of them.
"""

import mmap
import time
from typing import NamedTuple

import numpy as np

from paceline.core.clock import per_second
from paceline.core.noise import as_pairs
from paceline.core.policy import Decision
from paceline.core.rows import Array, Records, Segment, Status, completes_step, needs_action
from paceline.core.specs import Spec
from paceline.worker_rollouts.numpy_policy import NumpyPolicy

BUFFER_BYTES = 100 * 1024
"""At the start of a worker's file of rows. It is small, since limits on file size apply to it."""
MIN_ROUNDS = 3
"""Fewer are not worth sending the policy for."""

_TARGET_SECONDS = 0.05  # For one rollout. A worker ends one early that has taken twice as long.
_MAX_SHARED_ROUNDS = 32  # If one worker's env turns slow, the others wait for this many steps.
_HEADER_BYTES = 8
_HALF = (BUFFER_BYTES - _HEADER_BYTES) // 2  # One half is for rows, and one for decisions.


class RolloutLength:
    """Chooses the number of rounds in the next rollout, from the speed of the last."""

    def __init__(self, limit: int, workers: int) -> None:
        self.rounds, self._limit = 1, min(limit, _MAX_SHARED_ROUNDS) if workers > 1 else limit

    @staticmethod
    def limit(spec: Spec, memory: int, envs: int) -> int:
        """How many rounds fit in a `RolloutBuffer`. An episode's end takes two rows."""
        each = max(2 * spec.row_dtype.itemsize, spec.decision_dtype(memory).itemsize)
        return (_HALF - 1) // (envs * each)

    def adapt(self, rounds: int, seconds: float) -> None:
        fitting = int(per_second(rounds, seconds) * _TARGET_SECONDS)
        self.rounds = max(1, min(fitting, 2 * self.rounds, self._limit))


class RolloutRequest(NamedTuple):
    """What a worker needs to go on acting after a step. The env must be `is_dense`."""

    policy: NumpyPolicy
    keys: Array
    """[all the run's envs] uint64, as last used."""
    memory: Array
    """[all the run's envs, memory], after the step's own decisions."""


class RolloutChunk(NamedTuple):
    """Rounds of rows for which a worker chose the actions itself."""

    envs: range
    rounds_left: int
    """In the rollout, after the first of these rounds."""
    rounds: int
    rows: bytes
    decisions: bytes
    """[rounds, len(envs)]"""

    def unpack(self, spec: Spec, previous: Records, first_round: int) -> tuple[Segment, Records]:
        """Given each env's decision before the chunk, returns its segment and last decisions."""
        rows = np.frombuffer(self.rows, spec.row_dtype)
        made = np.frombuffer(previous.tobytes() + self.decisions, previous.dtype)
        # Each round has one row for each env that needs an action, in env order. An episode's
        # last row comes just before such a row, and so shares its index.
        acts = needs_action(rows)
        indices: Array = np.cumsum(acts) - acts
        decisions: Records = made.take(indices)
        decisions[~completes_step(rows)] = np.zeros((), made.dtype)
        decisions["round"] = first_round + indices // len(self.envs)
        return Segment(rows, decisions), made[-len(self.envs) :]


class RolloutBuffer:
    """The worker writes it during a rollout, and the trainer empties it afterwards."""

    def __init__(self, file: int) -> None:
        self._memory = mmap.mmap(file, BUFFER_BYTES)
        # Three counters (rounds, row bytes, decision bytes) are packed into one int64, in base
        # `_HALF`: a single write stays consistent if the worker is killed.
        self._counts = memoryview(self._memory)[:_HEADER_BYTES].cast("Q")

    def write(self, rows: bytes, decisions: bytes) -> None:
        _, first, second = self._contents()
        self._memory[first.stop : first.stop + len(rows)] = rows
        self._memory[second.stop : second.stop + len(decisions)] = decisions
        self._counts[0] += (_HALF + len(rows)) * _HALF + len(decisions)

    def take(self, envs: range, rounds_left: int) -> RolloutChunk | None:
        if not self._counts[0]:
            return None
        rounds, first, second = self._contents()
        self._counts[0] = 0
        return RolloutChunk(envs, rounds_left, rounds, self._memory[first], self._memory[second])

    def _contents(self) -> tuple[int, slice, slice]:
        """The number of rounds, and where the rows and the decisions are."""
        rest, decisions = divmod(self._counts[0], _HALF)
        (rounds, rows), middle = divmod(rest, _HALF), _HEADER_BYTES + _HALF
        return rounds, slice(_HEADER_BYTES, _HEADER_BYTES + rows), slice(middle, middle + decisions)


class WorkerActor:
    """Chooses the actions of one worker's envs, for up to `rounds` rounds.

    The policy gets a row for each of the run's envs, since rounding depends on a row's position.
    """

    def __init__(
        self, request: RolloutRequest, rounds: int, spec: Spec, envs: range, buffer: RolloutBuffer
    ) -> None:
        self._policy, self._buffer = request.policy, buffer
        self._own, self._count = slice(envs.start, envs.stop), len(envs)
        keys = request.keys + np.arange(1, rounds + 1, dtype=np.uint64)[:, None]  # [rounds, envs]
        self._noise = iter(self._policy.noise(as_pairs(keys)).reshape(*keys.shape, -1))
        blank = np.zeros(len(request.keys), spec.row_dtype)
        self._inputs = {name: blank[name].copy() for name in ("mask", *spec.inputs)}
        chosen = np.zeros(len(blank), spec.decision_dtype(request.memory.shape[1]))
        chosen["memory"] = request.memory
        # Views of `chosen`, made once because that is slow.
        actions = chosen["action"]
        continuous, discrete = actions["continuous"], actions["discrete"]
        self._last = Decision(continuous, discrete, chosen["log_prob"], chosen["memory"])
        self._own_decisions, self._own_actions = chosen[self._own], actions[self._own]
        self._deadline = time.monotonic() + 2 * _TARGET_SECONDS

    def decide(self, arrived: Records) -> Records | None:
        """Store these rows, and return actions. None if the rows must go to the trainer."""
        if time.monotonic() > self._deadline or (noise := next(self._noise, None)) is None:
            return None
        rows, last = arrived, self._last
        if len(rows) > self._count:
            rows = rows.take(needs_action(rows).nonzero()[0])
            last.memory[self._own][rows["status"] == Status.FIRST] = 0
        for name, array in self._inputs.items():
            array[self._own] = rows[name]
        decision = self._policy.with_noise(self._inputs, self._inputs["mask"], last.memory, noise)
        for part, answer in zip(last, decision, strict=True):
            part[:] = answer
        if last.continuous.size and not np.isfinite(last.continuous[self._own]).all():
            return None
        self._buffer.write(arrived.tobytes(), self._own_decisions.tobytes())
        return self._own_actions
