"""A sweep's own settings, and its trials, all checked before anything starts."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PlainValidator

from paceline.agents.agent import Algorithm
from paceline.config import metric_names
from paceline.config.resolving import resolve
from paceline.config.run_config import RunConfig, with_earlier_values
from paceline.envs.source import EnvSource
from paceline.errors import InputError
from paceline.runs.folder import RunFolder, StrPath
from paceline.settings import text
from paceline.settings.base import SettingError, Settings, UnknownSettingError, setting_meant
from paceline.settings.values import Count, Seconds, Whole
from paceline.tools.sweeps import space
from paceline.tools.sweeps.folder import SweepFolder
from paceline.tools.sweeps.job import Job
from paceline.tools.sweeps.sampling import TPE, Point, SamplerSettings, read_sampler
from paceline.tools.sweeps.scheduling import (
    SchedulerSettings,
    read_scheduler,
)

_MIN_HEARTBEAT_TIMEOUT = 10.0


def _seeds(value: Any) -> Any:
    with contextlib.suppress(SettingError):
        is_list = isinstance(value, list | tuple | range)
        seeds = value if is_list else range(_Seeds(count=value).count)
        if checked := _Seeds(each=tuple(seeds[: space.MAX_RUNS + 1])).each:
            return tuple(dict.fromkeys(checked))
    raise ValueError("should be a count such as 3, or a list such as [0, 1, 2]")


class _Seeds(Settings):
    count: Count = 1
    each: tuple[Whole, ...] = ()


class SweepSettings(Settings):
    """The sweep's own settings, except `search`, which `space.read_search` reads."""

    samples: Count = 1
    """How many times the ranges are drawn from, at each point of the grid. With a sampler, the
    number of trials."""
    seeds: Annotated[tuple[Whole, ...], BeforeValidator(_seeds)] = (0,)
    """How many runs each trial has, or a list of their seeds."""
    search_seed: Whole = 0
    metric: str = "return_mean"
    """Its last value in each run is that run's score."""
    mode: Literal["max", "min"] = "max"
    scheduler: Annotated[SchedulerSettings | None, PlainValidator(read_scheduler)] = None
    """`asha` stops the worse trials early, and `pbt` replaces them with copies of the better."""
    sampler: Annotated[SamplerSettings | None, PlainValidator(read_sampler)] = None
    """`tpe` chooses trials from the results of earlier ones. By default they are random."""
    parallel: Count | None = None
    """Runs at once: by default, as many as there are cores for."""
    run_timeout: Seconds | None = None
    """A run that takes longer is stopped, and counts as failed."""
    cluster: str | None = None
    """The address of a Ray cluster to spread the runs over."""


def read_plan(given: Mapping[str, Any], config: StrPath | None) -> "SweepPlan":
    if config is None:
        return SweepPlan(given)
    values, places = text.read_file(Path(config).expanduser())
    try:
        return SweepPlan({**values, **given})
    except SettingError as error:
        place = places.get(error.key) or places.get(f"search.{error.key}")
        if place is None or error.key in given:
            raise
        raise SettingError(f"{place}: {error}", error.key) from None


def _defaults_group(values: Mapping[str, Any]) -> str:
    """The same for trials whose defaults come from the same algorithm and preset."""
    return repr([values.get(key) for key in ("env", "algo", "preset")])


