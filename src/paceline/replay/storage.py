"""How experience is stored: the replay of off-policy agents, and the rollouts of on-policy ones."""

import math
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from paceline.core.rows import (
    Array,
    Observations,
    Records,
    Segment,
    Status,
    completes_step,
    input_names,
    needs_action,
)
from paceline.core.slots import SlotTable
from paceline.errors import InputError
from paceline.replay.links import NO_ROW, Links
from paceline.replay.priorities import SumTree
from paceline.replay.snapshots import Block, BufferSnapshot

BLOCK_BYTES = 4 * 2**20
LINK_BYTES = 8
"""What each row costs beyond its own bytes."""

_MAX_REDRAWS = 1000
_SPARE_BYTES, _SPARE_SHARE = 32 * 2**20, 16
_NO_LATEST_ROW = np.array((NO_ROW, False), [("id", np.int64), ("is_running", np.bool_)])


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


class StepOrigins(NamedTuple):
    """The agent and the rounds that each step belongs to. Every array is [N]."""

    env: Array
    agent: Array
    group: Array
    first_round: Array
    last_round: Array
    is_first: Array
    """Whether the step began its episode."""
    status: Array
    is_open: Array
    """Whether the agent has taken no later step, but is still playing."""


class Cursor(NamedTuple):
    """How many rows and steps a reader has taken with `take_new`."""

    rows: int = 0
    steps: int = 0


