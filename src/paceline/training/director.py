"""Decides who plays, and under which env parameters, from step counts and results alone."""

import math
from collections.abc import Mapping

from paceline.data.archive import Archive
from paceline.data.events import Notify
from paceline.data.policy import Policy
from paceline.nets.policy import CompiledPolicy
from paceline.training.config import RunSettings
from paceline.training.curriculum import Curriculum
from paceline.training.episodes import Episode
from paceline.training.league import League
from paceline.training.learner import Job
from paceline.training.lineup import Lineup
from paceline.training.roster import Roster
from paceline.workers.exchange import Description


class Director:
    def __init__(self, settings: RunSettings, notify: Notify) -> None:
        self._settings, self._notify = settings, notify
        self.curriculum = Curriculum(settings.env_params, notify)
        self.league: League | None = None
        self._saved: Archive | None = None
        self._finished: frozenset[str] = frozenset()

    def restore(self, saved: Archive) -> None:
        """Before the envs start, so that their first episodes are of the right lesson."""
        self.curriculum.restore(saved.header["curriculum"])
        self._saved = saved

    def begin(
        self,
        roster: Roster,
        description: Description,
        counts: Mapping[str, int],
    ) -> None:
        """`counts` has each learning policy's own steps so far."""
        self._roster, settings = roster, self._settings
        # The two forms of a policy differ in their last bits, so no hardware setting has a say.
        self._prefers_portable = description.is_dense and not (
            settings.pace == "realtime" or settings.offline or settings.self_play
        )
        self.curriculum.check(roster.learning, has_length=roster.length is not None)
        if settings.self_play is not None:
            self.league = League(
                settings.self_play, roster.learning, description.teams, settings.seed, self._notify
            )
            if (saved := self._saved) is not None:
                own = Archive(saved.header["league"], saved.within("league/"))
                self.league.restore(own, sum(counts.values()))
        self._saved = None
        self._retire(counts)

    def lineup(self, policies: Mapping[str, Policy]) -> Lineup:
        policies = {name: self._best_form(policy) for name, policy in policies.items()}
        frozen = self._roster.frozen | self._finished
        lineup = Lineup(policies, frozen, env_params=self.curriculum.samplers)
        if self.league is None:
            return lineup
        return lineup._replace(team=self.league.team, opponents=self.league.opponents)

    def observe(self, job: Job, episodes: list[Episode]) -> None:
        counts = {name: order.steps.stop for name, order in job.orders.items()}
        shares = {name: counts[name] / limit for name, limit in self._roster.limits.items()}

        def progress(policy: str | None) -> float:
            return shares.get(policy or "", job.stop / (self._roster.length or math.inf))

        span, played = range(job.start, job.stop), job.acted_with.lineup
        self.curriculum.observe(episodes, played.env_params, span, progress)
        if self.league is not None:
            self.league.observe(job.matches, [job.segments[name].rows for name in counts], span)
        self._retire(counts)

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

    def _best_form(self, policy: Policy) -> Policy:
        if self._prefers_portable and isinstance(policy, CompiledPolicy):
            return policy.portable(self._settings.envs or 1) or policy
        return policy

    def _retire(self, counts: Mapping[str, int]) -> None:
        """Policies that have had their own steps. The last of them is left to end the run."""
        limits = self._roster.limits.items()
        finished = frozenset(name for name, limit in limits if counts.get(name, 0) >= limit)
        if finished != self._finished and len(finished) < len(self._roster.learning):
            self._finished = finished
            if self.league is not None:
                self.league.share_turns(
                    self._roster.learning.keys() - finished, sum(counts.values())
                )