class SweepPlan:
    """Every trial, checked before anything starts."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        keys = SweepSettings.model_fields
        self.fixed = {key: value for key, value in values.items() if key not in keys}
        self.ranges = ranges = space.read_search(self.fixed.pop("search", None))
        options = {key: value for key, value in values.items() if key in keys}
        if "seed" in self.fixed and "seeds" not in options:
            options["seeds"] = [self.fixed.pop("seed")]
        self.settings = settings = SweepSettings(**options)
        if "seed" in self.fixed or "seed" in ranges:
            raise SettingError("A sweep's runs get their seeds from seeds. Leave out seed.", "seed")
        self.sampler, self.sampler_facts, samples = None, None, settings.samples
        if settings.sampler is not None:
            self.sampler = self._checked_sampler(settings.sampler)
            self.ranges = ranges = dict(self.sampler.ranges)
            self.sampler_facts = [settings.sampler, values["search"], settings.search_seed]
            samples = settings.sampler.batch
        is_random = any(isinstance(x, space.RandomRange) for x in ranges.values())
        if settings.samples > 1 and not is_random:
            message = "samples has no effect without a random range. Use seeds."
            raise SettingError(message, "samples")
        for key in ranges.keys() & self.fixed.keys():
            raise SettingError(f"{key} is both given a value and searched. Keep one.", key)
        found = space.trials(ranges, samples, settings.search_seed, len(settings.seeds))
        self.trials = list({repr(values): values for values in found}.values())
        checked = [self._checked(values) for values in self.trials]
        self._configs = [x for x in checked if isinstance(x, RunConfig)]
        self.problems = {at: x for at, x in enumerate(checked) if isinstance(x, InputError)}
        """The errors of invalid trials, by index. They stop the sweep only if no trial is valid,
        or if it has a scheduler."""
        if not self._configs or (settings.scheduler and self.problems):
            raise next(iter(self.problems.values()))
        self.cores = max(1, *(resolved.workers for resolved in self._configs))
        timeouts = (2 * config.settings.step_timeout for config in self._configs)
        self._timeout = max(_MIN_HEARTBEAT_TIMEOUT, *timeouts)
        self.scheduler = self._checked_scheduler(settings.scheduler) if settings.scheduler else None
        self._earlier: dict[str, dict[str, Any]] = {}

    def add_sampled(self, points: list[Point]) -> None:
        """On resume: the trials that the sampler had chosen."""
        if self.sampler is not None:
            self.trials += map(self.sampler.values_at, points)

    def keep_earlier_defaults(self, values: Mapping[str, Any], run: RunFolder) -> None:
        """On resume, for a trial and one of its runs. If a default has changed since that run
        began, new runs get the earlier one, so that they compare with the old."""
        if (group := _defaults_group(values)) in self._earlier or not run.config.exists():
            return
        with contextlib.suppress(InputError):  # A damaged run is reported when it is resumed.
            before, chosen = with_earlier_values(run.read_config()), self._arguments(values)
            config = resolve(None, None, chosen | {"steps": before.get("steps")})
            keys = ({"envs", *type(config.algorithm).model_fields} & before.keys()) - chosen.keys()
            now = config.to_config()
            self._earlier[group] = {key: before[key] for key in keys if before[key] != now[key]}

    def job(
        self, folder: SweepFolder, run: str, values: Mapping[str, Any], work: Callable[..., Any]
    ) -> Job:
        """`work` is called with the run's arguments, and its folder."""
        arguments = self._earlier.get(_defaults_group(values), {}) | self._arguments(values)
        arguments["seed"] = int(run.rpartition("-")[2])
        limits = self._timeout, self.settings.run_timeout
        return Job.of(run, folder.root / run, functools.partial(work, arguments), *limits)

    def _checked_sampler(self, given: SamplerSettings) -> TPE:
        if not self.ranges:
            raise SettingError("A sampler has nothing to choose without search.", "sampler")
        if self.settings.samples <= given.batch:
            message = f"The sampler's first {given.batch} trials are random, so it needs more."
            raise SettingError(f"{message} Set samples to the number of trials.", "sampler")
        space.require_few_enough(self.settings.samples * len(self.settings.seeds))
        return TPE(self.ranges, self.settings.search_seed)

    def _checked_scheduler(self, given: SchedulerSettings) -> SchedulerSettings:
        if len(self.trials) < 2:
            raise SettingError("A scheduler compares trials. Search at least two.", "scheduler")
        scheduler = given.resolved(self.settings.metric, self.settings.mode, self._configs)
        for config in self._configs:
            metric_names.require_known(str(scheduler.metric), config, "scheduler")
            live = config.algorithm.live_keys()
            for key in (key for key in self.ranges if given.kind == "pbt" and key not in live):
                raise SettingError(
                    f"pbt changes settings during a run, and {key} cannot change. Search only "
                    f"these: {', '.join(live)}.",
                    "scheduler",
                )
        return scheduler

    def _arguments(self, values: Mapping[str, Any]) -> dict[str, Any]:
        # An explicit empty `stop`, since a resumed run would otherwise keep its old conditions.
        arguments = {"stop": {}, **self.fixed, **values}
        if not EnvSource.kind_of(arguments.get("env")).capabilities.is_external:
            arguments.setdefault("workers", 1)  # Each copy of a game keeps a worker of its own.
        if isinstance(algo := arguments.get("algo"), Algorithm):
            arguments = algo.chosen() | arguments | {"algo": type(algo)}
        return arguments

    def _checked(self, values: Mapping[str, Any]) -> RunConfig | InputError:
        try:
            config = resolve(None, None, self._arguments(values))
            metric = self.settings.metric
            metric_names.require_known(metric, config, "metric")
            config.source.require_unattended(is_alone=self.settings.parallel == 1)
        except UnknownSettingError as error:
            meant = setting_meant(error.key, ["search", *SweepSettings.model_fields])
            if error.suggested or not meant:
                return error
            message = f"A sweep has no setting {error.key!r}. Did you mean {meant!r}?"
            return SettingError(message, error.key)
        except InputError as error:
            return error
        return config
