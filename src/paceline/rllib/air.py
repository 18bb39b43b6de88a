"""The settings of a `Tuner`, which old scripts take from `air` and current ones from `tune`."""

from dataclasses import dataclass
from typing import Any

from paceline.errors import InputError
from paceline.rllib.session import session
from paceline.runs.folder import StrPath


@dataclass
class CheckpointConfig:
    """Every trial is also saved at its end."""

    checkpoint_frequency: int = 0
    num_to_keep: int | None = None
    checkpoint_at_end: bool | None = None


class RunConfig:
    def __init__(
        self,
        name: str | None = None,
        *,
        stop: Any = None,
        storage_path: StrPath | None = None,
        local_dir: StrPath | None = None,
        checkpoint_config: CheckpointConfig | None = None,
        verbose: int = 1,
        **others: Any,
    ) -> None:
        refuse("RunConfig", others, idle=("log_to_file", "progress_reporter"))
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
        time_budget_s: float | None = None,
        **others: Any,
    ) -> None:
        refuse("TuneConfig", others, idle=("reuse_actors",))
        if mode not in ("min", "max", None):
            raise InputError(f"mode should be 'min' or 'max', not {mode!r}.")
        if not isinstance(num_samples, int) or num_samples < 1:
            raise InputError(f"num_samples should be 1 or more, not {num_samples!r}.")
        self.metric, self.mode, self.num_samples = metric, mode, num_samples
        self.max_concurrent_trials, self.time_budget_s = max_concurrent_trials, time_budget_s


def refuse(owner: str, given: dict[str, Any], idle: tuple[str, ...]) -> None:
    for key in (key for key, value in given.items() if value is not None):
        if key not in idle:
            raise InputError(f"{owner}'s {key} is not supported. Leave it out.")
        session.idle(f"{owner}'s {key}", "each trial has its own process and output.log")
