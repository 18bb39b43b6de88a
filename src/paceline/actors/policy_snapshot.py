"""Who plays: the immutable answer that the learner gives the collector."""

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
    """In self-play, which of one behaviour's seats learn. Each keeps its role for an episode."""

    def __init__(self, behaviour: str, seats: int) -> None:
        self._behaviour = behaviour
        self._snapshots: list[PolicySnapshot | None] = [None] * seats  # As each episode began.
        self._learns = np.ones(seats, np.bool_)
        self._playing: dict[tuple[int, int], set[int]] = {}  # The learners, by env and group.
        self._matches: list[Match] = []

    def follow(self, rows: Records, seats: Array, snapshot: PolicySnapshot) -> Array:
        """Whether each of the rows that have just arrived is a learner's."""
        learns = self._learns[seats]
        for at in np.flatnonzero(rows["status"] != Status.MIDDLE).tolist():
            row, seat = rows[at], int(seats[at])
            group = int(row["env"]), int(row["group"]) or -1 - seat
            if row["status"] == Status.FIRST:
                self._snapshots[seat], self._learns[seat] = snapshot, row["team"] == snapshot.team
                if self._learns[seat]:
                    self._playing.setdefault(group, set()).add(seat)
            elif row["status"] == Status.LOST:
                self._playing = {key: x for key, x in self._playing.items() if key[0] != group[0]}
            elif seat in self._playing.get(group, ()):
                self._finish(group, seat, float(row["reward"][0]))
            learns[at] = self._learns[seat]
        return learns

    def players(self, seats: Array, latest: Policy) -> list[tuple[Policy, list[int]]]:
        """Each policy that is in play, with the positions in `seats` that it decides for."""
        found: dict[int, tuple[Policy, list[int]]] = {}
        for at, seat in enumerate(seats.tolist()):
            snapshot = None if self._learns[seat] else self._snapshots[seat]
            opponent = snapshot and snapshot.opponents.get(self._behaviour)
            policy = (opponent and opponent.policy) or latest
            found.setdefault(id(policy), (policy, []))[1].append(at)
        return list(found.values())

    def take_matches(self) -> list[Match]:
        matches, self._matches = self._matches, []
        return matches

    def _finish(self, group: tuple[int, int], seat: int, last_reward: float) -> None:
        """The sign of the last reward, of the last of a group to leave, tells who won."""
        self._playing[group].remove(seat)
        if not self._playing[group] and (snapshot := self._snapshots[seat]) is not None:
            del self._playing[group]
            score = float(np.sign(last_reward) + 1) / 2
            self._matches.append(Match(self._behaviour, tuple(snapshot.opponents.values()), score))
