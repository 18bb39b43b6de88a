"""The settings of a `Tuner`, which old scripts take from `air` and current ones from `tune`."""

import math
from datetime import timedelta
from typing import Any

from paceline.compat.rllib.options import note_no_effect
from paceline.errors import InputError
from paceline.runs.folder import StrPath
from paceline.settings.base import Settings
from paceline.settings.values import Count, Seconds, Whole

__all__ = ["CheckpointConfig", "FailureConfig", "RunConfig", "TuneConfig"]


class _TuneNumbers(Settings):
    """Validates the numeric arguments of the classes below."""

    num_to_keep: Count | None = None
    checkpoint_frequency: Whole = 0
    num_samples: Count = 1
    max_concurrent_trials: Count | None = None
    time_budget_s: Seconds | None = None


class CheckpointConfig:
    """Every trial is also saved when it ends or fails. The latest checkpoints are the ones kept."""

    def __init__(
        self,
        num_to_keep: int | None = None,
        *,
        checkpoint_frequency: int = 0,
        checkpoint_at_end: bool | None = None,
        **others: Any,
    ) -> None:
        _refuse_others("CheckpointConfig", others)
        if checkpoint_at_end is False:
            note_no_effect("checkpoint_at_end=False", "every trial is saved at its end")
        self.num_to_keep = _TuneNumbers(num_to_keep=num_to_keep).num_to_keep
        given = _TuneNumbers(checkpoint_frequency=checkpoint_frequency or 0)
        self.checkpoint_frequency = given.checkpoint_frequency


class FailureConfig:
    def __init__(self, max_failures: int = 0, fail_fast: bool = False) -> None:
        _refuse_others("FailureConfig", {"fail_fast": fail_fast or None})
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
        **others: Any,
    ) -> None:
        _refuse_others("RunConfig", others, ignored=("log_to_file", "progress_reporter"))
        self.name, self.stop, self.verbose = name, stop, verbose
        self.storage_path = storage_path or local_dir or "runs"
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
        **others: Any,
    ) -> None:
        _refuse_others("TuneConfig", others, ignored=("reuse_actors",))
        if mode not in ("min", "max", None):
            raise InputError(f"mode should be 'min' or 'max', not {mode!r}.")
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


def _refuse_others(owner: str, given: dict[str, Any], ignored: tuple[str, ...] = ()) -> None:
    reason = "each trial has its own process, whose output is in process.log"
    for key in (key for key, value in given.items() if value is not None):
        if key not in ignored:
            raise InputError(f"{owner}'s {key} is not supported. Leave it out.")
        note_no_effect(f"{owner}'s {key}", reason)
