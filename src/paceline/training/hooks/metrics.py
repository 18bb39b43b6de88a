"""The hook that makes the reports, and checks the stop conditions."""

import math

from paceline.actors.episodes import RECENT
from paceline.actors.evaluator import Evaluation
from paceline.config import stop_conditions
from paceline.core.clock import per_second
from paceline.core.events import Event
from paceline.core.metrics import MAX_KEYS, MetricAccumulator
from paceline.runs.saver import Saver
from paceline.training.build import Components, RunContext
from paceline.training.hooks.callbacks import Callbacks
from paceline.training.hooks.evaluation import EvaluationHook
from paceline.training.reports import Report
from paceline.training.task import Hook, LearnerTask


class MetricsHook(Hook):
    def __init__(
        self,
        run: RunContext,
        parts: Components,
        evaluations: EvaluationHook,
        callbacks: Callbacks,
        saver: Saver | None,
    ) -> None:
        self._run, self._counters, self._settings = run, run.counters, run.config.settings
        self._policy_map, self._scheduler, self._learners, _ = parts
        self._evaluations, self._callbacks, self._saver = evaluations, callbacks, saver
        self._info = MetricAccumulator()
        self._at_last_report = self._totals()

    def after_update(self, task: LearnerTask) -> None:
        self._info.merge(task.batch.info)
        if task.is_complete and task.ends_report:
            self._report(task.is_last)

    def _report(self, is_last: bool) -> None:
        counters, updates = self._counters, self._policy_map.updates
        episodes = counters.episodes
        before, now = self._at_last_report, self._totals()
        since, self._at_last_report = {key: now[key] - before[key] for key in now}, now
        metrics = {
            **self._policy_metrics(since),
            "updates": updates,
            "episodes": episodes.count,
            "seconds": counters.seconds,
            **episodes.means,
            "steps_per_second": per_second(since["steps"], since["seconds"]),
            "updates_per_step": since["updates"] / since["steps"],
            **self._scheduler.metrics(),
            **{key: value for key, value in since.items() if key.startswith("time/")},
            **self._info_metrics(),
        }
        metrics.pop("steps", None)
        self._run.logger.metrics(counters.steps, metrics)
        self._save_if_best()
        evaluations = self._take_evaluations(is_last)
        candidates = [metrics | {"steps": counters.steps}, *(x.metrics for x in evaluations)]
        self._warn_if_success_is_untold(candidates)
        met = (stop_conditions.first_met(self._settings.stop, x) for x in candidates)
        counters.stopped_by = next(filter(None, met), "")
        if counters.stopped_by and not is_last:
            self._evaluations.evaluate_now()
            evaluations += self._take_evaluations(is_last=True)
        if evaluations:
            metrics |= evaluations[-1].metrics | {"eval/steps": evaluations[-1].steps or 0}
        facts = counters.steps, updates, episodes.count, episodes.return_mean, now["seconds"]
        self._callbacks.evaluations(evaluations)
        report = Report(counters.run_id, *facts, metrics, tuple(evaluations))
        self._callbacks.report(report, self._policy_map.to_archive())

    def _take_evaluations(self, is_last: bool) -> list[Evaluation]:
        """Training waits for a result only if something would read it."""
        is_a_condition = any(metric.startswith("eval/") for metric in self._settings.stop)
        if is_a_condition or self._callbacks.need_evaluations:
            return self._evaluations.take_due(is_last)
        return self._evaluations.take_made()

    def _warn_if_success_is_untold(self, rows: list[dict[str, float]]) -> None:
        for metric in (x for x in self._settings.stop if x.endswith("success_rate")):
            beside = metric.replace("success_rate", "return_mean")
            if any(math.isfinite(row.get(beside, math.nan)) and metric not in row for row in rows):
                message = f'stop names {metric}, but no episode has ended with info["is_success"].'
                self._run.logger.event(Event("no_success", message, once=True))

    def _policy_metrics(self, since: dict[str, float]) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name, own in self._counters.policy_metrics(self._policy_map.agents).items():
            if learner := self._learners.get(name):
                own |= learner.settings | learner.metrics.take_means()
                own["updates"] = learner.agent.updates
                own["updates_per_step"] = since[f"updates/{name}"] / max(1, since[f"steps/{name}"])
            metrics |= {self._policy_map.key(name, key): value for key, value in own.items()}
        return metrics

    def _info_metrics(self) -> dict[str, float]:
        info = self._info.take_means()
        if len(info) >= MAX_KEYS:
            message = f"info has over {MAX_KEYS} numeric keys. Each report keeps the first ones."
            self._run.logger.event(Event("info_keys", message, once=True))
        return {f"info/{key}": value for key, value in info.items()}

    def _save_if_best(self) -> None:
        """By Elo in self-play, and else by the training return if there are no evaluations."""
        episodes, elo, settings = self._counters.episodes, self._scheduler.elo, self._settings
        if len(elo) == 1:  # With two ratings, one team's gain is the other's loss.
            score, judged_by = max(elo.values()), "elo"
        # The first episodes to end are the shortest, which is no fair sample.
        elif not (elo or settings.eval_every) and episodes.count > RECENT + (settings.envs or 1):
            score, judged_by = episodes.return_mean, "training"
        else:
            return
        if self._saver is not None and self._saver.is_best(score):
            state = self._policy_map.to_archive()
            self._saver.save_best(state, score, self._counters.steps, judged_by)

    def _totals(self) -> dict[str, float]:
        counters = self._counters
        totals = {f"time/{key}_s": seconds for key, seconds in counters.time_spent.items()}
        for name, agent in self._policy_map.learning.items():
            totals[f"steps/{name}"] = counters.policy_steps.get(name, 0)
            totals[f"updates/{name}"] = agent.updates
        counts = {"steps": counters.steps, "updates": self._policy_map.updates}
        return {"seconds": counters.seconds, **counts, **totals}
