"""The policies to act with, which the learner gives the collector, and self-play's matches."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from paceline.core.policy import Policy
from paceline.core.rows import Array, Records, Status

_NOTHING: Mapping[str, Any] = MappingProxyType({})


class Opponent(NamedTuple):
    behaviour: str
    saved_at: int | None = None
    """The step of the snapshot, or None for the latest weights."""
    policy: Policy | None = None


class PolicySnapshot(NamedTuple):
    policies: Mapping[str, Policy]
    """The latest, by behaviour."""
    frozen: frozenset[str] = frozenset()
    """The behaviours whose steps do not count."""
    team: int | None = None
    """In self-play, the team that learns."""
    opponents: Mapping[str, Opponent] = _NOTHING
    """By behaviour, who plays on the other teams."""
    env_params: Mapping[str, Any] = _NOTHING


class Match(NamedTuple):
    behaviour: str
    opponents: tuple[Opponent, ...]
    score: float
    """1 for a win, 0.5 for a draw, 0 for a loss."""


class Matchmaker:
    """In self-play, which of one behaviour's slots learn. Each keeps its role for an episode."""

    def __init__(self, behaviour: str, slots: int) -> None:
        self._behaviour = behaviour
        self._snapshots: list[PolicySnapshot | None] = [None] * slots  # As each episode began.
        self._learns = np.ones(slots, np.bool_)
        # The slots that learn, by env and group. An agent with no group gets a negative number.
        self._playing: dict[tuple[int, int], set[int]] = {}
        self._matches: list[Match] = []

    def follow(self, rows: Records, slots: Array, snapshot: PolicySnapshot) -> Array:
        """Track the episodes that `rows` begin and end. Returns which rows are a learner's."""
        learns = self._learns[slots]
        for at in np.flatnonzero(rows["status"] != Status.MIDDLE).tolist():
            row, slot = rows[at], int(slots[at])
            group = int(row["env"]), int(row["group"]) or -1 - slot
            if row["status"] == Status.FIRST:
                self._snapshots[slot], self._learns[slot] = snapshot, row["team"] == snapshot.team
                if self._learns[slot]:
                    self._playing.setdefault(group, set()).add(slot)
            elif row["status"] == Status.LOST:
                self._playing = {key: x for key, x in self._playing.items() if key[0] != group[0]}
            elif slot in self._playing.get(group, ()):
                self._finish(group, slot, float(row["reward"][0]))
            learns[at] = self._learns[slot]
        return learns

    def players(self, slots: Array, latest: Policy) -> list[tuple[Policy, list[int]]]:
        """Each policy that is in play, with the positions in `slots` that it decides for."""
        found: dict[int, tuple[Policy, list[int]]] = {}
        for at, slot in enumerate(slots.tolist()):
            snapshot = None if self._learns[slot] else self._snapshots[slot]
            opponent = snapshot and snapshot.opponents.get(self._behaviour)
            policy = (opponent and opponent.policy) or latest
            found.setdefault(id(policy), (policy, []))[1].append(at)
        return list(found.values())

    def take_matches(self) -> list[Match]:
        matches, self._matches = self._matches, []
        return matches

    def _finish(self, group: tuple[int, int], slot: int, last_reward: float) -> None:
        """The winner is told by the sign of the last reward of the group's last agent to end."""
        self._playing[group].remove(slot)
        if not self._playing[group] and (snapshot := self._snapshots[slot]) is not None:
            del self._playing[group]
            score = float(np.sign(last_reward) + 1) / 2
            self._matches.append(Match(self._behaviour, tuple(snapshot.opponents.values()), score))