def slots_for(capacity: int, row_bytes: int) -> int:
    """How many rows to allocate for `capacity` steps. Each episode needs one extra, its first.

    If rows are small there is room for episodes of any length, else for those of 16 steps or more.
    """
    return capacity + min(capacity + 1024, max(capacity // _SPARE_SHARE, _SPARE_BYTES // row_bytes))


class ReplayStorage:
    """A circular buffer of the latest `capacity` steps. Each agent slot's rows form a linked list.

    Rows never change once added. Row ids count up for ever, and a step's id is that of the row
    that completed it. An episode's first observation takes a row but is not a step.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.steps = 0
        """How many steps were ever added."""
        self.cursor = Cursor()
        self._start = self._end = 0  # The ids of the oldest row held, and of the next to come.
        self._held, self._slots = 0, 1
        self._latest = SlotTable(_NO_LATEST_ROW)
        self._priorities: SumTree | None = None
        self._shared_blocks: list[weakref.ref[Block]] = []
        self._rows: Records = np.zeros(0, np.void)
        self._decisions: Records = np.zeros(0, np.void)
        self._previous = Links(1)  # In the same episode.
        self._next = Links(1)  # In the same agent slot, across episodes.

    def __len__(self) -> int:
        return self._held

    @property
    def layout(self) -> tuple[np.dtype[Any], np.dtype[Any]] | None:
        return (self._rows.dtype, self._decisions.dtype) if len(self._rows) else None

    @property
    def new_steps(self) -> int:
        """How many steps were added since the last `take_new`."""
        return self.steps - self.cursor.steps

    def extend(self, segment: Segment) -> Array:
        """Returns the ids of the steps that `segment` completes."""
        if not len(self._rows):
            self._slots = slots_for(self.capacity, sum(part.itemsize for part in segment))
            self._rows, self._decisions = (np.zeros(self._slots, part.dtype) for part in segment)
            self._previous, self._next = Links(self._slots), Links(self._slots)
        starts = range(0, max(1, len(segment.rows)), self._slots)
        parts = [self._append(*(part[at : at + self._slots] for part in segment)) for at in starts]
        return np.concatenate(parts)

    def preload(self, segment: Segment) -> None:
        """Store recorded steps. `take_new` returns them, but they do not count towards updates."""
        steps = self.steps
        self.extend(segment)
        self.steps = steps

    def count_offline_steps(self, steps: int) -> None:
        """Count `steps` as new without adding rows, so that offline learning makes updates."""
        self.steps += steps

    def set_masks(self, ids: Array, masks: Array) -> None:
        """Set the masks that the steps `ids` began from. Only hand-added steps need this."""
        is_held = (ids >= self._start) & self._is_step(ids)
        self._rows["mask"][self._previous[ids[is_held]] % self._slots] = masks[is_held]

    def take_new(self) -> Array:
        """The ids of the steps added since the last call, as far as they are still held."""
        ids = np.arange(max(self.cursor.rows, self._start), self._end)
        self.skip_new()
        return ids[self._is_step(ids)]

    @property
    def end(self) -> Cursor:
        return Cursor(self._end, self.steps)

    def skip_new(self) -> int:
        """Mark the new steps as taken, and return their number. They stay available for replay."""
        skipped, self.cursor = self.new_steps, self.end
        return skipped

    def by_episode(self, ids: Array) -> tuple[Array, Array]:
        """`ids` sorted by episode, and whether the next id is the same episode's next step."""
        slots = ids % self._slots
        ids = ids[np.lexsort((ids, self._rows["agent"][slots], self._rows["env"][slots]))]
        return ids, np.append(self._previous[ids[1:]] == ids[:-1], False)[: len(ids)]

    def sample(self, rng: np.random.Generator, count: int, by_priority: bool = False) -> Array:
        """The ids of `count` random steps, drawn with replacement."""
        ids = np.empty(count, np.int64)
        missing = np.arange(count)
        for _ in range(_MAX_REDRAWS if self._held else 0):
            if by_priority:
                slots = self._tree().sample(rng, len(missing))
                ids[missing] = self._start + (slots - self._start) % self._slots
            else:
                ids[missing] = rng.integers(self._start, self._end, len(missing))
            missing = missing[~self._is_step(ids[missing])]
            if not len(missing):
                return ids
        raise InputError("The buffer holds no whole step to learn from. Add steps, or enlarge it.")

    def random_steps(
        self, rng: np.random.Generator, shape: tuple[int, ...], frames: int = 1
    ) -> Transitions:
        return self.transitions(self.sample(rng, math.prod(shape)).reshape(shape), frames=frames)

    def sample_sequences(
        self, rng: np.random.Generator, count: int, length: int
    ) -> tuple[Array, Array]:
        """Step ids, and a flag where a step does not follow the previous one: [count, length].

        A sequence continues into its agent slot's next episode, so there is no padding, and the
        first steps of an episode are drawn as often as any other.
        """
        ids = np.empty((count, length), np.int64)
        ids[:, 0] = self.sample(rng, count)
        for at in range(1, length):
            later = self._next[ids[:, at - 1]]
            while (passed := (later != NO_ROW) & ~self._is_step(later)).any():
                later[passed] = self._next[later[passed]]
            if (has_run_out := later == NO_ROW).any():
                later[has_run_out] = self.sample(rng, int(has_run_out.sum()))
            ids[:, at] = later
        restarts = np.ones(ids.shape, np.bool_)
        restarts[:, 1:] = self._previous[ids[:, 1:]] != ids[:, :-1]
        return ids, restarts

    def successors(self, ids: Array, length: int) -> Array:
        """[len(ids), length]: each step and those after it, then NO_ROW where the episode ends."""
        chains = np.empty((len(ids), length), np.int64)
        chains[:, 0] = ids
        for at in range(1, length):
            later = self._next[ids]
            goes_on = (np.minimum(ids, later) != NO_ROW) & (self._previous[later] == ids)
            ids = chains[:, at] = np.where(goes_on, later, NO_ROW)
        return chains

    def transitions(
        self, ids: Array, last_ids: Array | None = None, frames: int = 1
    ) -> Transitions:
        """The steps `ids`. With `last_ids`, each ends where that later step of its episode does.

        With `frames`, observations are stacks, [..., frames, *shape], that end with the newest.
        """
        before_ids, after_ids = self._previous[ids], ids if last_ids is None else last_ids
        before, after = before_ids % self._slots, after_ids % self._slots
        decisions = self._decisions.take(ids % self._slots)
        return Transitions(
            obs=self.observations(before_ids, frames),
            mask=self._rows["mask"][before],
            memory=self._decisions["memory"][before],
            continuous=decisions["action"]["continuous"],
            discrete=decisions["action"]["discrete"],
            log_prob=decisions["log_prob"],
            reward=self.rewards(ids),
            terminated=self._rows["status"][after] == Status.TERMINATED,
            next_obs=self.observations(after_ids, frames),
            next_mask=self._rows["mask"][after],
        )

    def observations(self, ids: Array, frames: int = 1) -> Observations:
        """A stack that reaches back past its episode's oldest row repeats that row."""
        stack = [ids]
        while len(stack) < frames:
            stack.insert(0, np.where(self._is_step(stack[0]), self._previous[stack[0]], stack[0]))
        slots = (np.stack(stack, axis=-1) if frames > 1 else ids) % self._slots
        return {name: self._rows[name][slots] for name in input_names(self._rows)}

    @property
    def ids(self) -> range:
        """The ids of the stored rows."""
        return range(self._start, self._end)

    @property
    def slots(self) -> int:
        """How many rows there is room for."""
        return self._slots

    @property
    def agent_slots(self) -> int:
        """How many (env, agent) pairs have added rows."""
        return len(self._latest.values)

    def records(self, ids: Array) -> Segment:
        return Segment(self._rows.take(ids % self._slots), self._decisions.take(ids % self._slots))

    def statuses(self, ids: Array) -> Array:
        return self.field(ids, "status")

    def field(self, ids: Array, name: str) -> Array:
        return np.asarray(self._rows[name][ids % self._slots])

    def next_rows(self, ids: Array) -> Array:
        """The next row of the same agent slot, across episodes, or NO_ROW."""
        return self._next[ids]

    def previous_rows(self, ids: Array) -> Array:
        """The row before each in its episode, or NO_ROW if that is not held."""
        return np.where(self._is_step(ids), self._previous[ids], NO_ROW)

    def steps_during(self, ids: Array) -> Array:
        """The steps older than all of `ids` that ended after one of those had begun."""
        earlier = np.arange(self._previous[ids].min() + 1, ids.min())
        return earlier[self._is_step(earlier)]

    def origins(self, ids: Array) -> StepOrigins:
        slots = ids % self._slots
        before, rounds = self._previous[ids] % self._slots, self._decisions["round"]
        env, agent, status = (self._rows[key][slots] for key in ("env", "agent", "status"))
        return StepOrigins(
            env,
            agent,
            group=self._rows["group"][before],
            first_round=rounds[before],
            last_round=rounds[slots],
            is_first=self._rows["status"][before] == Status.FIRST,
            status=status,
            is_open=(status == Status.MIDDLE) & (self._next[ids] == NO_ROW),
        )

    def group_rewards(self, ids: Array) -> Array:
        return self.field(ids, "group_reward")

    def memories(self, ids: Array) -> Array:
        """The recurrent state after each step, [..., memory]."""
        return np.asarray(self._decisions["memory"][ids % self._slots])

    def rewards(self, ids: Array) -> Array:
        """[..., streams]"""
        return self.field(ids, "reward")

    def priorities(self, ids: Array) -> Array:
        return np.asarray(self._tree().weights[ids % self._slots])

    def prioritize(self, ids: Array, priorities: Array) -> None:
        self._tree().set(ids % self._slots, priorities)

    def snapshot(self) -> BufferSnapshot:
        """Blocks end at fixed ids, so a later snapshot repeats the full ones unchanged."""
        block_rows = max(1, BLOCK_BYTES // max(1, self._rows.itemsize + self._decisions.itemsize))
        blocks, start = [], self._start
        while start < self._end:
            slot = start % self._slots
            size = min(block_rows - slot % block_rows, self._slots - slot, self._end - start)
            view = Segment(self._rows[slot : slot + size], self._decisions[slot : slot + size])
            blocks.append(Block(start, view))
            start += size
        self._shared_blocks = [ref for ref in self._shared_blocks if ref()]
        self._shared_blocks += map(weakref.ref, blocks)
        counters = {"start": self._start, "steps": self.steps}
        counters |= {"taken_end": self.cursor.rows, "taken_steps": self.cursor.steps}
        ids = None if self._priorities is None else np.arange(self._start, self._end)
        return BufferSnapshot(counters, blocks, None if ids is None else self.priorities(ids))

    def restore(
        self, counters: dict[str, Any], blocks: Iterable[Segment], priorities: Array | None
    ) -> None:
        """Fill an empty storage from the parts of a snapshot."""
        self._start = self._end = counters["start"]
        for block in blocks:
            self.extend(block)
        self.steps = counters["steps"]
        self.cursor = Cursor(counters["taken_end"], counters["taken_steps"])
        if priorities is not None:
            kept = priorities[self._start - counters["start"] :]
            self.prioritize(np.arange(self._start, self._end), kept)

    def _is_step(self, ids: Array) -> Array:
        return np.asarray(self._previous[ids] >= self._start)

    def _append(self, rows: Records, decisions: Records) -> Array:
        ids = np.arange(self._end, self._end + len(rows))
        slots, (earlier, is_step) = ids % self._slots, self._link(rows)
        self._evict_before(self._end + len(rows) - self._slots)
        self._end += len(rows)
        self._rows.put(slots, rows)
        self._decisions.put(slots, decisions)
        self._previous[ids], self._next[ids] = np.where(is_step, earlier, NO_ROW), NO_ROW
        is_linked = earlier >= self._start
        self._next[earlier[is_linked]] = ids[is_linked]
        self.steps += int(np.count_nonzero(is_step))
        self._held += int(np.count_nonzero(is_step & is_linked))
        if self._priorities is not None:
            self._priorities.set(slots, (is_step & is_linked) * self._priorities.largest)
        while self._held > self.capacity:  # Each row is the beginning of one step at most.
            self._evict_before(self._start + self._held - self.capacity)
        return ids[is_step]

    def _link(self, rows: Records) -> tuple[Array, Array]:
        """For each new row: the id of its agent's previous row, and whether the two make a step."""
        earlier, is_step = np.empty(len(rows), np.int64), np.empty(len(rows), np.bool_)
        if not len(rows):
            return earlier, is_step
        order, firsts, lasts, slots = self._latest.group(rows)
        latest, ids, is_running = self._latest.values, self._end + order, needs_action(rows)[order]
        earlier[order[1:]], is_step[order[1:]] = ids[:-1], is_running[:-1]
        heads = order[firsts]
        earlier[heads], is_step[heads] = latest["id"][slots], latest["is_running"][slots]
        latest["id"][slots], latest["is_running"][slots] = ids[lasts], is_running[lasts]
        return earlier, is_step & completes_step(rows)

    def _evict_before(self, start: int) -> None:
        if start <= self._start:
            return
        ids = np.arange(self._start, start)
        lost = self.successors(ids, 2)[:, 1]
        lost = lost[lost != NO_ROW]
        self._start, self._held = start, self._held - len(lost)
        if self._priorities is not None:
            self.prioritize(lost, np.zeros(len(lost)))
        if self._shared_blocks:
            blocks = [block for ref in self._shared_blocks if (block := ref())]
            for block in blocks:
                if block.start < start:
                    block.detach()
            self._shared_blocks = [weakref.ref(block) for block in blocks if block.start >= start]

    def _tree(self) -> SumTree:
        """Built on first use, so that uniform replay does not pay for it."""
        if self._priorities is None:
            self._priorities = SumTree(self._slots)
            ids = np.arange(self._start, self._end)
            self._priorities.set(ids % self._slots, self._is_step(ids))
        return self._priorities
