"""Rounds that a worker plays by itself, since a quick env's step costs less than asking for it.

The worker chooses exactly what the trainer would have, so the length of a stint changes only the
speed. Each round is logged in shared memory as it ends, so a crash loses none of them.
"""

import mmap
from typing import NamedTuple

import numpy as np

from paceline.data.noise import as_pairs
from paceline.data.portable import PortablePolicy
from paceline.data.rows import Array, Records, Status, needs_action
from paceline.data.specs import Spec

LOG_BYTES = 2**21
"""At the start of the file of rows. Only the pages in use take memory."""

_HEADER_BYTES = 8
_HALF = (LOG_BYTES - _HEADER_BYTES) // 2


class Stint(NamedTuple):
    """What follows a step. It needs a dense env: one agent, which acts in every round."""

    rounds: int
    policy: PortablePolicy
    keys: Array
    """[all the run's envs] uint64, as last used."""
    memory: Array
    """[all the run's envs, memory], after the step's own decisions."""


class Log(NamedTuple):
    envs: range
    rows: bytes
    """Of each round after which the worker decided for itself."""
    decisions: bytes
    """Those that it then made, [rounds, len(envs)]."""


def most_rounds(spec: Spec, memory: int, envs: int) -> int:
    """That a log has room for. An episode's end takes two rows."""
    return _HALF // (envs * max(2 * spec.row_dtype.itemsize, spec.decision_dtype(memory).itemsize))


class Logbook:
    """The worker writes it during a stint, and the trainer empties it afterwards."""

    def __init__(self, file: int) -> None:
        self._memory = mmap.mmap(file, LOG_BYTES)
        # Both lengths are in one number, so that a kill cannot leave them at odds.
        self._lengths = memoryview(self._memory)[:_HEADER_BYTES].cast("Q")

    def write(self, rows: bytes, decisions: bytes) -> None:
        first, second = self._spans()
        self._memory[first.stop : first.stop + len(rows)] = rows
        self._memory[second.stop : second.stop + len(decisions)] = decisions
        self._lengths[0] += len(rows) * _HALF + len(decisions)

    def take(self, envs: range) -> Log | None:
        if not self._lengths[0]:
            return None
        log = Log(envs, *(self._memory[span] for span in self._spans()))
        self._lengths[0] = 0
        return log

    def _spans(self) -> tuple[slice, slice]:
        (rows, decisions), middle = divmod(self._lengths[0], _HALF), _HEADER_BYTES + _HALF
        return slice(_HEADER_BYTES, _HEADER_BYTES + rows), slice(middle, middle + decisions)


class Pilot:
    """Decides for one worker's envs during a stint.

    The policy sees a row for each of the run's envs, since a row's last bits depend on its place.
    """

    def __init__(self, stint: Stint, spec: Spec, envs: range, logbook: Logbook) -> None:
        self._policy, self._own, self._logbook = stint.policy, slice(envs.start, envs.stop), logbook
        keys = stint.keys + np.arange(1, stint.rounds + 1, dtype=np.uint64)[:, None]
        self._noise = iter(self._policy.noise(as_pairs(keys)).reshape(*keys.shape, -1))
        blank = np.zeros(len(stint.keys), spec.row_dtype)
        self._seen = {name: blank[name].copy() for name in ("mask", *spec.inputs)}
        self._chosen = np.zeros(len(blank), spec.decision_dtype(stint.memory.shape[1]))
        action, self._memory = self._chosen["action"], self._chosen["memory"]
        self._parts = (
            action["continuous"],
            action["discrete"],
            self._chosen["log_prob"],
            self._memory,
        )
        self._memory[:], self._count = stint.memory, len(envs)
        self._own_chosen, self._own_actions = self._chosen[self._own], action[self._own]

    def decide(self, arrived: Records) -> Records | None:
        """Log these rows, and choose actions. None if the trainer has to see them first."""
        if (noise := next(self._noise, None)) is None:
            return None
        rows = arrived
        if len(rows) > self._count:
            rows = rows.take(needs_action(rows).nonzero()[0])
            self._memory[self._own][rows["status"] == Status.FIRST] = 0
        for name, seen in self._seen.items():
            seen[self._own] = rows[name]
        decision = self._policy.with_noise(self._seen, self._seen["mask"], self._memory, noise)
        for part, answer in zip(self._parts, decision, strict=True):
            part[:] = answer
        if self._parts[0].size and not np.isfinite(self._parts[0][self._own]).all():
            return None
        self._logbook.write(arrived.tobytes(), self._own_chosen.tobytes())
        return self._own_actions
