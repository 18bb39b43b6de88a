"""The settings of a `Tuner`, which old scripts take from `air` and current ones from `tune`."""

import math
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from paceline.compat.rllib.names.stand_ins import FileLoggerCallback
from paceline.compat.rllib.options import note_no_effect
from paceline.compat.rllib.tuning.schedulers import FIFOScheduler
from paceline.errors import InputError
from paceline.runs.folder import StrPath
from paceline.settings.base import Settings
from paceline.settings.values import Count, Seconds, Whole


class _TuneNumbers(Settings):
    """Validates the numeric arguments of the classes below."""

    num_to_keep: Count | None = None
    checkpoint_frequency: Whole = 0
    num_samples: Count = 1
    max_concurrent_trials: Count | None = None
    time_budget_s: Seconds | None = None


class CheckpointConfig:
    """Every trial is also saved when it ends or fails. The latest checkpoint is always kept."""

    def __init__(
        self,
        num_to_keep: int | None = None,
        *,
        checkpoint_frequency: int = 0,
        checkpoint_at_end: bool | None = None,
        checkpoint_score_attribute: str | None = None,
        checkpoint_score_order: str = "max",
        **others: Any,
    ) -> None:
        refuse_others("CheckpointConfig", others)
        if checkpoint_at_end is False:
            note_no_effect("checkpoint_at_end=False", "every trial is saved at its end")
        self.num_to_keep = _TuneNumbers(num_to_keep=num_to_keep).num_to_keep
        given = _TuneNumbers(checkpoint_frequency=checkpoint_frequency or 0)
        self.checkpoint_frequency = given.checkpoint_frequency
        self.checkpoint_score_attribute = checkpoint_score_attribute
        self.checkpoint_score_order = checkpoint_score_order


class FailureConfig:
    def __init__(self, max_failures: int = 0, fail_fast: bool = False) -> None:
        refuse_others("FailureConfig", {"fail_fast": fail_fast or None})
        if max_failures:
            note_no_effect("max_failures", "a trial restarts its failed envs, and is not run again")


class RunConfig:
    def __init__(
        self,
        name: str | None = None,
        *,
        stop: Any = None,
        storage_path: StrPath | None = None,
        local_dir: StrPath | None = None,
        checkpoint_config: CheckpointConfig | None = None,
        failure_config: FailureConfig | None = None,
        verbose: int = 1,
        callbacks: Sequence[Any] | None = None,
        **others: Any,
    ) -> None:
        for callback in callbacks or ():
            if not isinstance(callback, FileLoggerCallback):
                raise InputError("RunConfig's callbacks is not supported. Use config.callbacks.")
            note_no_effect(
                "A logger callback", "every trial writes result.json and TensorBoard files"
            )
        refuse_others("RunConfig", others, ignored=("log_to_file", "progress_reporter"))
        self.name, self.stop, self.verbose = name, stop, verbose
        self.storage_path = local_path(storage_path or local_dir or "runs")
        self.checkpoint_config = checkpoint_config or CheckpointConfig()


class TuneConfig:
    def __init__(
        self,
        *,
        metric: str | None = None,
        mode: str | None = None,
        num_samples: int = 1,
        max_concurrent_trials: int | None = None,
        time_budget_s: float | timedelta | None = None,
        scheduler: FIFOScheduler | None = None,
        **others: Any,
    ) -> None:
        refuse_others("TuneConfig", others, ignored=("reuse_actors",))
        if mode not in ("min", "max", None):
            raise InputError(f"mode should be 'min' or 'max', not {mode!r}.")
        if not isinstance(scheduler, FIFOScheduler | None):
            known = "ASHAScheduler or PopulationBasedTraining, from paceline.rllib.tune.schedulers"
            raise InputError(f"That scheduler is not supported. Give an {known}.")
        self.scheduler = scheduler or FIFOScheduler()
        if isinstance(time_budget_s, timedelta):
            time_budget_s = time_budget_s.total_seconds()
        given = _TuneNumbers(
            num_samples=num_samples,
            max_concurrent_trials=max_concurrent_trials or None,
            time_budget_s=None if time_budget_s in (0, math.inf) else time_budget_s,
        )
        self.metric, self.mode, self.num_samples = metric, mode, given.num_samples
        self.max_concurrent_trials = given.max_concurrent_trials
        self.time_budget_s = given.time_budget_s


def local_path(given: StrPath) -> str:
    """Tune takes a URI wherever it takes a path."""
    if "://" not in (text := os.fspath(given)):
        return text
    if (uri := urlparse(text)).scheme != "file":
        raise InputError(f"{text} is not on this machine's disk. Give a local path.")
    return url2pathname(uri.path)


def refuse_others(owner: str, given: dict[str, Any], ignored: tuple[str, ...] = ()) -> None:
    reason = "each trial has its own process, whose output is in process.log"
    for key in (key for key, value in given.items() if value is not None):
        if key not in ignored:
            raise InputError(f"{owner}'s {key} is not supported. Leave it out.")
        note_no_effect(f"{owner}'s {key}", reason)
