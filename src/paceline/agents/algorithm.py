"""An algorithm is its settings, and knows how to create the agent that they describe."""

import functools
import json
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

from paceline.core.specs import Spec
from paceline.errors import InputError
from paceline.settings.base import SettingError, Settings, setting_meant
from paceline.settings.parts import Part
from paceline.settings.schedule import Changeable, Schedule
from paceline.settings.values import Count, Whole

if TYPE_CHECKING:
    from paceline.agents.agent import Agent

# What "a tenth of the run" refers to, in a default schedule, when the run has no step limit.
_NOMINAL_STEPS = 100_000


class _BuildArguments(Settings):
    seed: Whole
    steps: Count | None


class Algorithm(Settings, ABC):
    """A subclass declares its settings as annotated attributes, and writes `create`."""

    name: ClassVar[str]
    """A built-in's name on the command line, or else the name of the class."""
    default_envs: ClassVar[int] = 1
    default_steps: ClassVar[int] = 100_000
    is_offline: ClassVar[bool] = False
    """Whether it can learn from nothing but a recording."""
    losses: ClassVar[tuple[str, ...]] = ()
    """The metrics of its updates that a stop condition or a sweep may name."""
    structural_keys: ClassVar[tuple[str, ...]] = ()
    """The settings that give the weights their meaning."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.name = cls.__name__.lower() if cls.is_built_in() else cls.__name__

    @abstractmethod
    def create(self, spec: Spec, seed: int) -> "Agent":
        """A new agent, or an InputError if this algorithm cannot handle `spec`."""

    def build(
        self, observation_space: Any, action_space: Any, *, seed: int = 0, steps: int | None = None
    ) -> "Agent":
        """A new agent for Gymnasium spaces. `steps` is the length that schedules refer to."""
        given = _BuildArguments(seed=seed, steps=steps)
        spec = Spec.from_spaces(observation_space, action_space)
        agent = self.resolved(given.steps).new_agent(spec, given.seed)
        agent.planned_steps = given.steps
        return agent

    def new_agent(self, spec: Spec, seed: int) -> "Agent":
        """`create`, with its result checked."""
        if not hasattr(agent := self.create(spec, seed), "cadence"):
            raise InputError(
                f"{type(agent).__name__} has no cadence. Set it to a paceline.Cadence."
            )
        return agent

    def resolved(self, steps: int | None, preset: Mapping[str, Any] | None = None) -> Self:
        """These settings, over `preset`, over the defaults, with schedules in absolute steps."""
        tuned = type(self)(**preset).chosen() if preset else {}
        values = dict(self) | tuned | self.chosen()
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
    def is_built_in(cls) -> bool:
        return cls.__module__.startswith("paceline.")

    @classmethod
    @functools.cache
    def live_keys(cls) -> tuple[str, ...]:
        """The settings that can change during a run."""
        fields = cls.model_fields.items()
        return tuple(key for key, f in fields if any(isinstance(m, Changeable) for m in f.metadata))

    def live_values(self, step: int) -> dict[str, float]:
        """The live settings as numbers, with schedules as they stand at `step`."""
        values = {key: v for key in self.live_keys() if (v := getattr(self, key)) is not None}
        return {key: v.at(step) if isinstance(v, Schedule) else v for key, v in values.items()}

    @property
    def imitating_keys(self) -> tuple[str, ...]:
        """The settings in use that need `Agent.demos`, beside the agent's own experience."""
        return ()

    def edited(self, changes: Mapping[str, Any], step: int, planned_steps: int | None) -> Self:
        """With new values for some live settings.

        A new schedule begins at `step`, and by default lasts for the rest of the run.
        """
        _refuse_fixed_keys(changes, self.live_keys(), type(self).model_fields)
        values = dict(type(self)(**(dict(self) | dict(changes))))
        for key in changes:
            if (values[key] is None) != (getattr(self, key) is None):
                message = f"{key} cannot be added or removed during a run. Start it at 0 instead."
                raise SettingError(message, key)
            if not isinstance(value := values[key], Schedule):
                continue
            if not value.steps and (planned_steps or 0) <= step:
                raise SettingError(f"Give the schedule for {key} its length, as steps=N.", key)
            value = value.model_copy(update={"after": step}) if value.after is None else value
            values[key] = value.over(planned_steps or 0)
        return type(self)(**values)

    def require_storable(self) -> None:
        """Refuse a setting that a checkpoint would not give back as it is."""
        for key, value in self:
            try:
                stored = json.loads(json.dumps(self.model_dump(mode="json", include={key})))
                again = getattr(type(self)(**dict(self) | stored), key, value)
                is_same = isinstance(value, Part) or again == value or repr(again) == repr(value)
            except (ValueError, TypeError):
                is_same = False
            if not is_same:
                raise SettingError(
                    f"{key} would not come back from a checkpoint as {reprlib.repr(value)}. "
                    f"Declare its exact type in {type(self).__name__}, or give plain data.",
                    key,
                )

    def parts(self) -> dict[str, Part]:
        """The settings that hold the user's own code."""
        return {key: value for key, value in self if isinstance(value, Part)}


def _refuse_fixed_keys(changes: Mapping[str, Any], live: tuple[str, ...], known: Any) -> None:
    for key in changes:
        if key not in live:
            match = None if key in known else setting_meant(key, live)
            hint = f"Did you mean {match!r}? " if match else ""
            raise SettingError(
                f"{key} cannot change during a run. {hint}These can: {', '.join(live) or 'none'}.",
                key,
            )
