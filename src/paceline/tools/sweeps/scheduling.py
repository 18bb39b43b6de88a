"""A sweep's `scheduler` setting, and its runs as staged trials."""

import functools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from paceline.config.run_config import RunConfig
from paceline.config.run_settings import RunSettings
from paceline.config.stop_conditions import first_met, read_conditions
from paceline.errors import RunError
from paceline.runs.checkpoints import Checkpoints
from paceline.runs.folder import RunFolder
from paceline.settings.base import SettingError, Settings
from paceline.settings.values import Count, Positive, Real
from paceline.tools.sweeps import schedulers
from paceline.tools.sweeps.folder import SweepFolder
from paceline.tools.sweeps.job import Job, JobOutcome
from paceline.tools.sweeps.schedulers import Scheduler, Status, TrialState
from paceline.tools.sweeps.space import Grid, RandomRange
from paceline.tools.sweeps.stages import StagedTrials
from paceline.tools.sweeps.table import is_cost, trial_title
from paceline.training.trainer import Trainer, run_to_end


class SchedulerSettings(Settings):
    kind: Literal["asha", "pbt"]
    interval: Count | None = None
    """Steps to the first milestone, and for PBT between any two."""
    factor: Annotated[Real, Field(gt=1)] = 3.0
    share: Annotated[Positive, Field(le=0.5)] = 0.25
    metric: str | None = None
    mode: Literal["max", "min"] | None = None

    @model_validator(mode="after")
    def _fit_the_kind(self) -> Self:
        self._refuse_changes(f"for {self.kind}", "share" if self.kind == "asha" else "factor")
        return self

    def resolved(self, metric: str, mode: str, configs: Sequence[RunConfig]) -> "SchedulerSettings":
        """`metric` and `mode` are the sweep's. At a milestone, every run has had the same steps."""
        lengths = [config.settings.steps for config in configs]
        if not (self.interval or all(lengths)):
            raise SettingError("The scheduler needs its interval, or the runs' steps.", "scheduler")
        shortest = min(filter(None, lengths), default=0)
        usual = max(1, round(shortest / (self.factor**2 if self.kind == "asha" else 10)))
        if self.interval and shortest and self.interval >= shortest:
            message = f"The scheduler's interval should be below steps, which is {shortest:,}."
            raise SettingError(message, "scheduler")
        if self.metric or is_cost(metric):
            metric, mode = self.metric or "return_mean", "max"
        own = {"interval": self.interval or usual, "metric": metric, "mode": self.mode or mode}
        return self.model_copy(update=own)

    def build(self, ranges: Mapping[str, Grid | RandomRange], seed: int) -> Scheduler:
        assert self.interval is not None, "resolve it first"
        if self.kind == "asha":
            return schedulers.ASHA(self.interval, self.factor)
        explore = functools.partial(schedulers.perturbed, ranges=ranges)
        return schedulers.PBT(self.interval, self.interval, self.share, explore, seed)


def read_scheduler(given: Any) -> SchedulerSettings | None:
    if given is None or isinstance(given, SchedulerSettings):
        return given
    if not isinstance(given, str | Mapping):
        raise ValueError("should be asha or pbt, or a dict such as {kind: asha, factor: 2}")
    return SchedulerSettings(**({"kind": given} if isinstance(given, str) else given))


MakeJob = Callable[[str, Mapping[str, Any], Callable[..., Any]], Job]
"""(run's name, its settings beside the fixed ones, work) -> its job."""


