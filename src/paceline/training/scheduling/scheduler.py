"""Chooses the opponents and the env parameters, from step counts and results alone."""

import math
from collections.abc import Mapping

from paceline.actors.episodes import Episode
from paceline.actors.policy_snapshot import PolicySnapshot
from paceline.config.run_settings import RunSettings
from paceline.core.archive import Archive
from paceline.core.events import Notify
from paceline.core.policy import Policy
from paceline.nets.policy import CompiledPolicy
from paceline.training.policy_map import PolicyMap
from paceline.training.scheduling.curriculum import Curriculum
from paceline.training.scheduling.self_play import SelfPlayScheduler
from paceline.training.task import LearnerTask
from paceline.worker_rollouts.transcribe import to_numpy_policy
from paceline.workers.transport import EnvDescription


class Scheduler:
    """Only the learner's thread changes it."""

    def __init__(
        self,
        settings: RunSettings,
        policy_map: PolicyMap,
        description: EnvDescription,
        curriculum: Curriculum,
        notify: Notify,
    ) -> None:
        curriculum.check(policy_map.learning, has_length=policy_map.length is not None)
        self._settings, self._policy_map, self.curriculum = settings, policy_map, curriculum
        self.self_play: SelfPlayScheduler | None = None
        if settings.self_play is not None:
            self.self_play = SelfPlayScheduler(
                settings.self_play, policy_map.learning, description.teams, settings.seed, notify
            )
        # A NumPy policy differs from a compiled one in its last bits, so no setting that depends
        # on the hardware may take part in this choice.
        needs_compiled = settings.pace == "realtime" or settings.self_play
        self._prefers_numpy = description.is_dense and not needs_compiled
        self._finished: frozenset[str] = frozenset()

    @property
    def elo(self) -> dict[str, float]:
        return self.self_play.elo if self.self_play else {}

    def restore(self, checkpoint: Archive) -> None:
        """All but the curriculum, which is needed earlier."""
        counts = checkpoint.header["run"]["policy_steps"]
        if self.self_play is not None:
            own = Archive(checkpoint.header["league"], checkpoint.within("league/"))
            self.self_play.restore(own, sum(counts.values()))
        self._freeze_finished(counts)

    def snapshot(self, policies: Mapping[str, Policy]) -> PolicySnapshot:
        policies = {name: self._fastest_form(policy) for name, policy in policies.items()}
        frozen = self._policy_map.frozen | self._finished
        snapshot = PolicySnapshot(policies, frozen, env_params=self.curriculum.samplers)
        if self.self_play is None:
            return snapshot
        return snapshot._replace(team=self.self_play.team, opponents=self.self_play.opponents)

    def observe(self, task: LearnerTask, episodes: list[Episode]) -> None:
        counts = task.policy_steps
        shares = {name: counts[name] / limit for name, limit in self._policy_map.limits.items()}

        def progress(policy: str | None) -> float:
            return shares.get(policy or "", task.steps.stop / (self._policy_map.length or math.inf))

        span, played = task.steps, task.acted_with.snapshot
        self.curriculum.observe(episodes, played.env_params, span, progress)
        if self.self_play is not None:
            rows = [task.batch.segments[name].rows for name in counts]
            self.self_play.observe(task.batch.matches, rows, span)
        self._freeze_finished(counts)

    def metrics(self) -> dict[str, float]:
        ratings = {self._policy_map.key(name, "elo"): elo for name, elo in self.elo.items()}
        return self.curriculum.metrics() | ratings

    def to_archive(self) -> Archive:
        header, arrays = self.self_play.to_archive() if self.self_play else ({}, {})
        arrays = {f"league/{key}": array for key, array in arrays.items()}
        return Archive({"curriculum": self.curriculum.to_json(), "league": header}, arrays)

    def _fastest_form(self, policy: Policy) -> Policy:
        if self._prefers_numpy and isinstance(policy, CompiledPolicy):
            return to_numpy_policy(policy, self._settings.envs or 1) or policy
        return policy

    def _freeze_finished(self, counts: Mapping[str, int]) -> None:
        """Freeze the policies that have had their own steps, but not the last one."""
        limits = self._policy_map.limits.items()
        finished = frozenset(name for name, limit in limits if counts.get(name, 0) >= limit)
        if finished != self._finished and len(finished) < len(self._policy_map.learning):
            self._finished = finished
            if self.self_play is not None:
                still_learning = self._policy_map.learning.keys() - finished
                self.self_play.share_turns(still_learning, sum(counts.values()))
