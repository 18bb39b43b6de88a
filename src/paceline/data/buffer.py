"""Storage for experience: the replay of off-policy agents and the rollouts of on-policy ones."""

import threading
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from paceline.data.priorities import SumTree
from paceline.data.rows import Array, Observations, Records, Segment, Status, observations
from paceline.errors import InputError

NO_ROW = -1
BLOCK_BYTES = 4 * 2**20
LINK_BYTES = 16
"""What each row costs beyond its own bytes."""

_MAX_REDRAWS = 1000


class Transitions(NamedTuple):
    """A batch of steps. Every array starts with the shape of the ids that were asked for."""

    obs: Observations
    mask: Array  # [..., sum(branches)]
    memory: Array  # [..., memory], as it was before `obs`
    continuous: Array  # [..., continuous]
    discrete: Array  # [..., len(branches)]
    log_prob: Array  # [...], under the policy that acted
    reward: Array  # [..., streams]
    terminated: Array  # [...]
    next_obs: Observations
    next_mask: Array  # [..., sum(branches)]


class Block:
    """The rows with ids in [start, stop), readable from another thread while the buffer fills.

    It is a view of the buffer, and becomes a copy only if its rows are about to be overwritten.
    """

    def __init__(self, start: int, view: Segment) -> None:
        self.start, self.stop = start, start + len(view.rows)
        self._segment = view
        self._lock = threading.RLock()

    def read(self) -> Segment:
        with self._lock:
            return Segment(*(np.array(part) for part in self._segment))

    def detach(self) -> None:
        with self._lock:
            self._segment = self.read()


class Snapshot(NamedTuple):
    """A buffer at one moment, taken without copying its rows."""

    counters: dict[str, int]
    blocks: list[Block]
    priorities: Array | None


