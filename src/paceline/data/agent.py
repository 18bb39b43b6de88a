"""The interface between an algorithm and everything else. NumPy in, NumPy out.

An `Algorithm` is settings. It creates an `Agent`, which learns. The agent hands out a `Policy`,
which acts and never changes, so one thread can act while another learns.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from paceline.data import archive, seeds
from paceline.data.buffer import Buffer
from paceline.data.codecs import ActionCodec, ObservationCodec
from paceline.data.rows import Array, Observations
from paceline.data.specs import Spec
from paceline.errors import InputError
from paceline.settings.base import SettingError, Settings
from paceline.settings.schedule import Live, Schedule

# What "a tenth of the run" refers to, in a default schedule, when the run has no step limit.
_NOMINAL_STEPS = 100_000


class Decision(NamedTuple):
    """A policy's answer for a batch of N agents."""

    continuous: Any  # [N, continuous], on `ActionCodec`'s scale
    discrete: Any  # [N, len(branches)]
    log_prob: Any  # [N]; zeros if the algorithm has no use for it
    memory: Any  # [N, memory]


class Policy(Protocol):
    """A pure function. Each row's answer depends on that row alone."""

    def __call__(
        self, obs: Observations, mask: Array, memory: Array, keys: Array, deterministic: bool
    ) -> Decision:
        """`keys` is [N, 2] uint32, and is the only source of randomness."""


class Cadence(NamedTuple):
    """How an agent wants to be fed. The pacer needs to know nothing else about it."""

    segment_steps: int
    """Steps between calls to `Agent.update`."""
    updates_per_step: float
    warmup_steps: int = 0
    replay_size: int | None = None
    """None for an agent that only learns from new steps."""

    def updates_between(self, start: int, stop: int) -> float:
        """The gradient steps that a stretch of the run earns."""
        return max(0, stop - max(start, self.warmup_steps)) * self.updates_per_step


class Progress(NamedTuple):
    """Part of an update is done."""

    updates: int
    """Gradient steps since the previous `Progress`."""
    remaining: int
    metrics: dict[str, float]
    """Means over those gradient steps."""


class Algorithm(Settings, ABC):
    """An algorithm's settings."""

    name: ClassVar[str]
    default_envs: ClassVar[int] = 1
    structural_keys: ClassVar[tuple[str, ...]] = ()
    """The settings that give the weights their meaning."""

    @abstractmethod
    def create(self, spec: Spec, seed: int) -> "Agent":
        """A new agent, or an InputError if this algorithm cannot handle `spec`."""

    def build(
        self, observation_space: Any, action_space: Any, *, seed: int = 0, steps: int | None = None
    ) -> "Agent":
        """A new agent for Gymnasium spaces. `steps` is the length that schedules refer to."""
        return self.resolved(steps).create(Spec.from_spaces(observation_space, action_space), seed)

    def resolved(self, steps: int | None, preset: Mapping[str, Any] | None = None) -> Self:
        """These settings, over `preset`, over the defaults, with schedules in absolute steps."""
        values = dict(type(self)(**(preset or {}))) | self.chosen()
        for key, value in values.items():
            if not isinstance(value, Schedule) or value.steps:
                continue
            if steps is not None:
                values[key] = value.over(steps)
            elif key not in self.model_fields_set:
                values[key] = value.over(_NOMINAL_STEPS) if value.fraction else value.start
            else:
                raise SettingError(
                    f"The schedule for {key} spans the run, but the run has no step limit. "
                    "Give steps, to the run or to the schedule.",
                    key,
                )
        return type(self)(**self._reconciled(values))

    def _reconciled(self, values: dict[str, Any]) -> dict[str, Any]:
        """Override to make defaults give way where they would clash with what the user chose."""
        return values

    @classmethod
    def live_keys(cls) -> list[str]:
        """The settings that can change during a run."""
        fields = cls.model_fields.items()
        return [key for key, field in fields if any(isinstance(m, Live) for m in field.metadata)]

    def edited(self, changes: Mapping[str, Any], step: int) -> Self:
        """With new values for some live settings. A new schedule begins at `step`."""
        values = dict(type(self)(**(dict(self) | dict(changes))))
        for key in changes:
            if key not in self.live_keys():
                live = ", ".join(self.live_keys())
                raise SettingError(f"{key} cannot change during a run. These can: {live}.", key)
            if isinstance(value := values[key], Schedule) and not value.steps:
                raise SettingError(f"Give the schedule for {key} its length, as steps=N.", key)
            if isinstance(value, Schedule) and value.after is None:
                values[key] = value.model_copy(update={"after": step})
        return type(self)(**values)

    def live_values(self, step: int) -> dict[str, float]:
        values = {key: getattr(self, key) for key in self.live_keys()}
        return {key: v.at(step) if isinstance(v, Schedule) else v for key, v in values.items()}


