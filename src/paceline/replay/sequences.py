"""Sampling sequences of one agent slot's rows, first rows included, to train a world model."""

from typing import NamedTuple

import numpy as np

from paceline.core.rows import Array, Observations, Status, observations
from paceline.replay.links import NO_ROW
from paceline.replay.storage import ReplayStorage


class SequenceBatch(NamedTuple):
    """Every array starts with [length, sequences]. A row has the action that led to it."""

    obs: Observations
    mask: Array
    continuous: Array
    discrete: Array
    reward: Array
    terminated: Array
    restarts: Array
    """True where a row does not follow from the one before it."""
    memory: Array
    """The recurrent state before the row's observation: zeros at an episode's start."""


def sample_rows(
    storage: ReplayStorage, rng: np.random.Generator, count: int, length: int, fresh: int = 0
) -> tuple[Array, Array]:
    """Row ids, and a flag where a row does not follow the previous one. Both are [length, count].

    The first `fresh` sequences start among the newest rows. A sequence that runs out of rows
    jumps to a random one.
    """
    storage.sample(rng, 1)  # Raises if no step is stored.
    held = storage.ids
    ids, jumps = np.empty((length, count), np.int64), np.ones((length, count), np.bool_)
    ids[0] = _random_rows(storage, rng, count, held)
    newest = held[-2 * length * storage.agent_slots : -length * storage.agent_slots]
    if fresh and (storage.statuses(np.array(newest, np.int64)) != Status.LOST).any():
        ids[0, :fresh] = _random_rows(storage, rng, min(fresh, count), newest)
    for at in range(1, length):
        later = storage.next_rows(ids[at - 1])
        jumps[at] = (later == NO_ROW) | (storage.statuses(later) == Status.LOST)
        if jumps[at].any():
            later[jumps[at]] = _random_rows(storage, rng, int(jumps[at].sum()), held)
        ids[at] = later
    return ids, jumps


def read_sequences(storage: ReplayStorage, ids: Array, jumps: Array) -> SequenceBatch:
    rows, decisions = storage.records(ids)
    return SequenceBatch(
        obs=observations(rows),
        mask=rows["mask"],
        continuous=decisions["action"]["continuous"],
        discrete=decisions["action"]["discrete"],
        reward=rows["reward"][..., 0],
        terminated=rows["status"] == Status.TERMINATED,
        restarts=jumps | (rows["status"] == Status.FIRST),
        memory=decisions["memory"],
    )


class RecurrentStateCache:
    """Recurrent states recomputed during training, by row id. The stored rows never change.

    They are not checkpointed: after a resume, a row's stored state is used until it is replayed.
    """

    def __init__(self, slots: int, width: int) -> None:
        self._ids, self._states = np.full(slots, NO_ROW), np.zeros((slots, width), np.float32)

    def put(self, ids: Array, states: Array) -> None:
        self._ids[ids % len(self._ids)], self._states[ids % len(self._ids)] = ids, states

    def get(self, ids: Array, stored: Array) -> Array:
        """The cached states, [..., width], or `stored` where there is none."""
        slots = ids % len(self._ids)
        return np.where((self._ids[slots] == ids)[..., None], self._states[slots], stored)


def _random_rows(
    storage: ReplayStorage, rng: np.random.Generator, count: int, among: range
) -> Array:
    """Uniform ids, except those of the blank rows that env failures leave."""
    ids = rng.integers(among.start, among.stop, count)
    while (is_blank := storage.statuses(ids) == Status.LOST).any():
        ids[is_blank] = rng.integers(among.start, among.stop, int(is_blank.sum()))
    return ids
