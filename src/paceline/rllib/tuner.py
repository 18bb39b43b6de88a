"""`Tuner`: RLlib's trials, on the queue that sweeps use."""

import contextlib
import functools
import itertools
import math
import numbers
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paceline.errors import InputError, RunError, suggestion
from paceline.rllib import ranges, registry, results, translation
from paceline.rllib.air import CheckpointConfig, RunConfig, TuneConfig
from paceline.rllib.algorithm import Algorithm, Checkpoint
from paceline.rllib.config import AlgorithmConfig
from paceline.rllib.session import session
from paceline.runs import console, units
from paceline.runs.folder import Claim, RunFolder, to_json
from paceline.runs.journal import append, read_lines
from paceline.sweeps import space
from paceline.sweeps.job import Job, Outcome
from paceline.sweeps.queue import Queue
from paceline.sweeps.table import shown
from paceline.training.resolving import resolve
from paceline.workers.faults import Limits

_HISTORY = "result.json"


@dataclass
class Result:
    config: dict[str, Any]
    path: str
    metrics: dict[str, Any] = field(default_factory=dict)
    """The last iteration's."""
    error: Exception | None = None

    @property
    def checkpoint(self) -> Checkpoint | None:
        return max(map(Checkpoint, Path(self.path).glob("checkpoint_*")), default=None)

    @property
    def metrics_dataframe(self) -> Any:
        return _dataframe(self._history())

    def _history(self) -> list[dict[str, Any]]:
        return [dict(results.flattened(x)) for x in read_lines(Path(self.path, _HISTORY))]


class ResultGrid(list[Result]):
    def __init__(self, found: list[Result], path: Path, tune_config: TuneConfig) -> None:
        super().__init__(found)
        self.experiment_path, self._tune = str(path), tune_config
        self.errors = [result.error for result in found if result.error]
        self.num_errors, self.num_terminated = len(self.errors), len(found) - len(self.errors)

    def get_best_result(
        self, metric: str | None = None, mode: str | None = None, scope: str = "last"
    ) -> Result:
        metric, mode = metric or self._tune.metric, mode or self._tune.mode
        if len(self) == 1 and metric is None:
            return self[0]
        if metric is None or mode not in ("min", "max") or scope not in ("last", "all"):
            raise InputError("Give a metric, mode='max' or 'min', and scope='last' or 'all'.")
        sign, scores = 1 if mode == "max" else -1, list[tuple[float, Result]]()
        for result in self:
            values = [x[metric] for x in result._history() if x.get(metric) is not None]
            scores += [(sign * x, result) for x in (values if scope == "all" else values[-1:])]
        if not scores:
            raise InputError(f"No trial has a value for {metric!r}. Check its name.")
        return max(scores, key=lambda pair: pair[0])[1]

    def get_dataframe(self) -> Any:
        rows = ({**x.metrics, "config": x.config, "logdir": x.path} for x in self)
        return _dataframe([dict(results.flattened(row)) for row in rows])