class Agent(ABC):
    """A learner's whole state. Subclasses write four methods and inherit the rest."""

    memory = 0
    """The width of the recurrent state."""
    cadence: Cadence

    def __init__(self, algorithm: Algorithm, spec: Spec, seed: int) -> None:
        self.algorithm, self.spec, self.seed = algorithm, spec, seed
        self.steps = 0
        """Steps learned from. Schedules are read at this count."""
        self.updates = 0
        """Gradient steps taken."""
        self._decisions = 0
        self._state: Array | None = None

    @abstractmethod
    def policy(self) -> Policy:
        """The current policy. Later updates do not affect it."""

    @abstractmethod
    def update(self, buffer: Buffer, updates: int | None = None) -> Iterator[Progress]:
        """Take the buffer's new steps, and make the gradient steps they earn, or `updates`.

        Yields every fraction of a second, in a state that is fit to be saved or abandoned.
        """

    @abstractmethod
    def arrays(self) -> dict[str, Array]:
        """All that `update` changes, as arrays that stay as they are. Weights are "weights/..."."""

    @abstractmethod
    def restore(self, arrays: Mapping[str, Array]) -> None:
        """The inverse of `arrays`."""

    def act(self, obs: Any, mask: Any = None, deterministic: bool = False) -> Any:
        """An action inside the env's action space. In `mask`, 1 means allowed."""
        action, self._state = self.step(obs, self._state, mask, deterministic)
        return action

    def reset(self) -> None:
        """Forget the episode so far. Only agents with memory need this."""
        self._state = None

    def step(
        self, obs: Any, state: Array | None = None, mask: Any = None, deterministic: bool = False
    ) -> tuple[Any, Array]:
        """Like `act`, but the caller keeps the recurrent state: None at an episode's start."""
        state = np.zeros(self.memory, np.float32) if state is None else state
        self._decisions += 1
        keys = np.array([[self._acting_seed, self._decisions % 2**32]], np.uint32)
        decision = self.policy()(*self._batch_of_one(obs, mask), state[None], keys, deterministic)
        action = np.empty(1, self.spec.action_dtype)
        action["continuous"], action["discrete"] = decision.continuous, decision.discrete
        return self._codecs[1].decode(action)[0], decision.memory[0]

    def set(self, **settings: Any) -> None:
        """Change settings from the next update on. A number replaces any schedule on its key."""
        self.algorithm = self.algorithm.edited(settings, self.steps)

    def to_archive(self) -> archive.Archive:
        header = {
            "algo": self.algorithm.name,
            "settings": self.algorithm.model_dump(mode="json"),
            "spec": self.spec.to_json(),
            "seed": self.seed,
            "steps": self.steps,
            "updates": self.updates,
        }
        return archive.Archive({"agent": header}, self.arrays())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file that `paceline.load` reads."""
        path = Path(path).expanduser()
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give the name of a file to save to.")
        path.parent.mkdir(parents=True, exist_ok=True)
        archive.write(path, self.to_archive())

    def weights_sha256(self) -> str:
        return archive.digest({k: v for k, v in self.arrays().items() if k.startswith("weights/")})

    def _batch_of_one(self, obs: Any, mask: Any) -> tuple[Observations, Array]:
        codec, batch = self._codecs[0], {}
        for name, array in zip(self.spec.inputs, codec.encode(obs), strict=True):
            if not np.isfinite(array).all():
                raise InputError(f"{name} holds NaN or infinity, so no action fits it.")
            batch[name] = array.astype(self.spec.row_dtype[name].base)[None]
        return batch, codec.mask(obs, mask)[None]

    @cached_property
    def _codecs(self) -> tuple[ObservationCodec, ActionCodec]:
        return ObservationCodec(self.spec), ActionCodec(self.spec)

    @cached_property
    def _acting_seed(self) -> int:
        return seeds.derive(self.seed, "act") % 2**32
