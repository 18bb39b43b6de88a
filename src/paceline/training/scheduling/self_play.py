"""Self-play: one team learns at a time, against the latest weights or a window of past ones."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from paceline.actors.policy_snapshot import Match, Opponent
from paceline.agents.agent import Agent
from paceline.config.run_settings import SelfPlay
from paceline.core import seeds
from paceline.core.archive import Archive
from paceline.core.events import Event, Notify
from paceline.core.policy import Policy
from paceline.core.rows import Array, Records, completes_step
from paceline.errors import InputError
from paceline.training.task import crosses

_ELO_STEP = 4.0
_ENOUGH_MATCHES = 200
_ONLY_FOR_LEARNING = "open_episodes/", "optimizer/", "target/"


def elo_change(rating: float, opponents: float, score: float) -> float:
    """The points that `rating` gains, and its opponents lose. A `score` of 1 is a win."""
    return float(_ELO_STEP * (score - 1 / (1 + 10 ** ((opponents - rating) / 400))))


@dataclass
class OpponentSnapshot:
    arrays: Mapping[str, Array]
    policy: Policy
    elo: float


class SelfPlayScheduler:
    """Only the learner's thread changes it."""

    def __init__(
        self,
        settings: SelfPlay,
        agents: Mapping[str, Agent],
        teams: Mapping[str, tuple[int, ...]],
        seed: int,
        notify: Notify,
    ) -> None:
        """`agents` are those that learn, and `teams` has every behaviour's."""
        if len({team for own in teams.values() for team in own}) < 2:
            raise InputError("Self-play needs an env with two or more teams. Remove self_play.")
        self._settings, self._agents, self._teams, self._seed = settings, agents, teams, seed
        self._changes = self._played = 0
        self._notify, self._unbeaten = notify, 0.0
        self.elo = dict.fromkeys(agents, settings.initial_elo)
        self._windows: dict[str, dict[int, OpponentSnapshot]] = {name: {} for name in agents}
        self._take_snapshots(0)
        self.share_turns(agents, 0)

    @property
    def team(self) -> int:
        return self._turns[self._changes % len(self._turns)]

    def share_turns(self, learning: Iterable[str], step: int) -> None:
        """From now on, only among the teams of these policies."""
        self._turns = sorted({team for name in learning for team in self._teams[name]})
        self._draw(step)

    def observe(self, matches: Sequence[Match], rows: Iterable[Records], span: range) -> None:
        """`rows` are the learners', from the run's steps in `span`."""
        for match in matches:
            self._rate(match)
        self._warn_if_unbeaten(matches)
        if crosses(span, self._settings.save_steps):
            self._take_snapshots(span.stop)
        # Its own steps, since the previous team may be busy with long episodes for some time yet.
        self._played += sum(int(completes_step(x[x["team"] == self.team]).sum()) for x in rows)
        if is_changing := self._played >= self._settings.team_change:
            self._changes, self._played = self._changes + 1, 0
        if is_changing or crosses(span, self._settings.swap_steps):
            self._draw(span.stop)

    def to_archive(self) -> Archive:
        windows: dict[str, Any] = {name: [] for name in self._windows}
        arrays: dict[str, Array] = {}
        for name, window in self._windows.items():
            for step, snapshot in window.items():
                windows[name].append([step, snapshot.elo])
                arrays |= {f"{name}/{step}/{key}": x for key, x in snapshot.arrays.items()}
        header = {"changes": self._changes, "played": self._played, "elo": dict(self.elo)}
        return Archive(header | {"windows": windows}, arrays)

    def restore(self, saved: Archive, steps: int) -> None:
        self._changes, self.elo = saved.header["changes"], dict(saved.header["elo"])
        self._played = saved.header["played"]
        for name, window in saved.header["windows"].items():
            self._windows[name] = {
                step: self._snapshot(name, saved.within(f"{name}/{step}/"), elo)
                for step, elo in window
            }
        self._draw(steps)

    def _warn_if_unbeaten(self, matches: Sequence[Match]) -> None:
        if any(match.score == 0 for match in matches):
            self._unbeaten = -math.inf
        self._unbeaten += len(matches)
        if self._unbeaten >= _ENOUGH_MATCHES:
            self._unbeaten = -math.inf
            advice = "End a loss on a negative reward."
            self._notify(Event("elo", f"No match has been lost, so elo means little. {advice}"))

    def _take_snapshots(self, step: int) -> None:
        for name, window in self._windows.items():
            arrays = self._agents[name].arrays().items()
            kept = {key: x for key, x in arrays if not key.startswith(_ONLY_FOR_LEARNING)}
            window[step] = self._snapshot(name, kept, self.elo[name])
            for old in list(window)[: -self._settings.window]:
                del window[old]

    def _snapshot(self, name: str, arrays: Mapping[str, Array], elo: float) -> OpponentSnapshot:
        clone = self._agents[name].clone()
        clone.restore(self._agents[name].arrays() | dict(arrays))
        return OpponentSnapshot(arrays, clone.policy(), elo)

    def _draw(self, step: int) -> None:
        self.opponents: dict[str, Opponent] = {}
        for name in (name for name, teams in self._teams.items() if teams != (self.team,)):
            rng = seeds.generator(self._seed, "opponent", name, step)
            window = self._windows.get(name)
            self.opponents[name] = Opponent(name)
            if window and rng.random() >= self._settings.latest_share:
                saved_at = list(window)[rng.integers(len(window))]
                self.opponents[name] = Opponent(name, saved_at, window[saved_at].policy)

    def _rate(self, match: Match) -> None:
        """A match against oneself says nothing, nor does one whose opponent has been forgotten."""
        ratings = []
        for name, saved_at, _ in match.opponents:
            if saved_at is None and name != match.behaviour:
                ratings.append(self.elo.get(name, self._settings.initial_elo))
            elif saved_at in self._windows.get(name, {}):
                ratings.append(self._windows[name][saved_at].elo)
        if not ratings or match.behaviour not in self.elo:
            return
        change = elo_change(self.elo[match.behaviour], statistics.fmean(ratings), match.score)
        self.elo[match.behaviour] += change
        for name, saved_at, _ in match.opponents:
            if saved_at in self._windows.get(name, {}):
                self._windows[name][saved_at].elo -= change
            elif saved_at is None and name != match.behaviour and name in self.elo:
                self.elo[name] -= change
