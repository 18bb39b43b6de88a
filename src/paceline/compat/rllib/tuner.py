"""Tune's `Tuner`. It runs its trials on the job queue that sweeps use."""

import contextlib
import functools
import itertools
import math
import numbers
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from paceline.compat.rllib import checkpoints, ranges, results, session, translation
from paceline.compat.rllib.air import RunConfig, TuneConfig
from paceline.compat.rllib.algorithm import Algorithm
from paceline.compat.rllib.config import AlgorithmConfig, ResultConfig
from paceline.compat.rllib.result_grid import RESULT_FILE, Result, ResultGrid
from paceline.config.resolving import resolve
from paceline.display import console, units
from paceline.errors import InputError, RunError, suggestion
from paceline.runs.folder import RunFolder
from paceline.runs.lines import append_record, read_lines
from paceline.settings.base import SettingError
from paceline.tools.sweeps import queue, space
from paceline.tools.sweeps.job import Job, JobOutcome
from paceline.tools.sweeps.table import trial_title
from paceline.workers.faults import Limits


class Tuner:
    def __init__(
        self,
        trainable: str | type[Algorithm],
        *,
        param_space: AlgorithmConfig | Mapping[str, Any] | None = None,
        tune_config: TuneConfig | None = None,
        run_config: RunConfig | None = None,
    ) -> None:
        kind = AlgorithmConfig.named(getattr(trainable, "__name__", trainable))
        if isinstance(param_space, AlgorithmConfig):
            if not isinstance(param_space, kind):
                names = f"{param_space.name}, not {kind.name}"
                raise InputError(f"param_space is for {names}. Change one.")
            param_space = param_space.to_dict()
        self._kind, given = kind, dict(param_space or {})
        self._tune, self._run = tune_config or TuneConfig(), run_config or RunConfig()
        self._chosen = space.trials(dict(ranges.find(given)), self._tune.num_samples, seed=0)
        self._configs = [kind.from_dict(ranges.filled(given, values)) for values in self._chosen]
        for config in self._configs:
            self._check(config)

    @classmethod
    def restore(cls, *arguments: Any, **options: Any) -> NoReturn:
        raise InputError("Tuner.restore is not supported. paceline.sweep can be resumed.")

    def fit(self) -> ResultGrid:
        folder, run, tune = self._new_folder(), self._run, self._tune
        log = console.out.line if run.verbose else lambda text: None
        ends_at = time.time() + (tune.time_budget_s or math.inf)
        work = functools.partial(_trial, dict(session.creators), run, ends_at)
        jobs, found = list[Job](), list[Result]()
        for number, config in enumerate(self._configs, 1):
            path = folder.root / f"trial-{number}"
            timeout = max(10, 2 * (config.sample_timeout_s or Limits.step_timeout))
            jobs.append(Job.of(path.name, path, functools.partial(work, config), timeout, None))
            found.append(Result(ResultConfig(config.to_dict()), str(path)))

        def on_end(job: Job, outcome: JobOutcome) -> None:
            index = jobs.index(job)
            result, chosen = found[index], self._chosen[index]
            title = trial_title(job.name, {ranges.name(path): x for path, x in chosen.items()})
            if last := outcome.result or [{}, *read_lines(job.folder / RESULT_FILE)][-1]:
                result.metrics = last | {"config": result.config}
            if outcome.error:
                result.error = RunError(outcome.error)
                console.warn(f"Warning: {title} failed. {outcome.error}")
            elif last:
                score = units.number(last["episode_reward_mean"])
                log(f"{title}: return {score} after {last['timesteps_total']:,} steps")
            else:
                console.warn(f"Warning: {title} did not run, since time_budget_s was spent.")

        cores = max(config.num_rollout_workers or 1 for config in self._configs)
        parallel = tune.max_concurrent_trials
        if not parallel and session.state.cores:
            parallel = max(1, session.state.cores // cores)
        with queue.opened(folder, cores, parallel, session.state.address) as job_queue:
            log(f"{len(jobs):,} trials, {job_queue.size} at a time, into {folder.path}")
            job_queue.run(jobs, on_end)
        return ResultGrid(found, folder.root, tune)

    def _check(self, config: AlgorithmConfig) -> None:
        """Raise every input error that can be found before a trial starts."""
        options = translation.checked(config.to_dict())
        plan = translation.translate(config.name, options)
        if options["env"] is None:
            raise InputError("The config has no env. Call config.environment(ENV) first.")
        with translation.errors_with_rllib_names(config.name):
            algorithm = resolve("any", None, plan.settings).algorithm
        limits = {} if self._run.stop is None or callable(self._run.stop) else self._run.stop
        if not isinstance(limits, Mapping):
            raise InputError("stop should be a function, or a dict like {'training_iteration': 9}.")
        for key, limit in limits.items():
            if not isinstance(limit, numbers.Real):
                raise SettingError(f"stop's {key} should be a number, not {limit!r}.", key)
        losses = *algorithm.losses, *algorithm.live_keys()
        known = results.metric_names(losses, bool(options["evaluation_interval"]))
        for metric in (*limits, self._tune.metric):
            if metric is not None and metric not in known:
                hint = suggestion(metric, (x for x in known if x.count("/") <= metric.count("/")))
                if metric in results.metric_names(losses, evaluates=True):
                    hint = "Set evaluation_interval."
                raise SettingError(f"No result will have the metric {metric!r}. {hint}", metric)

    def _new_folder(self) -> RunFolder:
        """The first of NAME, NAME-2, NAME-3... that does not exist."""
        name = self._run.name or self._kind.name
        names = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
        paths = (Path(self._run.storage_path, name).expanduser() for name in names)
        return RunFolder(next(path for path in paths if not path.exists()))


def _trial(
    creators: Mapping[str, Callable[[Any], Any]],
    run: RunConfig,
    ends_at: float,
    config: AlgorithmConfig,
    folder: Path,
) -> dict[str, Any]:
    """Runs in the trial's own process. Returns the last result."""
    session.creators.update(creators)
    saving = run.checkpoint_config
    if time.time() >= ends_at:
        return {}

    def save() -> None:
        if algorithm.iteration:
            algorithm.save(folder)
            for old in checkpoints.inside(folder)[: -(saving.num_to_keep or 2**60)]:
                shutil.rmtree(old)

    with contextlib.ExitStack() as stack:
        stack.callback((algorithm := Algorithm(config, logdir=folder)).stop)
        stack.callback(save)  # After a failure or Ctrl-C too.
        while True:
            result = algorithm.train()
            result["done"] = time.time() >= ends_at or _should_stop(run.stop, folder.name, result)
            del result["config"]  # The parent has it, and an env's arguments may not be picklable.
            append_record(folder / RESULT_FILE, results.brief(result))
            if result["done"]:
                return result
            if not algorithm.iteration % (saving.checkpoint_frequency or math.inf):
                save()


def _should_stop(stop: Any, trial: str, result: dict[str, Any]) -> bool:
    if callable(stop):
        return bool(stop(trial, result))
    values = dict(results.flattened(result))
    return any(values.get(key, math.nan) >= float(limit) for key, limit in (stop or {}).items())
