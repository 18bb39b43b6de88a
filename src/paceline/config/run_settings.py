"""The settings of a run that do not belong to its algorithm."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from paceline.config.env_params import Lesson, read_parameters
from paceline.config.stop_conditions import read_conditions
from paceline.core import seeds
from paceline.settings.base import SettingError, Settings
from paceline.settings.parts import RequiredPart
from paceline.settings.values import Count, Real, Seconds, Share, Whole
from paceline.settings.wrappers import Wrapper, read_wrappers
from paceline.workers.faults import Limits

_AnyCase = BeforeValidator(lambda text: str(text).strip().lower())
Pace = Annotated[Literal["exact", "realtime", "serial"], _AnyCase]
Tracker = Literal["mlflow", "wandb"]
PathText = Annotated[str, BeforeValidator(lambda x: str(x) if isinstance(x, Path) else x)]


class SelfPlay(Settings):
    save_steps: Count = 10_000
    """Steps between snapshots."""
    window: Annotated[Count, Field(le=1000)] = 10
    """How many snapshots are kept."""
    swap_steps: Count = 1000
    """Steps between draws of an opponent."""
    latest_share: Share = 0.5
    """The chance that the opponent has the latest weights."""
    team_change: Count = 1000
    """Steps between changes of the team that learns."""
    initial_elo: Real = 1200.0
    """The rating that each team starts with."""


def _several(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else () if value is None else [value]


def _self_play(value: Any) -> Any:
    if isinstance(value, Mapping):
        return SelfPlay(**{str(key): item for key, item in value.items()})
    if not isinstance(value, bool | SelfPlay | None):
        raise ValueError("should be true, or a dict such as {window: 5}")
    return SelfPlay() if value is True else value or None


def _device(value: Any) -> str:
    if not re.fullmatch(r"auto|cpu|gpu(:\d+)?", text := str(value).lower().replace("cuda", "gpu")):
        raise ValueError("should be auto, cpu, gpu, or one GPU such as gpu:1")
    return text


def _video(value: Any) -> Any:
    if isinstance(value, bool):
        return "gif" if value else None
    return value.lower().strip(". ") if isinstance(value, str) else value


def _trackers(value: Any) -> Any:
    names = (name for given in _several(value) for name in str(given).split(","))
    return list(dict.fromkeys(name.strip().lower() for name in names))


def _paths(value: Any) -> list[str]:
    if not all(isinstance(path, str | Path) and str(path).strip() for path in _several(value)):
        raise ValueError("should be the path of a file or a folder, or a list of them")
    return [str(Path(path).expanduser().absolute()) for path in _several(value)]


Paths = Annotated[tuple[str, ...], BeforeValidator(_paths)]
Patterns = Annotated[
    tuple[str, ...], BeforeValidator(lambda x: [*map(str, _several(x))]), Field(min_length=1)
]


class RunSettings(Settings):
    """None means "work it out": see `config.resolving`."""

    env_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments for the env."""
    wrappers: Annotated[tuple[Wrapper, ...], PlainValidator(read_wrappers)] = ()
    """Applied in order to each env, such as `[TimeLimit(100), my_package:MyWrapper]`."""
    env_params: Annotated[dict[str, tuple[Lesson, ...]], PlainValidator(read_parameters)] = {}  # noqa: RUF012
    """Values for `reset(options=...)`: constants, distributions, or a curriculum of lessons."""
    steps: Count | None = None
    """The run's length: by default 100,000, or 5,000 for BC, or no limit with `max_time`."""
    policy_steps: Count | None = None
    """In place of `steps`: how many steps each policy learns for, unless it sets its own."""
    max_time: Seconds | None = None
    """Save and stop after this long."""
    stop: Annotated[dict[str, str], PlainValidator(read_conditions)] = {}  # noqa: RUF012
    """Finish at the first report where any of these holds, such as {return_mean: 475}."""
    seed: Whole = 0
    """Every random number in the run is derived from it."""
    envs: Annotated[Count, Field(le=65_536)] | None = None
    """Copies of the env: by default 8 with rollouts, and 1 with replay or for a Unity game."""
    envs_per_instance: Count | None = None
    """For a vector env: how many of the envs each instance has. By default, one has them all."""
    workers: Whole | None = None
    """Processes for the envs, or 0 for none: by default the cores less one, or one per game."""
    cluster: str | None = None
    """The address of a Ray cluster to run the envs on."""
    pace: Pace = "exact"
    """What happens when learning is slower than the env: `exact`, `realtime` or `serial`."""
    policy_lag: Annotated[Whole, Field(le=64)] = 1
    """Under `exact`: how many updates the acting weights may be behind the learner's. For an
    off-policy algorithm on a Unity or Godot game it is 8."""
    threads: Annotated[Count, Field(le=1024)] = 2
    """The size of the learner's thread pool. It is fixed once JAX has started."""
    device: Annotated[str, BeforeValidator(_device)] = "auto"
    """Where to learn: `cpu`, `gpu` or `gpu:N`. By default a GPU, if JAX has one."""
    preset: bool | str = True
    """Whether to use the env's tuned settings, if it has some. An env's name takes that env's."""
    initialize_from: PathText | None = None
    """A run folder or saved agent to take the architecture and the first weights from."""
    initialize_partly: bool = False
    """If that agent's env or networks differ, take the weights that fit, and name the rest."""

    demos: Paths = ()
    """Episode files, or folders of them."""
    offline: bool | None = None
    """Learn from `demos` alone. That is the default if nothing else would use them."""
    prefill: bool = False
    """Put `demos` in the replay buffer, and then learn from the env as usual."""
    actions_in_input_normalized: bool | None = None
    """Whether RLlib's JSON in `demos` has its continuous actions scaled to [-1, 1]."""

    teams: tuple[Patterns, ...] = ()
    """For each team, the names of its agents."""
    self_play: Annotated[SelfPlay | None, PlainValidator(_self_play)] = None
    """True, or a dict of the settings of self-play."""
    max_agents: Annotated[Count, Field(le=65_536)] | None = None
    """The most agents that one policy plays at once in one env."""
    callbacks: Annotated[tuple[RequiredPart, ...], BeforeValidator(_several)] = ()
    """Your own functions or objects, which are called with reports and episodes."""

    report_every: Count | None = None
    """Steps between reports: by default `steps` / 50, from 100 to 10,000."""
    eval_every: Count | None = None
    """Steps between evaluations. There are none by default."""
    eval_episodes: Count = 10
    """Episodes in each evaluation."""
    eval_max_steps: Count | None = None
    """Where an evaluation episode is capped: by default the env's own limit, or else 10,000."""
    eval_env: Any = None
    """The env that evaluation plays, in any form that `env` takes. By default, the run's own."""
    eval_env_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments for it. If it is the run's own env, they are added to `env_kwargs`."""
    eval_video: Annotated[Literal["gif", "mp4", "webm"] | None, BeforeValidator(_video)] = None
    """Record each evaluation's first episode in `videos/`: `gif` (or true), `mp4` or `webm`."""
    track: Annotated[tuple[Tracker, ...], BeforeValidator(_trackers)] = ()
    """Also log to `mlflow`, `wandb` or a list of both."""

    checkpoint_every: Count | None = None
    """Steps between checkpoints: by default `steps` / 10, and at least 1,000."""
    checkpoint_time: Seconds = 600.0
    """A checkpoint is also due when this long has passed since the last."""
    keep_checkpoints: Count = 3
    """How many checkpoints are kept, not counting the best."""
    save_replay: bool = True
    """Whether checkpoints hold the replay buffer. Without it, a resumed run warms up again."""

    step_timeout: Seconds = Limits.step_timeout
    """The limit on an env's step, reset or close."""
    startup_timeout: Seconds = Limits.startup_timeout
    """The limit on an env's constructor, and on its first reset."""
    stall_timeout: Seconds = 600.0
    """The limit on a learner, policy, callback or disk that makes no progress."""
    warn_after: Seconds = Limits.warn_after
    """When a slow call is reported, with its stack."""
    retry_time: Seconds = Limits.retry_time
    """How long an env that keeps failing is retried for."""
    max_instances: Count | None = None
    """The most envs that may be alive at once, counting evaluation's."""

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.offline:
            self._refuse_changes("unless offline is false", "prefill")
            self._refuse_changes("offline", "cluster", "pace", "self_play", "policy_steps")
        elif self.eval_every is None:
            keys = "eval_episodes", "eval_max_steps", "eval_env", "eval_env_kwargs", "eval_video"
            self._refuse_changes("without eval_every", *keys)
        if self.cluster and self.workers == 0:
            message = "On a cluster the envs need workers. Leave out workers=0."
            raise SettingError(message, "workers")
        needed = (0 if self.offline else self.envs or 1) + (self.eval_every is not None)
        if self.max_instances is not None and needed > self.max_instances:
            raise SettingError(
                f"This run needs {needed} live envs"
                f"{', one of them for evaluation' if self.eval_every else ''}, and "
                f"max_instances is {self.max_instances}. Lower envs.",
                "max_instances",
            )
        return self

    @property
    def eval_seed(self) -> int:
        """Of the first episode. Every evaluation of a run plays the same episodes."""
        return seeds.derive(self.seed, "evaluation") % 2**30

    @property
    def limits(self) -> Limits:
        return Limits(self.step_timeout, self.startup_timeout, self.warn_after, self.retry_time)


_LENGTH_AND_MACHINE = "steps policy_steps max_time workers cluster device"
_MONITORING = "stop callbacks track eval_video report_every max_instances"
_TIMEOUTS = "step_timeout startup_timeout stall_timeout warn_after retry_time"
_SAVING = "checkpoint_every checkpoint_time keep_checkpoints save_replay"
CHANGEABLE_ON_RESUME = tuple(f"{_LENGTH_AND_MACHINE} {_MONITORING} {_TIMEOUTS} {_SAVING}".split())
