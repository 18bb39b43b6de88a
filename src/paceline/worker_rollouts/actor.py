"""Rounds that a worker plays by itself, since a quick env's step costs less than asking for it.

The worker chooses exactly what the trainer would have, so where a stint begins and ends changes
only the speed. Each round is logged in shared memory as it ends, so a crash loses none of them.
"""

import mmap
from typing import NamedTuple

import numpy as np

from paceline.core.noise import as_pairs
from paceline.core.policy import Decision
from paceline.core.rows import Array, Records, Status, needs_action
from paceline.core.specs import Spec
from paceline.worker_rollouts.numpy_policy import NumpyPolicy

LOG_BYTES = 100 * 1024
"""At the start of the file of rows. It is small, since a limit on files' sizes applies to it."""
USUAL_SECONDS = 0.05
"""What a stint is planned to take. A worker hands back one that has taken twice that."""

_HEADER_BYTES = 8
_HALF = (LOG_BYTES - _HEADER_BYTES) // 2


class RolloutRequest(NamedTuple):
    """What a worker needs to go on after a step. The env must be dense."""

    policy: NumpyPolicy
    keys: Array
    """[all the run's envs] uint64, as last used."""
    memory: Array
    """[all the run's envs, memory], after the step's own decisions."""


class RolloutChunk(NamedTuple):
    """The rounds after which a worker decided for itself."""

    envs: range
    owed: int
    """How many rounds the stint had left after the first of them."""
    rounds: int
    rows: bytes
    decisions: bytes
    """[rounds, len(envs)]"""


def most_rounds(spec: Spec, memory: int, envs: int) -> int:
    """That a log has room for. An episode's end takes two rows."""
    return (_HALF - 1) // (
        envs * max(2 * spec.row_dtype.itemsize, spec.decision_dtype(memory).itemsize)
    )


class RolloutBuffer:
    """The worker writes it during a stint, and the trainer empties it afterwards."""

    def __init__(self, file: int) -> None:
        self._memory = mmap.mmap(file, LOG_BYTES)
        # The rounds and the two lengths are digits of one number, so that a kill cannot part them.
        self._counts = memoryview(self._memory)[:_HEADER_BYTES].cast("Q")

    def write(self, rows: bytes, decisions: bytes) -> None:
        _, first, second = self._contents()
        self._memory[first.stop : first.stop + len(rows)] = rows
        self._memory[second.stop : second.stop + len(decisions)] = decisions
        self._counts[0] += (_HALF + len(rows)) * _HALF + len(decisions)

    def take(self, envs: range, owed: int) -> RolloutChunk | None:
        if not self._counts[0]:
            return None
        rounds, first, second = self._contents()
        self._counts[0] = 0
        return RolloutChunk(envs, owed, rounds, self._memory[first], self._memory[second])

    def _contents(self) -> tuple[int, slice, slice]:
        """The rounds, and where the rows and the decisions are."""
        rest, decisions = divmod(self._counts[0], _HALF)
        (rounds, rows), middle = divmod(rest, _HALF), _HEADER_BYTES + _HALF
        return rounds, slice(_HEADER_BYTES, _HEADER_BYTES + rows), slice(middle, middle + decisions)


class WorkerActor:
    """Decides for one worker's envs, for up to `rounds` rounds.

    The policy sees a row for each of the run's envs, since a row's last bits depend on its place.
    """

    def __init__(
        self,
        stint: RolloutRequest,
        rounds: int,
        spec: Spec,
        envs: range,
        rollout_buffer: RolloutBuffer,
    ):
        self._policy, self._rollout_buffer = stint.policy, rollout_buffer
        self._own, self._count = slice(envs.start, envs.stop), len(envs)
        keys = stint.keys + np.arange(1, rounds + 1, dtype=np.uint64)[:, None]  # [rounds, envs]
        self._noise = iter(self._policy.noise(as_pairs(keys)).reshape(*keys.shape, -1))
        blank = np.zeros(len(stint.keys), spec.row_dtype)
        self._seen = {name: blank[name].copy() for name in ("mask", *spec.inputs)}
        chosen = np.zeros(len(blank), spec.decision_dtype(stint.memory.shape[1]))
        chosen["memory"] = stint.memory
        # Views of `chosen`, made once because that is slow.
        actions = chosen["action"]
        self._last = Decision(
            actions["continuous"], actions["discrete"], chosen["log_prob"], chosen["memory"]
        )
        self._own_decisions, self._own_actions = chosen[self._own], actions[self._own]

    def decide(self, arrived: Records) -> Records | None:
        """Log these rows, and choose actions. None if the trainer has to see them first."""
        if (noise := next(self._noise, None)) is None:
            return None
        rows, last = arrived, self._last
        if len(rows) > self._count:
            rows = rows.take(needs_action(rows).nonzero()[0])
            last.memory[self._own][rows["status"] == Status.FIRST] = 0
        for name, seen in self._seen.items():
            seen[self._own] = rows[name]
        decision = self._policy.with_noise(self._seen, self._seen["mask"], last.memory, noise)
        for part, answer in zip(last, decision, strict=True):
            part[:] = answer
        if last.continuous.size and not np.isfinite(last.continuous[self._own]).all():
            return None
        self._rollout_buffer.write(arrived.tobytes(), self._own_decisions.tobytes())
        return self._own_actions