class ScheduledSweep(StagedTrials):
    """A trial's score is the mean over its seeds. PBT changes its settings as live edits."""

    def __init__(
        self,
        settings: SchedulerSettings,
        scheduler: Scheduler,
        folder: SweepFolder,
        trials: Mapping[str, dict[str, Any]],
        make_job: MakeJob,
        on_end: Callable[[str, JobOutcome], None],
        log: Callable[[str], None],
    ) -> None:
        stored = [TrialState(**state) for state in folder.scheduled_trials]
        new = [TrialState(values) for values in trials.values()][len(stored) :]
        super().__init__(scheduler, stored + new)
        self._settings, self._folder, self._trials = settings, folder, list(trials.items())
        self._make_job, self._on_end, self._log = make_job, on_end, log

    def folder(self, trial: int) -> Path:
        return self._folder.root / self._trials[trial][0]

    def jobs(self, trial: int, milestone: float | None) -> list[Job]:
        state, values, edits = self.states[trial], self._trials[trial][1], {}
        if self._settings.kind == "pbt" and state.scores:
            values, edits = {}, state.values
        work = functools.partial(train_until, milestone=milestone, edits=edits)
        return [self._make_job(run, values, work) for run in self._runs(trial)]

    def judge(self, trial: int, outcomes: dict[str, JobOutcome]) -> tuple[Status, float | None]:
        has_failed = any(outcome.error for outcome in outcomes.values())
        if has_failed or not any(outcome.result for outcome in outcomes.values()):
            for run, outcome in outcomes.items():
                is_cut_short = outcome.result and not outcome.error
                self._on_end(
                    run, JobOutcome(error="Another seed failed.") if is_cut_short else outcome
                )
            return "failed" if has_failed else "finished", None
        found = (self._folder.score(run, self._settings.metric) for run in outcomes)
        scores = [score for score in found if score is not None]
        sign = 1 if self._settings.mode == "max" else -1
        return "active", sign * statistics.fmean(scores) if scores else None

    def save(self) -> None:
        self._folder.record_schedule([asdict(state) for state in self.states])

    def report(self, trial: int, source: int | None = None) -> None:
        state = self.states[trial]
        steps = f"{self.scheduler.milestone(len(state.scores) - 1):,.0f} steps"
        title = trial_title(self._trials[trial][0], state.values)
        if source is not None:
            self._log(f"{title}: continues from {self._trials[source][0]} at {steps}")
        elif state.status == "pruned":
            self._log(f"{title}: pruned at {steps}")

    def _runs(self, trial: int) -> list[str]:
        return [f"{self._trials[trial][0]}/seed-{seed}" for seed in self._folder.seeds]


def train_until(
    arguments: Mapping[str, Any],
    folder: Path,
    milestone: float | None = None,
    edits: Mapping[str, Any] = {},
) -> bool:
    """A job's work. Returns whether the run paused at `milestone`, and so has more to do."""
    if milestone is None and (limit := RunSettings(max_time=arguments.get("max_time")).max_time):
        return _train_for(limit, arguments, RunFolder(folder))
    return _train(arguments, folder, milestone, edits)


def _train_for(limit: float, arguments: Mapping[str, Any], folder: RunFolder) -> bool:
    """In a sweep, `max_time` covers all of a run's starts. Else a resumed run would get more."""
    used = Checkpoints(folder).newest_header().get("run", {}).get("seconds", 0)
    if used < limit or not folder.summary.exists():
        _train({**arguments, "max_time": max(limit - used, 1)}, folder.root, None, {})
        folder.write_config(folder.read_config() | {"max_time": limit})
    return False


def _train(
    arguments: Mapping[str, Any], folder: Path, milestone: float | None, edits: Mapping[str, Any]
) -> bool:
    stop: dict[str, Any] = read_conditions(arguments["stop"])
    if pauses := milestone is not None and not first_met(stop, {"steps": milestone}):
        stop = {key: x for key, x in stop.items() if key != "steps"} | {"steps": milestone}
    with Trainer(out=folder, resume=True, progress=False, **{**arguments, "stop": stop}) as trainer:
        if edits:
            trainer.set(**edits)
        run_to_end(trainer)
    summary = trainer.summary
    if summary["status"] != "finished" and summary["reason"] != "max_time":
        raise RunError(f"It was stopped by {summary['reason']}.")
    has_more = summary["steps"] < (RunFolder(folder).read_config()["steps"] or math.inf)
    return pauses and has_more and str(summary["reason"]).startswith("steps ")
