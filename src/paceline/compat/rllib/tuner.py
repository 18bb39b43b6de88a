"""`Tuner`: RLlib's trials, on the queue that sweeps use."""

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

from paceline.compat.rllib import checkpoints, ranges, registry, results, translation
from paceline.compat.rllib.air import RunConfig, TuneConfig
from paceline.compat.rllib.algorithm import Algorithm
from paceline.compat.rllib.config import AlgorithmConfig, ResultConfig
from paceline.compat.rllib.result_grid import HISTORY, Result, ResultGrid
from paceline.compat.rllib.session import session
from paceline.config.resolving import resolve
from paceline.display import console, units
from paceline.errors import InputError, RunError, suggestion
from paceline.runs.folder import RunFolder
from paceline.runs.lines import append_record, read_lines
from paceline.tools.sweeps import queue, space
from paceline.tools.sweeps.job import Job, Outcome
from paceline.tools.sweeps.table import titled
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
                raise InputError(
                    f"param_space is for {param_space.name}, not {kind.name}. Change one."
                )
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
        say = console.out.line if run.verbose else lambda text: None
        ends_at = time.time() + (tune.time_budget_s or math.inf)
        work = functools.partial(_trial, dict(registry.creators), run, ends_at)
        jobs, found = list[Job](), list[Result]()
        for number, config in enumerate(self._configs, 1):
            path = folder.root / f"trial-{number}"
            patience = max(10, 2 * (config.sample_timeout_s or Limits.step_timeout))
            jobs.append(Job.of(path.name, path, functools.partial(work, config), patience, None))
            found.append(Result(ResultConfig(config.to_dict()), str(path)))

        def on_end(job: Job, outcome: Outcome) -> None:
            result, chosen = found[at := jobs.index(job)], self._chosen[at]
            title = titled(job.name, {ranges.name(place): x for place, x in chosen.items()})
            last = outcome.result or [{}, *read_lines(job.folder / HISTORY)][-1]
            result.metrics = last and last | {"config": result.config}
            if outcome.error:
                result.error = RunError(outcome.error)
                console.warn(f"Warning: {title} failed. {outcome.error}")
            elif last:
                score = units.number(last["episode_reward_mean"])
                say(f"{title}: return {score} after {last['timesteps_total']:,} steps")
            else:
                console.warn(f"Warning: {title} did not run, since time_budget_s was spent.")

        cores = max(config.num_rollout_workers or 1 for config in self._configs)
        most = tune.max_concurrent_trials or (session.cores and max(1, session.cores // cores))
        with queue.opened(folder, cores, most, session.address) as turns:
            say(f"{len(jobs):,} trials, {turns.size} at a time, into {folder.path}")
            turns.run(jobs, on_end)
        return ResultGrid(found, folder.root, tune)

    def _check(self, config: AlgorithmConfig) -> None:
        """Everything that can be refused before a trial starts."""
        options = translation.checked(config.to_dict())
        plan = translation.translate(config.name, options)
        if options["env"] is None:
            raise InputError("The config has no env. Call config.environment(ENV) first.")
        with translation.in_their_words(config.name):
            resolved, stop = resolve("any", None, plan.settings), self._run.stop
        if not (callable(stop) or isinstance(stop, Mapping | None)):
            raise InputError(
                "stop should be a dict, such as {'training_iteration': 10}, or a function."
            )
        for key, limit in stop.items() if isinstance(stop, Mapping) else ():
            if not isinstance(limit, numbers.Real):
                raise InputError(f"stop's {key} should be a number, not {limit!r}.")
        own = *resolved.algorithm.losses, *resolved.algorithm.live_keys()
        known = results.metric_names(own, bool(options["evaluation_interval"]))
        for metric in (*(stop if isinstance(stop, Mapping) else ()), self._tune.metric):
            if metric is not None and metric not in known:
                hint = (
                    "Set evaluation_interval."
                    if metric in results.metric_names(own, True)
                    else suggestion(metric, (x for x in known if x.count("/") <= metric.count("/")))
                )
                raise InputError(f"No result will have the metric {metric!r}. {hint}")

    def _new_folder(self) -> RunFolder:
        name = self._run.name or self._kind.name
        paths = (
            Path(self._run.storage_path, name + f"-{n}" * (n > 1)).expanduser()
            for n in itertools.count(1)
        )
        return RunFolder(next(path for path in paths if not path.exists()))


def _trial(
    creators: Mapping[str, Callable[[Any], Any]],
    run: RunConfig,
    ends_at: float,
    config: AlgorithmConfig,
    folder: Path,
) -> dict[str, Any]:
    """In the trial's own process. Returns the last result."""
    registry.creators.update(creators)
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
            result["done"] = time.time() >= ends_at or _is_met(run.stop, folder.name, result)
            del result["config"]  # The owner has it, and an env's arguments may not travel back.
            append_record(folder / HISTORY, results.brief(result))
            if result["done"]:
                return result
            if not algorithm.iteration % (saving.checkpoint_frequency or math.inf):
                save()


def _is_met(stop: Any, trial: str, result: dict[str, Any]) -> bool:
    if callable(stop):
        return bool(stop(trial, result))
    values = dict(results.flattened(result))
    return any(values.get(key, math.nan) >= float(limit) for key, limit in (stop or {}).items())
