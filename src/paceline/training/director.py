"""Decides who plays, and under which env parameters, from step counts and results alone."""

from collections.abc import Iterable, Mapping

from paceline.data.archive import Archive
from paceline.data.events import Notify
from paceline.data.policy import Policy
from paceline.training.config import RunSettings
from paceline.training.curriculum import Curriculum
from paceline.training.episodes import Episode
from paceline.training.league import League
from paceline.training.lineup import Lineup, Match
from paceline.training.roster import Roster


class Director:
    def __init__(self, settings: RunSettings, notify: Notify) -> None:
        self._settings = settings
        self.curriculum = Curriculum(settings.env_params, settings.steps, notify)
        self.league: League | None = None
        self._saved: Archive | None = None

    def restore(self, saved: Archive) -> None:
        """Before the envs start, so that their first episodes are of the right lesson."""
        self.curriculum.restore(saved.header["curriculum"])
        self._saved = saved

    def begin(self, roster: Roster, teams: Mapping[str, tuple[int, ...]], steps: int) -> None:
        self._roster, settings = roster, self._settings
        self.curriculum.check(roster.learning)
        if settings.self_play is not None:
            self.league = League(settings.self_play, roster.learning, teams, settings.seed)
            if (saved := self._saved) is not None:
                self.league.restore(Archive(saved.header["league"], saved.within("league/")), steps)
        self._saved = None

    def lineup(self, policies: Mapping[str, Policy]) -> Lineup:
        lineup = Lineup(policies, self._roster.frozen, env_params=self.curriculum.samplers)
        if self.league is None:
            return lineup
        return lineup._replace(team=self.league.team, opponents=self.league.opponents)

    def observe(
        self, played: Lineup, episodes: list[Episode], matches: Iterable[Match], span: range
    ) -> None:
        """`span` is the run's steps in which they were played."""
        self.curriculum.observe(episodes, played.env_params, span.stop)
        if self.league is not None:
            self.league.observe(matches, span.start, span.stop)

    def metrics(self) -> dict[str, float]:
        ratings = self.league.elo if self.league else {}
        return self.curriculum.metrics() | {
            self._roster.key(k, "elo"): x for k, x in ratings.items()
        }

    def to_archive(self) -> Archive:
        header, arrays = self.league.to_archive() if self.league else ({}, {})
        return Archive(
            {"curriculum": self.curriculum.to_json(), "league": header},
            {f"league/{key}": array for key, array in arrays.items()},
        )
