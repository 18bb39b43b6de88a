"""Replay as stretches of one seat's rows, first rows included, for an agent that models its env."""

from typing import NamedTuple

import numpy as np

from paceline.core.rows import Array, Observations, Status, observations
from paceline.replay.links import NO_ROW
from paceline.replay.storage import ReplayStorage


class History(NamedTuple):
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
    """What the agent brought to the row: zeros at an episode's first."""


def sample_rows(
    ring: ReplayStorage, rng: np.random.Generator, count: int, length: int, fresh: int = 0
) -> tuple[Array, Array]:
    """Ids, and where they jump to another place. Both are [length, count].

    The first `fresh` sequences lie among the newest rows. One that runs out goes on at random.
    """
    ring.sample(rng, 1)  # Refuses a ring that has no step.
    held = ring.ids
    ids, jumps = np.empty((length, count), np.int64), np.ones((length, count), np.bool_)
    ids[0] = _random_rows(ring, rng, count, held)
    newest = held[-2 * length * ring.seats : -length * ring.seats]
    if fresh and (ring.statuses(np.array(newest, np.int64)) != Status.LOST).any():
        ids[0, :fresh] = _random_rows(ring, rng, min(fresh, count), newest)
    for at in range(1, length):
        later = ring.next_rows(ids[at - 1])
        jumps[at] = (later == NO_ROW) | (ring.statuses(later) == Status.LOST)
        if jumps[at].any():
            later[jumps[at]] = _random_rows(ring, rng, int(jumps[at].sum()), held)
        ids[at] = later
    return ids, jumps


def history(ring: ReplayStorage, ids: Array, jumps: Array) -> History:
    rows, decisions = ring.records(ids)
    return History(
        obs=observations(rows),
        mask=rows["mask"],
        continuous=decisions["action"]["continuous"],
        discrete=decisions["action"]["discrete"],
        reward=rows["reward"][..., 0],
        terminated=rows["status"] == Status.TERMINATED,
        restarts=jumps | (rows["status"] == Status.FIRST),
        memory=decisions["memory"],
    )


class Refreshed:
    """Recurrent states that learning has worked out anew, beside rows that never change.

    They are not saved: after a resume, the rows' own states serve until they are replayed again.
    """

    def __init__(self, slots: int, width: int) -> None:
        self._ids, self._states = np.full(slots, NO_ROW), np.zeros((slots, width), np.float32)

    def put(self, ids: Array, states: Array) -> None:
        self._ids[ids % len(self._ids)], self._states[ids % len(self._ids)] = ids, states

    def get(self, ids: Array, stored: Array) -> Array:
        """`stored`, [..., width], wherever nothing newer is known."""
        slots = ids % len(self._ids)
        return np.where((self._ids[slots] == ids)[..., None], self._states[slots], stored)


def _random_rows(ring: ReplayStorage, rng: np.random.Generator, count: int, among: range) -> Array:
    """Never the blank row that a fault leaves."""
    ids = rng.integers(among.start, among.stop, count)
    while (is_blank := ring.statuses(ids) == Status.LOST).any():
        ids[is_blank] = rng.integers(among.start, among.stop, int(is_blank.sum()))
    return ids