class Buffer:
    """A ring of the latest `capacity` rows, linked into one chain per episode.

    Rows never change once added. Each has an id that counts up for ever, and a step goes by the
    id of the row that completed it. An episode's first observation takes a row but is no step.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.steps = 0
        """How many steps were ever added."""
        self._first = self._end = 0  # The ids of the first row added, and of the next one.
        self._taken_end = self._taken_steps = 0  # The same counts at the last `take_new`.
        self._latest: dict[tuple[int, int], int] = {}  # The last row of each running episode.
        self._priorities: SumTree | None = None
        self._lent: list[weakref.ref[Block]] = []
        self._rows: Records = np.zeros(0, np.void)
        self._decisions: Records = np.zeros(0, np.void)
        self._previous: Array = np.zeros(capacity, np.int64)
        self._next: Array = np.zeros(capacity, np.int64)

    @property
    def new_steps(self) -> int:
        """How many steps were added since the last `take_new`."""
        return self.steps - self._taken_steps

    def extend(self, segment: Segment) -> None:
        if not len(self._rows):
            self._rows = np.zeros(self.capacity, segment.rows.dtype)
            self._decisions = np.zeros(self.capacity, segment.decisions.dtype)
        for at in range(0, len(segment.rows), self.capacity):
            self._append(*(part[at : at + self.capacity] for part in segment))

    def take_new(self) -> Array:
        """The ids of the steps added since the last call, as far as they are still held."""
        ids = np.arange(max(self._taken_end, self._start), self._end)
        self.skip_new()
        return ids[self._is_step(ids)]

    def skip_new(self) -> int:
        """Pass over the new steps, which stay in the buffer. Returns how many they were."""
        skipped, self._taken_end, self._taken_steps = self.new_steps, self._end, self.steps
        return skipped

    def by_episode(self, ids: Array) -> tuple[Array, Array]:
        """`ids` with each episode's steps adjacent, and whether each leads on to the next."""
        slots = ids % self.capacity
        ids = ids[np.lexsort((ids, self._rows["agent"][slots], self._rows["env"][slots]))]
        return ids, self._next[ids % self.capacity] == np.append(ids[1:], NO_ROW - 1)

    def sample(self, rng: np.random.Generator, count: int, by_priority: bool = False) -> Array:
        """The ids of `count` random steps, drawn with replacement."""
        ids = np.empty(count, np.int64)
        missing = np.arange(count)
        for _ in range(_MAX_REDRAWS if self.steps else 0):
            if by_priority:
                slots = self._tree().sample(rng, len(missing))
                ids[missing] = self._start + (slots - self._start) % self.capacity
            else:
                ids[missing] = rng.integers(self._start, self._end, len(missing))
            missing = missing[~self._is_step(ids[missing])]
            if not len(missing):
                return ids
        raise InputError("The buffer holds no whole step to learn from. Add steps, or enlarge it.")

    def follow(self, ids: Array, length: int) -> Array:
        """[len(ids), length]: each step and those after it, then NO_ROW where the chain ends."""
        chains = np.empty((len(ids), length), np.int64)
        chains[:, 0] = ids
        for at in range(1, length):
            ids = chains[:, at] = np.where(ids == NO_ROW, NO_ROW, self._next[ids % self.capacity])
        return chains

    def transitions(self, ids: Array, last_ids: Array | None = None) -> Transitions:
        """The steps `ids`. With `last_ids`, each ends where that later step of its episode does."""
        slots = ids % self.capacity
        before_slots = self._previous[slots] % self.capacity
        before, decisions = self._rows.take(before_slots), self._decisions.take(slots)
        after = self._rows.take(slots if last_ids is None else last_ids % self.capacity)
        return Transitions(
            obs=observations(before),
            mask=before["mask"],
            memory=self._decisions["memory"][before_slots],
            continuous=decisions["action"]["continuous"],
            discrete=decisions["action"]["discrete"],
            log_prob=decisions["log_prob"],
            reward=self.rewards(ids),
            terminated=after["status"] == Status.TERMINATED,
            next_obs=observations(after),
            next_mask=after["mask"],
        )

    def rewards(self, ids: Array) -> Array:
        """[..., streams]"""
        return np.asarray(self._rows["reward"][ids % self.capacity])

    def priorities(self, ids: Array) -> Array:
        return np.asarray(self._tree().weights[ids % self.capacity])

    def prioritize(self, ids: Array, priorities: Array) -> None:
        self._tree().set(ids % self.capacity, priorities)

    def snapshot(self) -> Snapshot:
        """Blocks end at fixed ids, so a later snapshot repeats the full ones unchanged."""
        block_rows = max(1, BLOCK_BYTES // max(1, self._rows.itemsize + self._decisions.itemsize))
        blocks, start = [], self._start
        while start < self._end:
            slot = start % self.capacity
            size = min(block_rows - slot % block_rows, self.capacity - slot, self._end - start)
            view = Segment(self._rows[slot : slot + size], self._decisions[slot : slot + size])
            blocks.append(Block(start, view))
            start += size
        self._lent = [ref for ref in self._lent if ref()] + [weakref.ref(b) for b in blocks]
        counters = {
            "start": self._start,
            "steps": self.steps,
            "taken_end": self._taken_end,
            "taken_steps": self._taken_steps,
        }
        priorities = None if self._priorities is None else self._priorities.weights.copy()
        return Snapshot(counters, blocks, priorities)

    def restore(
        self, counters: dict[str, Any], blocks: Iterable[Segment], priorities: Array | None
    ) -> None:
        """Fill an empty buffer from the parts of a snapshot."""
        self._first = self._end = counters["start"]
        for block in blocks:
            self.extend(block)
        self.steps = counters["steps"]
        self._taken_end, self._taken_steps = counters["taken_end"], counters["taken_steps"]
        if priorities is not None:
            self.prioritize(
                np.arange(len(priorities))[: self.capacity], priorities[: self.capacity]
            )

    @property
    def _start(self) -> int:
        """The id of the oldest row held."""
        return max(self._first, self._end - self.capacity)

    def _is_step(self, ids: Array) -> Array:
        return np.asarray(self._previous[ids % self.capacity] >= self._start)

    def _append(self, rows: Records, decisions: Records) -> None:
        ids = np.arange(self._end, self._end + len(rows))
        slots, previous = ids % self.capacity, self._link(rows)
        self._end += len(rows)
        self._detach_evicted_blocks()
        self._rows.put(slots, rows)
        self._decisions.put(slots, decisions)
        self._previous[slots], self._next[slots] = previous, NO_ROW
        held = previous >= self._start
        self._next[previous[held] % self.capacity] = ids[held]
        self.steps += int(np.count_nonzero(previous != NO_ROW))
        if self._priorities is not None:
            self._priorities.set(slots, held * self._priorities.largest)

    def _link(self, rows: Records) -> Array:
        """For each new row, the id of the same episode's previous row."""
        previous = []
        seats = zip(rows["env"].tolist(), rows["agent"].tolist(), strict=True)
        for row_id, (seat, status) in enumerate(
            zip(seats, rows["status"].tolist(), strict=True), self._end
        ):
            latest = self._latest.pop(seat, NO_ROW)
            previous.append(NO_ROW if status in (Status.FIRST, Status.LOST) else latest)
            if status <= Status.MIDDLE:
                self._latest[seat] = row_id
        return np.array(previous, np.int64)

    def _detach_evicted_blocks(self) -> None:
        if self._lent:
            blocks = [block for ref in self._lent if (block := ref())]
            for block in blocks:
                if block.start < self._start:
                    block.detach()
            self._lent = [weakref.ref(block) for block in blocks if block.start >= self._start]

    def _tree(self) -> SumTree:
        """Priorities cost nothing until somebody asks for them."""
        if self._priorities is None:
            self._priorities = SumTree(self.capacity)
            ids = np.arange(self._start, self._end)
            self._priorities.set(ids % self.capacity, self._is_step(ids))
        return self._priorities