class Tuner:
    def __init__(
        self,
        trainable: str,
        *,
        param_space: AlgorithmConfig | Mapping[str, Any] | None = None,
        tune_config: TuneConfig | None = None,
        run_config: RunConfig | None = None,
    ) -> None:
        kind = AlgorithmConfig.named(trainable)
        if isinstance(param_space, AlgorithmConfig):
            if not isinstance(param_space, kind):
                raise InputError(
                    f"param_space is for {param_space.name}, not {trainable}. Change one."
                )
            param_space = param_space.to_dict()
        self._kind, given = kind, dict(param_space or {})
        self._tune, self._run = tune_config or TuneConfig(), run_config or RunConfig()
        self._chosen = space.trials(dict(ranges.find(given)), self._tune.num_samples, seed=0)
        self._configs = [kind.from_dict(ranges.filled(given, values)) for values in self._chosen]
        for config in self._configs:
            self._check(config)

    def fit(self) -> ResultGrid:
        chosen, configs = self._chosen, self._configs
        folder, say = (
            self._new_folder(),
            console.out.line if self._run.verbose else lambda text: None,
        )
        found = {
            f"trial-{n}": Result(x.to_dict(), str(folder.root / f"trial-{n}"))
            for n, x in enumerate(configs, 1)
        }
        ends_at = time.time() + (self._tune.time_budget_s or math.inf)
        work = functools.partial(
            _trial, dict(registry.creators), self._run.stop, self._run.checkpoint_config, ends_at
        )
        patience = max(10, *(2 * (x.sample_timeout_s or Limits.step_timeout) for x in configs))
        jobs = [
            Job.of(name, folder.root / name, functools.partial(work, config), patience, None)
            for name, config in zip(found, configs, strict=True)
        ]

        def on_end(job: Job, outcome: Outcome) -> None:
            result, values = found[job.name], chosen[jobs.index(job)].items()
            title = " ".join([job.name, *(f"{ranges.name(key)}={shown(x)}" for key, x in values)])
            if outcome.error:
                result.error = RunError(outcome.error)
                console.warn(f"Warning: {title} failed. {outcome.error}")
            elif metrics := outcome.result:
                result.metrics, score = metrics, units.number(metrics["episode_reward_mean"])
                say(f"{title}: return {score} after {metrics['timesteps_total']:,} steps")

        cores = max(1, *(x.num_rollout_workers or 1 for x in configs))
        most = self._tune.max_concurrent_trials or (
            session.cores and max(1, session.cores // cores)
        )
        with contextlib.ExitStack() as stack:
            stack.callback(console.flush)
            queue = stack.enter_context(
                contextlib.closing(Queue(folder.root, cores, most, session.address))
            )
            stack.callback((lock := Claim(folder, False, False).lock).release)
            say(f"{len(jobs):,} trials, {queue.size} at a time, into {folder.path}")
            queue.run(jobs, on_end, lock)
        return ResultGrid(list(found.values()), folder.root, self._tune)

    def _check(self, config: AlgorithmConfig) -> None:
        """Everything that can be refused before a trial starts."""
        options = translation.checked(config.to_dict())
        plan = translation.translate(config.name, options)
        if options["env"] is None:
            raise InputError("The config has no env. Call config.environment(ENV) first.")
        recipe, stop = resolve("any", None, plan.settings), self._run.stop
        if not (callable(stop) or isinstance(stop, Mapping | None)):
            raise InputError(
                "stop should be a dict, such as {'training_iteration': 10}, or a function."
            )
        for key, limit in stop.items() if isinstance(stop, Mapping) else ():
            if not isinstance(limit, numbers.Real):
                raise InputError(f"stop's {key} should be a number, not {limit!r}.")
        own = *recipe.algorithm.losses, *recipe.algorithm.live_keys()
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
    stop: Any,
    saving: CheckpointConfig,
    ends_at: float,
    config: AlgorithmConfig,
    folder: Path,
) -> dict[str, Any]:
    """In the trial's own process. Returns the last result."""
    registry.creators.update(creators)
    if time.time() >= ends_at:
        return {}
    with contextlib.ExitStack() as stack:
        stack.callback((algorithm := Algorithm(config, folder)).stop)
        while True:
            result = algorithm.train()
            result["done"] = time.time() >= ends_at or _is_met(stop, folder.name, result)
            append(folder / _HISTORY, to_json(results.brief(result)).encode())
            if result["done"] or not algorithm.iteration % (
                saving.checkpoint_frequency or math.inf
            ):
                algorithm.save(folder / f"checkpoint_{algorithm.iteration:06}")
                for old in sorted(folder.glob("checkpoint_*"))[: -(saving.num_to_keep or 2**60)]:
                    shutil.rmtree(old)
            if result["done"]:
                return result


def _is_met(stop: Any, trial: str, result: dict[str, Any]) -> bool:
    if callable(stop):
        return bool(stop(trial, result))
    values = dict(results.flattened(result))
    return any(values.get(key, math.nan) >= float(limit) for key, limit in (stop or {}).items())


def _dataframe(rows: list[dict[str, Any]]) -> Any:
    try:
        import pandas
    except ImportError:
        raise InputError("A dataframe needs pandas. Run: pip install pandas") from None
    return pandas.DataFrame(rows)
