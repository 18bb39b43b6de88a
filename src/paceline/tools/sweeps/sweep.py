"""`sweep`: train with many settings and seeds, and rank the results."""

import functools
import math
from collections.abc import Callable
from typing import Any

from paceline.agents.agent import Algorithm
from paceline.config.run_config import Algo
from paceline.display import console, units
from paceline.errors import InputError, RunError
from paceline.runs.folder import RunFolder, StrPath
from paceline.tools.sweeps import queue
from paceline.tools.sweeps.folder import SweepFolder
from paceline.tools.sweeps.job import JobOutcome
from paceline.tools.sweeps.plan import SweepPlan, read_plan
from paceline.tools.sweeps.scheduling import (
    ScheduledSweep,
    train_until,
)
from paceline.tools.sweeps.table import Results, Trial, trial_title


def sweep(
    env: Any = None,
    algo: Algo = None,
    *,
    out: StrPath,
    config: StrPath | None = None,
    resume: bool = False,
    force: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Results:
    """Train once for each trial and seed. The arguments are `train`'s, and those of docs/sweeps.md.

    For example, `sweep("CartPole-v1", search={"lr": [1e-3, 1e-4]}, seeds=3, out="sweeps/lr")`.
    """
    given = {"env": env, "algo": algo} | (algo.chosen() if isinstance(algo, Algorithm) else {})
    plan = read_plan({k: x for k, x in given.items() if x is not None} | settings, config)
    folder, options = SweepFolder(out), plan.settings
    folder.require_resumable(resume, plan.fixed)
    plan.add_sampled(folder.sampled(plan.sampler_facts))
    with queue.opened(folder, plan.cores, options.parallel, options.cluster, resume, force) as pool:
        running = _Sweep(plan, folder, pool, console.out.line if progress else lambda line: None)
        try:
            results = running.run()
        except (KeyboardInterrupt, SystemExit):
            console.warn(f"The sweep in {folder.path} was stopped. Continue it with --resume.")
            raise
    if results.best is not None:
        return results
    if not (failures := running.failures):
        raise RunError(f"No run has reported {options.metric}. Check metric, or raise steps.")
    kind = InputError if all(outcome.is_bad_input for outcome in failures) else RunError
    raise kind(f"No run has a score. {failures[0].error}")


class _Sweep:
    def __init__(
        self, plan: SweepPlan, folder: SweepFolder, pool: queue.JobQueue, log: Callable[[str], None]
    ) -> None:
        self._plan, self._options, self._folder = plan, plan.settings, folder
        self._pool, self._log = pool, log
        self._trials: dict[str, dict[str, Any]] = {}
        self.failures: list[JobOutcome] = []

    def run(self) -> Results:
        plan, options, folder = self._plan, self._options, self._folder
        deciders = plan.scheduler, plan.sampler_facts
        ranking = options.metric, options.mode
        names = folder.begin(plan.fixed, plan.trials, options.seeds, *ranking, *deciders)
        self._trials = dict(zip(names, plan.trials, strict=True))
        invalid = {names[at]: error for at, error in plan.problems.items()}
        for name, error in invalid.items():  # Report them now, not hours from now.
            for run in self._runs([name]):
                self._on_end(run, JobOutcome(error=str(error), is_bad_input=True))
        names = [name for name in names if name not in invalid]
        for run in self._runs(names):
            values = self._trials[run.partition("/")[0]]
            plan.keep_earlier_defaults(values, RunFolder(folder.root / run))
        count = options.samples if plan.sampler else len(self._trials)
        to_do = len(self._runs_to_do(names)) + len(options.seeds) * max(
            0, count - len(self._trials)
        )
        work = f"{to_do:,} runs to do, {self._pool.size} at a time"
        self._log(f"{count:,} trials x {len(options.seeds)} seeds: {work}, into {folder.path}")
        self._train(names)
        while names := self._sample():
            self._train(names)
        self._log(str(results := folder.results()))
        return results

    def _train(self, names: list[str]) -> None:
        plan, trials = self._plan, self._trials
        make_job = functools.partial(plan.job, self._folder)
        if plan.scheduler is None:
            runs = self._runs_to_do(names)
            jobs = [make_job(run, trials[run.partition("/")[0]], train_until) for run in runs]
            self._pool.run(jobs, lambda job, outcome: self._on_end(job.name, outcome))
        else:
            scheduler = plan.scheduler, plan.scheduler.build(plan.ranges, self._options.search_seed)
            staged = ScheduledSweep(
                *scheduler, self._folder, trials, make_job, self._on_end, self._log
            )
            staged.run(self._pool)

    def _sample(self) -> list[str]:
        """Add the sampler's next batch of trials, if there is one. Returns their names."""
        sampler, options, folder = self._plan.sampler, self._options, self._folder
        if sampler is None or options.sampler is None or len(self._trials) >= options.samples:
            return []

        def rank(trial: Trial) -> tuple[bool, bool, int, float]:
            """Pruned trials go by how far they got, and then by their scores there."""
            scores = folder.milestone_scores(trial.name) if trial.is_pruned else []
            last = -math.inf if not scores or scores[-1] is None else scores[-1]
            return bool(trial.error), trial.is_pruned, -len(scores), -last

        ranked = sorted(folder.results().trials, key=rank)
        has_changed = options.scheduler is not None and options.scheduler.kind == "pbt"
        values = [x.settings if has_changed else self._trials[x.name] for x in ranked]
        count = min(options.sampler.batch, options.samples - len(self._trials))
        points = sampler.choose(values, count)
        if not points:
            self._log("The sampler finds no more trials that are new.")
        trials = list(map(sampler.values_at, points))
        names = folder.add_sampled(points, trials)
        self._trials |= zip(names, trials, strict=True)
        return names

    def _runs(self, trials: list[str]) -> list[str]:
        """All the trials get a first seed before any gets a second."""
        return [f"{name}/seed-{seed}" for seed in self._options.seeds for name in trials]

    def _runs_to_do(self, trials: list[str]) -> list[str]:
        return [run for run in self._runs(trials) if not self._folder.is_done(run)]

    def _on_end(self, run: str, outcome: JobOutcome) -> None:
        self._folder.record_end(run, outcome.error)
        title = trial_title(run, self._folder.values_of(run.partition("/")[0]))
        if outcome.error:
            self.failures.append(outcome)
            console.warn(f"Warning: {title} failed. {outcome.error}")
        else:
            self._log(f"{title}: {self._options.metric} {units.number(self._folder.score(run))}")
